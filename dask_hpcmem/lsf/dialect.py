"""LSF's commands, put together from `directives`, `parsing` and `site`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dask_hpcmem.batch import Cause, JobStatus
from dask_hpcmem.doctor import Finding
from dask_hpcmem.errors import BadOption
from dask_hpcmem.hpc.commands import Reply
from dask_hpcmem.hpc.dialect import Choices, Dialect, Query, Row
from dask_hpcmem.hpc.request import JobRequest
from dask_hpcmem.lsf import directives, parsing, site
from dask_hpcmem.lsf.site import Site


class LSFDialect(Dialect):
    """IBM's LSF, volclava and OpenLava."""

    system, section, marker = "LSF", "lsf", directives.MARKER
    submit_command, cancel_command = "bsub", "bkill"
    setup_advice = (
        "Run this on a host of your LSF cluster, after loading its environment (profile.lsf), or "
        "try the local LSF: dask-hpcmem emulate lsf -- python your_script.py"
    )
    memory_options = "-M or rusage[mem=]"
    element_format = elements_format = "{}[{}]"
    # A job that MultiCluster forwarded has another id there, and ours in the REMOTE variables.
    number_variables = ("LSB_REMOTEJID", "LSB_JOBID")
    index_variables = ("LSB_REMOTEINDEX", "LSB_JOBINDEX")
    overridden_variables = site.OVERRIDDEN_VARIABLES
    private_text = parsing.PRIVATE_TEXT

    environment = staticmethod(site.environment)
    submitted_number = staticmethod(parsing.submitted_job)
    check_cancelled = staticmethod(parsing.check_killed)
    job_output = staticmethod(parsing.job_output)
    read_report = staticmethod(parsing.read_report)

    def __init__(self, found: Site | None = None) -> None:
        self.site = found or Site()
        self.max_array_size = self.site.max_array_size

    @classmethod
    def detect(cls, settings: Mapping[str, Any]) -> LSFDialect:
        return cls(site.detect(settings.get("lsf_units"), settings.get("reserve_per_slot")))

    def describe(self) -> Iterable[Finding]:
        return site.describe(self.site)

    @staticmethod
    def check_walltime(walltime: str) -> None:
        if not re.fullmatch(r"(\d+:)?\d+(/\S+)?", walltime):
            raise BadOption(
                f"walltime must be 'hours:minutes', such as '4:00', or minutes, not {walltime!r}. "
                "LSF takes no seconds and no units."
            )

    def directives(self, request: JobRequest) -> list[str]:
        return directives.for_request(request, self.site)

    def doubts(self, request: JobRequest) -> list[str]:
        return [*self.site.doubts, *directives.doubts(request, self.site)]

    @staticmethod
    def choices(lines: Iterable[str]) -> Choices:
        return directives.Options(lines).choices

    def memory_limit(self, request: JobRequest) -> tuple[str, int] | None:
        limit = directives.own_limit(request, self.site)
        return ("-M", limit) if limit else None

    def submit_arguments(self, lines: Iterable[str], path: str | None) -> list[str]:
        # LSF ignores the directives in such a script, and hands its path to a shell.
        return [*directives.Options(lines).words, shlex.quote(path)] if path else []

    def listings(self, numbers: Sequence[str]) -> list[Query[list[Row]]]:
        table = Query(["bjobs", "-w", *numbers], parsing.table_rows)
        json = Query(["bjobs", "-o", parsing.JSON_FIELDS, "-json", *numbers], parsing.json_rows)
        return [json, table] if self.site.is_modern_ibm else [table]

    def live_jobs(self, prefix: str) -> Query[list[Row]]:
        return Query(["bjobs", "-w", "-J", f"{prefix}*"], parsing.table_rows)

    def find(self, name: str, token: str) -> Query[list[str]]:
        def by_name(reply: Reply) -> list[str]:
            rows = parsing.table_rows(reply)
            return [row.number for row in rows if row.name.partition("[")[0] == name]

        def by_script(reply: Reply) -> list[str]:
            entries = parsing.long_entries(reply).items()
            return [
                job.partition("[")[0] for job, text in entries if re.search(rf"{token}\b", text)
            ]

        named = ["-J", name] if name else []
        if token in name:
            return Query(["bjobs", "-a", "-w", *named], by_name)
        return Query(["bjobs", "-a", "-UF", *named], by_script)

    def reasons(self, statuses: Mapping[str, JobStatus]) -> Query[dict[str, JobStatus]]:
        def read(reply: Reply) -> dict[str, JobStatus]:
            entries = parsing.long_entries(reply)
            return {job: parsing.explained(s, entries.get(job, "")) for job, s in statuses.items()}

        return Query(["bjobs", "-UF", *statuses], read)

    def is_provisional(self, reason: str) -> bool:
        return bool(re.search("New job is waiting|postponed for a while|Unable to reach", reason))

    def with_cause(self, status: JobStatus, memory: int | None) -> JobStatus:
        # volclava names no cause, and shows a worker that it killed for memory as DONE. IBM's
        # LSF names its own kills, and may let a job pass -M: only the kernel's are left to guess.
        was_killed = self.site.is_lava or parsing.died_of_sigkill(status)
        over_limit = memory and status.peak_mib and status.peak_mib * 2**20 >= memory
        if status.finished and status.cause is None and over_limit and was_killed:
            reason = status.reason or f"MAX MEM {status.peak_mib:g} MB, over its limit"
            return replace(status, cause=Cause.MEMORY, reason=reason)
        return status

    def log_path(self, pattern: str, job: Row) -> str:
        return pattern.replace("%J", job.number).replace("%I", str(job.index))

    def peek(self, job_id: str) -> list[str]:
        return ["bpeek", job_id]
