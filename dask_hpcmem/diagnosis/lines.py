"""Which lines of the user's code took the memory."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from dask_hpcmem.probe.frames import Line, Running, Task
from dask_hpcmem.probe.operations import operation_of
from dask_hpcmem.timeline import schema


def function_of(task: Task | Running) -> str:
    """The user's own function, or else the operation."""
    return task.function or operation_of(task.prefix)


def in_words(line: Line) -> str:
    """Such as "at analysis.py:42, `d = cdist(g, g)`"; empty if nothing is known."""
    if not line.file:
        return f"in {line.call}" if line.call else ""
    how = "asked for at" if not line.function else "at" if line.exact else "near"
    return f"{how} {line.location}" + (f", `{line.source}`" if line.source else "")


def rows(task: Task, rank: int) -> Iterator[schema.Row]:
    """A task's rows of `schema.TASK_LINES`."""
    span = {"key": task.key, "rank": rank, "start": task.start, "stop": task.stop}
    for line in task.lines:
        is_outside = line.call or line.exact
        function = line.function or (_rest_of(task) if is_outside else function_of(task))
        yield {**span, **line._asdict(), "function": function, "growth_mib": line.mib}


def _rest_of(task: Task) -> str:
    """What it does outside the user's code. Dask may have named it after the user's function."""
    operation = operation_of(task.prefix)
    return f"fused with {operation}" if operation == task.function else operation


def heaviest(task_lines: pd.DataFrame) -> pd.DataFrame:
    """`schema.LINES` from any rows of `schema.TASK_LINES`, such as those of a span of time."""
    place = ["function", "file", "line"]
    rows = task_lines.sort_values("growth_mib", ascending=False)
    rows = rows.drop_duplicates([*place, "rank", "key", "start"])
    rows = rows.assign(calls=rows.groupby(place, dropna=False)["key"].transform("size"))
    return schema.LINES.table(rows.drop_duplicates(place).reset_index(drop=True))
