"""How many nodes a pool should have: fixed numbers, or ranges with an autoscale formula."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from dask_hpcmem import config
from dask_hpcmem.arguments import whole_number
from dask_hpcmem.azure.api.sdk import models
from dask_hpcmem.azure.pools.options import Size
from dask_hpcmem.errors import BadOption

#: A number of nodes, or the least and the most.
Nodes = int | tuple[int, int] | list[int]

# Whether the pool is large at the time `when`, in UTC.
_CALENDARS = {
    "WORKDAY": "when.weekday >= 1 && when.weekday <= 5 && when.hour >= 8 && when.hour < 18",
    "WEEKEND": "when.weekday < 1 || when.weekday > 5",
}
# Each sets `wanted`, the nodes of both kinds together.
_DEMANDS = {
    "QUEUE": "wanted = ceil(max(0, $ActiveTasks.GetSample(1)) / {slots});",
    "QUEUE_AND_RUNNING": "wanted = ceil(max(0, $PendingTasks.GetSample(1)) / {slots});",
    **{k: f"when = time();\nwanted = ({on}) ? {{most}} : 0;" for k, on in _CALENDARS.items()},
    # Microsoft's examples take $CPUPercent for a fraction, and its name says otherwise. An idle
    # node's percentage can pass for a busy one's fraction, so the tasks have a say too.
    "MAX_CPU": """\
