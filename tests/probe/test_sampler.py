"""How soon the next look is due."""

from types import SimpleNamespace

import pytest

from dask_hpcmem.probe import sampler
from dask_hpcmem.probe.coarseness import Coarseness
from dask_hpcmem.units import MIB


@pytest.fixture
def looks(monkeypatch):
    state = SimpleNamespace(now=0.0, size=0)
    monkeypatch.setattr(sampler, "time", SimpleNamespace(monotonic=lambda: state.now))
    tree = SimpleNamespace(read=lambda thorough: (state.size, 0, state.size, 0), is_steady=bool)
    looks = sampler.Sampler(tree, sampler.INTERVAL, 0.0)

    def gap_after(seconds, mib):
        state.now, state.size = state.now + seconds, mib * MIB
        looks.look(thorough=False)
        return looks.gap

    looks.gap_after = gap_after
    return looks


def test_looks_hurry_in_a_climb_and_slow_down_after_a_calm_spell(looks):
    gap_after = looks.gap_after
    assert gap_after(0, 100) == gap_after(0.9, 100) == sampler.INTERVAL
    assert gap_after(0.2, 100) == 0.01
    assert gap_after(0.01, 110) == pytest.approx(0.001)
    assert [gap_after(0.004, 100) for _ in range(10)][-1] == sampler.INTERVAL


@pytest.mark.parametrize(
    ("coarseness", "steady", "climbing"), [(1, 0.004, 0.001), (2, 0.008, 0.002), (10, 0.04, 0.01)]
)
def test_coarseness_stretches_every_gap_alike(looks, coarseness, steady, climbing):
    looks.coarseness = coarseness
    assert looks.gap_after(0, 100) == pytest.approx(steady)
    assert looks.gap_after(0.01, 110) == pytest.approx(climbing)


@pytest.mark.parametrize(
    ("users_code", "overlap", "level_mib", "expected"),
    [
        (9.9, 0, 200, 1),
        (9.9, 9.9, 200, 2),
        (0, 0, 200, 2),
        (0, 9.9, -1000, 25),
        (0, 9.9, 360, 10),
        (0, 9.9, 744, 4),
        (0, 9.9, 950, 1),
        (0, 9.9, 1100, 1),
    ],
)
def test_looks_are_seldom_only_with_no_line_to_find_and_room_to_spare(
    users_code, overlap, level_mib, expected
):
    coarseness = Coarseness(limit_mib=1000)
    coarseness.users_code, coarseness.overlap = users_code, overlap
    coarseness.set_level(level_mib)
    assert coarseness.at(10) == expected


@pytest.mark.parametrize(
    ("level_mib", "closely", "expected"), [(360, False, 10), (872, False, 2), (200, True, 1)]
)
def test_an_idle_process_is_looked_at_as_seldom_as_its_room_allows(level_mib, closely, expected):
    coarseness = Coarseness(limit_mib=1000)
    coarseness.set_level(level_mib, closely=closely)
    assert coarseness.idle == expected
