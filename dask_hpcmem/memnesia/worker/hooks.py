"""What runs inside a worker: it starts the probe and the task hooks, and asks for batches."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from distributed import Worker
from distributed.core import Status

from dask_hpcmem._dask import exit_code
from dask_hpcmem._dask import worker as internals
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
from dask_hpcmem.memnesia.worker.cpu import CpuMeter
from dask_hpcmem.memnesia.worker.holdings import HoldingsMeter
from dask_hpcmem.memnesia.worker.identity import probe_settings
from dask_hpcmem.memnesia.worker.task_hooks import TaskHooks
from dask_hpcmem.probe import has_procfs
from dask_hpcmem.probe.client import ProbeClient
from dask_hpcmem.probe.frames import FORMAT
from dask_hpcmem.probe.journal import frames_after
from dask_hpcmem.probe.messages import LONGEST_NAME, Request, SetState

logger = logging.getLogger(__name__)

_SAMPLES_PER_BATCH = 32
_NANNY_TIMEOUT = 2.0


class _Recording:
    """This process's part in a run. With ``processes=False`` several workers share it."""

    by_run: ClassVar[dict[str, _Recording]] = {}
    lock = threading.Lock()

    def __init__(self, worker: Worker, options: RunOptions) -> None:
        self.options = options
        self.settings = probe_settings(worker, options)
        self.workers: list[Worker] = []
        self.probe = ProbeClient(
            self.settings, self._answered, self._complain, reset_peak=options["reset_peak"]
        )
        self.cpu, self.holdings = CpuMeter(), HoldingsMeter(self.workers, self.probe)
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
            self.workers[0].log_event(WORKER_TOPIC, as_event(report))


class WorkerHooks:
    """One worker's hooks, from `start` to `stop`."""

    def __init__(self, worker: Worker, options: RunOptions) -> None:
        if options["format"] != FORMAT:
            raise ImportError(f"dask-hpcmem here records format {FORMAT}, not {options['format']}")
        self.name = str(worker.name)[:LONGEST_NAME]
        self._worker = worker
        self._reported: set[str] = set()
        self._undo: list[internals.Undo] = []
        self._last_batch, self._period = time.monotonic(), 0.5
        with _Recording.lock:
            recording = _Recording.by_run.get(options["run"]) or _Recording(worker, options)
            _Recording.by_run[options["run"]] = self._recording = recording
            recording.workers.append(worker)
        self._probe, self._stopped = recording.probe, False
        self.tasks = TaskHooks(
            worker, self.name, self._probe, recording.holdings, self._hook_failed
        )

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
        if self._stopped:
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
        self._note_figures(asked=False)
        self._hook_into_dask()
        self._undo.append(asyncio.create_task(self._send_batches()).cancel)
        report = Exited.__name__, settings["header"]["id"]
        await self._tell_nanny(exit_code.ask_nanny_to_report, WORKER_TOPIC, report)

    async def stop(self) -> None:
        """Unhook. The last worker of a process takes the probe with it."""
        self._stopped = True
        while self._undo:
            self._undo.pop()()
        if self._worker.status in (Status.running, Status.paused):
            await self._tell_nanny(exit_code.release_nanny)
        recording = self._recording
        with _Recording.lock:
            if len(recording.workers) > 1:
                recording.workers.remove(self._worker)
                self.tasks.stop_all()
                return
            del _Recording.by_run[recording.options["run"]]
        self._note_figures(asked=False)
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
        try:
            self._undo.extend(self.tasks.hook_into_dask())
        except (AttributeError, KeyError, TypeError) as error:
            self.report(
                "internals",
                f"This release of Dask has moved something that memnesia uses ({error!r}). "
                "Recording goes on, with looser task edges. Upgrade dask-hpcmem.",
            )

    def _hook_failed(self, error: Exception) -> None:
        self.report("hook", f"Some memory figures of worker {self.name} are lost: {error!r}.")

    async def _read_journal(self, name: str, after: float) -> bytes | None:
        path = run_folder(self._recording.options) / os.path.basename(name)
        try:
            return await asyncio.to_thread(lambda: frames_after(str(path), after).encode())
        except OSError:
            return None

    async def _send_batches(self) -> None:
        while True:
            await asyncio.sleep(self._period)
            if self._recording.workers[0] is self._worker:
                self.request_batch()

    def request_batch(self, ticket: int = 0) -> None:
        """Have the probe send what it holds; with a ticket, even if that is nothing."""
        self._note_figures(asked=bool(ticket))
        now = time.monotonic()
        # After a task has held the GIL for long, there is more to tell.
        periods, self._last_batch = max(round((now - self._last_batch) / self._period), 1), now
        self._probe.send(Request(ticket, _SAMPLES_PER_BATCH * periods), at_once=bool(ticket))

    def _note_figures(self, *, asked: bool) -> None:
        """An exception from here would close the worker."""
        recording = self._recording
        try:
            self._period = internals.heartbeat_period(self._worker)
            recording.holdings.note_estimates()
            recording.holdings.note()
            if used := recording.cpu.read(recording.workers, asked=asked):
                self._probe.send(SetState({"cpu": used}))
        except Exception as error:
            self._hook_failed(error)