nodes = $CurrentDedicatedNodes + $CurrentLowPriorityNodes;
recent = TimeInterval_Minute * 10;
sampled = $CPUPercent.GetSamplePercent(recent) >= 50;
cpu = sampled ? avg($CPUPercent.GetSample(recent, 50)) : 0.5;
busy = cpu > 1 ? cpu / 100 : cpu;
needed = min(1, max(0, $PendingTasks.GetSample(1)));
fewer = (busy < 0.2 || needed == 0) ? floor(nodes * 0.9) : nodes;
wanted = max(needed, (busy > 0.7 && needed > 0) ? ceil(nodes * 1.1) : fewer);""",
}
# Above the least of each kind, spot nodes come first, being cheaper.
_SHARE_OUT = """
spot = max({spot[0]}, min(wanted - {dedicated[0]}, {spot[1]}));
dedicated = max({dedicated[0]}, min(wanted - spot, {dedicated[1]}));"""
# A pool has stalled when no task has run for `span` and no new one has come, unless Azure took all
# of its nodes back, which costs nothing. It then stays empty until its queue changes. Each line
# reads samples only if the one before it holds, since reading those of a new pool is an error.
_UNLESS_STALLED = """
span = TimeInterval_Second * {span:.0f};
sampled = $RunningTasks.GetSamplePercent(span) >= 50;
idle = sampled ? max($RunningTasks.GetSample(span, 50)) == 0 : 0;
old = idle ? $ActiveTasks.GetSamplePercent(span, span * 2) >= 1 : 0;
queued = old ? max($ActiveTasks.GetSample(span, 50)) : 0;
waiting = old ? (min($ActiveTasks.GetSample(span, 50)) > 0 || queued == {spent}) : 0;
stuck = waiting ? queued <= max($ActiveTasks.GetSample(span, span * 2, 1)) : 0;
taken = (stuck && dedicated == 0) ? max($PreemptedNodeCount.GetSample(span, 50)) : 0;
evicted = taken > 0 ? taken >= max($CurrentLowPriorityNodes.GetSample(span, 50)) : 0;
when = time() + span * -1;
stalled = stuck && !evicted && ({had_nodes});
$TargetLowPriorityNodes = stalled ? 0 : spot;
$TargetDedicatedNodes = stalled ? 0 : dedicated;
$NodeDeallocationOption = taskcompletion;"""
_SAMPLE_DELAY = 120  # the seconds that samples may take to begin, and to reach a formula
_LEASE = """\
hpcmemLease = time() < time("{end:%Y-%m-%dT%H:%M:%SZ}");
$TargetDedicatedNodes = hpcmemLease ? {size.dedicated} : {usual.dedicated};
$TargetLowPriorityNodes = hpcmemLease ? {size.spot} : {usual.spot};
$NodeDeallocationOption = taskcompletion;"""


@dataclass(frozen=True)
class Scaling:
    """The least and the most nodes of each kind, and the formula that chooses between them."""

    dedicated: tuple[int, int]
    spot: tuple[int, int]
    formula: str | None

    @classmethod
    def checked(cls, dedicated: Nodes, spot: Nodes, autoscale: str | None) -> Scaling:
        ranges = _range(dedicated, "dedicated_nodes"), _range(spot, "spot_nodes")
        if isinstance(autoscale, str) and "$Target" in autoscale:
            return cls(*ranges, autoscale)
        name = str(autoscale or "QUEUE_AND_RUNNING").upper()
        if name not in _DEMANDS:
            raise BadOption(
                f"autoscale must be one of {', '.join(_DEMANDS)}, or a formula that sets "
                f"$TargetDedicatedNodes, not {autoscale!r}."
            )
        return cls(*ranges, name if any(least < most for least, most in ranges) else None)

    @property
    def most(self) -> int:
        return self.dedicated[1] + self.spot[1]

    def size(self, slots_per_node: int, tasks: int | None = None) -> Size:
        """For a kept pool, or for a loop's own, whose fixed size is cut to what ``tasks`` can use.

        A formula of ours empties a pool in which tasks wait and none runs.
        """
        if self.formula and self.formula not in _DEMANDS:
            return Size(formula=self.formula)
        if self.formula:
            demand = _DEMANDS[self.formula] + _SHARE_OUT
        elif tasks is None:
            return Size(self.dedicated[1], self.spot[1])
        else:
            useful = max(1, -(-tasks // slots_per_node))
            dedicated = min(self.dedicated[1], useful)
            demand = f"dedicated = {dedicated};\nspot = {min(self.spot[1], useful - dedicated)};"
        is_never_empty = self.dedicated[0] or self.spot[0]
        formula = (demand + _UNLESS_STALLED).format(
            slots=slots_per_node,
            most=self.most,
            span=max(60, config.seconds("azure.start-timeout") - _SAMPLE_DELAY),
            spent=-1 if tasks is None else 0,  # a loop's own pool is no use with an empty queue
            had_nodes=1 if is_never_empty else _CALENDARS.get(self.formula or "", 1),
            **vars(self),
        )
        return Size(formula=formula)


def has_stalled(pool: models.BatchPool) -> bool:
    """Whether the latest evaluation of a formula of ours emptied the pool."""
    results = pool.auto_scale_run.results if pool.auto_scale_run else None
    return bool(pool.enable_auto_scale and re.search(r"\bstalled=1\b", results or ""))


def lease_formula(size: Size, usual: Size, end: float) -> str:
    """Keeps a pool at ``size`` until the time ``end``, and at ``usual`` afterwards."""
    return _LEASE.format(size=size, usual=usual, end=datetime.fromtimestamp(end, timezone.utc))


def size_after_lease(pool: models.BatchPool) -> Size | None:
    """What a `lease_formula` goes back to, if the pool has one."""
    counts = re.findall(r"hpcmemLease \? \d+ : (\d+)", pool.auto_scale_formula or "")
    return Size(int(counts[0]), int(counts[1])) if pool.enable_auto_scale and counts else None


def _range(nodes: Any, name: str) -> tuple[int, int]:
    pair = list(nodes) if isinstance(nodes, tuple | list) else [nodes, nodes]
    counts = [whole_number(name, count) for count in pair]
    if len(counts) != 2 or counts[0] > counts[1]:
        raise BadOption(f"{name} must be a number or (least, most), not {nodes!r}.")
    return counts[0], counts[1]
