"""Measures chunks with the probe that also measures Dask's workers."""

from __future__ import annotations

import heapq
import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from dask_hpcmem.diagnosis.causes import OOM_KILL_LAG
from dask_hpcmem.loops.outcome import ItemPeak, Usage
from dask_hpcmem.probe.cgroup import find_cgroup
from dask_hpcmem.probe.client import ProbeClient
from dask_hpcmem.probe.frames import (
    Frame,
    Line,
    Running,
    Sample,
    Task,
    highs,
    item_key,
    item_of,
    weight,
)
from dask_hpcmem.probe.header import describe_process
from dask_hpcmem.probe.journal import JournalError, parse
from dask_hpcmem.probe.messages import (
    FIRST_TICKET,
    NO_ITEM,
    Activity,
    Edge,
    ProbeSettings,
    Request,
    SetState,
)
from dask_hpcmem.probe.process import open_process, own_cpu_seconds
from dask_hpcmem.probe.sampler import INTERVAL
from dask_hpcmem.probe.stacks import source_of
from dask_hpcmem.probe.thinning import thinned
from dask_hpcmem.units import MIB

logger = logging.getLogger(__name__)

_T = TypeVar("_T", Task, Running)

_MOST_SAMPLES = 256
_MOST_ITEMS = 5000
_MOST_DETAILED, _MOST_DETAILED_SO_FAR = 50, 5
_SLOTS = 256
_CLIMB = 1.25
_JOURNAL_SIZE = 2**19
_ANSWER_TIMEOUT = 5.0
_LINGER = 30.0  # seconds for which an idle probe waits for another chunk
# A chunk that was over so soon, with so little work, can hold no spike that its edges do not show.
_BRIEF_SECONDS, _BRIEF_CPU_SECONDS = 0.02, 0.002


class Meter:
    """Measures one chunk, with this process's children, from its making until `stop`.

    Both happen in the chunk's own thread. Where nothing can be measured the chunk runs all the
    same, and its `Usage` has no samples.

    Parameters
    ----------
    journal
        A file that is there only while the chunk runs, or if the process ends before it does.
        `LastSeen` reads it.

    Attributes
    ----------
    position
        Set ``position[0]`` to each item's index as it begins, and to ``NO_ITEM`` after the last.
    """

    def __init__(self, journal: Path | None = None) -> None:
        self._tag = f"{id(self):x}"  # tells its items from those of other chunks
        self.position = memoryview(bytearray(8)).cast("q")
        self.slot: int | None = None
        self.shared = False
        self.frame = Frame()
        self._probe: _ChunkProbe | None = None
        with suppress(OSError, ImportError, RuntimeError):
            probe = _probes.join(self, journal)
            if self.slot is not None:
                self.position = probe.client.positions[self.slot : self.slot + 1]
                self.position[0] = NO_ITEM
            thread, ident = threading.get_native_id(), threading.get_ident()
            chunk = Activity(
                "chunk", "chunk", self._tag, slot=self.slot, thread=thread, ident=ident
            )
            self._token, _, _, first = probe.client.start(chunk)
            assert first
            self._first = first
            self._probe, self._children = probe, probe.children
        self._started, self._origin, self._cpu = time.time(), time.monotonic(), own_cpu_seconds()
        self._caught_up = self._origin

    def level(self) -> float:
        """The MiB of the process and its children now; 0 if that cannot be measured."""
        probe = self._probe
        return probe.process.resident()[0] / MIB + probe.children if probe else 0.0

    def note_loaded(self, mib: float) -> None:
        """Say how much the process took to load the function and its data, which is no item's."""
        self.frame.state["loaded_mib"] = round(mib, 2)
        if self._probe and self._probe.journal:
            self._probe.client.send(SetState(self.frame.state))

    def peaks(self) -> list[ItemPeak]:
        """Of the items that had ended by the last `so_far`, or by `stop`."""
        return [
            ItemPeak(item, task.peak_mib, _location(task.lines))
            for task in self.frame.tasks
            if (item := item_of(task.key)) is not None and task.peak_mib is not None
        ]

    def so_far(self) -> Usage:
        """With only the peak and the present among its samples. Any thread may ask."""
        if self._probe and time.monotonic() - self._caught_up > _BRIEF_SECONDS:
            is_between_items = self.position[0] == NO_ITEM
            self._probe.catch_up()
            if is_between_items:  # or else the running item's peak is still to come
                self._caught_up = time.monotonic()
        place, since, samples = self._place(), self._since(), []
        if self._probe:
            rows = _since(since, self.frame.samples)
            samples = [*heapq.nlargest(1, rows, itemgetter(1)), (place[-1], round(self.level(), 2))]
        frame = _details(self.frame, since, _MOST_DETAILED_SO_FAR)
        return Usage(*place, samples, self.shared, None, frame)

    def stop(self) -> Usage:
        """What the chunk used."""
        place, probe = self._place(), self._probe
        if probe is None:
            return Usage(*place)
        try:
            first, last = self._first, probe.client.stop(self._token)
            if last.time - first.time > _BRIEF_SECONDS or last.cpu - first.cpu > _BRIEF_CPU_SECONDS:
                probe.catch_up()
        finally:
            _probes.leave(self, probe)
        samples = self._samples(first, last, probe.children)
        frame = _details(self.frame, self._since(), _MOST_DETAILED)
        return Usage(*place, samples, self.shared, own_cpu_seconds() - self._cpu, frame)

    def take(self, frame: Frame) -> None:
        """Keep what a frame of the whole process says of this chunk."""
        self.frame.samples += frame.samples
        self.frame.tasks += [_sourced(task) for task in frame.tasks if task.worker == self._tag]
        ours = [each for each in frame.moments if any(r.worker == self._tag for r in each.running)]
        moments = [each._replace(running=list(map(_sourced, each.running))) for each in ours]
        self.frame.moments = highs(self.frame.moments, moments)
        if len(self.frame.samples) > 8 * _MOST_SAMPLES or len(self.frame.tasks) > 2 * _MOST_ITEMS:
            self.frame.shrink(4 * _MOST_SAMPLES, _MOST_ITEMS)

    def _since(self) -> float:
        return self._first.time if self._probe else 0.0

    def _place(self) -> tuple[str, int, float, float]:
        return socket.gethostname(), os.getpid(), self._started, time.monotonic() - self._origin

    def _samples(self, first: Edge, last: Edge, children: float) -> list[tuple[float, float]]:
        seconds = round(last.time - first.time, 4)
        before = [sample for sample in self.frame.samples if sample[0] <= first.time]
        rows = [(0.0, round(first.rss / MIB + (before[-1][2] if before else self._children), 2))]
        rows += [row for row in _since(first.time, self.frame.samples) if row[0] <= seconds]
        if last.peak > last.rss and last.peak / MIB > max(mib for _, mib in rows) + 1:
            rows.append((seconds, round(last.peak / MIB, 2)))
        rows.append((seconds, round(last.rss / MIB + children, 2)))
        return thinned(rows, _MOST_SAMPLES)


