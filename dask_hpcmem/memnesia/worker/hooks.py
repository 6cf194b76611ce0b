"""What runs inside a worker: it tells the probe of task edges, and asks it for batches."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import Any, ClassVar

from dask.typing import Key
from dask.utils import key_split
from distributed import Worker
from distributed.core import Status

from dask_hpcmem._dask import exit_code
from dask_hpcmem._dask import worker as internals
from dask_hpcmem._dask.tasks import TaskCall, held_size
from dask_hpcmem.diagnosis.sizing import MEMORY_ERROR, error_type, refused_mib
from dask_hpcmem.memnesia.folders import make_run_folder, run_folder
from dask_hpcmem.memnesia.protocol import (
    CLOSELY_OP,
    FLUSH_OP,
    JOURNAL_OP,
    WORKER_TOPIC,
    Batch,
    Exited,
    Hello,
    Problem,
    Report,
    RunOptions,
    as_event,
)
from dask_hpcmem.memnesia.worker.calls import Calls, arguments_of
from dask_hpcmem.memnesia.worker.cpu import CpuMeter
from dask_hpcmem.memnesia.worker.footprint import footprint
from dask_hpcmem.memnesia.worker.holdings import Imports, holdings_of
from dask_hpcmem.memnesia.worker.identity import probe_settings
from dask_hpcmem.probe import has_procfs
from dask_hpcmem.probe.client import ProbeClient
from dask_hpcmem.probe.frames import FORMAT, Holdings
from dask_hpcmem.probe.journal import frames_after
from dask_hpcmem.probe.messages import (
    LONGEST_KEY,
    LONGEST_NAME,
    Activity,
    Estimate,
    Holding,
    Raised,
    Request,
    Result,
    SetState,
    Start,
)
from dask_hpcmem.units import MIB

logger = logging.getLogger(__name__)

_SAMPLES_PER_BATCH = 32
_NOTABLE_GROWTH = 32 * 2**10
_NOTABLE_RESULT = 2**10
_NOTABLE_HOLDINGS, _NOTABLE_SHARE_OF_HOLDINGS = 4 * MIB, 0.02
_NANNY_TIMEOUT = 2.0
_STILL_RUNNING = ("executing", "long-running", "cancelled", "resumed")


# The function, its arguments, its input's MiB and its file, as they end an `Activity`.
_Call = tuple[str | None, str | None, float | None, str | None]
_UNDESCRIBED: _Call = None, None, None, None


class _Recording:
    """This process's part in a run. With ``processes=False`` several workers share it."""

    by_run: ClassVar[dict[str, _Recording]] = {}
    lock = threading.Lock()

    def __init__(self, worker: Worker, options: RunOptions) -> None:
        self.options = options
        self.settings = probe_settings(worker, options)
        self.members: list[WorkerHooks] = []
        self.messenger = worker
        self.probe = ProbeClient(
            self.settings, self._answered, self._complain, reset_peak=options["reset_peak"]
        )
        self.cpu, self.imports = CpuMeter(), Imports()
        self._opening = threading.Lock()
        self._opened = False

    def open(self) -> None:
        with self._opening:
            if not self._opened:
                self._opened = True
                with contextlib.suppress(OSError):  # the probe says so when it cannot write
                    make_run_folder(self.options)
                self.probe.open()

    def _answered(self, ticket: int, frame: bytes) -> None:
        self._send(Batch(self.settings["header"]["id"], ticket, frame))

    def _complain(self, what: str) -> None:
        text = f"The memory probe of worker {self.settings['header']['worker']} {what}"
        self._send(Problem("probe", text))

    def _send(self, report: Report) -> None:
        with contextlib.suppress(RuntimeError):  # the worker's loop has closed
            self.messenger.log_event(WORKER_TOPIC, as_event(report))


