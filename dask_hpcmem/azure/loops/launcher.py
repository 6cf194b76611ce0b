"""The Batch jobs and tasks of a detached loop.

A Batch job ends with its last task, and takes its own pool with it, whether or not anybody is
watching. So a retry that comes later goes in a new one, and a loop may have several.
"""

from __future__ import annotations

import asyncio
import itertools
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

from dask_hpcmem import config, units
from dask_hpcmem.azure.api import calls, inventory, tags
from dask_hpcmem.azure.api.credentials import Registry
from dask_hpcmem.azure.api.masking import mask
from dask_hpcmem.azure.api.sdk import models, word
from dask_hpcmem.azure.api.service import BULK, SYSTEM, Service
from dask_hpcmem.azure.api.storage import Storage
from dask_hpcmem.azure.api.tasks import JobTasks, for_each, status_of
from dask_hpcmem.azure.errors import AzureError
from dask_hpcmem.azure.loops.options import BackendOptions
from dask_hpcmem.azure.loops.tasks import LOGS, SETUP_FAILED, Tasks, container_of, task_number
from dask_hpcmem.azure.pools.formulas import has_stalled
from dask_hpcmem.azure.pools.status import PoolStatus, quote_failure
from dask_hpcmem.batch import (
    Cause,
    Job,
    JobsFailed,
    JobState,
    JobStatus,
    QueueFull,
    Submission,
    SubmissionRefused,
    Unavailable,
)
from dask_hpcmem.errors import BadOption
from dask_hpcmem.loops.detached.store import Store
from dask_hpcmem.loops.errors import StoreError
from dask_hpcmem.threads import in_thread

_CLOSED = ("JobCompleted", "JobBeingTerminated", "JobBeingDeleted", "JobNotFound")
_OBEYS_TASKS = "performexitoptionsjobaction"
_LOG_BYTES = 64 * 1024


