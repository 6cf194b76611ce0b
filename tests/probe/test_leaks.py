import random

import pytest

from dask_hpcmem.probe.leaks import Call, LeakFinder


@pytest.fixture(autouse=True)
def _few_cpus(monkeypatch):
    monkeypatch.setattr("dask_hpcmem.probe.leaks._CPUS", 4)


def leaks(changes, *, result=0.0, given_back=False, overlapped=False):
    finder, rss = LeakFinder(), 100.0
    for call, change in enumerate(changes):
        rss += 0 if given_back else change
        finder.call(Call(f"f-{call}", "f", change, rss, overlapped))
        finder.result(f"f-{call}", result)
    return finder.leaks()


@pytest.mark.parametrize(
    ("changes", "rate"),
    [
        ([2] * 6, 2),
        ([200] + [2] * 30, 2),
        ([0, 0, 0, 8] * 25, 2),
        ([0.01] * 50_000, 0.01),
    ],
)
def test_what_keeps_memory_call_after_call_is_flagged(changes, rate):
    assert leaks(changes) == {"f": (pytest.approx(rate, rel=0.15), len(changes))}


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ([200] + [0] * 30, {}),
        ([0] * 15 + [200] + [0] * 15, {}),
        ([5] * 20 + [0] * 80, {}),
        ([2] * 3, {}),
        ([0.002] * 5000, {}),
        ([10.5] * 30, {"result": 10}),
        ([2] * 30, {"given_back": True}),
    ],
)
def test_caches_results_and_bookkeeping_are_not(changes, options):
    assert leaks(changes, **options) == {}


@pytest.mark.parametrize(("result", "rates"), [(0, [0.01]), (0.01, [])])
def test_quick_calls_that_were_not_measured_keep_what_the_last_touched(result, rates):
    finder = LeakFinder()
    for call in range(16_000):
        if call % 32:
            finder.repeat(f"f-{call}", "f")
        else:
            finder.call(Call(f"f-{call}", "f", 0.0, 100 + 0.01 * call, touched=0.01))
        finder.result(f"f-{call}", result)
    assert [rate for rate, _ in finder.leaks().values()] == rates


def test_the_temporaries_of_overlapping_calls_are_not():
    for seed in range(200):
        dice = random.Random(seed)
        levels = [dice.choice([0, 100, 200, 300]) for _ in range(dice.randrange(6, 80))]
        changes = [after - before for before, after in zip([0, *levels], levels, strict=False)]
        assert leaks(changes, overlapped=True) == {}


def test_on_many_cpus_a_leak_must_outgrow_the_kernels_counting_error(monkeypatch):
    monkeypatch.setattr("dask_hpcmem.probe.leaks._CPUS", 128)
    assert not leaks([2] * 20)
    assert leaks([2] * 1000)


def mixed_leaks(growth, estimates, *, users=(), measured=(), held_by_dask=0.0):
    """The prefixes take turns, and the process grows by each of ``growth`` in a round."""
    finder, rss = LeakFinder(), 100.0
    for turn, change in enumerate(growth):
        rss += change
        for prefix, kept in estimates.items():
            mixed = prefix not in measured
            call = Call(f"{prefix}-{turn}", prefix, kept, rss, True, mixed, turn * held_by_dask)
            finder.call(call._replace(is_users=prefix in users))
    return {prefix: rate for prefix, (rate, _) in finder.leaks().items()}


@pytest.mark.parametrize(
    ("estimates", "options", "found"),
    [
        ({"f": 5, "g": 3}, {}, {"f": 8}),
        ({"mean_chunk": 3, "f": 1.5}, {"users": ["f"]}, {"f": 8}),
        ({"library": 7, "f": 0.5}, {"users": ["f"]}, {"library": 8}),
        ({"alone": 8, "f": 9}, {"users": ["f"], "measured": ["alone"]}, {"alone": 8}),
        ({"f": 8}, {"held_by_dask": 5}, {"f": 3}),
        ({"f": 8}, {"held_by_dask": 8}, {}),
        ({"f": 0.5}, {}, {}),
    ],
)
def test_among_other_work_the_process_gives_the_rate_and_estimates_the_name(
    estimates, options, found
):
    assert mixed_leaks([8] * 60, estimates, **options) == found


@pytest.mark.parametrize(
    "growth", [[0] * 60, [1] * 60, [4] * 25 + [0] * 35, [2] * 35 + [300] + [2] * 24]
)
def test_heaps_that_warm_up_and_buffers_that_fill_are_nobodys_leak(growth):
    assert mixed_leaks(growth, {"f": 3}) == {}
