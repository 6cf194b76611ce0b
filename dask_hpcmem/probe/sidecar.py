"""The probe's main loop: sample a process, write its journal, and answer it with batches."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import select
import signal
import sys
import time
from collections import deque

from dask_hpcmem.probe import cgroup
from dask_hpcmem.probe.builder import FrameBuilder
from dask_hpcmem.probe.coarseness import Coarseness
from dask_hpcmem.probe.frames import Frame
from dask_hpcmem.probe.journal import RankJournal
from dask_hpcmem.probe.messages import (
    CLOSELY,
    FIRST_SLOT,
    PIPE_SIZE,
    STACKS_SENT,
    STACKS_WANTED,
    UNDER_WAY,
    Channels,
    Close,
    Enter,
    Estimate,
    Holding,
    Message,
    Pass,
    ProbeSettings,
    Raised,
    Request,
    Result,
    Resync,
    Seen,
    SetState,
    Start,
    Stop,
    unpack,
)
from dask_hpcmem.probe.sampler import Look, Sampler, ask_for_prompt_wakeups
from dask_hpcmem.probe.stack_timer import StackTimer
from dask_hpcmem.probe.threads import ThreadReader
from dask_hpcmem.probe.tree import ProcessTree
from dask_hpcmem.units import MIB

QUIET_JOURNAL_GAP = 60.0  # the longest time without a frame, so that silence means an end

_QUIET_BATCHES = 4  # requests with nothing to tell before an empty batch is sent
_MOST_BATCH_SAMPLES = 1000
_MOST_BATCH_TASKS = 5000
_SLOW_FIGURES_GAP = 1.0

# Looks are cheap, and the steps that write them down are not. A climb is written early, since the
# next thing to happen may be a kill.
_SHORTEST_STEP, _STEP, _LONGEST_STEP = 0.01, 0.1, 0.4
_URGENT_CLIMB_MIB = 4

# A batch system warns or ends a job by signalling all of its processes. The probe stays on.
_NOTED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def main() -> None:
    """Run as a process of its own, with its arguments on standard input."""
    signals: list[int] = []
    for name in _NOTED_SIGNALS:
        signal.signal(getattr(signal, name), lambda number, _: signals.append(number))
    settings, descriptors, py_spy = json.loads(sys.stdin.buffer.readline())
    ask_for_prompt_wakeups()
    with contextlib.suppress(ProcessLookupError):
        Probe(settings, Channels(*descriptors), signals, py_spy).run()


class Probe:
    """Never waits for the process that it watches, which may be holding its GIL or dying."""

    def __init__(
        self, settings: ProbeSettings, channels: Channels, signals: list[int], py_spy: str | None
    ) -> None:
        self._settings = settings
        self._channels = channels
        self._signals = signals
        header = settings["header"]
        self._tree = ProcessTree(header["pid"], without_probes=True)
        self._threads = ThreadReader(header["pid"])
        self._threads.follow(settings["main_thread"])
        self._sampler = Sampler(
            self._tree, settings["interval"], settings["clock_offset"], self._threads
        )
        job_share = header["job_mib"] and header["job_mib"] / header["job_workers"]
        limit_mib = header["limit_mib"] or job_share or float("inf")
        self._stacks = StackTimer(header["pid"], py_spy, limit_mib)
        self._coarseness = Coarseness(limit_mib)
        self._builder = FrameBuilder()
        self._looks: deque[Look] = deque()
        self._end: str | None = None
        self._received = mmap.mmap(-1, PIPE_SIZE)  # takes memory only as far as it is filled
        self._shared = memoryview(mmap.mmap(channels.shared, 0)).cast("q")
        self._positions = self._shared[FIRST_SLOT:]
        self._busy = False
        self._last_step = self._last_due_step = self._step_due = 0.0
        self._highest_written = 0.0  # since the last step that was due

        self._batch = Frame()
        self._request: Request | None = None
        self._quiet_requests = 0
        self._unsent = b""

        self._journal: RankJournal | None = None
        self._journalled = 0.0

        self._slow_figures_due = 0.0
        self._leaks: dict[str, tuple[float, int]] = {}
        self._cache = 0.0
        self._told_of_stacks = header["pid"] == os.getpid()  # a stand-in has said what it lacks
        self._cgroup = settings["cgroup"]
        self._oom_kills = cgroup.oom_kills(self._cgroup) if self._cgroup else 0

    def run(self) -> None:
        """Sample until the process says to stop, or ends."""
        for descriptor in self._channels[:3]:
            os.set_blocking(descriptor, False)
        self._open_journal()
        with self._tree, contextlib.closing(self._threads):
            self._step()
            while self._end is None:
                self._look_until_a_step_is_due()
                self._step()
        self._close_journal()
        if not (self._settings["keep_journal"] or self._builder.is_busy):
            with contextlib.suppress(OSError):
                os.unlink(self._settings["journal"] or "")
        if self._end == "closed":
            os.set_blocking(self._channels.answers, True)
            self._send()
            self._request = Request(0, _MOST_BATCH_SAMPLES)
            self._send()

    def _look_until_a_step_is_due(self) -> None:
        wakers = select.poll()
        wakers.register(self._channels.doorbell, select.POLLIN)
        if not self._busy:
            wakers.register(self._channels.messages, select.POLLIN)
        earliest = self._now() + _SHORTEST_STEP
        is_urgent, gap, idle_look_due = bool(self._unsent), self._sampler.gap, 0.0
        while not self._signals:
            if gap < 0.001:  # poll counts whole milliseconds
                time.sleep(gap)
            elif wakers.poll(round(gap * 1000)):
                return
            if not self._shared[UNDER_WAY] and time.monotonic() < idle_look_due:
                continue  # as between quick tasks, where we wake only in case a slow one has begun
            look = self._look(thorough=False)
            if look is None or look.time >= (earliest if is_urgent else self._next_step()):
                return
            urgent_level = self._highest_written + _URGENT_CLIMB_MIB * self._sampler.coarseness**2
            is_urgent = is_urgent or look.peak > urgent_level or bool(self._stacks.spied)
            gap = self._sampler.gap
            idle_look_due = time.monotonic() + self._sampler.gap_at(self._coarseness.idle)

    def _next_step(self) -> float:
        """Soon only while the journal may have to say what was running at a kill."""
        return self._step_due if self._builder.is_busy else self._last_due_step + _LONGEST_STEP

    def _look(self, *, thorough: bool) -> Look | None:
        under_way, positions = self._shared[UNDER_WAY], self._positions.tobytes()
        sampler = self._sampler
        try:
            look = sampler.look(thorough=thorough, overlapping=under_way > 1, positions=positions)
        except ProcessLookupError:
            self._end = "vanished"
            return None
        self._looks.append(look)
        if under_way > 1:
            self._coarseness.overlap = look.time
        self._set_coarseness(look.total)
        if under_way and self._stacks.is_due(look, self._shared[STACKS_SENT], sampler.coarseness):
            self._unsent += STACKS_WANTED
            self._send()
        return look

    def _set_coarseness(self, level: float) -> None:
        coarseness = self._coarseness
        coarseness.set_level(level, closely=bool(self._shared[CLOSELY]))
        # What has run since the last step is not known, so no expectation lapses until the next.
        self._sampler.coarseness = coarseness.at(self._last_step) if self._busy else coarseness.idle

    def _now(self) -> float:
        return time.monotonic() + self._settings["clock_offset"]

    def _step(self) -> None:
        """Merge the looks and the messages since the last step, and pass on the frame."""
        messages = self._receive()  # so that the look knows of a new thread, however late it is
        self._look(thorough=True)
        messages += self._receive()
        now, looks, builder = self._now(), self._looks, self._builder
        self._last_step = now
        if now >= self._step_due:
            self._last_due_step, self._highest_written = now, 0.0
        self._highest_written = max([self._highest_written, *(look.peak for look in looks)])
        level = looks[-1].total if looks else 0.0
        self._busy = False
        builder.expect(messages)
        for message in messages:
            if type(message) is Enter or type(message) is Start or type(message) is Stop:
                self._handle_edge(message)
            elif type(message) is Pass:
                builder.let_pass(message)
            else:
                self._handle(message)
        self._catch_up(now)
        self._busy |= builder.is_busy
        self._stacks.in_doubt = builder.is_in_doubt
        if builder.runs_users_code:
            self._coarseness.users_code = now
        self._set_coarseness(level)
        self._step_due = self._last_due_step + min(_STEP * self._sampler.coarseness, _LONGEST_STEP)
        if self._end or (self._request and self._request.ticket) or now >= self._slow_figures_due:
            self._note_slow_figures(now)
        if self._end and self._positions:
            builder.follow_items(now, level, self._positions.tobytes())
        if self._signals:
            builder.signal(now, signal.Signals(self._signals.pop(0)).name)
        if self._end:
            builder.frame.state["end"] = self._end
        self._publish(builder.take(now))

    def _receive(self) -> list[Message]:
        with contextlib.suppress(BlockingIOError):
            if not os.read(self._channels.doorbell, 4096):
                self._end = "vanished"
        try:
            size = os.readv(self._channels.messages, [self._received])
        except BlockingIOError:
            return []
        messages = list(unpack(self._received[:size]))
        for each in messages:
            if type(each) is Start:
                own_edge = None if each.activity.late else each.edge
                self._threads.follow(each.activity.thread, own_edge)
        return messages

    def _catch_up(self, until: float) -> None:
        """Pass on what the probe itself saw before a time."""
        looks, spied = self._looks, self._stacks.spied
        while looks and looks[0].time <= until:
            self._builder.look(look := looks.popleft())
            while spied and spied[0].time <= look.time:
                self._builder.spied(spied.popleft())

    def _handle_edge(self, message: Enter | Start | Stop) -> None:
        looks, builder = self._looks, self._builder
        self._catch_up(message.time)
        if looks:  # a child that has just ended was not the next task's
            builder.children = min(builder.children, looks[0].children)
            builder.causes = looks[0].causes
        self._busy = True  # more are likely to follow
        if isinstance(message, Stop):
            builder.stop(message)
            return
        if isinstance(message, Start):
            builder.start(message)
        else:
            builder.enter(message, looks[0] if looks else None)
        if message.activity.has_users_code:  # it may be over before this step is
            self._coarseness.users_code = message.time

    def _handle(self, message: Message) -> None:
        builder = self._builder
        match message:
            case Result():
                builder.result(message)
            case Seen():
                self._catch_up(message.time)
                builder.seen(message)
                if message.place.file:  # a library may call code that its task does not name
                    self._coarseness.users_code = self._now()
            case Holding(holdings):
                builder.moments.hold(holdings)
            case Estimate(when, managed, spilled):
                row = round(when, 4), round(managed / MIB, 2), round(spilled / MIB, 2)
                builder.frame.estimates.append(row)
            case Raised():
                builder.raised(message)
            case SetState(state):
                builder.frame.state.update(state)
            case Resync():
                builder.forget_activities()
            case Request():
                self._request = max(self._request or message, message)
            case Close():
                self._end = "closed"

    def _note_slow_figures(self, now: float) -> None:
        self._slow_figures_due = now + _SLOW_FIGURES_GAP
        state = self._builder.frame.state
        if (leaks := self._builder.leak_finder.leaks()) != self._leaks:
            state["leaks"] = self._leaks = leaks
        if self._stacks.error and not self._told_of_stacks:
            self._told_of_stacks, state["stack_error"] = True, self._stacks.error
        if self._cgroup:
            cache = (cgroup.cache_bytes(self._cgroup) or 0) / MIB
            if cache > self._cache * 1.05 + 1:
                state["cache_mib"] = self._cache = round(cache)
            if (kills := cgroup.oom_kills(self._cgroup)) > self._oom_kills:
                self._oom_kills = kills
                state["oom_kill"] = round(now, 4)

    def _publish(self, frame: Frame) -> None:
        if self._journal and (frame or frame.until - self._journalled >= QUIET_JOURNAL_GAP):
            self._journalled = frame.until
            try:
                self._journal.write(frame)
            except OSError as error:
                self._give_up_journal(error)
        batch = self._batch
        batch.extend(frame)
        if len(batch.samples) > 2 * _MOST_BATCH_SAMPLES or len(batch.tasks) > 2 * _MOST_BATCH_TASKS:
            batch.shrink(_MOST_BATCH_SAMPLES, _MOST_BATCH_TASKS)
        if self._request or self._unsent:
            self._send()

    def _send(self) -> None:
        if self._request and not self._unsent:
            (ticket, most_samples), self._request = self._request, None
            self._quiet_requests += 1
            if self._batch or ticket or self._quiet_requests >= _QUIET_BATCHES:
                self._quiet_requests = 0
                self._batch.shrink(min(most_samples, _MOST_BATCH_SAMPLES), _MOST_BATCH_TASKS)
                self._unsent = b"%d %b" % (ticket, self._batch.encode())
                self._batch = Frame(self._batch.until)
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            while self._unsent:
                self._unsent = self._unsent[os.write(self._channels.answers, self._unsent) :]

    def _open_journal(self) -> None:
        settings = self._settings
        if path := settings["journal"]:
            try:
                self._journal = RankJournal(path, settings["header"], settings["journal_size"])
            except OSError as error:
                self._give_up_journal(error)

    def _give_up_journal(self, error: OSError) -> None:
        self._close_journal()
        self._batch.state["journal_error"] = f"{self._settings['journal']}: {error}"

    def _close_journal(self) -> None:
        if self._journal:
            with contextlib.suppress(OSError):
                self._journal.close()
        self._journal = None
