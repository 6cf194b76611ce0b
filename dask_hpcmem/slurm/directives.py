"""Writes and reads the ``#SBATCH`` lines of a job script."""

from __future__ import annotations

import itertools
import math
import re
import shlex
from collections.abc import Iterable, Iterator

from dask_hpcmem.errors import BadOption
from dask_hpcmem.hpc.dialect import Choices
from dask_hpcmem.hpc.request import JobRequest

MARKER = "#SBATCH"
_SPELLINGS = """-A --account -a --array -c --cpus-per-task -D --chdir -d --dependency -e --error
    -J --job-name -M --clusters -N --nodes -n --ntasks -o --output -p --partition -t --time
    -W --wait"""
_LONG = dict(re.findall(r"(-\w) (\S+)", _SPELLINGS))
_MEMORY = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
# A user's option replaces ours of the same name, and these too.
_REPLACES = {"--output": "--error", "--requeue": "--no-requeue", **dict.fromkeys(_MEMORY, "--mem")}
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?|(?i:unlimited|infinite)|-1")


def for_request(request: JobRequest) -> list[str]:
    theirs = options(request.extra)
    for flag in theirs.keys() & {"--array", "--wait", "--wrap", "--test-only"}:
        raise BadOption(f"Take {flag} out of job_extra_directives: we submit and follow the jobs.")
    taken = {*theirs, *map(_REPLACES.get, theirs)}
    ours = _own_lines(request)
    lines = [ln for ln in ours if taken.isdisjoint(options([ln])) and not request.skips(MARKER, ln)]
    if "--job-name" not in options(lines):  # the token has to be where squeue shows it
        if "--comment" in theirs:
            raise BadOption("With your own --comment, name the jobs with job_name=, not with -J.")
        lines.append(f"--comment={_quote(request.name)}")
    if request.size > 1:
        lines.append(f"--array=1-{request.size}%{request.max_running or ''}".rstrip("%"))
    if request.after:  # the last one counts, so it holds the user's too
        both = filter(None, (theirs.get("--dependency"), ":".join(["afterany", *request.after])))
        return [*lines, *request.extra, f"--dependency={','.join(both)}"]
    return [*lines, *request.extra]


def _own_lines(request: JobRequest) -> Iterator[str]:
    yield f"-J {_quote(request.name)}"
    if request.log_folder is not None:
        stem = f"{request.log_folder}/{request.log_prefix}".replace("%", "%%")
        stem += "%A.%a" if request.size > 1 else "%A"
        yield from (f"-e {_quote(stem + '.err')}", f"-o {_quote(stem + '.out')}")
    for flag, value in (("-p", request.queue), ("-A", request.project), ("-t", request.walltime)):
        if value is not None:
            yield f"{flag} {_quote(value)}"
    yield from ("-N 1", "-n 1", f"--cpus-per-task={request.cores}")
    if mib := math.ceil((request.memory or 0) / 2**20):
        yield f"--mem={mib}M" if mib % 1024 else f"--mem={mib // 1024}G"
    if request.gpus:
        yield f"--gpus-per-node={_quote(request.gpus)}"
    if not request.may_requeue:
        yield "--no-requeue"


def _quote(value: object) -> str:
    if re.search(r"[\x00-\x1f\x7f\\]", text := str(value)):
        raise BadOption(f"Slurm cannot take {text!r}: leave out line breaks and backslashes.")
    return shlex.quote(text)


def words(lines: Iterable[str]) -> list[str]:
    try:
        return [word for line in lines for word in shlex.split(str(line), comments=True)]
    except ValueError as error:
        raise BadOption(f"Cannot read the sbatch options {lines}: {error}.") from None


def options(lines: Iterable[str]) -> dict[str, str]:
    """The last value of each option, by its long name. A switch gets the word after it."""
    found: dict[str, str] = {}
    for word, following in itertools.pairwise([*words(lines), ""]):
        if option := re.fullmatch(r"(--[\w-]+)=?(.*)|(-\w)(.*)", word):
            flag: str = option[1] or option[3]
            found[_LONG.get(flag, flag)] = option[2] or option[4] or following
    if re.search(",|^all$", found.get("--clusters", "")):
        raise BadOption("Name one cluster with --clusters: job ids are unique only within one.")
    return found


def choices(lines: Iterable[str]) -> Choices:
    chosen = options(lines)
    default_log = "slurm-%A_%a.out" if "--array" in chosen else "slurm-%j.out"
    return Choices(
        name=chosen.get("--job-name"),
        logs=tuple(filter(None, (chosen.get("--output", default_log), chosen.get("--error")))),
        run_limit=_seconds(chosen.get("--time", "")) or None,
        fixes_memory=not chosen.keys().isdisjoint(_MEMORY),
        sets_folder="--chdir" in chosen,
    )


def own_limit(request: JobRequest) -> tuple[str, int] | None:
    theirs = options(request.extra)
    cpus = theirs.get("--cpus-per-task", "")
    counts = {"--mem": 1, "--mem-per-cpu": int(cpus) if cpus.isdigit() else request.cores}
    return next(((f, size(f, theirs[f]) * n) for f, n in counts.items() if f in theirs), None)


def size(name: str, value: object) -> int:
    """The bytes in a size of Slurm's, whose units are powers of 1024."""
    if not (found := re.fullmatch(r"(\d+) ?(?:([KMGT])I?B?)?", str(value).upper())):
        raise BadOption(f"{name} must be a whole number with K, M, G or T, not {value!r}.")
    return int(found[1]) << 10 * " KMGT".index(found[2] or "M")


def check_walltime(walltime: str) -> None:
    if not _TIME.fullmatch(walltime):
        raise BadOption(
            "walltime must be 'hours:minutes:seconds', such as '4:00:00', or 'days-hours', "
            f"or minutes, not {walltime!r}."
        )


def _seconds(walltime: str) -> int:
    """Rounded up to a minute, as Slurm does. It is 0 where there is no limit."""
    if not (time := _TIME.fullmatch(walltime)):
        return 0
    units = (86400, 3600, 60, 1) if time[1] or time[4] else (0, 60, 1, 0)
    return 60 * math.ceil(
        sum(int(n or 0) * u for n, u in zip(time.groups(), units, strict=True)) / 60
    )
