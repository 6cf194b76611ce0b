"""The memory of one process, in bytes: from ``/proc``, or through psutil where there is none.

Reading a process that has ended raises ``ProcessLookupError``.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import resource
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from dask_hpcmem.probe.messages import Edge

PROC = "/proc"
#: What the command line of a probe holds.
PROBE_MARK = "dask_hpcmem.probe.sidecar"

_STATUS = re.compile(rb"VmHWM:\s+(\d+) kB\nVmRSS:\s+(\d+) kB\n(?:RssAnon:\s+(\d+))?")
_SMAPS = re.compile(rb"^(Rss|Pss|Private_Clean|Private_Dirty):\s+(\d+)", re.MULTILINE)
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_NEGLIGIBLE_SPIKE = 256 * 2**10
_TOO_FEW_FAULTS_FOR_A_SPIKE = 4  # even in huge pages they bring only 8 MiB
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/PID/stat


class Status(NamedTuple):
    """What is cheap to read: about 10 microseconds."""

    rss: int
    peak: int  # the kernel's high-water mark; `rss` where there is none
    mapped: int  # the part of `rss` that belongs to files and shared memory


class Shares(NamedTuple):
    """What takes a walk over every page to read: about 8 ms of CPU for each GiB."""

    pss: int
    private: int
    rss: int  # as the same walk found it


class Process(Protocol):
    """One process, whatever the operating system."""

    pid: int

    def resident(self) -> tuple[int, int]:
        """`Status.rss` and `Status.mapped`, at a fraction of the cost of `status`."""

    def status(self) -> Status:
        """Resident memory now, and at its highest."""

    def shares(self) -> Shares | None:
        """Proportional and private memory, or None where they cannot be had."""

    def reset_peak(self) -> bool:
        """Drop the high-water mark (and so ``ru_maxrss``) to the present; False if refused."""

    def children(self) -> list[int]:
        """The ids of the direct children."""

    def is_fork(self) -> bool:
        """Whether it still runs the program of the process that made it."""

    def is_probe(self) -> bool:
        """Whether it is one of our probes."""

    def close(self) -> None:
        """Release the descriptors."""


def has_procfs() -> bool:
    """Whether the kernel's own figures, the high-water mark among them, can be read here."""
    return os.path.exists(f"{PROC}/self/status")


def newest_pid() -> bytes:
    """Changes whenever a process or thread starts on this machine; empty where it is unknown."""
    return read_or_empty(f"{PROC}/loadavg").rpartition(b" ")[2]


def own_cpu_seconds() -> float:
    """Of this process, with those of its children that have ended."""
    return sum(os.times()[:4])


def open_process(pid: int) -> Process:
    """The best reader that this system has for ``pid``."""
    return _ProcfsProcess(pid) if has_procfs() else _PsutilProcess(pid)


