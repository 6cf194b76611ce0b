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
from dask_hpcmem.probe import open_process
from dask_hpcmem.probe.frames import OTHER_PREFIXES, Holdings
from dask_hpcmem.units import MIB

_MOST_PREFIXES = 5
_LONGEST_PREFIX = 100
_MOST_MIB_PER_MODULE = 0.2  # NumPy, pandas and SciPy take 0.07 to 0.12


class Imports:
    """Estimates what modules have taken since its start, so that they do not look like a leak.

    That is what the heap gained while their number rose, as far as so many could take it.
    """

    def __init__(self) -> None:
        self._process = open_process(os.getpid())
        # No sooner, since Dask may call a hook after its plugin's teardown.
        weakref.finalize(self, self._process.close).atexit = False
        self._modules, self._heap = len(sys.modules), self._read_heap()
        self._mib = 0.0

    @property
    def has_news(self) -> bool:
        """Whether a module has been imported since the last `mib`."""
        return len(sys.modules) > self._modules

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


def holdings_of(workers: Iterable[Worker], imports: Imports) -> Holdings:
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
