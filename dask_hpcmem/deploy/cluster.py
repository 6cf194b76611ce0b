"""A Dask cluster whose workers are batch jobs."""

from __future__ import annotations

import asyncio
import copy
import inspect
import math
import secrets
import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from dask.utils import parse_timedelta
from distributed.core import Status
from distributed.deploy.adaptive import Adaptive
from distributed.deploy.spec import ProcessInterface

from dask_hpcmem import config, worker_config
from dask_hpcmem._dask.cluster import Log, ManagedCluster, NoOpAwaitable, WaitTimeout
from dask_hpcmem._dask.notebook import in_running_cell, print_in_running_cell
from dask_hpcmem._dask.private_dashboards import PrivateDashboards
from dask_hpcmem.arguments import number, size_in_bytes
from dask_hpcmem.batch import BatchError, Driver, Job, JobState, Unavailable
from dask_hpcmem.deploy.adaptive import JobAdaptive, bounds, check_options
from dask_hpcmem.deploy.agent import ClusterAgent
from dask_hpcmem.deploy.auto_memory import AutoMemory
from dask_hpcmem.deploy.display import jobs_html, jobs_table
from dask_hpcmem.deploy.fleet import Fleet, register
from dask_hpcmem.deploy.modules import ModuleSender
from dask_hpcmem.deploy.outages import ignoring_outages
from dask_hpcmem.deploy.plan import Plan
from dask_hpcmem.deploy.settings import JobSettings
from dask_hpcmem.deploy.shape import JobShape
from dask_hpcmem.deploy.tls_errors import isolate_tls_errors
from dask_hpcmem.errors import BadOption, HpcMemError, tell

if TYPE_CHECKING:
    import pandas as pd

    from dask_hpcmem.memnesia import MemnesiaPlugin

_SUBMISSION_WAIT = 10.0  # seconds that `await cluster` gives the batch system
_MOST_LOGS = 20


class WorkersTimeout(HpcMemError, WaitTimeout):  # type: ignore[misc]
    """``wait_for_workers`` ran out of time; the message says what the jobs are waiting for."""

    def __init__(self, available: int, expected: int, timeout: float, details: str) -> None:
        self.available_workers, self.expected_workers, self.timeout = available, expected, timeout
        self.args = available, expected, timeout, details

    def __str__(self) -> str:
        return "Only {}/{} workers arrived after {:g} s.\n{}".format(*self.args)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


class JobHandle(ProcessInterface):
    """An entry of ``cluster.workers``: whichever job fills a slot now."""

    def __init__(self, cluster: BatchCluster, name: str) -> None:
        super().__init__()
        self.name = name
        self.status = Status.running
        self._owner = cluster

    @property
    def job_id(self) -> str | None:
        job = self._owner._job_in(self.name)
        return job.id if job else None

    async def close(self) -> None:
        await self._owner.scale_down([self.name])
        await super().close()


def parse_max_job_memory(value: str | int | None, memory: int, memnesia: object) -> int | None:
    """Check a user's ``max_job_memory``, and return it in bytes if it allows a larger job."""
    value = config.get("cluster.max-job-memory", value)
    if (maximum := size_in_bytes("max_job_memory", value)) is None:
        return None
    if not memnesia:
        raise ValueError("max_job_memory needs the memnesia plugin: leave out memnesia=False.")
    if maximum < memory:
        raise ValueError(f"max_job_memory={value!r} is less than the memory of the usual job.")
    return maximum


def _parse_rescue(value: object, memnesia: object) -> bool:
    """Check a user's ``rescue``. By default it is on wherever memory is recorded."""
    if not (value is None or isinstance(value, bool)):
        raise BadOption(f"rescue must be True or False, not {value!r}.")
    if value and not memnesia:
        raise BadOption("rescue=True needs the memnesia plugin: leave out memnesia=False.")
    return bool(memnesia) if value is None else value


