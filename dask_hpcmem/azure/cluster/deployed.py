"""The life of a cluster whose scheduler and workers are the tasks of a Batch job."""

from __future__ import annotations

import asyncio
import atexit
import math
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask.utils import parse_timedelta
from distributed import Scheduler
from distributed.core import Status

from dask_hpcmem import config
from dask_hpcmem._dask.utils import format_dashboard_link, http_address, is_kernel
from dask_hpcmem.azure.api.credentials import AzureCredentials
from dask_hpcmem.azure.api.masking import HoldsSecrets
from dask_hpcmem.azure.api.sdk import models
from dask_hpcmem.azure.api.service import SYSTEM
from dask_hpcmem.azure.cluster import tunnel
from dask_hpcmem.azure.cluster.connection import Connection, suspecting
from dask_hpcmem.azure.cluster.deployment import Deployment
from dask_hpcmem.azure.cluster.driver import TaskDriver, task_id
from dask_hpcmem.azure.cluster.end_reason import check_alive
from dask_hpcmem.azure.cluster.journals import JournalCopies
from dask_hpcmem.azure.cluster.remote import RemoteScheduler, ask
from dask_hpcmem.azure.cluster.scaler import PoolScaler
from dask_hpcmem.azure.cluster.spec import ClusterSpec, WorkerSize
from dask_hpcmem.azure.errors import AzureError, NodesFailed
from dask_hpcmem.azure.node import journals
from dask_hpcmem.azure.node.admission import AdmissionPlugin
from dask_hpcmem.batch import Submission
from dask_hpcmem.deploy.cluster import BatchCluster, JobHandle, WorkersTimeout
from dask_hpcmem.deploy.fleet import register
from dask_hpcmem.deploy.security import PrivateFolder, new_security
from dask_hpcmem.deploy.shape import JobShape
from dask_hpcmem.errors import BadOption, HpcMemError
from dask_hpcmem.probe.job import JobInfo
from dask_hpcmem.threads import in_thread

if TYPE_CHECKING:
    from dask_hpcmem.memnesia import MemnesiaPlugin

_EXPLANATION_TIME = 10  # seconds past a time-out, for reading the logs that explain it
_OUT_OF_TOUCH = "  The scheduler is not answering."


