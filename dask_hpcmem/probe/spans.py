"""The activities that are under way in a process, and each one's part of its memory."""

from __future__ import annotations

import mmap
from collections.abc import Collection
from functools import lru_cache

from dask_hpcmem.probe.frames import Line, Running, Task, item_key
from dask_hpcmem.probe.lines import Corrections, LineTally
from dask_hpcmem.probe.messages import NO_ITEM, Activity
from dask_hpcmem.probe.stacks import source_of
from dask_hpcmem.probe.threads import OTHERS, Causes
from dask_hpcmem.units import MIB

_HEAVY_MIB = 16  # a lighter task's arguments are not kept

# Freeing memory causes no fault, so a fall is shared by likelihood. Most of what is freed was
# taken just before, or is let go as its task ends.
_RECENT_HALF_LIFE = 0.1
_WEIGHT_OF_OLD, _MOST_OLD_MIB = 0.05, 200
_ENDING_SECONDS, _WEIGHT_OF_ENDING = 0.03, 30
_WEIGHT_OF_IDLE = 0.001

_source_of = lru_cache(maxsize=1000)(source_of)


class Account:
    """Memory that somebody has taken and not given back, in MiB."""

    def __init__(self) -> None:
        self.held = 0.0
        self.last_rise = 0.0
        self._recent = 0.0  # as of the last rise

    def move(self, mib: float, since: float, time: float) -> None:
        """Note a change between two times."""
        self.held = max(self.held + mib, 0.0)
        if mib > 0:
            self._recent, self.last_rise = self._recent_at(time), time
        self._recent = max(self._recent + mib, 0.0)

    def readiness_to_free(self, time: float, causes: Causes) -> float:
        """A weight for its share of a fall."""
        return self._recent_at(time) + _WEIGHT_OF_OLD * min(self.held, _MOST_OLD_MIB)

    def _recent_at(self, time: float) -> float:
        return float(self._recent * 0.5 ** (max(time - self.last_rise, 0) / _RECENT_HALF_LIFE))