class LastSeen(NamedTuple):
    """A chunk that is running, or was killed.

    Attributes
    ----------
    suspects
        The item that it was at, or no item. None if the record may have ended before it did.
    last_mib
        The most that the process held during that item, or else what it held last.
    start_mib
        Its size when that item began.
    is_oom_kill
        The kernel killed for want of memory just as the process ended.
    """

    usage: Usage
    suspects: range | None
    last_mib: float | None
    start_mib: float | None = None
    location: str | None = None
    is_oom_kill: bool = False

    @classmethod
    def of(cls, usage: Usage, suspects: range) -> LastSeen:
        """From `Meter.so_far`."""
        last_mib = usage.samples[-1][1] if usage.samples else None
        return cls(usage, suspects, last_mib, None, _last_location(usage, suspects))

    @classmethod
    def in_journal(cls, journal: bytes) -> LastSeen | None:
        try:
            header, frame = parse(journal)
        except JournalError:
            return None
        state = frame.state
        # A batch system signals a job before it kills it, and the chunk may move on in between.
        running = state.get("running") and (state.get("interrupted") or state["running"])
        if not running or not frame.samples:
            return None
        samples = thinned(_since(0.0, frame.samples), _MOST_SAMPLES)
        place = header["hostname"], header["pid"], header["started"], frame.until
        usage = Usage(*place, samples, frame=_details(frame, 0.0, _MOST_DETAILED))
        item, start_mib = item_of(running[0].key), running[0].start_mib
        during = [] if item is None else _since(running[0].start, frame.samples)
        last_mib = max((mib for _, mib in during), default=frame.samples[-1][1])
        # A probe that is killed with its job has written a climb at once, and the rest late.
        has_climbed = item is not None and frame.samples[-1][1] > (start_mib or 0) * _CLIMB
        if not (has_climbed or "end" in state or "interrupted" in state):
            return cls(usage, None, last_mib)
        is_oom_kill = "oom_kill" in state and frame.until - state["oom_kill"] < OOM_KILL_LAG
        suspects = range(0) if item is None else range(item, item + 1)
        location = _last_location(usage, suspects)
        return cls(usage, suspects, last_mib, start_mib, location, is_oom_kill)