class ChunkLauncher:
    """The `~dask_hpcmem.loops.detached.launcher.Launcher` for Azure Batch.

    A job's id is ``BATCH-JOB/TASK``.
    """

    system = SYSTEM
    max_submission = 10 * BULK
    memory = max_memory = None

    def __init__(
        self,
        service: Service,
        storage: Storage,
        store: Store,
        settings: BackendOptions,
        registry: Registry | None,
        round_: int,
        warn: Callable[[str], None],
    ) -> None:
        self.merges = settings.cloud_merge
        self._service, self._storage, self._store = service, storage, store
        self._settings, self._registry, self._round, self._warn = settings, registry, round_, warn
        self._chunks = store.manifest.layout.chunks
        self._max_running = store.manifest.layout.max_running
        self._prefix = f"loop-{store.manifest.id}-{store.manifest.token}-"
        self._open_job: str | None = None
        self._added: set[int] = set()  # to the open job
        self._called_off, self._impatient = threading.Event(), threading.Event()
        self._pool_reports: dict[str, tuple[float, str]] = {}

    async def submit(self, submission: Submission) -> list[str]:
        try:
            return await in_thread(self._submit, submission)
        except (BadOption, StoreError) as error:
            kind = SubmissionRefused if isinstance(error, BadOption) else Unavailable
            raise kind(str(error)) from None
        except asyncio.CancelledError:
            self._called_off.set()  # or its thread would start a pool that nobody wants
            self.stop_waiting()
            raise

    async def find(self, submission: Submission) -> None:
        """There is no need to look: a task that is sent twice to a job is added once."""

    async def poll(self, jobs: Sequence[Job]) -> dict[Job, JobStatus]:
        statuses = {}
        for batch_job, tasks in _by_batch_job(jobs).items():
            said = await self._statuses(batch_job, tasks)
            if any(s.state is JobState.PENDING or s.cause for s in said.values()):
                said = await self._explained(batch_job, said)
            unready = [tasks[task] for task, s in said.items() if s.exit_code == SETUP_FAILED]
            if unready and self._round_of(batch_job) == self._round:
                log = await in_thread(self._log, unready[0]) or ""
                if " failed on node " in log.partition("\n")[0]:  # not the function's own exit
                    raise JobsFailed(f"No node could be set up. {quote_failure(log)}{self._kept}")
            statuses.update({tasks[task]: status for task, status in said.items()})
        return statuses

    async def cancel(self, jobs: Sequence[Job]) -> None:
        for batch_job, tasks in _by_batch_job(jobs).items():
            await JobTasks(self._service, batch_job).end(list(tasks))

    async def logs(self, jobs: Sequence[Job]) -> dict[Job, str]:
        texts = await for_each(self._log, jobs)
        return {job: text for job, text in zip(jobs, texts, strict=True) if text is not None}

    def stop_waiting(self) -> None:
        self._impatient.set()

    async def release(self, jobs: Sequence[Job]) -> None:
        def terminate() -> None:
            for batch_job in self._active_jobs(up_to_round=self._round):
                self._service.terminate_job(batch_job)

        await in_thread(terminate)

    async def discard(self) -> None:
        def remove() -> dict[str, str]:
            items = [inventory.Item("job", str(job.id)) for job in self._batch_jobs()]
            return inventory.remove(self._service, self._storage, items)

        if left := await in_thread(remove):
            reasons = "\n".join(f"  {item}: {why}" for item, why in left.items())
            raise AzureError(
                f"These may be left in the account:\n{reasons}\n"
                f"Remove them with: dask-hpcmem jobs delete --azure {self._store.manifest.id}"
            )

    def _submit(self, submission: Submission) -> list[str]:
        tasks = {n: task_number(self._chunks, n, submission.attempt) for n in submission.slots}
        homes = dict(self._inherited)
        if self._max_running and homes and self._active_jobs(up_to_round=self._round - 1):
            # A task can wait only for one of its own Batch job.
            raise QueueFull("max_running leaves no room until the chunks from before have ended.")
        unsent = [slot for slot, task in tasks.items() if task not in homes]
        for start in range(0, len(unsent), BULK):
            slots = unsent[start : start + BULK]
            homes.update(dict.fromkeys(map(tasks.__getitem__, slots), self._add(slots, submission)))
        return [f"{homes[task]}/{task}" for task in tasks.values()]

    @cached_property
    def _inherited(self) -> dict[int, str]:
        """The Batch job of each task that lives on from before the loop was resumed.

        A process that crashed may have added some that the ledger does not know.
        """
        service, homes = self._service, {}
        for batch_job in self._active_jobs(up_to_round=self._round - 1) if self._round else ():
            tasks = service.listing(service.batch.list_tasks, batch_job, select=["id"])
            homes.update({int(str(task.id)): batch_job for task in tasks})
            self._end_with_last_task(batch_job)
        return homes

    def _add(self, slots: Sequence[int], submission: Submission) -> str:
        """Add tasks to a Batch job that is still open, and return its id."""
        service, attempt = self._service, submission.attempt
        chunks = [slot for slot in slots if slot < self._chunks]
        for _ in range(3):
            if self._called_off.is_set():
                raise Unavailable("The submission was called off.")
            maker = Tasks(self._store, self._storage, self._settings, self._registry)
            is_new = self._open_job is None
            batch_job = self._open_job or self._find_or_create(maker, submission)
            added = self._added | {task_number(self._chunks, chunk, attempt) for chunk in chunks}
            turns = self._turns(batch_job, [task_number(self._chunks, n, attempt) for n in chunks])
            tasks = [maker.chunk(n, attempt, after) for n, after in zip(chunks, turns, strict=True)]
            tasks += [maker.merge(attempt, after=added)] if self._chunks in slots else []
            with calls.ignoring(*_CLOSED):
                service.add_tasks(batch_job, tasks)
                if is_new:
                    self._end_with_last_task(batch_job)
                self._open_job, self._added = batch_job, added
                return batch_job
            self._open_job, self._added = None, set()
        raise Unavailable(f"The Batch jobs {self._prefix}* end before they can be given tasks.")

    def _turns(self, batch_job: str, numbers: Sequence[int]) -> list[int | None]:
        """For each new task, the one to wait for: a job's chunks stand in ``max_running`` lines."""
        if not self._max_running:
            return [None] * len(numbers)
        lines: dict[str, list[str]] = {}
        with calls.ignoring(*_CLOSED):
            for task in self._service.listing(
                self._service.batch.list_tasks,
                batch_job,
                filter="state ne 'completed'",
                select=["id", "displayName", "dependsOn"],
            ):
                if task.display_name != "merge" and int(str(task.id)) not in numbers:
                    lines[str(task.id)] = (task.depends_on and task.depends_on.task_ids) or []
        ends = sorted(map(int, lines.keys() - set(itertools.chain(*lines.values()))))
        free = min(len(numbers), self._max_running - len(ends))
        return [*[None] * free, *ends, *numbers][: len(numbers)]

    def _end_with_last_task(self, batch_job: str) -> None:
        # Not when the job is made: with no task yet, it would end at once.
        ending = models.BatchJobUpdateOptions(all_tasks_complete_mode="terminatejob")
        with calls.ignoring(*_CLOSED):
            self._service.call(self._service.batch.update_job, batch_job, ending)

    def _find_or_create(self, maker: Tasks, submission: Submission) -> str:
        for number in itertools.count(1):
            batch_job = f"{self._prefix}{self._round}-{number}"
            found = self._service.job(batch_job)
            if found is None:
                self._create(batch_job, maker, submission)
                break
            # One that an earlier version made would refuse our tasks' exit conditions.
            if word(found.state) == "active" and word(found.task_failure_mode) == _OBEYS_TASKS:
                break
        return batch_job

    def _create(self, batch_job: str, maker: Tasks, submission: Submission) -> None:
        settings, service = self._settings, self._service
        marks = container_of(self._store).tags() or {}
        if settings.pool:
            pool = models.BatchPoolInfo(pool_id=settings.pool)
        else:
            delivered = {each.slot for each in self._store.receipts() if not each.failed}
            left = max(
                self._chunks - len(delivered), sum(n < self._chunks for n in submission.slots)
            )
            left = min(left, self._max_running or left)
            size = settings.scaling.size(settings.tasks_per_node, left)
            options = settings.pool_options(self._registry)
            pool = options.auto_pool("hpcmem-loop", service, marks, size, self._warn)
        job = models.BatchJobCreateOptions(
            id=batch_job,
            pool_info=pool,
            uses_task_dependencies=True,
            task_failure_mode=_OBEYS_TASKS,
            job_preparation_task=maker.preparation(),
            job_release_task=maker.release(),
            constraints=models.BatchJobConstraints(max_wall_clock_time=settings.lifetime),
            metadata=tags.to_metadata(marks),
        )
        try:
            service.create_job(job, self._warn, self._impatient)
        except AzureError as error:
            if self._impatient.is_set() and error.code.endswith("QuotaReached"):
                raise QueueFull(str(error)) from None
            raise

    def _batch_jobs(self) -> list[models.BatchJob]:
        service, ours = self._service, f"startswith(id,'{self._prefix}')"
        found = service.listing(service.batch.list_jobs, filter=ours, select=["id", "state"])
        return [job for job in found if re.fullmatch(r"\d+-\d+", str(job.id)[len(self._prefix) :])]

    def _active_jobs(self, up_to_round: int) -> list[str]:
        active = (str(job.id) for job in self._batch_jobs() if word(job.state) == "active")
        return [batch_job for batch_job in active if self._round_of(batch_job) <= up_to_round]

    def _round_of(self, batch_job: str) -> int:
        return int(batch_job.split("-")[-2])

    async def _statuses(self, batch_job: str, tasks: Collection[str]) -> dict[str, JobStatus]:
        found = await JobTasks(self._service, batch_job).find(tasks)
        return {name: status_of(task, "waiting for a node") for name, task in found.items()}

    async def _explained(self, batch_job: str, said: dict[str, JobStatus]) -> dict[str, JobStatus]:
        """Add what the tasks do not show: that their job has ended, or why they have no node."""
        found = await in_thread(self._service.job, batch_job)
        if found is None or word(found.state) == "deleting":
            return {}
        if word(found.state) == "terminating":
            # Batch says why only once the job has completed, and that decides about retries.
            ending = JobStatus(JobState.PENDING, reason="its Batch job is ending")
            return {task: s if s.finished and not s.cause else ending for task, s in said.items()}
        if word(found.state) == "completed":
            ending = JobStatus(JobState.FAILED, "ended", self._why_ended(found), cause=Cause.KILLED)
            # Tasks may have ended since they were listed. Queued ones stay "active" for good.
            final = await self._statuses(batch_job, said)
            return {task: status if status.finished else ending for task, status in final.items()}
        is_idle = all(status.state is not JobState.RUNNING for status in said.values())
        when, reason = self._pool_reports.get(batch_job, (None, ""))
        gap = config.seconds("batch.poll-interval" if is_idle else "batch.idle-poll-interval")
        if when is None or time.monotonic() - when >= gap:
            try:
                reason = await in_thread(self._pool_report, found)
            except JobsFailed:
                if self._round_of(batch_job) < self._round:  # its chunks get the new settings
                    await in_thread(self._service.terminate_job, batch_job)
                # A job that has ended meanwhile takes its pool with it, which is no fault.
                elif batch_job in await in_thread(self._active_jobs, self._round):
                    raise
            self._pool_reports[batch_job] = time.monotonic(), reason
        return {
            task: replace(status, reason=reason) if status.native == "active" else status
            for task, status in said.items()
        }

    @property
    def _kept(self) -> str:
        if pool := self._settings.pool:
            return f"\nThe pool {pool} keeps its settings, and may bill, until pool.delete()."
        return ""

    def _why_ended(self, job: models.BatchJob) -> str:
        """Raises `JobsFailed` unless the job's end is of no account to this round."""
        info = job.execution_info
        reason, error = (info.termination_reason, info.scheduling_error) if info else (None, None)
        said = f"The Batch job {job.id} ended ({reason or word(job.state)})."
        if error:
            said = (
                f"The Batch job {job.id} got no pool: {calls.describe_error(error, error.details)}"
            )
        elif "wallclock" in word(reason):
            limit = units.limit(self._settings.max_runtime)
            said = f"It reached its max_runtime of {limit}, which resume(max_runtime=) can raise."
        is_for_its_tasks = word(reason) in ("alltaskscomplete", "taskfailed")  # which say why
        if self._round_of(str(job.id)) == self._round and not is_for_its_tasks:
            raise JobsFailed(said)
        return said

    def _pool_report(self, job: models.BatchJob) -> str:
        """What the job's pool is waiting for. Raises `JobsFailed` if it will never have a node."""
        named = job.pool_info.pool_id if job.pool_info else None
        pool_id = named or (job.execution_info.pool_id if job.execution_info else None)
        status = None
        with calls.ignoring(404):
            status = PoolStatus.read(self._service, pool_id, job.id) if pool_id else None
        if status is None:
            if named:
                raise JobsFailed(f"The pool {named} has been deleted.")
            return "Azure is making the pool"
        is_news = status.evaluated and job.creation_time and status.evaluated > job.creation_time
        if is_news and has_stalled(status.pool):
            raise JobsFailed(status.why_stalled(self._service))
        if why := status.hopeless(self._service):
            raise JobsFailed(why)
        if status.formula_error:
            self._warn(status.formula_error)
        if (status.steady or status.hopeful) and (trouble := status.trouble(self._service)):
            self._warn(f"The pool {pool_id} is short of nodes, and the loop carries on. {trouble}")
        return status.waiting_for

    def _log(self, job: Job) -> str | None:
        batch_job, _, task = str(job.id).partition("/")
        stored = [self._store.files.read(f"{LOGS}/{task}/std{name}.txt") for name in ("out", "err")]
        if stored == [None, None]:  # Batch uploads them when the task ends
            text = JobTasks(self._service, batch_job).log(task)
            return text and text.strip()
        tails = b"".join((part or b"")[-_LOG_BYTES:] for part in stored)
        return mask(tails.decode(errors="replace")).strip()


def _by_batch_job(jobs: Sequence[Job]) -> dict[str, dict[str, Job]]:
    """For each Batch job, ours by the ids of its tasks."""
    groups: dict[str, dict[str, Job]] = defaultdict(dict)
    for job in jobs:
        batch_job, _, task = str(job.id).partition("/")
        groups[batch_job][task] = job
    return groups
