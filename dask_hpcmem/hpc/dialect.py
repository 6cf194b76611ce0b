"""All that differs between batch systems: how to word a request, and how to read a reply."""

from __future__ import annotations

import re
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from dask_hpcmem.batch import BatchError, JobStatus
from dask_hpcmem.doctor import Finding
from dask_hpcmem.errors import BadOption
from dask_hpcmem.hpc.commands import Reply
from dask_hpcmem.hpc.request import JobRequest

T = TypeVar("T")


class CommandNotFound(BatchError):
    """The batch system's commands are not on ``PATH``."""


class Unsupported(Exception):
    """This installation does not understand a `Query`, so the next form of it should be tried."""


@dataclass(frozen=True)
class Query(Generic[T]):
    """A command, and what reads its reply. That raises `Unavailable` if it is no answer."""

    arguments: Sequence[str]
    read: Callable[[Reply], T]


@dataclass(frozen=True)
class Row:
    """One job, or one element of an array, in a listing. Outside an array, ``index`` is 0."""

    number: str
    index: int
    name: str
    status: JobStatus
    #: Whether the listing leaves the reason for this state to `Dialect.reasons`, or to the log.
    lacks_reason: bool = False
    #: Where an array's element has a number of its own, too.
    own_number: str = ""


@dataclass(frozen=True)
class Choices:
    """What some directives decide, whoever wrote them. ``run_limit`` is in seconds."""

    name: str | None = None
    logs: tuple[str, ...] = ()
    run_limit: float | None = None
    fixes_memory: bool = False
    sets_folder: bool = False


class Dialect(ABC):
    """One installation of a batch system. Made with no arguments, it is a typical one.

    Only `detect` runs a command. The rest are functions of text.
    """

    #: For messages, and the section of ``jobqueue`` in Dask's configuration.
    system: ClassVar[str]
    section: ClassVar[str]
    #: The word that starts a directive's line.
    marker: ClassVar[str]
    submit_command: ClassVar[str]
    cancel_command: ClassVar[str]
    #: What to do if those commands are not found.
    setup_advice: ClassVar[str]
    #: The directives that set a job's memory, for messages.
    memory_options: ClassVar[str]
    #: Formats an element's id from its array's number and its index, or several: ``1,3-4``.
    element_format: ClassVar[str]
    elements_format: ClassVar[str]
    #: A job finds its number, and its index, in the first of these variables that is set.
    number_variables: ClassVar[Sequence[str]]
    index_variables: ClassVar[Sequence[str]]
    #: Those that `environment` changes for our commands' sake, and that a job gets back.
    overridden_variables: ClassVar[Sequence[str]] = ()
    #: Find what a saved transcript must not show, in groups named as `transcript.anonymous` says.
    private_text: ClassVar[Sequence[str]]

    max_array_size: int = 1000

    @classmethod
    @abstractmethod
    def detect(cls, settings: Mapping[str, Any]) -> Dialect:
        """Ask the installation about itself. A user's arguments beat what it says."""

    @abstractmethod
    def describe(self) -> Iterable[Finding]:
        """What `detect` found, for the doctor."""

    @classmethod
    def require(cls, command: str | None = None) -> None:
        program = shlex.split(command or cls.submit_command)[0]
        if shutil.which(program) is None:
            raise CommandNotFound(f"{program} is not on PATH. {cls.setup_advice}")

    def job_id(self, number: str, index: int) -> str:
        return self.element_format.format(number, index) if index else number

    # Scripts

    @staticmethod
    @abstractmethod
    def check_walltime(walltime: str) -> None:
        """Raise `BadOption` for what the batch system would refuse."""

    @abstractmethod
    def directives(self, request: JobRequest) -> list[str]:
        """Ours and the user's, of which the user's replace ours of the same meaning."""

    def doubts(self, request: JobRequest) -> list[str]:
        """What had to be guessed, or cannot be asked for as the user wants it, for warnings."""
        return []

    @staticmethod
    @abstractmethod
    def choices(lines: Iterable[str]) -> Choices: ...

    def memory_limit(self, request: JobRequest) -> tuple[str, int] | None:
        """The flag of the user's own that limits the job's memory, if any, and its bytes."""
        return None

    @classmethod
    def check_memory_can_grow(cls, extra: Iterable[str], option: str = "max_job_memory") -> None:
        if cls.choices(extra).fixes_memory:
            raise BadOption(
                f"{option} cannot enlarge a job whose memory is fixed by your own "
                f"{cls.memory_options}. Take those out of job_extra_directives, and pass memory=."
            )

    def header(self, request: JobRequest) -> str:
        return "\n".join(f"{self.marker} {line}" for line in self.directives(request))

    def split(self, script: str) -> tuple[list[str], str]:
        """A script's directives, and the rest of it."""
        line = re.compile(rf"^{self.marker}[ \t]+(.*)\n?", re.M)
        return line.findall(script), line.sub("", script)

    # Commands

    @abstractmethod
    def environment(self, ours: Mapping[str, str]) -> dict[str, str]:
        """The variables to run the commands with."""

    @abstractmethod
    def submit_arguments(self, directives: Iterable[str], path: str | None) -> list[str]:
        """For a script that goes to stdin, or whose ``path`` is given and has no directives."""

    @abstractmethod
    def submitted_number(self, reply: Reply) -> str:
        """Or raise `SubmissionRefused`, `QueueFull` or `Unavailable`."""

    @abstractmethod
    def check_cancelled(self, reply: Reply) -> None:
        """Raise `Unavailable` unless every job has ended or is ending."""

    @abstractmethod
    def listings(self, numbers: Sequence[str]) -> Sequence[Query[list[Row]]]:
        """Ways to list these jobs and arrays, the best first. The last works everywhere."""

    @abstractmethod
    def live_jobs(self, prefix: str) -> Query[list[Row]]:
        """Lists the user's unfinished jobs whose names start so."""

    @abstractmethod
    def find(self, name: str, token: str) -> Query[list[str]]:
        """The numbers of a submission's jobs. If the user chose the name, it lacks the token."""

    def reasons(self, statuses: Mapping[str, JobStatus]) -> Query[dict[str, JobStatus]] | None:
        """Completes the statuses, by job id, of rows that lack their reason.

        Where there is no such command, the reason for an end is sought with `read_report`.
        """
        return None

    def is_provisional(self, reason: str) -> bool:
        """Whether a pending reason will soon give way to the real one."""
        return False

    def with_cause(self, status: JobStatus, memory: int | None) -> JobStatus:
        """Add a cause that the batch system does not name, for a job with this limit."""
        return status

    # Logs

    @abstractmethod
    def log_path(self, pattern: str, job: Row) -> str:
        """Expand one of `Choices.logs`."""

    def peek(self, job_id: str) -> list[str] | None:
        """The command that prints a running job's output, if its logs are written only later."""
        return None

    def job_output(self, log: str) -> str:
        """A log without what the batch system added."""
        return log.strip()

    def read_report(self, log: str) -> JobStatus | None:
        """How a job ended, if the batch system wrote that into its log."""
        return None
