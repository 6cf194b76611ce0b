"""Finds the task prefixes that keep memory call after call in one process.

What a call keeps is measured if no other kind of task runs beside it. Otherwise it is an estimate,
and too rough to show a trend. The trend is then sought in the memory that nothing accounts for,
and the estimates only say whose it is.
"""

from __future__ import annotations

import mmap
import os
from collections import OrderedDict
from itertools import count, pairwise
from operator import attrgetter
from typing import NamedTuple

_WINDOWS = 4
_MOST_POINTS = 64
_MOST_PREFIXES = 1000
_MOST_AWAITED_RESULTS = 1024

# The allocator spends more on a result than the result's own size.
_RESULT_ALLOWANCE = 1.15
# Estimates have read as little as a fifth of a leak of NumPy's arrays.
_LEAST_SHARE_ESTIMATED = 1 / 8

# Below these, what is kept cannot be told from the worker's own bookkeeping.
_LEAST_MIB = 8
_LEAST_MIB_ESTIMATED = 64  # nor from the heaps of its threads warming up
_LEAST_MIB_PER_CALL = 1 / 16
_MIB_AT_ANY_RATE = 128
# The kernel counts pages for each CPU, so RSS errs by about the square of their number.
_CPUS = os.cpu_count() or 1


class Call(NamedTuple):
    """A finished call, with its process as it was then. Sizes are in MiB."""

    key: str
    prefix: str
    kept: float
    rss: float
    overlapped: bool = False  # with any task
    mixed: bool = False  # with a task of another prefix
    accounted: float = 0.0  # the part of `rss` that Dask and the running tasks hold
    is_users: bool = False  # it ran the user's own code
    touched: float = 0.0  # the new pages of its thread


class _Point(NamedTuple):
    kept: float  # by all the calls so far, their results aside
    calls: int
    rss: float
    unaccounted: float
    serial: int  # of the call, among those of all prefixes


class _Trend(NamedTuple):
    rate: float  # for each call
    start: int  # a serial
    stop: int
    rise: float  # of the process, between the two


class _Prefix:
    """What a prefix has kept, after evenly spaced calls."""

    def __init__(self) -> None:
        self.calls = 0
        self.kept = self.last_touched = 0.0
        self._mixed_calls = 0
        self._overlapped = self._is_users = False
        self._points: list[_Point] = []
        self._stride = 1
        self._latest = 0.0, 0.0, 0

    @property
    def is_estimated(self) -> bool:
        return self._mixed_calls > self.calls / 4

    @property
    def suspicion(self) -> tuple[bool, bool, float]:
        """A measurement counts before an estimate, and the user's code leaks before Dask's."""
        return not self.is_estimated, self._is_users, self.kept

    def count(self, call: Call, serial: int) -> None:
        # A call becomes a point only at the next, by when its result has been allowed for.
        if self.calls >= self._stride * (len(self._points) + 1):
            self._points.append(_Point(self.kept, self.calls, *self._latest))
            if len(self._points) > _MOST_POINTS:
                self._points = self._points[1::2]
                self._stride *= 2
        self.calls += 1
        self.kept += call.kept
        self.last_touched = call.touched
        self._mixed_calls += call.mixed
        self._overlapped |= call.overlapped
        self._is_users |= call.is_users
        self._latest = call.rss, call.rss - call.accounted, serial

    def may_explain(self, trend: _Trend) -> bool:
        """Whether its calls during a trend kept enough for that to be their doing."""
        calls = self._stride * sum(trend.start < each.serial <= trend.stop for each in self._points)
        return self.kept / self.calls * calls >= _LEAST_SHARE_ESTIMATED * trend.rise

    def trend(self) -> _Trend | None:
        """What it keeps per call, if every part of the history shows it."""
        points, estimated = self._points, self.is_estimated
        # Overlapping calls see each other's temporaries; the low of several points does not.
        if len(points) // _WINDOWS < (4 if self._overlapped else 1) or self.calls < 6:
            return None
        edges = [len(points) * part // _WINDOWS for part in range(_WINDOWS + 1)]
        windows = [points[start:stop] for start, stop in pairwise(edges)]
        kept = attrgetter("unaccounted" if estimated else "kept")
        lows = [min(window, key=kept) for window in windows]
        slowest, rate, fastest = sorted(
            (kept(b) - kept(a)) / (b.calls - a.calls) for a, b in pairwise(lows)
        )
        least = _MIB_AT_ANY_RATE if rate < _LEAST_MIB_PER_CALL else _LEAST_MIB
        total = rate * self.calls
        if slowest < rate / 3 or total < max(least, _CPUS**2 * mmap.PAGESIZE / 2**20):
            return None
        level = attrgetter("unaccounted" if estimated else "rss")
        first, last = min(windows[0], key=level), min(windows[-1], key=level)
        trend = _Trend(rate, first.serial, last.serial, rise=level(last) - level(first))
        if estimated:
            is_steady = fastest < 2.5 * rate  # unlike a buffer that fills in one go
            is_leak = is_steady and trend.rise >= _LEAST_MIB_ESTIMATED and self.may_explain(trend)
        else:
            is_leak = trend.rise >= rate / 2 * (last.calls - first.calls)
        return trend if is_leak else None


class LeakFinder:
    """Follows what each prefix keeps, in bounded memory. All figures are in MiB."""

    def __init__(self) -> None:
        self._prefixes: dict[str, _Prefix] = {}
        self._awaited: OrderedDict[str, _Prefix] = OrderedDict()
        self._changed: set[str] = set()
        self._trends: dict[str, tuple[_Trend, _Prefix]] = {}
        self._serials = count()

    def call(self, call: Call) -> None:
        """Count a call."""
        history = self._prefixes.pop(call.prefix, None) or _Prefix()
        self._prefixes[call.prefix] = history
        self._await_result(call.key, history)
        history.count(call, next(self._serials))
        self._changed.add(call.prefix)
        if len(self._prefixes) > _MOST_PREFIXES:
            del self._prefixes[next(iter(self._prefixes))]

    def repeat(self, key: str, prefix: str) -> None:
        """Count a quick call that was not measured. It keeps what the last measured one touched.

        RSS moves in steps that are too coarse for such a sample.
        """
        if history := self._prefixes.get(prefix):
            history.calls += 1
            history.kept += min(history.last_touched, _LEAST_MIB_PER_CALL)
            self._await_result(key, history)

    def result(self, key: str, size: float) -> None:
        """Allow for a call's result, which Dask holds."""
        if history := self._awaited.pop(key, None):
            history.kept -= size * _RESULT_ALLOWANCE

    def leaks(self) -> dict[str, tuple[float, int]]:
        """The flagged prefixes, each with the MiB that it keeps per call and its calls."""
        for prefix in self._changed & self._prefixes.keys():
            history = self._prefixes[prefix]
            if trend := history.trend():
                self._trends[prefix] = trend, history
            else:
                self._trends.pop(prefix, None)
        self._changed.clear()
        return {
            prefix: (round(trend.rate, 3), history.calls)
            for prefix, (trend, history) in self._trends.items()
            if not (history.is_estimated and self._has_likelier_cause(trend, history))
        }

    def _await_result(self, key: str, history: _Prefix) -> None:
        self._awaited[key] = history
        if len(self._awaited) > _MOST_AWAITED_RESULTS:
            self._awaited.popitem(last=False)

    def _has_likelier_cause(self, trend: _Trend, suspect: _Prefix) -> bool:
        others = (each for each in self._prefixes.values() if each.suspicion > suspect.suspicion)
        return any(other.may_explain(trend) for other in others)
