"""What a process reads of itself as tasks start and stop, and what the probe makes of that."""

import pytest

from dask_hpcmem.probe.builder import FrameBuilder
from dask_hpcmem.probe.messages import Activity, Edge, Enter, Pass, Start, Stop
from dask_hpcmem.probe.sampler import Look
from dask_hpcmem.units import MIB

HEAVY = Activity("load-1", "load", "w-0", thread=1, ident=1, function="load")
QUICK = Activity("pick-1", "pick", "w-0", thread=2, ident=2, function="pick")


def edge(time, mib, peak=None, faults=0):
    return Edge(time, time, mib * MIB, (peak or mib) * MIB, peak is not None, faults, faults)


def look(time, mib):
    return Look(time, time, mib, 0.0, mib)


def test_a_task_that_passes_leaves_its_neighbours_figures_exact():
    builder, end = FrameBuilder(), Pass(1, 1.101)
    builder.expect([end])
    builder.start(Start(0, edge(1.0, 100), HEAVY))
    builder.look(look(1.09, 180))
    builder.enter(Enter(1, 1.1, 0.0, QUICK), None)
    builder.let_pass(end)
    builder.stop(Stop(0, edge(1.2, 110, peak=300)))
    quick, heavy = builder.take(1.3).tasks
    assert (quick.peak_mib, quick.growth_mib, quick.retained_mib, quick.shared) == (180, 0, 0, True)
    assert (heavy.growth_mib, heavy.retained_mib, heavy.shared) == (200, 10, False)


def test_a_task_that_passes_a_step_after_its_start_no_longer_runs():
    builder = FrameBuilder()
    builder.enter(Enter(0, 1.0, 1.2, QUICK), None)
    assert len(builder.take(1.0005).state["running"]) == 1
    builder.let_pass(Pass(0, 1.001))
    frame = builder.take(1.1)
    assert frame.state["running"] == []
    assert [(task.key, task.stop, task.growth_mib) for task in frame.tasks] == [
        ("pick-1", 1.001, 0)
    ]


@pytest.mark.parametrize(
    ("before", "after", "at_stop", "growth"),
    [(100, 130, 300, 200), (600, 100, 300, 200), (600, None, 100, 0), (100, None, 120, 20)],
)
def test_a_task_that_was_not_quick_after_all_starts_from_the_looks_around_it(
    before, after, at_stop, growth
):
    builder, end = FrameBuilder(), Stop(0, edge(1.2, at_stop))
    next_look = after and look(1.004, after)
    builder.look(look(0.99, before))
    builder.expect([end])
    builder.enter(Enter(0, 1.0, 1.2, QUICK), next_look)
    if next_look:
        builder.look(next_look)
    builder.stop(end)
    assert [task.growth_mib for task in builder.take(1.3).tasks] == [growth]


@pytest.mark.parametrize(("faults", "growth"), [(5000, None), (3, 0)])
def test_a_task_that_no_look_saw_has_a_figure_only_if_its_edges_give_one(faults, growth):
    builder = FrameBuilder()
    builder.start(Start(0, edge(1.0, 100), HEAVY))
    builder.start(Start(1, edge(1.01, 100), QUICK))
    builder.stop(Stop(1, edge(1.02, 100, faults=faults)))
    builder.stop(Stop(0, edge(1.06, 180, faults=20_000)))
    assert [task.growth_mib for task in builder.take(1.1).tasks] == [growth, 80]


@pytest.fixture
def child_of_a_large_process(request):
    """Its ``ru_maxrss`` is this process's, and so says nothing of its own mark."""
    ballast = b"x" * (200 * MIB)
    puppet = request.getfixturevalue("puppet")
    del ballast
    puppet.run("from dask_hpcmem.probe.process import OwnMemory; own = OwnMemory(False)")
    return puppet


def test_a_new_record_is_read_from_the_mark_whatever_the_parent_held(child_of_a_large_process):
    run = child_of_a_large_process.run
    run("before = own.read().rss; len(b'x' * (50 * MiB)); edge = own.read()")
    run("assert edge.exact and abs((edge.peak - before) / MiB - 50) < 2")
    run("kept = b'x' * (60 * MiB); edge = own.read()")
    run("assert edge.exact and abs((edge.peak - before) / MiB - 60) < 2")
    run("assert edge.peak - edge.rss < MiB")
    run("del kept; edge = own.read(); assert edge.peak == edge.rss and not edge.exact")
