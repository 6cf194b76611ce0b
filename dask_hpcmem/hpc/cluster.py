"""Dask workers as the jobs of a batch system that is driven by commands."""

from __future__ import annotations

import os
import re
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import cloudpickle
import dask.config
from dask.utils import parse_timedelta
from distributed import Security
from distributed.utils import format_dashboard_link

from dask_hpcmem import cache, config, history
from dask_hpcmem._dask import jobqueue
from dask_hpcmem.arguments import number
from dask_hpcmem.batch import Submission
from dask_hpcmem.deploy.auto_memory import AutoMemory
from dask_hpcmem.deploy.cluster import BatchCluster, parse_max_job_memory
from dask_hpcmem.deploy.security import PrivateFolder, new_security
from dask_hpcmem.deploy.shape import JobShape
from dask_hpcmem.errors import BadOption, HpcMemWarning
from dask_hpcmem.hpc.driver import CommandDriver
from dask_hpcmem.hpc.watchdog import Watchdog
from dask_hpcmem.hpc.worker_job import JobContext, WorkerJob

if TYPE_CHECKING:
    from dask_hpcmem.memnesia import MemnesiaPlugin

_LOOPBACK = "127.0.0.1"
_LOG_FOLDER = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")
# The arguments of any system's job that have a default in the ``jobqueue`` settings.
_JOB_ARGUMENTS = (
    *("job_name", "cores", "memory", "processes", "python", "death_timeout", "local_directory"),
    *("worker_command", "worker_extra_args", "job_extra_directives", "job_directives_skip"),
    *("job_script_prologue", "log_directory", "shebang", "queue", "walltime"),
)


