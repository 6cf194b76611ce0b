"""Joins the probe's looks and a process's own edges into frames."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable

from dask_hpcmem.probe.frames import (
    OTHER_PREFIXES,
    SIGNAL_LAG,
    TRANSFERS,
    Failure,
    Frame,
    Running,
    highs,
)
from dask_hpcmem.probe.leaks import Call, LeakFinder
from dask_hpcmem.probe.lines import SPY_LAG, Corrections
from dask_hpcmem.probe.messages import (
    NO_ITEM,
    Edge,
    Enter,
    Message,
    Pass,
    Raised,
    Result,
    Seen,
    Start,
    Stop,
)
from dask_hpcmem.probe.moments import Moments
from dask_hpcmem.probe.operations import is_dasks_own, operation_of
from dask_hpcmem.probe.sampler import Look
from dask_hpcmem.probe.spans import Account, Span, mib_of_faults, passed, share_fall, share_rise
from dask_hpcmem.probe.stack_timer import Spied
from dask_hpcmem.probe.stacks import NO_FILE, place_of
from dask_hpcmem.probe.threads import Causes
from dask_hpcmem.units import MIB

RESOLUTION_MIB = 0.25  # a smaller change is not written down
_RESOLUTION_SECONDS = 0.01  # nor is more than one sample of a slope in this time
_MOST_KINDS_OF_FAILURE = 100
_NOTABLE_TRANSFER_MIB = 4
_NOTABLE_TASK_MIB = 1
_NOTABLE_MOVE_MIB = 1 / 32
_DOUBT_WORTH_MIB = 24
_TASKS_AWAITING_RESULTS = 64
_TOO_LITTLE_CPU_FOR_A_SPIKE = 0.002  # seconds; the kernel hands out up to 10 MiB a millisecond
_FAULTS_OF_A_BLOCK = 128  # even one of huge pages has more, at its two ends


class FrameBuilder:
    """Fills `frame`. Looks and edges must come in the order of their times."""

    def __init__(self) -> None:
        self.frame = Frame()
        self.leak_finder = LeakFinder()
        #: The descendants' memory that counts at an edge, where the process knows only its own.
        self.children = 0.0
        #: Of the change at the next edge: those that the look after it found.
        self.causes = Causes()
        self.moments = Moments()
        self._ends: dict[int, Stop | Pass] = {}
        self._rest = Account()
        self._corrections: Corrections = {}
        self._starts: dict[int, Start | Enter] = {}
        self._thread_faults: dict[int, int] = {}  # at each one's last stop
        self._level = self._level_children = self._level_time = 0.0
        self._spans: dict[int, Span] = {}
        self._spans_changed = False
        self._edge_rss, self._edge_faults = 0.0, 0
        self._fewest_children = 0.0
        self._last_time = 0.0
        self._last_total = -1.0
        self._drawn_since_edge = 0.0
        self._edge_peak = 0.0  # the last that the kernel's mark gave an edge
        self._signalled: float | None = None
        self._failures: dict[tuple[str, str], Failure] = {}

    @property
    def is_busy(self) -> bool:
        """Whether anything is under way."""
        return bool(self._spans)

    @property
    def runs_users_code(self) -> bool:
        """Whether something is under way that calls it."""
        return any(span.activity.has_users_code for span in self._spans.values())

    @property
    def is_in_doubt(self) -> bool:
        """Whether a heavy task takes its memory at a line that has not been seen."""
        return any(s.tally.in_doubt and s.held > _DOUBT_WORTH_MIB for s in self._spans.values())

    def look(self, look: Look) -> None:
        """Note what the probe saw."""
        total = look.total
        self.children, self.causes = look.children, look.causes
        self._fewest_children = min(self._fewest_children, look.children)
        self.moments.look(look)
        # An edge reads the same mark, and knows better whose spike it was.
        if look.peak > total and abs(look.peak - self._edge_peak) > 1:
            self._draw_spike(look.time, look.peak, total)
            if all(span.looks for span in self._spans.values()):
                self._reach(look.time, look.peak)
            for span in self._spans.values():
                if span.looks:
                    span.peak = max(span.peak, look.peak)
        if look.positions:
            self.follow_items(look.time, min(total, self._level), look.positions)
        self._reach(look.time, total)
        self._draw(look.time, total)
        for span in self._spans.values():
            if span.start <= look.began or span.item != NO_ITEM:
                span.peak = max(span.peak, total)
                span.looks += 1

    def seen(self, seen: Seen) -> None:
        """Note a stack from inside the process."""
        if span := self._spans.get(seen.token):
            span.tally.seen(seen.time, seen.place)
            self.moments.revise()

    def spied(self, spied: Spied) -> None:
        """Note a stack from outside."""
        for span in self._spans.values():
            if span.activity.ident == spied.ident and span.start < spied.began:
                was_rising = span.last_rise > spied.time - SPY_LAG
                own = span.activity.file or "<frozen>"  # or else they are a library's closures
                stack = [(own if f == NO_FILE else f, name, line) for f, name, line in spied.stack]
                span.tally.spied(spied.time if was_rising else 0.0, place_of(stack))
                self.moments.revise()

    def follow_items(self, time: float, level: float, positions: bytes) -> None:
        """Move each chunk on to the item that it has reached."""
        for token, span in self._spans.items():
            if span.activity.slot is not None:
                (item,) = struct.unpack_from("q", positions, 8 * span.activity.slot)
                if item != span.item:
                    self._reach(time, level)
                    self._describe_moment()
                    self._leave(span, time)
                    self._end_item(span, time, level)
                    span = self._spans[token] = Span(span.activity, time, level, self._corrections)
                    span.item, span.shared = item, len(self._spans) > 1
                    self._spans_changed = True

    def start(self, start: Start) -> None:
        """Note that an activity began."""
        token, edge, activity = self._starts[start.token] = start
        span = Span(activity, edge.time, self._advance(edge), self._corrections)
        span.stop = end.time if (end := self._ends.get(token)) else span.stop
        for other in self._spans.values():
            span.meet(other)
            other.meet(span)
        self._spans[token], self._spans_changed = span, True

    def enter(self, entry: Enter, next_look: Look | None) -> None:
        """Note that a task began with nothing read. If it is slow after all, looks stand in."""
        token, time, cpu, activity = self._starts[entry.token] = entry
        if type(end := self._ends.get(token)) is not Pass:
            # A fall around its start is likelier to have come before it, and a rise after.
            rss = round((self._level - self._level_children) * MIB)
            if next_look:
                rss = min(rss, round((next_look.total - next_look.children) * MIB))
            if type(end) is Stop:
                rss = min(rss, end.edge.peak)
            faults = self._thread_faults.get(activity.thread, 0)
            edge = Edge(time, cpu, rss, rss, False, faults, self._edge_faults)
            self.start(Start(token, edge, activity))
            self._spans[token].was_read = False

    def expect(self, messages: Iterable[Message]) -> None:
        """Learn of the ends among what is about to be noted."""
        self._ends = {end.token: end for end in messages if type(end) is Stop or type(end) is Pass}
        for token in self._ends.keys() & self._spans.keys():
            self._spans[token].stop = self._ends[token].time

    def let_pass(self, end: Pass) -> None:
        """Note that a task was over too soon to matter."""
        if span := self._spans.pop(end.token, None):
            self._spans_changed = True
            self._leave(span, end.time)
        if entry := self._starts.pop(end.token, None):
            time, activity = entry.time, entry.activity
            self.leak_finder.repeat(activity.key, activity.prefix)
            shared = bool(self._spans) and not all(s.activity.minor for s in self._spans.values())
            self.frame.tasks.append(passed(activity, time, end.time, self._level, shared))

    def stop(self, stop: Stop) -> None:
        """Note that an activity ended."""
        edge = stop.edge
        # Since the previous edge, and even if no look saw it come and go.
        freed = mib_of_faults(edge.all_faults - self._edge_faults) + self._edge_rss - edge.rss / MIB
        level = self._advance(edge)
        self._describe_moment()
        span, start = self._spans.pop(stop.token, None), self._starts.pop(stop.token, None)
        if span is None or type(start) is not Start:
            return
        self._spans_changed = True
        _, first, activity = start
        self._thread_faults[activity.thread] = edge.faults
        self._leave(span, edge.time)
        if activity.slot is not None:
            self._end_item(span, edge.time, level)
            return
        faults = edge.faults - first.faults
        brief = not activity.late and edge.cpu - first.cpu < _TOO_LITTLE_CPU_FOR_A_SPIKE
        if activity.prefix in TRANSFERS:
            if span.growth < _NOTABLE_TRANSFER_MIB or (activity.minor and span.shared):
                return
        elif brief and not span.was_read:
            self.leak_finder.repeat(activity.key, activity.prefix)
        elif activity.ident or not span.mixed:
            self._count_call(span, faults, freed)
        has_estimate = span.shared and span.growth > _NOTABLE_TASK_MIB  # if only from its edges
        is_light = brief or (not activity.late and faults < _FAULTS_OF_A_BLOCK)
        measured = span.exact or span.looks > 0 or is_light or has_estimate
        self.frame.tasks.append(span.ended(edge.time, level, measured=measured))

    def result(self, result: Result) -> None:
        """Note the size of a finished task's result."""
        mib, tasks = result.size / MIB, self.frame.tasks
        new_mib = mib * (1 - result.borrowed)
        self.leak_finder.result(result.key, new_mib)
        self.moments.leftovers.result(result.key, new_mib)
        for place in range(len(tasks))[: -_TASKS_AWAITING_RESULTS - 1 : -1]:
            if tasks[place].key == result.key:
                tasks[place] = tasks[place]._replace(output_mib=round(mib, 2))
                return
        self.frame.outputs[result.key] = round(mib, 2)

    def raised(self, raised: Raised) -> None:
        """Count a task's exception."""
        key, prefix, error, refused = raised
        if len(self._failures) >= _MOST_KINDS_OF_FAILURE and (prefix, error) not in self._failures:
            prefix = OTHER_PREFIXES
        first = Failure(prefix=prefix, error=error, calls=0, key=key, refused_mib=refused)
        failure = self._failures.setdefault((prefix, error), first)
        failure["calls"] += 1
        if (refused or 0) > (failure["refused_mib"] or 0):
            failure.update({"key": key, "refused_mib": refused})
        self.frame.state["failures"] = list(self._failures.values())

    def signal(self, time: float, name: str) -> None:
        """Note a signal, unless it only presses an earlier one."""
        if self._signalled is None or time - self._signalled > SIGNAL_LAG:
            self._signalled = time
            self.frame.state["signal"] = name, round(time, 4)
            self.frame.state["interrupted"] = self._running()

    def forget_activities(self) -> None:
        """Start afresh, after edges were lost."""
        self._spans.clear()
        self._starts.clear()
        self._spans_changed = True

    def take(self, time: float) -> Frame:
        """End the frame at ``time``, and begin the next."""
        self._describe_moment()
        frame = self.frame
        if self._spans_changed:
            self._spans_changed, self.moments.has_changed = False, True
            frame.state["running"] = self._running()
        frame.until = round(max(time, frame.since + 1e-4, self._last_time), 4)
        self.frame = Frame(frame.until)
        return frame

    def _running(self) -> list[Running]:
        return [span.running() for span in self._spans.values() if not span.activity.minor]

    def _leave(self, span: Span, time: float) -> None:
        """What an activity holds as it ends is nobody's from now on."""
        if span.held:
            self._rest.move(span.held, time, time)
            prefix = span.activity.prefix
            name = span.activity.function or ("" if prefix in TRANSFERS else operation_of(prefix))
            self.moments.leftovers.leave(span.key, name, span.held)

    def _count_call(self, span: Span, faults: int, freed: float) -> None:
        task = span.activity
        # Dask's own operations fill buffers and Arrow's pools, which only looks like a leak.
        if task.function or not is_dasks_own(task.prefix):
            call = Call(
                task.key,
                task.prefix,
                kept=span.kept(faults, freed) if span.mixed else span.even_share,
                rss=self._edge_rss,
                overlapped=span.shared or span.mixed,
                mixed=span.mixed,
                accounted=self.moments.held_by_dask + sum(s.held for s in self._spans.values()),
                is_users=task.has_users_code,
                touched=mib_of_faults(faults),
            )
            self.leak_finder.call(call)

    def _end_item(self, span: Span, time: float, level: float) -> None:
        """A chunk of a million quick items must not give a row at every look."""
        if span.item != NO_ITEM and (span.looks > 1 or span.growth > _NOTABLE_TASK_MIB):
            self.frame.tasks.append(span.ended(time, level, measured=True))

    def _advance(self, edge: Edge) -> float:
        """Put the stretch since the previous edge down to what ran in it; return the level."""
        rss = edge.rss / MIB
        peak = level = rss + self.children
        if edge.peak > edge.rss:
            # Only children that were there throughout are sure to have met the process's own peak.
            peak = max(level, edge.peak / MIB + min(self._fewest_children, self.children))
            if peak > self._drawn_since_edge + 1:
                self._draw_spike(edge.time, peak, level)
                self._reach(edge.time, peak)
        if edge.exact:
            self._edge_peak = peak
        self._fewest_children = self.children
        self._reach(edge.time, level)
        self._draw(edge.time, level)
        self._drawn_since_edge = level
        for span in self._spans.values():
            span.peak = max(span.peak, peak)
            span.exact |= edge.exact
            span.even_share += (rss - self._edge_rss) / len(self._spans)
        self._edge_rss, self._edge_faults = rss, edge.all_faults
        return level

    def _reach(self, time: float, level: float) -> None:
        """Share out the change that has brought the process to ``level``."""
        since, self._level_time = self._level_time, time
        in_children = self.children - self._level_children
        own = level - self._level - in_children
        if abs(own) >= _NOTABLE_MOVE_MIB or in_children:
            if level < self._level:
                self._describe_moment()
            self._level, self._level_children = level, self.children
            if since:
                self._share_out(own, in_children, since, time)
        self.moments.reach(time, level)

    def _share_out(self, own: float, in_children: float, since: float, time: float) -> None:
        spans = self._spans.values()
        if in_children:
            parents = [s for s in spans if s.activity.thread in self.causes.parents]
            parents = parents or [s for s in spans if s.in_children or len(spans) == 1]
            for span in parents:
                span.in_children = max(span.in_children + in_children / len(parents), 0.0)
                span.move(0.0, since, time)
        if own > 0:
            shares = share_rise(own, spans, self.causes, self._rest)
        else:
            shares = share_fall(-own, [*spans, self._rest], self.causes, time) if own else {}
        for account, mib in shares.items():
            account.move(change := math.copysign(mib, own), since, time)
            if account is self._rest:
                self.moments.leftovers.move(change)

    def _describe_moment(self) -> None:
        if moments := self.moments.describe(self._spans.values()):
            self.frame.moments = highs(self.frame.moments, moments)

    def _draw_spike(self, time: float, peak: float, total: float) -> None:
        """The kernel knows how high a spike was, but not when: draw it just before now."""
        if peak - max(total, self._last_total) >= RESOLUTION_MIB:
            self._add_sample(time - 1e-3, peak)

    def _draw(self, time: float, total: float) -> None:
        if abs(total - self._last_total) >= RESOLUTION_MIB:
            self._add_sample(time, total)

    def _add_sample(self, time: float, total: float) -> None:
        running = sorted({span.activity.prefix for span in self._spans.values()})
        label = ", ".join(running[:3]) + (", ..." if len(running) > 3 else "")
        samples = self.frame.samples
        if len(samples) > 1:
            (before, level, _, _), (_, last, _, last_label) = samples[-2:]
            on_a_slope = (last - level) * (total - last) > 0
            if on_a_slope and time - before < _RESOLUTION_SECONDS and label == last_label:
                samples.pop()
        # Of two samples at one time, an aggregate would see only the second.
        time = round(max(time, self._last_time + 1e-4), 4)
        samples.append((time, round(total, 2), round(self.children, 2), label))
        self._last_time, self._last_total = time, total
        self._drawn_since_edge = max(self._drawn_since_edge, total)