class _ProcfsProcess:
    """Keeps ``status`` open: that is faster, and safe from the reuse of process ids."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._folder = f"{PROC}/{pid}"
        self._clear_refs: int | None = None
        self._statm: int | None = None
        try:
            self._status = os.open(f"{self._folder}/status", os.O_RDONLY)
        except FileNotFoundError:
            raise ProcessLookupError(pid) from None

    def resident(self) -> tuple[int, int]:
        if self._statm is None:
            try:
                self._statm = os.open(f"{self._folder}/statm", os.O_RDONLY)
            except OSError:
                status = self.status()
                return status.rss, status.mapped
        _, pages, mapped, _ = os.pread(self._statm, 128, 0).split(None, 3)
        if pages != b"0":
            return int(pages) * mmap.PAGESIZE, int(mapped) * mmap.PAGESIZE
        status = self.status()  # raises for a zombie; on many CPUs a live process can read 0 too
        return status.rss, status.mapped

    def status(self) -> Status:
        # The list of groups comes first, and is long at some sites.
        found = _STATUS.search(os.pread(self._status, 32768, 0))
        if found is None:  # a zombie has no memory lines
            raise ProcessLookupError(self.pid)
        peak, rss, anonymous = found.groups()
        resident = int(rss) << 10
        return Status(resident, int(peak) << 10, resident - (int(anonymous or rss) << 10))

    def shares(self) -> Shares | None:
        text = read_or_empty(f"{self._folder}/smaps_rollup") or read_or_empty(
            f"{self._folder}/smaps"
        )
        sums = dict.fromkeys((b"Pss", b"Private_Clean", b"Private_Dirty", b"Rss"), 0)
        for name, kib in _SMAPS.findall(text):
            sums[name] += int(kib) << 10
        pss, clean, dirty, rss = sums.values()
        return Shares(pss, clean + dirty, rss) if pss else None

    def reset_peak(self) -> bool:
        try:
            if self._clear_refs is None:
                self._clear_refs = os.open(f"{self._folder}/clear_refs", os.O_WRONLY)
            os.write(self._clear_refs, b"5")
        except OSError:
            return False
        return True

    def children(self) -> list[int]:
        if not os.path.exists(f"{PROC}/thread-self/children"):  # a kernel may be built without it
            return [pid for pid in _numbered(PROC) if _stat_field(pid, 4) == self.pid]
        # A child is listed under the thread that started it.
        return [
            int(pid)
            for thread in _numbered(f"{self._folder}/task")
            for pid in read_or_empty(f"{self._folder}/task/{thread}/children").split()
        ]

    def is_fork(self) -> bool:
        return bool(_stat_field(self.pid, 9) & _FORKED_WITHOUT_EXEC)

    def is_probe(self) -> bool:
        return PROBE_MARK.encode() in read_or_empty(f"{self._folder}/cmdline")

    def close(self) -> None:
        for descriptor in (self._status, self._statm, self._clear_refs):
            if descriptor is not None and descriptor >= 0:
                os.close(descriptor)
        self._status = self._statm = self._clear_refs = -1


class _PsutilProcess:
    """Knows no high-water mark, so a spike between two readings is missed."""

    def __init__(self, pid: int) -> None:
        import psutil

        self.pid = pid
        self._errors = psutil.Error
        with self._as_lookup_error():
            self._process = psutil.Process(pid)

    @contextlib.contextmanager
    def _as_lookup_error(self) -> Iterator[None]:
        try:
            yield
        except self._errors:
            raise ProcessLookupError(self.pid) from None

    def resident(self) -> tuple[int, int]:
        with self._as_lookup_error():
            rss: int = self._process.memory_info().rss
        if not rss:
            raise ProcessLookupError(self.pid)
        return rss, 0

    def status(self) -> Status:
        rss, _ = self.resident()
        return Status(rss, rss, 0)

    def shares(self) -> Shares | None:
        return None

    def reset_peak(self) -> bool:
        return False

    def children(self) -> list[int]:
        try:
            return [child.pid for child in self._process.children()]
        except self._errors:
            return []

    def is_fork(self) -> bool:
        return False

    def is_probe(self) -> bool:
        with self._as_lookup_error():
            return PROBE_MARK in " ".join(self._process.cmdline())

    def close(self) -> None:
        pass


class OwnMemory:
    """This process's memory at the edges of its tasks.

    Attributes
    ----------
    resets
        Whether each reading drops the kernel's high-water mark: that was asked for, and it works.
    """

    def __init__(self, reset_peak: bool, clock_offset: float = 0.0) -> None:
        self._clock_offset = clock_offset
        self._process = open_process(os.getpid())
        self.resets = reset_peak and self._process.reset_peak()
        self._has_mark = has_procfs()
        self._mark, self._faults = self._process.status().peak, 0

    def read(self) -> Edge:
        """In the task's own thread."""
        # The time first: after the reading, this thread may wait long for the GIL.
        now, cpu = time.monotonic() + self._clock_offset, time.thread_time()
        own_faults = resource.getrusage(_THIS_THREAD).ru_minflt
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._faults = self._faults, usage.ru_minflt + usage.ru_majflt
        # Reading the mark is much of what a quick task costs. ru_maxrss is cheap and never lower,
        # but it may be a large parent's.
        may_have_risen = self._has_mark and usage.ru_maxrss << 10 > self._mark + _NEGLIGIBLE_SPIKE
        if may_have_risen and self._faults > before + _TOO_FEW_FAULTS_FOR_A_SPIKE:
            rss, mark, _ = self._process.status()
        else:
            (rss, _), mark = self._process.resident(), self._mark
        has_risen = mark > self._mark + _NEGLIGIBLE_SPIKE
        self._mark = mark
        if self.resets and mark > rss + _NEGLIGIBLE_SPIKE and self._process.reset_peak():
            self._mark = rss
        peak = mark if has_risen else rss
        return Edge(now, cpu, rss, peak, has_risen or self.resets, own_faults, self._faults)

    def close(self) -> None:
        """Release the descriptors."""
        self._process.close()


def read_or_empty(path: str) -> bytes:
    """One of the kernel's files; empty if it has gone or is not ours to read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # half the cost of a file object
        try:
            pieces = []
            while piece := os.read(descriptor, 65536):
                pieces.append(piece)
            return b"".join(pieces)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _numbered(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def _stat_field(pid: int, number: int) -> int:
    """A field of ``stat``, numbered as in proc(5); 0 if the process has gone."""
    fields = read_or_empty(f"{PROC}/{pid}/stat").rpartition(b")")[2].split()
    return int(fields[number - 3]) if fields else 0