def _details(whole: Frame, since: float, items: int) -> str:
    """A `Usage.frame`, with so many of the heaviest items."""
    frame, loaded = Frame(since), whole.state.get("loaded_mib", 0.0)
    frame.tasks = heapq.nlargest(items, (task for task in whole.tasks if task.lines), key=weight)
    # Most files that a loop maps are the libraries that it loads, and they have their own part.
    frame.moments = [
        each._replace(baseline=each.baseline + max(loaded - each.mapped, 0))
        for each in whole.moments
    ]
    return frame.encode().decode() if frame else ""


def _sourced(task: _T) -> _T:
    """Only this process has the text of a notebook's function, or of a module as it was sent."""
    lines = (
        line._replace(source=source_of(line.file, line.line)) if line.file and line.line else line
        for line in task.lines
    )
    return task._replace(lines=tuple(lines)) if task.lines else task


def _location(lines: Sequence[Line]) -> str | None:
    return lines[0].location if lines else None


def _last_location(usage: Usage, suspects: range) -> str | None:
    running = (each for moment in usage.details.moments[::-1] for each in moment.running)
    keys = list(map(item_key, suspects[:2]))
    return next((_location(each.lines) for each in running if [each.key] == keys), None)


def _since(start: float, samples: list[Sample]) -> list[tuple[float, float]]:
    return [(round(when - start, 4), total) for when, total, _, _ in samples if when > start]


class _ChunkProbe:
    """A probe, and the chunks that it is measuring."""

    def __init__(self, journal: Path | None) -> None:
        self.journal = journal
        self.meters: list[Meter] = []
        self.children = 0.0
        self.process = open_process(os.getpid())
        self.last_used = time.monotonic()
        self._tickets = itertools.count(FIRST_TICKET + 1)
        self._answered = 0
        self._news = threading.Condition()
        if journal:
            with suppress(OSError):  # the probe then goes without
                journal.parent.mkdir(mode=0o700, exist_ok=True)
                journal.unlink(missing_ok=True)  # the batch system has run this attempt again
        settings = ProbeSettings(
            header=describe_process("loop", time.time(), 0.0, "chunk"),
            clock_offset=-time.monotonic(),
            interval=INTERVAL,
            main_thread=os.getpid(),
            cgroup=find_cgroup() if journal else None,
            journal=str(journal) if journal else None,
            journal_size=_JOURNAL_SIZE,
            keep_journal=False,
        )
        self.client = ProbeClient(settings, self._take, self._complain, slots=_SLOTS)
        self.client.open()

    def close(self) -> None:
        self.client.close()
        self.process.close()

    def catch_up(self) -> None:
        """Wait until the meters hold all that has happened up to now."""
        ticket = next(self._tickets)
        self.client.send(Request(ticket, 4 * _MOST_SAMPLES), at_once=True)
        with self._news:
            self._news.wait_for(lambda: self._answered >= ticket, _ANSWER_TIMEOUT)

    def _take(self, ticket: int, line: bytes) -> None:
        frame = Frame.decode(line)
        if frame.samples:
            self.children = frame.samples[-1][2]
        for meter in list(self.meters):
            meter.take(frame)
        with self._news:
            self._answered = max(self._answered, ticket)
            self._news.notify_all()

    def _complain(self, what: str) -> None:
        logger.warning("The memory probe of this loop %s", what)


class _Probes:
    """The chunks of a process share a probe, which stays for a while after the last of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_journal: dict[Path | None, _ChunkProbe] = {}

    def join(self, meter: Meter, journal: Path | None) -> _ChunkProbe:
        """A running probe, among whose positions the meter gets a slot."""
        with self._lock:
            probe = self._by_journal.get(journal)
            if probe is None:
                probe = self._by_journal[journal] = _ChunkProbe(journal)
                if journal is None:
                    threading.Thread(
                        target=self._close_when_idle, args=[probe], daemon=True
                    ).start()
            taken = {other.slot for other in probe.meters}
            meter.slot = next((slot for slot in range(_SLOTS) if slot not in taken), None)
            probe.meters.append(meter)
            if len(probe.meters) > 1:
                for each in probe.meters:
                    each.shared = True
            return probe

    def leave(self, meter: Meter, probe: _ChunkProbe) -> None:
        with self._lock:
            probe.meters.remove(meter)
            probe.last_used = time.monotonic()
            if probe.journal and not probe.meters:
                self._by_journal.pop(probe.journal).close()

    def _close_when_idle(self, probe: _ChunkProbe) -> None:
        while True:
            time.sleep(_LINGER / 2)
            with self._lock:
                if not probe.meters and time.monotonic() - probe.last_used > _LINGER:
                    return self._by_journal.pop(probe.journal).close()


def _start_afresh() -> None:
    global _probes
    _probes = _Probes()


_probes = _Probes()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