class DeployedCluster(HoldsSecrets, BatchCluster):
    """Deploys a `ClusterSpec`, keeps in touch with it, and removes it."""

    _deployment: Deployment | None = None
    _driver: TaskDriver | None = None
    _scaler: PoolScaler | None = None
    _connection: Connection | None = None
    _journals: JournalCopies | None = None

    def __init__(
        self,
        spec: ClusterSpec,
        credentials: AzureCredentials,
        *,
        n_workers: int,
        memnesia: bool | MemnesiaPlugin,
        dashboard_port: int | None,
        quiet: bool,
        **kwargs: Any,
    ) -> None:
        self._spec, self._credentials, self._first_workers = spec, credentials, n_workers
        self._dashboard_port, self._memnesia, self._is_quiet = dashboard_port, memnesia, quiet
        self._size = WorkerSize(spec.cores, spec.memory)
        self._tunnel = tunnel.Tunnel()
        self._starting: asyncio.Future[None] | None = None
        self._duties: list[asyncio.Future[None]] = []
        self._last_said, self._began, self._pid = "", time.monotonic(), os.getpid()
        security = new_security()
        try:
            super().__init__(
                scheduler=self._local_scheduler(security) if spec.local_scheduler else None,
                worker={"cls": JobHandle, "options": {}},
                security=security,
                **kwargs,
            )
        except BaseException:  # Ctrl-C too
            if hasattr(self, "status"):
                self._close_now()
            raise

    # Starting

    def _describe_jobs(self, name: str) -> tuple[JobShape, bool | MemnesiaPlugin]:
        return JobShape(name, memory=self._spec.memory), self._memnesia

    def _local_scheduler(self, security: Any) -> dict[str, Any]:
        port = 8787 if self._dashboard_port is None else self._dashboard_port
        options = {"dashboard": True, "dashboard_address": f"{tunnel.HOST}:{port}", "port": 0}
        options.update(self._spec.scheduler_options, protocol="tls", security=security)
        return {"cls": Scheduler, "options": options}

    async def _open(self) -> None:
        if self.status == Status.closed:
            raise ValueError("Cluster is closed")
        self._starting = self._starting or asyncio.ensure_future(self._deploy())
        try:
            await self._starting
        except BaseException:
            await self._close_after_failure()
            raise

    async def _deploy(self) -> None:
        spec = self._spec
        if not self.worker_spec:
            self._plan_jobs(self._first_workers)
        if not spec.local_scheduler:
            await self._tunnel.listen(self._dashboard_port)
        deployment = Deployment(self.job_id, spec, self._credentials, self._tell)
        self._deployment = deployment
        atexit.register(self._close_now)
        self._say(f"creating the job {deployment.name}")
        await in_thread(deployment.create, len(self.worker_spec), self.security)
        if spec.local_scheduler:
            await in_thread(check_alive, deployment)
        else:
            async with suspecting(deployment, AzureError, NodesFailed):
                await self._reach_scheduler(deployment)
        await super()._open()
        assert self._fleet
        assert self._driver
        self._connection = Connection(deployment, self.scheduler, self._tell)
        self._scaler = PoolScaler(deployment, self._fleet, self._driver, self._size.slots_for)
        directory = config.get("memnesia.directory", getattr(self._memnesia, "directory", None))
        asking = partial(ask, self.scheduler_address, self.security)
        self._journals = JournalCopies(asking, directory, self._tell)
        duties = self._scaler.run(self._connection.alarm), self._journals.follow()
        self._duties = list(map(asyncio.ensure_future, [*duties, self._outlive(self._connection)]))
        self._say(f"the scheduler is up, and its dashboard is at {self.dashboard_link}")

    async def _reach_scheduler(self, deployment: Deployment) -> None:
        scheduler = RemoteScheduler(deployment, self.security)
        await scheduler.find(self._say)
        self._size = WorkerSize.on(
            scheduler.machine, deployment.placement.slots_per_node, self._spec
        )
        self._shape = replace(
            self._shape, memory=self._size.memory, max_memory=self._size.max_memory
        )
        self._tunnel.lead_to(scheduler.external_address, self.security)
        self.scheduler = scheduler
        await in_thread(deployment.extend, deployment.term)

    async def _make_driver(self) -> TaskDriver:
        assert self._deployment
        await register(self.scheduler_comm, AdmissionPlugin(), AdmissionPlugin.name)
        if self._spec.local_scheduler:
            journals.serve(self.scheduler, self._folder.path)
        self._driver = TaskDriver(
            self._deployment.service, self._deployment.name, self._worker_task
        )
        return self._driver

    def _worker_task(self, submission: Submission, slot: int) -> models.BatchTaskCreateOptions:
        identity, memory = task_id(submission, slot), submission.memory
        variables = {
            "HPCMEM_SCHEDULER": self._worker_contact,
            "HPCMEM_WORKER_NAME": self._shape.job_name(slot, submission.attempt),
            "HPCMEM_WORKER_THREADS": 1 if self._shape.is_large(memory) else self._size.cores,
            **JobInfo(SYSTEM, identity, memory).variables(),
        }
        fields = self._spec.environment.task_fields("dask_hpcmem.azure.node.worker", variables)
        slots = self._size.slots_for(memory)
        return models.BatchTaskCreateOptions(id=identity, required_slots=slots, **fields)

    def _say(self, news: str) -> None:
        if news != self._last_said:
            self._last_said = news
            self._log_message(news)
            minutes, seconds = divmod(round(time.monotonic() - self._began), 60)
            if not self._is_quiet:
                stream = sys.stdout if is_kernel() else sys.stderr  # Jupyter paints stderr red
                print(f"{SYSTEM} [{minutes}:{seconds:02}] {news}", file=stream, flush=True)

    # Scaling

    def scale(self, n: int = 0, memory: str | None = None, cores: int | None = None) -> Any:
        """Scale to ``n`` workers, or to as many as give this much memory or this many cores."""
        if self._scheduler_lost and (n or memory or cores):
            raise self._scheduler_lost.with_traceback(None)
        return super().scale(n, memory, cores)

    def _job_cores(self) -> int:
        return _known(self._size.cores, "cores")

    def _job_memory(self) -> int:
        return _known(self._size.memory, "memory")

    def _plan_jobs(self, n: int) -> None:
        jobs = self._fleet.supervisor.live_jobs if self._fleet else []
        self._crowds = Counter[str](job.status.host for job in jobs if job.status.host)
        super()._plan_jobs(n)

    def _worth(self, name: str) -> tuple[Any, ...]:
        """Keep the scheduler's neighbours, then the fullest nodes, so that the others empty."""
        job, run = self._job_in(name), self._deployment and self._deployment.scheduler
        host = job.status.host if job else ""
        return super()._worth(name)[:2], bool(run and host == run.node), self._crowds[host], host

    async def _await_workers(self, n_workers: int, timeout: Any) -> None:
        if self.status == Status.created:
            await self
        wait = partial(super()._await_workers, n_workers)
        if not self._connection:
            return await wait(timeout)
        patience = parse_timedelta(timeout) or math.inf
        deadline = time.monotonic() + patience
        waiting = asyncio.ensure_future(self._connection.through_outages(wait, deadline))
        try:
            while not waiting.done():
                if self._scheduler_lost:
                    raise self._scheduler_lost.with_traceback(None)
                late = time.monotonic() - deadline
                if late > (_EXPLANATION_TIME if self._is_subscribed else 0):
                    arrived = len(self.scheduler_info["workers"])
                    raise WorkersTimeout(arrived, n_workers, patience, _OUT_OF_TOUCH)
                await asyncio.wait([waiting], timeout=0.1)
                if not waiting.done():
                    self._check_progress(n_workers)
            waiting.result()
        finally:
            waiting.cancel()

    def _check_progress(self, n_workers: int) -> None:
        if self._scaler and self._driver:
            most, why = self._scaler.limit
            if n_workers > most:
                raise NodesFailed(f"{n_workers} workers will never come. {why}")
            arrived = len(self.scheduler_info["workers"])
            self._say(f"{arrived} of {n_workers} workers; {self._driver.waiting_for}")

    # Closing

    async def _connection_ended(self) -> None:
        if self._connection:  # it need not mean that the scheduler has closed
            self._connection.alarm.set()

    async def _outlive(self, connection: Connection) -> None:
        """Keep the cluster alive, and remove it if it ends before it is closed."""
        assert self._deployment
        assert self._fleet
        self._scheduler_lost = await connection.keep(self._resubscribe)
        self._tell(
            f"{self._scheduler_lost}\nThe cluster has ended, and its nodes are being removed."
        )
        self._stop_calling_scheduler()
        await self._wind_down()
        await self._fleet.close(scheduler_is_there=False)
        await self.scheduler.close()
        self.scheduler_info["workers"].clear()
        await in_thread(self._deployment.remove)

    async def _wind_down(self) -> None:
        """End our duties, and save the journals while their nodes and container last."""
        others = [duty for duty in self._duties if duty is not asyncio.current_task()]
        # Again and again: before Python 3.12, asyncio.wait_for can swallow a cancellation.
        while running := [duty for duty in others if duty.cancel()]:
            await asyncio.wait(running, timeout=0.05)
        if self._driver:
            self._driver.job_is_ending = True
        if self._journals and self._connection and self._deployment:
            if await self._connection.scheduler_answers():
                await self._journals.finish()
            elif self._scheduler_lost:
                await in_thread(self._journals.store, self._deployment.last_journals())

    async def _shut(self) -> None:
        starting = self._starting
        if starting and starting is not asyncio.current_task():
            starting.cancel()
        self._tunnel.close()
        if self.status != Status.closed:
            await self._record_need()  # winding down ends the recording
            await self._wind_down()
        if isinstance(self.scheduler, RemoteScheduler):
            self.shutdown_scheduler = False  # Dask would wait for ever on one that hangs
        await super()._shut()

    async def _clean_up(self, jobs_are_gone: bool) -> None:
        try:
            if isinstance(self.scheduler, RemoteScheduler) and not self._scheduler_lost:
                await self.scheduler.dismiss()
        finally:
            await in_thread(self._remove_traces)

    def _remove_traces(self) -> None:
        if self._deployment:
            self._deployment.remove()
        if "_folder" in vars(self):
            self._folder.remove()
        atexit.unregister(self._close_now)

    def _close_now(self) -> None:
        """Close at exit or after Ctrl-C, with no time limit, whatever state the loop is in."""
        if os.getpid() != self._pid:  # a forked child has our exit handlers
            return
        try:
            if self._has_own_thread:
                self.close()
        finally:
            self._remove_traces()

    # Looking

    async def _collect_logs(self, cluster: bool, scheduler: bool, workers: Any) -> Any:
        is_up = self.status == Status.running and not self._scheduler_lost
        return await super()._collect_logs(cluster, is_up and scheduler, is_up and workers)

    def _journals_here(self, on_scheduler: str) -> Path:
        """For `Memnesia.journals`, which calls it off the event loop: a run's copy, up to date."""
        assert self._journals
        loop: Any = self.loop
        if self.status == Status.running:
            asyncio.run_coroutine_threadsafe(self._journals.catch_up(), loop.asyncio_loop).result()
        return self._journals.folder(Path(on_scheduler).name)

    @cached_property
    def _folder(self) -> PrivateFolder:
        return PrivateFolder(Path(tempfile.gettempdir()))

    @property
    def job_id(self) -> str:
        """The name of the cluster's Batch job."""
        return f"hpcmem-{self._token}"

    @property
    def dashboard_link(self) -> str:
        """The dashboard's address on this machine's loopback."""
        if isinstance(self.scheduler, Scheduler):
            return str(format_dashboard_link(*http_address(self.scheduler)))
        return str(format_dashboard_link(tunnel.HOST, self._tunnel.port)) if self.scheduler else ""

    @property
    def connection_file(self) -> Path:
        """Give this to `dask_hpcmem.connect` for a second client on this machine."""
        if self.status != Status.running:
            raise HpcMemError("The cluster is not running, so there is nothing to connect to.")
        return self._folder.write_connection_file(self.scheduler_address, self.security)


def _known(value: int | None, option: str) -> int:
    if value is None:
        raise BadOption(f"A worker's {option} is not known here: give the cluster {option}=.")
    return value