class Span(Account):
    """An activity that is under way; of a chunk, the item that it is at."""

    def __init__(
        self, activity: Activity, start: float, level: float, corrections: Corrections
    ) -> None:
        super().__init__()
        self.activity = activity
        self.start, self.stop = start, float("inf")
        self.level = self.peak = level  # of the whole process
        self.item = NO_ITEM
        self.looks = 0
        self.was_read = True  # or else its level is from the looks around its start
        self.exact = False  # the kernel's mark gave its peak
        self.shared = False
        self.mixed = activity.late  # it overlapped with something of another prefix
        self.even_share = 0.0  # of the change in RSS
        self.in_children = 0.0
        self.tally = LineTally(activity.function, corrections)
        self._most_held = self._freed = 0.0

    @property
    def key(self) -> str:
        """Of its task, or of its item."""
        return self.activity.key if self.item == NO_ITEM else item_key(self.item)

    def meet(self, other: Span) -> None:
        """Note that the two overlap."""
        if self.activity.minor or not other.activity.minor:
            self.shared = True
            self.mixed |= self.activity.prefix != other.activity.prefix

    def move(self, mib: float, since: float, time: float) -> None:
        """Note a change between two times."""
        super().move(mib, since, time)
        self._freed -= min(mib, 0.0)
        self._most_held = max(self._most_held, self.held + self.in_children)
        self.tally.move(mib, since, time)

    def readiness_to_free(self, time: float, causes: Causes) -> float:
        """A weight for its share of a fall."""
        weight = super().readiness_to_free(time, causes)
        if self.stop - time < _ENDING_SECONDS:
            return weight * _WEIGHT_OF_ENDING
        return weight if self.activity.thread in causes.ran else weight * _WEIGHT_OF_IDLE

    def kept(self, faults: int, freed_at_end: float) -> float:
        """What it has kept of its own, given the ``faults`` of its thread since its start.

        ``freed_at_end`` is what the whole process gave back in the last stretch of the span.
        """
        touched = mib_of_faults(faults)
        if self.held > 4 * touched:  # in huge pages, or not its own
            return min(self.held, 2.0 * faults)
        # Temporaries go as their function returns, and brief ones are not seen to come.
        has_freed = self._freed >= touched / 10 or touched / 2 < freed_at_end < 3 * touched
        kept_all = not has_freed and self._most_held > touched / 10
        return touched if kept_all else min(self.held, touched)

    @property
    def growth(self) -> float:
        """Measured if it ran alone, and otherwise estimated."""
        return self._most_held if self.shared else self.peak - self.level

    def running(self, *, in_full: bool = False) -> Running:
        """Its row now. Only one ``in_full`` has its memory and its lines."""
        activity = self.activity
        lines = self._lines(running=True) if in_full else ()
        return Running(
            self.key,
            activity.prefix,
            activity.worker,
            round(self.start, 4),
            None if activity.late else round(self.level, 2),
            self.shared,
            self._function(lines),
            activity.arguments,
            activity.input_mib,
            round(self.held, 1) if in_full else None,
            lines,
        )

    def ended(self, time: float, level: float, *, measured: bool) -> Task:
        """Its row at its end, when the process is at ``level``."""
        activity, lines = self.activity, self._lines(running=False)
        retained = self.held + self.in_children if self.shared else level - self.level
        is_heavy = max(self.growth, activity.input_mib or 0) >= _HEAVY_MIB
        return Task(
            self.key,
            activity.prefix,
            activity.worker,
            round(self.start, 4),
            round(time, 4),
            round(self.peak, 2) if measured else None,
            round(self.growth, 2) if measured and not activity.late else None,
            None if activity.late else round(retained, 2),
            self.shared,
            self._function(lines),
            activity.arguments if is_heavy else None,
            activity.input_mib,
            None if activity.input_mib is None else 0.0,  # until a `Result` says otherwise
            lines,
        )

    def _lines(self, *, running: bool) -> tuple[Line, ...]:
        if self.activity.ident is None or self._most_held < _HEAVY_MIB / 2:
            return ()
        return tuple(
            line._replace(source=_source_of(line.file, line.line)) if line.file else line
            for line in self.tally.lines(running=running)
        )

    def _function(self, lines: tuple[Line, ...]) -> str | None:
        """Of the functions that were fused into one task, the one that took the memory."""
        given, seen = self.activity.function, lines[0].function if lines else None
        return seen if seen and (not given or seen in given.split(", ")) else given


def passed(activity: Activity, start: float, stop: float, level: float, shared: bool) -> Task:
    """The row of a task that was too quick to be measured, and so needed no `Span`."""
    return Task(
        activity.key,
        activity.prefix,
        activity.worker,
        round(start, 4),
        round(stop, 4),
        round(level, 2),
        0.0,
        0.0,
        shared,
        activity.function,
        None,
        activity.input_mib,
        None if activity.input_mib is None else 0.0,
    )


def mib_of_faults(faults: int) -> float:
    """The least memory that so many page faults bring."""
    return faults * mmap.PAGESIZE / MIB


def share_rise(
    mib: float, spans: Collection[Span], causes: Causes, rest: Account
) -> dict[Account, float]:
    """Who took the memory. ``rest`` stands for all that is no activity."""
    major = [span for span in spans if not span.activity.minor]
    if not causes.rises:
        return dict.fromkeys(major, mib / len(major)) if major else {rest: mib}
    parts: dict[Account, float] = {}
    for thread, share in causes.rises.items():
        owners: list[Account] = [span for span in spans if span.activity.thread == thread]
        # Threads that are not ours may be a library's, at work for a task. Only one is sure.
        owners = owners or ([major[0]] if thread == OTHERS and len(major) == 1 else [rest])
        for owner in owners:
            parts[owner] = parts.get(owner, 0.0) + mib * share / len(owners)
    return parts


def share_fall(
    mib: float, accounts: Collection[Account], causes: Causes, time: float
) -> dict[Account, float]:
    """Who freed the memory. A block is freed whole, so the likeliest gives up all that it can."""

    def likelihood(account: Account) -> float:
        return account.readiness_to_free(time, causes) * min(account.held / mib, 1.0) ** 2

    parts = {}
    for account in sorted(accounts, key=likelihood, reverse=True):
        if (part := min(account.held, mib)) > 0:
            parts[account] = part
            mib -= part
    return parts
