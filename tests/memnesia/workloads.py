"""Tasks with a known memory profile."""

import ctypes
import gc
import mmap
import os
import subprocess
import sys
import time

from distributed import get_worker


def fill(mib):
    return b"x" * int(mib * 2**20)


def spike(mib):
    """Holds the GIL throughout, and keeps the memory for no time at all."""
    # Not from malloc, which may find part of it still resident in the heap.
    with mmap.mmap(-1, (mib << 20) + 1, mmap.MAP_PRIVATE) as block:
        ctypes.PyDLL(None).memset((ctypes.c_char * 1).from_buffer(block), 1, mib << 20)
    return mib << 20


def plateau(mib):
    """Lets other threads run while it has the memory."""
    kept = fill(mib)
    time.sleep(0.2)
    return len(kept)


def noop(_):
    pass


def hold(mib, until):
    """Keep ``mib`` until a file exists, having made one beside it to say so."""
    kept = fill(mib)
    open(f"{until}.{os.getpid()}", "w").close()
    while not os.path.exists(until):
        time.sleep(0.02)
    return len(kept)


def hold_with_the_gil(mib, until):
    libc = ctypes.PyDLL(None)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    time.sleep(0.05)  # for threads that are waiting out the old interval
    kept = fill(mib)
    while libc.access(os.fsencode(until), os.F_OK):
        libc.usleep(20_000)
    sys.setswitchinterval(interval)
    return len(kept)


def holders(until):
    """The processes in which `hold` has got its memory."""
    return [int(path.suffix[1:]) for path in until.parent.glob(f"{until.name}.*")]


def grow(most):
    kept = []
    for _ in range(most // 10):
        kept.append(fill(10))
        time.sleep(0.01)
    time.sleep(300)


def climb_and_die_holding_the_gil(mib, when):
    """In one C call after another, with no chance for any other thread to run."""
    libc = ctypes.PyDLL(None)
    sys.setswitchinterval(1000)
    kept = []
    for _ in range(mib // 50):
        kept.append(fill(50))
    while libc.access(os.fsencode(when), os.F_OK):
        libc.usleep(20_000)
    libc.kill(os.getpid(), 9)


def start_child(*steps):
    """The child takes each step's ``mib`` more, and waits for its file."""
    script = "import os, time; kept = []\n" + "".join(
        f"kept.append(b'x' * ({mib} << 20))\n"
        f"while not os.path.exists({str(until)!r}): time.sleep(0.02)\n"
        for mib, until in steps
    )
    subprocess.run([sys.executable, "-S", "-c", script], check=True)


def _kept():
    return vars(get_worker()).setdefault("kept", {})


def leak(call):
    _kept()[call] = fill(2)
    time.sleep(0.01)


def warm_cache(_):
    if "cache" not in _kept():
        _kept()["cache"] = fill(40)


def tidy(_):
    time.sleep(0.01)
    return spike(2)


def plain_result(_):
    return fill(2)


class Opaque:
    def __init__(self, mib):
        self.chunks = [os.urandom(1024) for _ in range(mib * 1024)]


def opaque_result(_):
    return Opaque(2)


def tidy_up(dask_worker):
    vars(dask_worker).pop("kept", None)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
