"""How sharply a brief spike is read, with the kernel's high-water mark left alone or reset.

Each task fills some memory and frees it at once, after a pause. A larger task has run first, so no
spike is the worker's record, and without resets only the probe's looks can see it. A reading
counts as right within 8 MiB, or 5% if that is more. Resetting the mark is the exact peer.

    python benchmarks/spikes.py --busy 4
"""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time

import numpy as np
from distributed import Client, LocalCluster

import dask_hpcmem as hm

SIZES = (40, 100, 300)


def holding_the_gil(mib):
    time.sleep(random.uniform(0, 0.02))
    return len(b"x" * (mib << 20))


def with_huge_pages(mib):
    time.sleep(random.uniform(0, 0.02))
    return len(np.ones(mib << 20, np.uint8))


@contextlib.contextmanager
def busy_processes(count):
    command = [sys.executable, "-S", "-c", "while True: pass"]
    processes = [subprocess.Popen(command) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def errors(client, function, mib, rounds):
    """By how many MiB each reading is off. One that is missing is off by the whole spike."""
    keys = [f"spike-{random.getrandbits(64):x}" for _ in range(rounds)]
    for key in keys:
        client.submit(function, mib, key=key).result()
    growth = hm.Memnesia(client).tasks().set_index("key").growth_mib[keys]
    return (growth.fillna(0) - mib).abs()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--busy", type=int, default=0, help="processes that compete for the cores")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
        busy_processes(options.busy),
    ):
        for reset_peak in (False, True):
            client.register_plugin(hm.MemnesiaPlugin(directory=folder, reset_peak=reset_peak))
            client.submit(holding_the_gil, 2 * max(SIZES), pure=False).result()
            for function in (holding_the_gil, with_huge_pages):
                for mib in SIZES:
                    off = errors(client, function, mib, options.rounds)
                    print(
                        f"reset_peak={reset_peak!s:5} {function.__name__} {mib:3} MiB: "
                        f"{(off <= max(8, 0.05 * mib)).sum()} of {len(off)} right; "
                        f"off by {off.median():.1f} MiB at the median, {off.max():.1f} at worst",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
