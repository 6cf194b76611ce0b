"""Paths and waits that many tests need."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
LOGS = ROOT / "tests" / "data" / "logs"
TRANSCRIPTS = ROOT / "tests" / "data" / "lsf-transcripts"

# Generous, because it is reached only by a test that is failing or on a very busy machine.
PATIENCE = 120


def kill_together(processes):
    """As if in one instant: none of them gets to see another go. List parents before children."""
    # Children die first, because the kernel wakes a stopped process group that loses its parent.
    for number, order in ((signal.SIGSTOP, processes), (signal.SIGKILL, processes[::-1])):
        for process in order:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def wait_until(condition, timeout=PATIENCE):
    """Return the first true value of ``condition()``."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.05)
    return value


async def eventually(condition, timeout=PATIENCE):
    """`wait_until` for a test that runs in an event loop."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        await asyncio.sleep(0.05)
    return value


def variable_for(key):
    """The environment variable that gives Dask a setting."""
    return "DASK_" + key.upper().replace(".", "__").replace("-", "_")


def need_program(*names, remedy):
    """The path of the first of ``names`` that exists. Skips without one, or fails in CI."""
    for name in filter(None, names):
        if path := shutil.which(name):
            return path
    stop = pytest.fail if os.environ.get("HPCMEM_REQUIRE_PROGRAMS") else pytest.skip
    return stop(f"{names[-1]} is missing: {remedy}")


def need_reference(relative):
    """A file of other people's, which is not kept in the project. Skips without it."""
    path = Path(os.environ.get("HPCMEM_REFERENCE", ROOT.parent / "shared")) / relative
    if not path.exists():
        pytest.skip(f"{relative} is not ours to ship: set HPCMEM_REFERENCE to a folder that has it")
    return path


def need_namespaces(trial="true"):
    """The start of a command that runs as root of namespaces which end with it.

    Skips where the shell line ``trial`` cannot run in them, or fails in CI.
    """
    unshare = [need_program("unshare", remedy="apt-get install util-linux")]
    unshare += ["--map-root-user"] if os.geteuid() else []
    unshare += ["--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
    tried = subprocess.run([*unshare, "sh", "-c", trial], capture_output=True, text=True)
    if tried.returncode:
        stop = pytest.fail if os.environ.get("HPCMEM_REQUIRE_PROGRAMS") else pytest.skip
        stop(f"Namespaces need root, or user namespaces to be allowed: {tried.stderr.strip()}")
    return unshare