class WorkerHooks:
    """One worker's hooks, from `start` to `stop`."""

    def __init__(self, worker: Worker, options: RunOptions) -> None:
        if options["format"] != FORMAT:
            raise ImportError(f"dask-hpcmem here records format {FORMAT}, not {options['format']}")
        self.name = str(worker.name)[:LONGEST_NAME]
        self._worker = worker
        self._reported: set[str] = set()
        self._undo: list[internals.Undo] = []
        self._threads_hooked = False
        self._under_way: dict[Key, Start] = {}
        self._ended_by_transition: set[Key] = set()
        self._grown: dict[Key, int] = {}
        self._calls = Calls()
        self._described: dict[Key, tuple[str, _Call]] = {}  # each after its prefix
        self._estimates: tuple[int, int] | None = None
        self._holdings: Holdings | None = None
        self._held_size = 0
        self._thread = threading.get_native_id()
        self._last_batch, self._period = time.monotonic(), 0.5
        with _Recording.lock:
            recording = _Recording.by_run.get(options["run"]) or _Recording(worker, options)
            _Recording.by_run[options["run"]] = self._recording = recording
            recording.members.append(self)
        self._probe = recording.probe

    async def start(self) -> None:
        """Greet the scheduler, start the probe, and hook into the worker."""
        worker, settings = self._worker, self._recording.settings
        # Never removed: a message that has no handler closes the worker.
        internals.add_handler(worker, FLUSH_OP, self.request_batch, stream=True)
        internals.add_handler(worker, CLOSELY_OP, self._probe.watch_closely, stream=True)
        internals.add_handler(worker, JOURNAL_OP, self._read_journal, stream=False)
        hello = Hello(settings["header"], self.name, settings["journal"] or "")
        worker.log_event(WORKER_TOPIC, as_event(hello))
        await asyncio.to_thread(self._recording.open)
        if self not in self._recording.members:  # stopped meanwhile
            return
        if not has_procfs() or (
            self._recording.options["reset_peak"] and not self._probe.resets_peak
        ):
            self.report(
                "coarse",
                f"Worker {self.name} has no use of the kernel's high-water mark (no /proc, or it "
                "is restricted). Task peaks rest on samples, so a brief spike can be missed, and "
                "pages that child processes share may count twice.",
            )
        self._note_holdings()
        self._hook_into_dask()
        self._undo.append(asyncio.create_task(self._send_batches()).cancel)
        report = Exited.__name__, settings["header"]["id"]
        await self._tell_nanny(exit_code.ask_nanny_to_report, WORKER_TOPIC, report)

    async def stop(self) -> None:
        """Unhook. The last worker of a process takes the probe with it."""
        while self._undo:
            self._undo.pop()()
        if self._worker.status in (Status.running, Status.paused):
            await self._tell_nanny(exit_code.release_nanny)
        recording = self._recording
        with _Recording.lock:
            recording.members.remove(self)
            if recording.members:
                recording.messenger = recording.members[0]._worker
                for key in list(self._under_way):
                    self._task_stopped(key)
                return
            del _Recording.by_run[recording.options["run"]]
        self._note_estimates()
        try:
            await asyncio.to_thread(self._probe.close)
        except RuntimeError:  # Python is exiting, and starts no more threads
            self._probe.close()

    async def _tell_nanny(self, request: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        """Without the nanny's help a death may stay unexplained, and nothing else is lost."""
        if self._worker.nanny:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(request(self._worker, *arguments), _NANNY_TIMEOUT)

    def report(self, kind: str, text: str) -> None:
        """Tell the scheduler of a problem, once for each kind."""
        if kind not in self._reported:
            self._reported.add(kind)
            logger.debug(text, exc_info=True)
            self._worker.log_event(WORKER_TOPIC, as_event(Problem(kind, text)))

    def _hook_into_dask(self) -> None:
        worker = self._worker
        try:
            hooks = self._task_started, self._task_stopped
            self._undo.append(internals.hook_task_threads(worker, *hooks))
            self._threads_hooked = True
            self._undo.append(internals.hook_transfers(worker, self._transfer))
            for key in internals.running_keys(worker):
                self._ended_by_transition.add(key)
                self._task_started(key, late=True)
        except (AttributeError, KeyError, TypeError) as error:
            self.report(
                "internals",
                f"This release of Dask has moved something that memnesia uses ({error!r}). "
                "Recording goes on, with looser task edges. Upgrade dask-hpcmem.",
            )

    # The next four run for every task, with cold caches, where each further call costs about
    # 2 microseconds. So they guard themselves.

    def transition(self, /, key: Key, start: str, finish: str, **kwargs: Any) -> None:
        """Dask's own hook: later than a thread's, but it sees every kind of task."""
        try:
            if finish == "executing":
                self._describe(key)
                if self._recording.imports.has_news:  # as when the task was unpickled
                    self._note_holdings()
                if not (self._threads_hooked and internals.runs_in_thread(self._worker, key)):
                    self._ended_by_transition.add(key)
                    self._task_started(key)
            elif start in _STILL_RUNNING and finish not in _STILL_RUNNING:
                if key in self._ended_by_transition:
                    self._ended_by_transition.discard(key)
                    self._task_stopped(key)
                _, call = self._described.pop(key, ("", _UNDESCRIBED))
                grown = self._grown.pop(key, 0)
                size = internals.estimated_size(self._worker, key)
                if finish == "memory" and (grown or size > _NOTABLE_RESULT):
                    self._note_result(key, size, grown, is_users=bool(call[0]))
                elif finish == "error":
                    self._note_error(key)
            if start == "memory" or finish == "memory":
                change = abs(held_size(self._worker) - self._held_size)
                if change > max(_NOTABLE_HOLDINGS, _NOTABLE_SHARE_OF_HOLDINGS * self._held_size):
                    self._note_holdings()
        except Exception as error:
            self._hook_failed(error)

    def _describe(self, key: Key) -> None:
        """Before it runs, since nothing can be asked of a task that holds the GIL until it dies."""
        try:
            call = TaskCall(self._worker, key)
            input_mib = round(call.input_size() / MIB, 2)
            function, file = self._calls.function(call)
            self._described[key] = call.prefix, (function, arguments_of(call), input_mib, file)
        except Exception as error:
            self._hook_failed(error)

    def _task_started(self, key: Key, late: bool = False) -> None:
        try:
            if key not in self._under_way:
                prefix, call = self._described.get(key) or (key_split(key), _UNDESCRIBED)
                thread = threading.get_native_id()
                ident = None if thread == self._thread else threading.get_ident()
                name, prefix = str(key)[:LONGEST_KEY], prefix[:LONGEST_NAME]
                activity = Activity(
                    name, prefix, self.name, late, False, None, thread, ident, *call
                )
                self._under_way[key] = self._probe.start(activity)
        except Exception as error:
            self._hook_failed(error)

    def _task_stopped(self, key: Key) -> None:
        try:
            start = self._under_way.pop(key, None)
            if start and not (start.activity.ident and self._probe.let_pass(start)):
                grown = self._probe.stop(start.token).rss - start.edge.rss
                if grown > _NOTABLE_GROWTH:
                    self._grown[key] = grown
        except Exception as error:
            self._hook_failed(error)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """An exception from a hook would fail a task or close the worker."""
        try:
            yield
        except Exception as error:
            self._hook_failed(error)

    def _hook_failed(self, error: Exception) -> None:
        self.report("hook", f"Some memory figures of worker {self.name} are lost: {error!r}.")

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
        start = None
        with self._guard():
            first = str(next(iter(keys), ""))[:LONGEST_KEY]
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            name = f"{direction} {first}{more}"
            start = self._probe.start(
                Activity(name, direction, self.name, minor=size < MIB, thread=self._thread)
            )
        try:
            yield
        finally:
            if start:
                with self._guard():
                    self._probe.stop(start.token)

    async def _read_journal(self, name: str, after: float) -> bytes | None:
        path = run_folder(self._recording.options) / os.path.basename(name)
        try:
            return await asyncio.to_thread(lambda: frames_after(str(path), after).encode())
        except OSError:
            return None

    async def _send_batches(self) -> None:
        while True:
            await asyncio.sleep(self._period)
            if self._recording.messenger is self._worker:
                self.request_batch()

    def request_batch(self, ticket: int = 0) -> None:
        """Have the probe send what it holds; with a ticket, even if that is nothing."""
        self._note_estimates()
        self._note_holdings()
        with self._guard():
            self._period = internals.heartbeat_period(self._worker)
            workers = (member._worker for member in self._recording.members)
            if used := self._recording.cpu.read(workers, asked=bool(ticket)):
                self._probe.send(SetState({"cpu": used}))
        now = time.monotonic()
        # After a task has held the GIL for long, there is more to tell.
        periods, self._last_batch = max(round((now - self._last_batch) / self._period), 1), now
        self._probe.send(Request(ticket, _SAMPLES_PER_BATCH * periods), at_once=bool(ticket))

    def _note_holdings(self) -> None:
        with self._guard():
            self._held_size = held_size(self._worker)
            workers = (member._worker for member in self._recording.members)
            holdings = holdings_of(workers, self._recording.imports)
            if holdings != self._holdings:
                self._holdings = holdings
                self._probe.send(Holding(holdings))

    def _note_estimates(self) -> None:
        with self._guard():
            workers = [member._worker for member in self._recording.members] or [self._worker]
            managed, spilled = map(sum, zip(*map(internals.estimates, workers), strict=True))
            if (rounded := (managed >> 18, spilled >> 18)) != self._estimates:
                self._estimates = rounded
                self._probe.send(Estimate(self._probe.now(), managed, spilled))
