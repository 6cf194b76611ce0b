"""The rules that say whose memory it is."""

import mmap

import pytest

from dask_hpcmem.probe.frames import Place
from dask_hpcmem.probe.leftovers import Leftovers
from dask_hpcmem.probe.lines import LineTally
from dask_hpcmem.probe.messages import Activity
from dask_hpcmem.probe.spans import Span
from dask_hpcmem.probe.stacks import place_of
from dask_hpcmem.probe.threads import shares_of_rise

MiB = 2**20
SITE = "/env/lib/python3.11/site-packages"


def test_a_few_slow_faults_are_huge_pages():
    small_pages, huge_pages, idle = (10 * MiB // mmap.PAGESIZE, 10**7), (45, 10**7), (0, 10**7)
    shares = shares_of_rise(100 * MiB, {1: small_pages, 2: huge_pages, 3: idle})
    assert shares == pytest.approx({1: 0.1, 2: 0.9}, abs=0.02)


@pytest.mark.parametrize(("freed_at_end", "kept"), [(0, 2), (2, 0.7), (100, 2)])
def test_a_task_that_lets_go_as_it_ends_has_not_kept_all_that_it_touched(freed_at_end, kept):
    span = Span(Activity("f-1", "f", "w-0"), 0.0, 100.0, {})
    span.move(0.7, 0.0, 0.01)  # its share of a rise among three threads
    assert span.kept(2 * MiB // mmap.PAGESIZE, freed_at_end) == kept


def test_the_place_is_the_users_innermost_line_with_the_call_below_it():
    stack = [
        (f"{SITE}/numpy/_core/numeric.py", "ones", 1),
        ("<string>", "<module>", 1),
        ("<decorator-gen-5>", "wrapped", 2),
        (f"{SITE}/scipy/spatial/distance.py", "cdist", 2),
        ("/project/analysis.py", "<listcomp>", 42),
        ("/project/analysis.py", "score", 42),
        ("/project/analysis.py", "outer", 50),
        (f"{SITE}/dask/_task_spec.py", "__call__", 3),
    ]
    assert place_of(stack) == ("score", "/project/analysis.py", 42, "scipy.cdist")
    assert place_of([*stack[:4], stack[-1]]) == (None, None, None, "scipy.cdist")


def test_results_that_come_and_go_are_not_left_behind_and_hide_no_leak():
    leftovers = Leftovers()
    for call in range(50):
        leftovers.leave(f"leak-{call}", "leak", 2)
        leftovers.leave(f"load-{call}", "load", 100)
        leftovers.result(f"load-{call}", 100)
        leftovers.move(-100)
    assert leftovers.largest() == {"leak": 100}
    leftovers.move(-95)
    assert leftovers.largest() == {}


@pytest.mark.parametrize(("pause", "exact"), [(0.001, True), (0.1, False)])
def test_a_line_that_py_spy_finds_is_sure_only_if_the_rise_goes_on(pause, exact):
    tally = LineTally("load", {})
    tally.move(50, 0.99, 1.0)
    tally.spied(1.0, Place("load", "analysis.py", 42, None))
    tally.move(50, 1.0 + pause, 1.001 + pause)
    (line,) = tally.lines(running=True)
    assert (line.line, line.exact, line.mib) == (42, exact, 100)


@pytest.mark.parametrize(("unseen", "exact"), [(60, True), (300, False)])
def test_a_rise_that_no_stack_has_shown_goes_to_the_latest_line(unseen, exact):
    tally = LineTally("load", {})
    tally.move(50, 0.99, 1.0)
    tally.seen(1.0, Place("load", "analysis.py", 42, None))
    tally.move(50, 1.001, 1.002)
    tally.seen(1.002, Place("load", "analysis.py", 42, None))
    tally.move(unseen, 1.003, 1.004)
    (line,) = tally.lines(running=True)
    assert (line.line, line.exact, line.mib) == (42, exact, 100 + unseen)


@pytest.mark.parametrize(("pause", "function"), [(0.001, None), (0.1, "load")])
def test_memory_seen_rising_outside_the_users_function_is_not_its_own(pause, function):
    tally = LineTally("load", {})
    tally.move(50, 0.99, 1.0)
    tally.seen(1.0, Place(None, None, None, None))
    tally.move(1, 1.0 + pause, 1.001 + pause)
    (line,) = tally.lines(running=False)
    assert (line.function, line.mib) == (function, 51)


def climb_slowly(tally, place, start):
    """As a long call does on a busy machine: a huge page now and then, never just after a stack."""
    for step in range(100):
        time = start + 0.05 * step
        tally.move(2, time + 0.03, time + 0.034)
        if step % 4 == 3:
            tally.seen(time + 0.035, place)


def test_a_slow_climb_is_not_the_tail_of_the_line_before_it():
    tally = LineTally("score", {})
    tally.move(6, 0.99, 1.0)
    tally.seen(1.0, Place(None, None, None, "pandas.apply"))
    tally.move(1, 1.001, 1.002)
    climb_slowly(tally, Place("score", "analysis.py", 42, None), start=1.1)
    assert [(line.line, line.mib) for line in tally.lines(running=False)] == [(42, 192), (None, 15)]


def test_a_light_line_that_py_spy_finds_does_not_inherit_the_next_lines_memory():
    tally = LineTally("score", {})
    tally.move(4, 0.99, 1.0)
    tally.spied(1.0, Place("score", "analysis.py", 41, None))
    tally.move(1, 1.001, 1.002)
    climb_slowly(tally, Place("score", "analysis.py", 42, None), start=1.1)
    assert [(line.line, line.mib) for line in tally.lines(running=False)] == [(42, 192), (41, 13)]
