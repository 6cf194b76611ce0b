"""Adaptive scaling in whole jobs."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import cloudpickle
from distributed.deploy.adaptive import Adaptive
from distributed.scheduler import WorkerState

from dask_hpcmem._dask.cluster import options_for_closing
from dask_hpcmem.arguments import number
from dask_hpcmem.deploy.outages import ignoring_outages
from dask_hpcmem.deploy.shape import JobShape
from dask_hpcmem.errors import BadOption


def check_options(names: Iterable[str]) -> None:
    """Refuse a misspelled argument of ``adapt``, with which Dask would grow and never shrink."""
    ends = [f"{end}imum{of}" for end in ("min", "max") for of in ("", "_cores", "_memory")]
    # Dask hands the names that it does not know to the scheduler's workers_to_close.
    known = {*inspect.signature(Adaptive).parameters, *ends, "memory_ratio", "n"}
    if unknown := sorted(set(names) - known):
        raise BadOption(
            f"adapt() has no argument {unknown[0]}=. Its bounds are {', '.join(ends)}, "
            "and on LSF and Slurm, minimum_jobs and maximum_jobs."
        )


def bounds(
    given: Mapping[str, Any], in_jobs: Callable[[Any, Any], list[float]], workers_per_job: int
) -> tuple[int, float]:
    """In workers. Dask would turn cores and memory into jobs, and take those for workers."""
    least = number("minimum", given.get("minimum") or 0)
    most = math.inf if given.get("maximum") is None else given["maximum"]
    if number("maximum", most, math.inf) < least:
        raise BadOption(f"The minimum, {least:g} workers, is more than the maximum, {most:g}.")
    for jobs in in_jobs(given.get("minimum_cores"), given.get("minimum_memory")):
        least = max(least, math.ceil(jobs) * workers_per_job)
    for jobs in in_jobs(given.get("maximum_cores"), given.get("maximum_memory")):
        if 0 < jobs < 1:
            raise BadOption("That maximum is less than one job, so no worker would ever come.")
        most = min(most, math.floor(jobs) * workers_per_job)
    return math.ceil(least), most if most == math.inf else math.floor(most)


def _job_of(shape: JobShape, worker: WorkerState) -> object:
    return shape.parse(worker.name) or worker.address


class JobAdaptive(Adaptive):
    """Counts jobs where Dask's own counts workers.

    Dask's would end a job of several workers to be rid of one, and would take a job that is
    handing over to its successor for a surplus.
    """

    cluster: Any  # a BatchCluster

    @property
    def plan(self) -> set[Any]:
        return set(self.cluster.worker_spec)

    @property
    def requested(self) -> set[Any]:
        return self.plan

    @property
    def observed(self) -> set[Any]:
        return self.plan & {*map(self.cluster._shape.slot_name, self.cluster.observed)}

    async def adapt(self) -> None:
        with ignoring_outages():
            await super().adapt()

    async def safe_target(self) -> int:
        workers_per_job: int = self.cluster._shape.workers
        return math.ceil(await super().safe_target() / workers_per_job)

    async def workers_to_close(self, target: int) -> list[str]:
        shape = self.cluster._shape
        idle = await self.scheduler.workers_to_close(
            key=cloudpickle.dumps(self.worker_key or partial(_job_of, shape)),
            attribute="name",
            **options_for_closing(self),
        )
        observed = self.observed
        if self.maximum / shape.workers <= len(observed) - 1:  # busy or not
            idle = [*idle, *sorted(observed)]
        names = [name for name in dict.fromkeys(map(shape.slot_name, idle)) if name]
        return [name for name in names if name in observed][: max(0, len(observed) - target)]

    async def scale_up(self, n: Any) -> None:
        if self.cluster._fleet is None or self.cluster._fleet.may_grow:
            self.cluster._plan_jobs(n)

    async def scale_down(self, workers: Any) -> None:
        await self.cluster.scale_down(workers)
