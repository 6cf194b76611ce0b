"""Looks at a process tree often enough to see the top of a spike, and no more often."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
import time
from typing import NamedTuple

from dask_hpcmem.probe.threads import Causes, ThreadReader
from dask_hpcmem.probe.tree import ProcessTree
from dask_hpcmem.units import MIB

#: The default time between two looks. NumPy fills and frees 40 MiB in about twice that.
INTERVAL = 0.004
_CALM_INTERVAL = 0.01
_CALM_AFTER = 1.0  # seconds without a rise

_SHORTEST_GAP, _LONGEST_GAP = 0.0005, 0.1
_TOLERANCE = 3 * MIB  # how far memory may climb between two looks
# A climb may have begun late in the gap before its first look, and so be steeper than it seems.
_FIRST_RISE_FACTOR = 3
# On a busy machine a climb halts whenever its thread loses the core, so its pace is kept in mind.
_PACE_DECAY = 0.8

_UNKNOWN = Causes()

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "ppc64le": 355}
_SHORTEST_SLICE_NS = 100_000


class Look(NamedTuple):
    """A process tree at one moment between ``began`` and ``time``. Sizes are in MiB."""

    began: float
    time: float
    total: float
    children: float
    peak: float  # above `total` if the kernel's marks gave away a spike before this look
    mapped: float = 0.0
    causes: Causes = _UNKNOWN  # of the change since the previous look
    positions: bytes = b""  # the slots of `Channels.shared`


class Sampler:
    """Takes looks, and says how soon the next is due: sooner the faster memory climbs.

    Attributes
    ----------
    coarseness
        Set this above 1 to look so many times as seldom.
    """

    def __init__(
        self,
        tree: ProcessTree,
        interval: float,
        clock_offset: float,
        threads: ThreadReader | None = None,
    ) -> None:
        self._interval = interval
        self.coarseness = 1.0
        self._tree, self._threads = tree, threads
        self._clock_offset = clock_offset
        self._pace = 0.0  # in bytes a second
        self._last_time, self._last_total = 0.0, 0
        self._last_children = 0
        self._steady = 0.0, 0.0, 0.0, 0.0  # the sizes of a look that finds no change
        self._last_rise = 0.0

    @property
    def gap(self) -> float:
        """The seconds to wait before the next look."""
        return self.gap_at(self.coarseness)

    def gap_at(self, coarseness: float) -> float:
        """What `gap` would be at another coarseness."""
        gap = max(self._interval, min(self._interval * coarseness, _LONGEST_GAP))
        if self._pace:
            return max(min(_TOLERANCE * coarseness / self._pace, gap), _SHORTEST_GAP)
        return max(gap, _CALM_INTERVAL) if self._last_time > self._last_rise + _CALM_AFTER else gap

    def look(self, *, thorough: bool, overlapping: bool = False, positions: bytes = b"") -> Look:
        """See `ProcessTree.read`. Raises ``ProcessLookupError`` once the process has ended."""
        began = time.monotonic() + self._clock_offset
        if not (thorough or self._pace) and self._tree.is_steady():  # as most looks find it
            self._last_time = time.monotonic() + self._clock_offset
            return Look(began, self._last_time, *self._steady, _UNKNOWN, positions)
        total, children, peak, mapped = self._tree.read(thorough=thorough)
        now = time.monotonic() + self._clock_offset
        self._note_pace(now, total, peak)
        causes = _UNKNOWN
        if self._threads:
            in_children = children - self._last_children
            own = peak - self._last_total - in_children, peak - total
            causes = self._threads.note(
                *own, in_children, now, overlapping=overlapping, last=thorough
            )
        self._last_time, self._last_total, self._last_children = now, total, children
        self._steady = total / MIB, children / MIB, total / MIB, mapped / MIB
        return Look(
            began, now, total / MIB, children / MIB, peak / MIB, mapped / MIB, causes, positions
        )

    def _note_pace(self, now: float, total: int, peak: int) -> None:
        if peak > self._last_total + MIB:
            self._last_rise = now
        rise = total - (self._last_total or total)
        pace = rise / max(now - self._last_time, _SHORTEST_GAP)
        pace *= 1 if self._pace else _FIRST_RISE_FACTOR
        self._pace = max(pace, self._pace * _PACE_DECAY)
        if self._pace * self._interval <= _TOLERANCE:
            self._pace = 0.0


def ask_for_prompt_wakeups() -> None:
    """Have this thread run soon after it wakes, even when every core is busy.

    From Linux 6.12, a thread that asks for short time slices goes first. It needs no privilege and
    gains no CPU time. Older kernels favour a thread that has slept anyway, and ignore this.
    """
    number = _SCHED_SETATTR.get(os.uname().machine)
    if sys.platform == "linux" and number:
        with contextlib.suppress(ImportError, OSError):
            import ctypes

            policy, nice = os.sched_getscheduler(0), os.nice(0)
            attributes = struct.pack("IIQiIQQQ", 48, policy, 0, nice, 0, _SHORTEST_SLICE_NS, 0, 0)
            ctypes.CDLL(None).syscall(number, 0, attributes, 0)
