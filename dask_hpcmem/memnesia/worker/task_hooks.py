"""Tells a worker's probe of each task and transfer: what it is, its edges, and what came of it.

This runs for every task, with cold caches, where each further Python call costs about 3
microseconds. So the usual path has few calls, and guards itself: an exception from a hook would
fail a task or close the worker.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from threading import get_ident, get_native_id
from typing import Any

from dask.typing import Key
from dask.utils import key_split
from distributed import Worker

from dask_hpcmem._dask import worker as internals
from dask_hpcmem._dask.tasks import TaskCall
from dask_hpcmem.diagnosis.sizing import MEMORY_ERROR, error_type, refused_mib
from dask_hpcmem.memnesia.worker.calls import UNDESCRIBED, Calls, Description
from dask_hpcmem.memnesia.worker.footprint import footprint
from dask_hpcmem.memnesia.worker.holdings import HoldingsMeter
from dask_hpcmem.probe.client import QUICK, ProbeClient, Started
from dask_hpcmem.probe.messages import LONGEST_KEY, LONGEST_NAME, Activity, Raised, Result
from dask_hpcmem.units import MIB

_NOTABLE_GROWTH = 32 * 2**10
_NOTABLE_RESULT = 2**10
_STILL_RUNNING = frozenset(("executing", "long-running", "cancelled", "resumed"))

# Reading memory costs as much as a quick task. So once a streak of a prefix's calls have been quick
# and taken next to nothing, only one in as many is read, until one is not.
_STREAK = 32
_QUICK_FAULTS = 4
_QUICK_WITH_WAITS = 0.02  # seconds, as for the GIL
_MOST_STREAKS = 1000


class TaskHooks:
    """Those of one worker, whose ``name`` they record. ``on_error`` takes what they catch."""

    def __init__(
        self,
        worker: Worker,
        name: str,
        probe: ProbeClient,
        holdings: HoldingsMeter,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._worker, self._name, self._probe = worker, name, probe
        self._holdings, self._on_error = holdings, on_error
        self._calls = Calls()
        self._threads_hooked = False
        self._described: dict[Key, Description] = {}
        self._under_way: dict[Key, tuple[str, Started]] = {}  # each after its prefix
        self._streaks: dict[str, int] = {}
        self._grown: dict[Key, int] = {}

    def hook_into_dask(self) -> Iterator[internals.Undo]:
        """Yields what undoes each step. Without these steps, `transition` gives all the edges."""
        yield internals.hook_task_threads(self._worker, self._started, self._stopped)
        self._threads_hooked = True
        yield internals.hook_transfers(self._worker, self._transfer)
        for key in internals.running_keys(self._worker):
            self._started(key, in_thread=False, late=True)

    def stop_all(self) -> None:
        """End what is under way, as the worker leaves a probe that goes on."""
        for key in list(self._under_way):
            self._stopped(key)

    def transition(self, /, key: Key, start: str, finish: str, **kwargs: Any) -> None:
        """Dask's own hook: further from a task's edges than its thread's, but it sees them all."""
        try:
            if finish == "executing":
                # Now, since nothing can be asked of a task that holds the GIL until it dies.
                call = TaskCall(self._worker, key)
                self._described[key] = self._calls.describe(call)
                self._holdings.note_if_changed()
                if not (self._threads_hooked and call.runs_in_thread):
                    self._started(key, in_thread=False)
            elif start in _STILL_RUNNING and finish not in _STILL_RUNNING:
                if key in self._under_way:
                    self._stopped(key)
                _, function, *_ = self._described.pop(key, UNDESCRIBED)
                grown = self._grown.pop(key, 0)
                size = internals.estimated_size(self._worker, key)
                if finish == "memory" and (grown or size > _NOTABLE_RESULT):
                    self._note_result(key, size, grown, is_users=bool(function))
                    self._holdings.note_if_changed()
                elif finish == "error":
                    self._note_error(key)
            elif start == "memory" or finish == "memory":
                self._holdings.note_if_changed()
        except Exception as error:
            self._on_error(error)

    def _started(self, key: Key, in_thread: bool = True, late: bool = False) -> None:
        try:
            if key not in self._under_way:
                prefix, function, arguments, input_mib, file = self._described.get(key, UNDESCRIBED)
                name, prefix = str(key)[:LONGEST_KEY], (prefix or key_split(key))[:LONGEST_NAME]
                thread, ident = get_native_id(), get_ident() if in_thread else None
                call = function, arguments, input_mib, file
                task = Activity(name, prefix, self._name, late, False, None, thread, ident, *call)
                streak = self._streaks.get(prefix, 0) if (input_mib or 0) < 1 else 0
                quick = streak > _STREAK and streak % _STREAK > 0
                self._under_way[key] = prefix, self._probe.start(task, quick=quick)
        except Exception as error:
            self._on_error(error)

    def _stopped(self, key: Key) -> None:
        try:
            if key in self._under_way:
                prefix, started = self._under_way.pop(key)
                if self._probe.let_pass(started) or self._measure(key, started):
                    self._streaks[prefix] = self._streaks.get(prefix, 0) + 1
                else:
                    self._streaks.pop(prefix, None)
        except Exception as error:
            self._on_error(error)

    def _measure(self, key: Key, started: Started) -> bool:
        """Stop a task and note how much it has grown, at the most. Says whether it was quick."""
        token, began, cpu, first = started
        last = self._probe.stop(token)
        is_quick = last.cpu < cpu + QUICK and last.time < began + _QUICK_WITH_WAITS
        if first is None:
            grown = 0 if is_quick else last.rss
        else:
            grown = last.rss - first.rss
            # One fault can bring a huge page, and a library's threads have faults of their own.
            is_quick &= last.faults - first.faults <= _QUICK_FAULTS and grown < MIB
        if grown > _NOTABLE_GROWTH:
            self._grown[key] = grown
        if len(self._streaks) > _MOST_STREAKS:
            self._streaks.clear()
        return is_quick

    def _note_error(self, key: Key) -> None:
        name, message = internals.error_name(self._worker, key), ""
        if name == "OSError" or error_type(name) == MEMORY_ERROR:
            with contextlib.suppress(Exception):
                message = internals.error_message(self._worker, key)
        kind = error_type(f"{name}: {message}")[:LONGEST_NAME]
        refused = refused_mib(message) if kind == MEMORY_ERROR else None
        prefix = key_split(key)[:LONGEST_NAME]
        self._probe.send(Raised(str(key)[:LONGEST_KEY], prefix, kind, refused))

    def _note_result(self, key: Key, size: int, grown: int, *, is_users: bool) -> None:
        borrowed = 0.0
        with contextlib.suppress(Exception):  # a user's __sizeof__ may do anything
            if grown > size + _NOTABLE_GROWTH:
                size = max(size, footprint(internals.result_in_memory(self._worker, key)))
            if is_users and size > _NOTABLE_GROWTH:
                result = internals.result_in_memory(self._worker, key)
                borrowed = self._calls.borrowed(TaskCall(self._worker, key), result)
        if size > _NOTABLE_RESULT:
            self._probe.send(Result(str(key)[:LONGEST_KEY], size, borrowed))

    @contextlib.contextmanager
    def _transfer(self, direction: str, keys: Collection[Key], size: int) -> Iterator[None]:
        token = None
        try:
            first = str(next(iter(keys), ""))[:LONGEST_KEY]
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            name, thread = f"{direction} {first}{more}", get_native_id()
            transfer = Activity(name, direction, self._name, minor=size < MIB, thread=thread)
            token, *_ = self._probe.start(transfer)
        except Exception as error:
            self._on_error(error)
        try:
            yield
        finally:
            try:
                if token is not None:
                    self._probe.stop(token)
            except Exception as error:
                self._on_error(error)
