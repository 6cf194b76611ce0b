"""What Dask holds in a worker's process, by its own estimates."""

from __future__ import annotations

import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import psutil
from distributed import Worker

from dask_hpcmem._dask import tasks
from dask_hpcmem._dask import worker as internals
from dask_hpcmem.probe import open_process
from dask_hpcmem.probe.client import ProbeClient
from dask_hpcmem.probe.frames import OTHER_PREFIXES, Holdings
from dask_hpcmem.probe.messages import Estimate, Holding
from dask_hpcmem.units import MIB

_MOST_PREFIXES = 5
_LONGEST_PREFIX = 100
_MOST_MIB_PER_MODULE = 0.2  # NumPy, pandas and SciPy take 0.07 to 0.12
_NOTABLE_CHANGE, _NOTABLE_SHARE = 4 * MIB, 0.02


class HoldingsMeter:
    """Tells a probe what the ``workers`` in its process hold, when that has changed."""

    def __init__(self, workers: list[Worker], probe: ProbeClient) -> None:
        self._workers, self._probe = workers, probe
        self._imports = _Imports()
        self._holdings: Holdings | None = None
        self._estimates: tuple[int, int] | None = None
        self._size = self._notable = self._modules = 0

    def note_if_changed(self) -> None:
        """`note`, if cheap signs show much change. Unpickling a task may import modules."""
        change = tasks.held_size(self._workers) - self._size
        if abs(change) > self._notable or len(sys.modules) > self._modules:
            self.note()

    def note(self) -> None:
        """The parts of the process's memory that are Dask's."""
        self._size, self._modules = tasks.held_size(self._workers), len(sys.modules)
        self._notable = max(_NOTABLE_CHANGE, int(_NOTABLE_SHARE * self._size))
        holdings = _holdings_of(self._workers, self._imports)
        if holdings != self._holdings:
            self._holdings = holdings
            self._probe.send(Holding(holdings))

    def note_estimates(self) -> None:
        """The series ``managed`` and ``spilled``."""
        managed, spilled = map(sum, zip(*map(internals.estimates, self._workers), strict=True))
        if (rounded := (managed >> 18, spilled >> 18)) != self._estimates:
            self._estimates = rounded
            self._probe.send(Estimate(self._probe.now(), managed, spilled))


class _Imports:
    """Estimates what modules have taken since its start, so that they do not look like a leak.

    That is what the heap gained while their number rose, as far as so many could take it.
    """

    def __init__(self) -> None:
        self._process = open_process(os.getpid())
        # No sooner, since Dask may call a hook after its plugin's teardown.
        weakref.finalize(self, self._process.close).atexit = False
        self._modules, self._heap = len(sys.modules), self._read_heap()
        self._mib = 0.0

    def mib(self) -> int:
        """Call this often, since it compares with the previous call."""
        modules, heap = len(sys.modules), self._read_heap()
        self._mib += max(
            min(heap - self._heap, (modules - self._modules) * _MOST_MIB_PER_MODULE), 0
        )
        self._modules, self._heap = modules, heap
        return round(self._mib)

    def _read_heap(self) -> float:
        rss, mapped = self._process.resident()
        return (rss - mapped) / MIB


def _holdings_of(workers: Iterable[Worker], imports: _Imports) -> Holdings:
    """In whole MiB, so that small changes are none."""
    results: Counter[str] = Counter()
    shuffle = spilled = 0
    for worker in workers:
        results.update(tasks.results_by_prefix(worker))
        shuffle += tasks.shuffle_size(worker)
        if (size := tasks.spilled_size_on_disk(worker)) and _is_in_ram(worker.local_directory):
            spilled += size
    named = {prefix[:_LONGEST_PREFIX]: size for prefix, size in results.most_common(_MOST_PREFIXES)}
    named[OTHER_PREFIXES] = results.total() - sum(named.values())
    return Holdings(
        results={prefix: round(size / MIB) for prefix, size in named.items() if size >= MIB},
        shuffle=round(shuffle / MIB),
        spilled_in_ram=round(spilled / MIB),
        imports=imports.mib(),
    )


@cache
def _is_in_ram(folder: str) -> bool:
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    mounts = (kinds[place] for place in (path, *path.parents) if place in kinds)
    return next(mounts, "") in ("tmpfs", "ramfs")
