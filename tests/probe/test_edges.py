"""What a process reads of itself as tasks start and stop, and what the probe makes of that."""

import pytest

from dask_hpcmem.probe.builder import FrameBuilder
from dask_hpcmem.probe.messages import Activity, Edge, Pass, Start, Stop
from dask_hpcmem.units import MIB

HEAVY = Activity("load-1", "load", "w-0", thread=1, ident=1, function="load")
QUICK = Activity("pick-1", "pick", "w-0", thread=2, ident=2, function="pick")


def edge(time, mib, peak=None):
    return Edge(time, time, mib * MIB, (peak or mib) * MIB, peak is not None, 0, 0)


def test_a_task_that_passes_leaves_its_neighbours_figures_exact():
    builder, end = FrameBuilder(), Pass(1, 1.101)
    builder.expect([end])
    builder.start(Start(0, edge(1.0, 100), HEAVY))
    builder.start(Start(1, edge(1.1, 180), QUICK))
    builder.let_pass(end)
    builder.stop(Stop(0, edge(1.2, 110, peak=300)))
    quick, heavy = builder.take(1.3).tasks
    assert (quick.peak_mib, quick.growth_mib, quick.retained_mib, quick.shared) == (180, 0, 0, True)
    assert (heavy.growth_mib, heavy.retained_mib, heavy.shared) == (200, 10, False)


def test_a_spike_that_only_a_passing_task_has_read_is_kept():
    builder, end = FrameBuilder(), Pass(1, 1.101)
    builder.expect([end])
    builder.start(Start(0, edge(1.0, 100), HEAVY))
    builder.start(Start(1, edge(1.1, 100, peak=300), QUICK))
    builder.let_pass(end)
    builder.stop(Stop(0, edge(1.2, 100)))
    assert [task.growth_mib for task in builder.take(1.3).tasks] == [0, 200]


def test_a_task_that_passes_a_step_after_its_start_no_longer_runs():
    builder = FrameBuilder()
    builder.start(Start(0, edge(1.0, 100), QUICK))
    assert len(builder.take(1.0005).state["running"]) == 1
    builder.let_pass(Pass(0, 1.001))
    frame = builder.take(1.1)
    assert frame.state["running"] == []
    assert [(task.key, task.stop, task.growth_mib) for task in frame.tasks] == [
        ("pick-1", 1.001, 0)
    ]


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
    run("before, *_ = own.read(); len(b'x' * (50 * MiB)); _, peak, exact, *_ = own.read()")
    run("assert exact and abs((peak - before) / MiB - 50) < 2")
    run("kept = b'x' * (60 * MiB); rss, peak, exact, *_ = own.read()")
    run("assert exact and abs((peak - before) / MiB - 60) < 2 and peak - rss < MiB")
    run("del kept; rss, peak, exact, *_ = own.read(); assert peak == rss and not exact")


def test_a_process_that_took_memory_and_freed_it_is_not_untouched(puppet):
    puppet.run("from dask_hpcmem.probe.process import OwnMemory; own = OwnMemory(False)")
    puppet.run("assert any(own.is_untouched_since(own.read()[-1]) for _ in range(100))")
    puppet.run("*_, faults = own.read(); len(b'x' * (40 * MiB))")
    puppet.run("assert not own.is_untouched_since(faults)")
