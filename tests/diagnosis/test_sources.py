"""Lines of a notebook, which only the client can name."""

import pytest

from dask_hpcmem.diagnosis.lines import rows
from dask_hpcmem.diagnosis.sources import Sources
from dask_hpcmem.probe.frames import Line
from dask_hpcmem.probe.stacks import cell_of
from tests.memnesia.records import frame, task


def cell(size):
    return ["def load():\n", f"    return bytes({size})  # hunter2\n"]


def call(key, stop, line):
    return task(key, stop, 100.0)._replace(lines=(line,))


def test_an_edited_cell_and_the_asking_line_are_known_live_and_from_what_is_journalled():
    file = cell_of(compile("".join(cell(1)), "", "exec").co_consts[0])
    in_cell = Line("load", file, 2, None, None, True, 100.0)
    in_library = Line(None, None, None, "pandas.merge", None, True, 100.0)
    tasks = [call("load-1", 2, in_cell), call("load-2", 3, in_cell), call("load-3", 6, in_cell)]
    tasks.append(call("merge-1", 7, in_library))

    live, replayed = Sources(), Sources()
    live.add_texts({"a.py": ("Cell In[1]", cell(1))}, 1.0)
    live.add_texts({"b.py": ("Cell In[2]", cell(2))}, 5.0)
    live.add_asker(["merge"], "analysis.py", 9, "pairs.compute()")
    journalled = list(live.new_completions(frame(0, 8, tasks=tasks)))
    for found in journalled:
        replayed.add_completion(found)

    assert len(journalled) == 3
    for sources in (live, replayed):
        lines = [sources.task(each).lines[0] for each in tasks[1:]]
        assert [(line.file, line.line, line.source) for line in lines] == [
            ("Cell In[1]", 2, "return bytes(1)"),
            ("Cell In[2]", 2, "return bytes(2)"),
            ("analysis.py", 9, "pairs.compute()"),
        ]


@pytest.mark.parametrize(
    ("key", "is_seen", "function"),
    [
        ("detrend-1", True, "fused with detrend"),
        ("merge-1", True, "merge"),
        ("merge-1", False, "detrend"),
    ],
)
def test_what_is_fused_with_a_function_does_not_take_its_name(key, is_seen, function):
    at_the_asker = Line(None, "analysis.py", 9, None, "sst.compute()", is_seen, 40.0)
    (row,) = rows(call(key, 2, at_the_asker)._replace(function="detrend"), rank=0)
    assert row["function"] == function