class BatchCluster(ManagedCluster):
    """Dask's interface to a `Plan` of jobs, and to the `Fleet` that follows it.

    A subclass provides `_describe_jobs` and `_make_driver`.
    """

    scheduler: Any
    scheduler_comm: Any
    #: The user's ``rescue=``, which a subclass sets before it calls our constructor.
    _rescue: bool | None = None
    #: Likewise, for ``memory="auto"``.
    _auto: AutoMemory | None = None
    _fleet: Fleet | None = None
    _modules: ModuleSender | None = None
    _scheduler_lost: BatchError | None = None

    def __init__(self, *, name: str | None = None, **kwargs: Any) -> None:
        self._shape, self._memnesia = self._describe_jobs(name or type(self).__name__)
        self._rescue = _parse_rescue(self._rescue, self._memnesia)
        self._plan = Plan()
        self._settings = JobSettings()
        #: Sets this cluster's jobs and files apart from all others.
        self._token = secrets.token_hex(4)
        print_in_running_cell()
        if kwargs.get("security"):
            isolate_tls_errors()
        super().__init__(name=name, **kwargs)

    def _describe_jobs(self, name: str) -> tuple[JobShape, bool | MemnesiaPlugin]:
        """The usual job of the cluster called ``name``, and the user's ``memnesia=``."""
        raise NotImplementedError

    async def _make_driver(self) -> Driver:
        """Called once the scheduler is up."""
        raise NotImplementedError

    def _address_advice(self) -> str:
        """Why workers may be unable to reach the scheduler, if we know a reason."""
        return ""

    def _journal_directory(self) -> str | None:
        """Where the plugin's journals go, if the user has named no place."""
        return None

    async def _clean_up(self, jobs_are_gone: bool) -> None:
        """Called last at close, and after a failed start."""

    def _scheduler_has_ended(self) -> bool:
        return self.scheduler.status in (Status.closing, Status.closed)

    @property
    def _worker_contact(self) -> str:
        """The address at which workers find the scheduler."""
        return str(getattr(self.scheduler, "contact_address", None) or self.scheduler.address)

    # Starting and closing

    async def _open(self) -> None:
        is_first_call = self.status == Status.created
        await super()._open()
        if not is_first_call:
            return
        try:
            await register(self.scheduler_comm, PrivateDashboards(), PrivateDashboards.name)
            await self._share_settings()
            self._modules = ModuleSender(self.scheduler_comm)
            await self._modules.send()
            await self._add_memnesia()
            store_limit = config.size("cluster.store-limit", least=0)
            agent = ClusterAgent(store_limit, self._shape.sizes, bool(self._rescue))
            await register(self.scheduler_comm, agent, agent.name)
            if self._auto:
                await self._auto.begin(self.scheduler_comm, self._shape.memory)
            self._fleet = Fleet(
                await self._make_driver(),
                self._shape,
                self._plan,
                scheduler=self.scheduler_comm,
                address=self._worker_contact,
                tell=self._tell,
                token=self._token,
                address_advice=self._address_advice(),
            )
        except BaseException:
            await self._close_after_failure()
            raise
        self._fleet.start()

    async def _share_settings(self) -> None:
        text = worker_config.dumps(self._settings.values)
        with ignoring_outages():
            await self.scheduler_comm.set_metadata(keys=[worker_config.METADATA_KEY], value=text)

    async def _add_memnesia(self) -> None:
        if not self._memnesia:
            return
        try:
            from dask_hpcmem.memnesia import MemnesiaPlugin

            plugin = MemnesiaPlugin() if self._memnesia is True else copy.copy(self._memnesia)
            if not plugin.directory and not config.get("memnesia.directory"):
                plugin.directory = self._journal_directory()
            await register(self.scheduler_comm, plugin, "memnesia")
        except Exception as error:
            self._tell(f"Memory is not being recorded: the memnesia plugin failed: {error!r}")

    async def _connection_ended(self) -> None:
        if self.status == Status.running and self._fleet and self._scheduler_has_ended():
            self._scheduler_lost = BatchError("The scheduler has closed, so its jobs were ended.")
            self._tell(str(self._scheduler_lost))
            await self._fleet.close(scheduler_is_there=False)

    async def _shut(self) -> None:
        if self.status == Status.closed:
            return
        self._stop_adapting()
        if self._modules:
            self._modules.close()
        jobs_are_gone = self._fleet is None
        try:
            await self._record_need()
            if self._fleet:
                jobs_are_gone = await self._fleet.close()
            if self._scheduler_lost:
                self.shutdown_scheduler = False  # or Dask would wait for it to answer
            await super()._shut()
        finally:
            await self._clean_up(jobs_are_gone)

    async def _record_need(self) -> None:
        if self._auto:
            await self._auto.finish(scheduler_is_there=not self._scheduler_lost)

    # The plan

    def scale(self, n: int = 0, memory: str | None = None, cores: int | None = None) -> Any:
        """Scale to ``n`` jobs, or to as many as give this much memory or this many cores."""
        jobs = [number("The number to scale to", n), *self._in_jobs(cores, memory)]
        self._plan_jobs(math.ceil(max(jobs)))
        self._user_scaled()
        return NoOpAwaitable() if self.asynchronous else None

    scale_up = scale

    async def scale_down(self, workers: Iterable[str]) -> None:
        """End the jobs that have these names, or whose workers do, after moving their results."""
        self._plan.remove({place[0] for place in map(self._shape.parse, workers) if place})
        self._follow_plan()

    def adapt(self, Adaptive: type[Adaptive] = JobAdaptive, *args: Any, **kwargs: Any) -> Adaptive:
        """Scale with the work; the arguments are those of ``SpecCluster.adapt``."""
        given = inspect.signature(super().adapt).bind(Adaptive, *args, **kwargs).arguments
        options = given.get("kwargs", {})
        if Adaptive is JobAdaptive:
            check_options(options)
        least, most = bounds(given, self._in_jobs, self._shape.workers)
        self._user_scaled()
        return super().adapt(Adaptive, minimum=least, maximum=most, **options)

    def _in_jobs(self, cores: int | None, memory: str | None) -> list[float]:
        """How many jobs give these cores, and how many this memory."""
        jobs = []
        if cores is not None:
            jobs.append(number("cores", cores, 10**8) / self._job_cores())
        if (size := size_in_bytes("memory", memory, may_be_zero=True)) is not None:
            jobs.append(size / self._job_memory())
        return jobs

    def _user_scaled(self) -> None:
        """New jobs get the present settings, as a LocalCluster's would, and a fresh start."""
        if self._fleet and self.status == Status.running:
            if self._settings.update():
                self._call_soon(self._share_settings)
            if self._modules:
                self._call_soon(self._modules.send)
            self._call_soon(partial(self._fleet.wake, after_errors=True))

    def _plan_jobs(self, n: int) -> None:
        is_closing = self.status in (Status.closing, Status.closed)
        self._plan.resize(0 if is_closing else n, lambda k: self._worth(self._shape.job_name(k)))
        self._call_soon(self._follow_plan)

    def _worth(self, name: str) -> tuple[bool, ...]:
        """Orders jobs by how much would be lost with them."""
        job = self._job_in(name)
        if job is None or job.over:
            return (False,)
        # A slot's workers may be those of a job that is waiting for its successor.
        staffed = job.responding or (job.attempt > 0 and name in self._staffed_slots())
        return True, staffed, job.status.state is JobState.RUNNING, job.id is not None

    def _staffed_slots(self) -> set[str | None]:
        workers = list(self.scheduler_info["workers"].values())
        return {self._shape.slot_name(worker["name"]) for worker in workers}

    def _call_soon(self, function: Any) -> None:
        self.loop.add_callback(function)  # type: ignore[union-attr]

    def _follow_plan(self) -> None:
        if self._fleet:
            self._fleet.follow_plan()

    def _job_in(self, name: str) -> Job | None:
        place = self._shape.parse(name)
        return self._fleet.job_in(place[0]) if self._fleet and place else None

    # The plan as Dask expects to see it

    @property
    def plan(self) -> set[str]:
        """The names of the workers that are wanted."""
        workers: set[str] = set()
        for slot in self._plan.slots:
            job = self._fleet.job_in(slot) if self._fleet else None
            workers.update(self._shape.worker_names(slot, job.attempt if job else 0))
        return workers

    requested = plan

    def _specifications(self) -> dict[str, Any]:
        spec = {key: value for key, value in self.new_spec.items() if key != "group"}
        if self._shape.workers > 1:
            spec["group"] = [f"-{n}" for n in range(self._shape.workers)]
        return dict.fromkeys(map(self._shape.job_name, self._plan.slots), spec)

    def _handle(self, name: str) -> JobHandle:
        return JobHandle(self, name)

    async def _settle(self) -> None:
        if self._fleet:
            self._fleet.follow_plan()
            await self._fleet.supervisor.settle(_SUBMISSION_WAIT)

    def _worker_joined(self, name: str) -> None:
        if self._fleet:
            self._fleet.worker_joined(name)

    def _worker_left(self, name: str) -> None:
        if self._fleet:
            self._fleet.worker_left(name)

    # Saying what is going on

    async def _await_workers(self, n_workers: int, timeout: Any) -> None:
        started, patience = time.monotonic(), parse_timedelta(timeout) or math.inf
        if self.status == Status.created:
            await self
        fleet = self._fleet
        if fleet is None or self.status != Status.running:
            raise BatchError("The cluster is not running, so no worker will come.")
        fleet.wake()
        while not self._scheduler_lost and self.status == Status.running:
            workers = (await self.scheduler_comm.identity())["workers"]
            # Also known here, so that what the caller looks at next agrees.
            known = workers.keys() & self.scheduler_info["workers"].keys()
            running = {workers[a]["name"] for a in known if workers[a]["status"] == "running"}
            arrived = len(running - fleet.unwanted_workers())
            if arrived >= n_workers:
                return
            errors = fleet.errors()
            if errors and (len(self._plan.slots) - len(errors)) * self._shape.workers < n_workers:
                raise next(iter(errors.values())).with_traceback(None)
            if time.monotonic() - started > patience:
                await fleet.refresh_reasons()
                raise WorkersTimeout(arrived, n_workers, patience, fleet.what_is_awaited())
            fleet.notice_wait(time.monotonic() - started)
            await asyncio.sleep(0.1)
        raise self._scheduler_lost or BatchError("The cluster closed before the workers came.")

    def jobs(self) -> pd.DataFrame:
        """The cluster's batch jobs, ended ones too, as of the last poll.

        Returns
        -------
        pandas.DataFrame
            ``job_id``; ``state`` (pending, running, suspended, succeeded, failed or missing);
            ``reason``; ``host``; ``exit_code``; ``requested_mib``; ``native_state``, the batch
            system's own word; ``name``, which starts its workers' names; and ``workers``,
            the number that are connected.
        """
        return jobs_table(self._fleet)

    async def _collect_logs(self, cluster: bool, scheduler: bool, workers: Any) -> Any:
        logs = await super()._collect_logs(cluster, scheduler, workers)
        if self._fleet and workers is True:
            # Dask has the logs of connected workers. Those of the other jobs say what went wrong.
            jobs = [job for job in self._fleet.supervisor.jobs if job.id and not job.responding]
            ran = [job for job in jobs if job.status.host][-_MOST_LOGS:]
            try:
                texts = await self._fleet.supervisor.driver.logs(ran)
                logs.update({f"Job {job.id}": Log(text) for job, text in texts.items()})
            except Unavailable as error:
                logs["Jobs"] = Log(str(error))
        return logs

    def _tell(self, message: str) -> None:
        self._log_message(message)
        in_running_cell(tell, type(self).__name__, message)

    def _repr_html_(self, cluster_status: str | None = None) -> str:
        jobs = jobs_html(self._fleet) if self._fleet else ""
        return str(super()._repr_html_(cluster_status=(cluster_status or "") + jobs))