class CommandCluster(jobqueue.Cluster, BatchCluster):
    """A subclass also derives from dask-jobqueue's class for its system.

    ``site`` holds arguments of our own for `Dialect.detect`.
    """

    _our_job_cls: ClassVar[type[WorkerJob]]
    _folder: PrivateFolder | None = None
    _watchdog: Watchdog | None = None

    def __init__(
        self,
        n_workers: int = 0,
        job_cls: Any = None,
        loop: Any = None,
        security: Security | bool | None = None,
        *args: Any,
        renew: bool = True,
        max_job_memory: str | int | None = None,
        rescue: bool | None = None,
        memnesia: bool | MemnesiaPlugin = True,
        site: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        job_cls = _built_on(self._our_job_cls, job_cls or type(self).job_cls)
        job_cls.dialect_class.require(job_cls.submit_command)
        config.restore_defaults()
        section = kwargs.get("config_name") or job_cls.default_config_name()
        # Jobs are submitted for days, and must not change when the configuration does.
        for name in (*_JOB_ARGUMENTS, *job_cls.own_arguments, "scheduler_options"):
            key = f"jobqueue.{section}.{'name' if name == 'job_name' else name}"
            if (value := dask.config.get(key, None, override_with=kwargs.get(name))) is not None:
                kwargs[name] = value
        if is_auto := history.is_auto(kwargs.get("memory")):
            del kwargs["memory"]
        kwargs = job_cls.checked_options(kwargs)
        if is_auto:
            self._auto = _auto_memory(job_cls, kwargs, max_job_memory, memnesia)
            kwargs["memory"], max_job_memory = self._auto.memory, self._auto.most
        number("n_workers", n_workers or 0)
        self._rescue = rescue
        self._wishes = renew, max_job_memory, memnesia

        options = dict(kwargs.get("scheduler_options") or {})
        security = _choose_security(security, kwargs.get("protocol"), options)
        # Given no address, Dask would serve its pages of logs on the scheduler's own network.
        if not options.setdefault("dashboard_address", f"{_LOOPBACK}:8787"):
            options.update(dashboard=False, dashboard_address=f"{_LOOPBACK}:0")
        private_dashboard = str(options["dashboard_address"]).startswith(
            ("127.", "localhost", "[::1]")
        )

        dialect = job_cls.dialect_class.detect({**kwargs, **(site or {})})
        self._context = JobContext(dialect, private_dashboard=private_dashboard)
        with suppress(FileNotFoundError):  # then no relative path means anything here either
            self._context.working_directory = os.getcwd()

        kwargs.update(scheduler_options=options, context=self._context)
        try:
            super().__init__(n_workers, job_cls, loop, security, *args, **kwargs)
        except BaseException:
            self._remove_traces(jobs_are_gone=self._fleet is None)
            raise

    def _describe_jobs(self, name: str) -> tuple[JobShape, bool | MemnesiaPlugin]:
        renew, max_job_memory, memnesia = self._wishes
        job = self._sample_job
        dialect = self._context.dialect
        for doubt in dialect.doubts(job.request):
            warnings.warn(doubt, HpcMemWarning, stacklevel=2)
        maximum = parse_max_job_memory(max_job_memory, job.request.memory, memnesia)
        if maximum:
            dialect.check_memory_can_grow(job.request.extra)
        limits = [
            parse_timedelta(config.get("cluster.run-limit"))
            or dialect.choices(dialect.split(job.job_script())[0]).run_limit,
            job.lifetime,
        ]
        shape = JobShape(
            prefix=name,
            workers=job.worker_processes,
            memory=job.request.memory,
            max_memory=maximum,
            run_limit=min(filter(None, limits), default=None),
            renew=renew and job.lifetime is None,
        )
        return shape, memnesia

    def scale(  # type: ignore[override]
        self,
        n: int | None = None,
        jobs: int = 0,
        memory: str | None = None,
        cores: int | None = None,
    ) -> Any:
        """Scale to ``n`` workers, or to this many jobs, cores or bytes, in whole jobs."""
        if n is not None:  # dask-jobqueue would round -1 up to no jobs, and end them all
            number("The number to scale to", n)
        return super().scale(n, jobs, memory, cores)

    def _address_advice(self) -> str:
        options = self.scheduler_spec["options"]
        was_chosen = any(map(options.get, ("host", "interface", "contact_address")))
        if was_chosen or "://127." not in self._worker_contact:
            return ""
        return (
            f"The scheduler has ended up on loopback, at {self._worker_contact}, where no other "
            "host can reach it. Pass interface= with the network that leads to the compute nodes: "
            f"dask-hpcmem doctor {self._context.dialect.section} lists those to try."
        )

    def _journal_directory(self) -> str | None:
        logs: str | None = self._sample_job.log_directory
        return logs

    async def _make_driver(self) -> CommandDriver:
        job = self._sample_job
        shared = os.path.expanduser(os.path.expandvars(self.shared_temp_directory or "~"))
        self._folder = folder = PrivateFolder(Path(shared))
        if self._worker_contact.startswith(("tls://", "wss://")):
            self._context.key_files = folder.key_files(self.security, "worker")
        if not job.log_directory:
            self._context.log_directory = _new_log_directory(self._token, Path(shared))
        self.connection_file = folder.write_connection_file(self.scheduler_address, self.security)
        if self._settings.values:
            plugin: Any = self._settings.fallback()
            await self.scheduler_comm.register_worker_plugin(
                plugin=cloudpickle.dumps(plugin), name=plugin.name, idempotent=True
            )
        by_path = job.setting("use_stdin") is not None and not job.setting("use_stdin")
        driver = CommandDriver(
            self._context.dialect,
            self._render,
            log_folder=self._sample_job.request.log_folder,
            save_script=partial(folder.write, mode=0o700) if by_path else None,
            submit_command=job.submit_command,
            cancel_command=job.cancel_command,
        )
        prefix = driver.name_prefix and f"{driver.name_prefix}{self._token}-"
        self._watchdog = Watchdog(driver.dialect, prefix, folder.path, job.cancel_command)
        driver.on_accepted = self._watchdog.watch
        return driver

    def _render(self, submission: Submission) -> str:
        assert self._folder
        with suppress(OSError):  # the disk is full, or we have closed and only look for a log
            self._context.settings = self._settings.write_for_jobs(self._folder)
        shape = self._shape
        is_array = len(submission.slots) > 1
        name = shape.prefix if is_array else shape.job_name(submission.slots[0], submission.attempt)
        job = self._new_job(self._worker_contact, name, submission=submission, shape=shape)
        return str(job.job_script())

    async def _clean_up(self, jobs_are_gone: bool) -> None:
        self._remove_traces(jobs_are_gone)

    def _remove_traces(self, jobs_are_gone: bool) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog:
            watchdog.release(jobs_are_gone)
        if self._folder:
            self._folder.remove()
        if self._context.log_directory:
            cache.release(self._context.log_directory)

    @property
    def dashboard_link(self) -> str:
        """The address of the dashboard, on the host that it listens on."""
        server = getattr(self.scheduler, "http_server", None)
        if server is None or not super().dashboard_link:
            return str(super().dashboard_link)
        on_every_address = server.address in ("0.0.0.0", "::")
        host = f"[{server.address}]" if ":" in server.address else server.address
        link = (
            super().dashboard_link if on_every_address else format_dashboard_link(host, server.port)
        )
        prefix = (self.scheduler_spec["options"].get("http_prefix") or "").strip("/")
        plain = f":{server.port}/status"
        return str(link.replace(plain, f":{server.port}/{prefix}/status") if prefix else link)


def _built_on(ours: type[WorkerJob], job_cls: type) -> Any:
    """Let a user's subclass of dask-jobqueue's job class build on ours instead."""
    if issubclass(job_cls, ours):
        return job_cls
    return ours if issubclass(ours, job_cls) else type(job_cls.__name__, (job_cls, ours), {})


def _auto_memory(
    job_cls: type[WorkerJob], options: Mapping[str, Any], max_job_memory: Any, memnesia: object
) -> AutoMemory:
    extra = map(str, options.get("job_extra_directives") or ())
    job_cls.dialect_class.check_memory_can_grow(extra, "memory='auto'")
    for name in job_cls.own_arguments:
        if name.endswith("mem") and options.get(name):
            raise BadOption(f"memory='auto' cannot size a job that {name}= fixes. Leave that out.")
    shape = {name: options.get(name) for name in ("cores", "processes")}
    first = history.first_memory(shape["cores"] or 1)
    return AutoMemory("cluster", options.get("name"), shape, first, max_job_memory, memnesia)


def _choose_security(
    security: Security | bool | None, protocol: str | None, scheduler_options: dict[str, Any]
) -> Security | None:
    """Mutual TLS, unless the user has asked for something else."""
    security = scheduler_options.get("security") if security is None else security
    if isinstance(security, Security | dict):
        return Security(**security) if isinstance(security, dict) else security
    host = str(scheduler_options.get("host") or "")
    protocol = scheduler_options.get("protocol") or protocol or host.rpartition("://")[0] or "tls"
    if security is False or (security is None and not protocol.startswith(("tls", "wss"))):
        return None
    configured = Security()
    has_keys = configured.get_tls_config_for_role("scheduler")["cert"]
    return configured if has_keys and security is None else new_security()


def _new_log_directory(token: str, shared: Path) -> Path:
    """A folder in the user's cache or else in ``shared``, in either of which old ones make way."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{token}"
    folder = cache.directory() / "logs" / name
    try:
        folder.mkdir(mode=0o700, parents=True)
    except OSError as error:
        said = f"Cannot write to the cache, {cache.directory()}: {error.strerror}."
        folder = shared.absolute() / f"dask-hpcmem-logs-{os.getuid()}" / name
        folder.mkdir(mode=0o700, parents=True)
        warnings.warn(
            f"{said} The jobs' logs go to {folder}. To choose a place, pass log_directory= or "
            "set XDG_CACHE_HOME.",
            HpcMemWarning,
            stacklevel=2,
        )
    cache.claim(folder)
    cache.prune(folder.parent, _LOG_FOLDER, (".out", ".err"), idle=config.seconds("lsf.keep-logs"))
    return folder
