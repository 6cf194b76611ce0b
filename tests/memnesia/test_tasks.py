import asyncio
import os
import resource
import time
from unittest.mock import Mock

import dask.bag
import pytest
from distributed import get_worker, wait

from dask_hpcmem import Memnesia, MemnesiaPlugin
from tests.memnesia import workloads
from tests.memnesia.conftest import local_client, record, told
from tests.memnesia.workloads import hold, holders, noop, spike
from tests.support import wait_until

SHARP = 8  # MiB within which a spike that is not the worker's record is read


def row(mem, future):
    (found,) = mem.tasks().query("key == @future.key").itertuples()
    return found


def sampled_growth(client, mem, function, *arguments):
    """The highest of three readings: with no core to spare, the probe can be late for any one."""
    futures = [client.submit(function, *arguments, workers=[0], pure=False) for _ in range(3)]
    wait(futures)
    return max(row(mem, future).growth_mib for future in futures)


def test_the_one_partition_that_briefly_needs_300_mib_ranks_first(client, mem):
    sizes = dask.bag.from_sequence([1] * 7 + [300] + [1] * 2, npartitions=10)
    bag = client.persist(sizes.map(spike))
    wait(bag)
    first, second = mem.tasks().head(2).itertuples()
    key = bag.__dask_keys__()[7]
    assert first.prefix.endswith("spike")
    assert first.key.endswith(", 7)")
    assert first.growth_mib == pytest.approx(300, abs=SHARP)
    assert second.growth_mib < 20
    assert not first.shared
    (address,) = client.who_has()[key]
    run = mem.run()
    assert run.ranks.loc[first.rank, ["worker", "address"]].tolist() == [first.worker, address]
    assert run.ranks.loc[first.rank, "peak_total_mib"] == pytest.approx(first.peak_mib, abs=1.5)


def test_with_resets_every_spike_is_read_and_drawn_even_between_samples(client):
    client.register_plugin(MemnesiaPlugin(interval="1s", reset_peak=True))
    mem = Memnesia(client)
    sizes = [120, 40, 100, 60, 80]
    for size in sizes:
        client.submit(spike, size, workers=[0]).result()
        # Asked after each, since a batch that held them all would be thinned to its highest.
        tasks = mem.tasks().sort_values("start")
    assert tasks.growth_mib.tolist() == pytest.approx(sizes, abs=3)
    assert tasks.retained_mib.abs().max() < 3
    samples = mem.run().samples.query("series == 'total'")
    for task in tasks.itertuples():
        during = samples[
            (samples["rank"] == task.rank) & samples.time.between(task.start, task.stop)
        ]
        assert during.mib.max() == pytest.approx(task.peak_mib, abs=1.5)
        assert during.function[during.mib.idxmax()] == "spike"


def test_a_result_counts_as_retained(client, mem):
    future = client.submit(workloads.fill, 100)
    wait(future)
    assert row(mem, future).retained_mib == pytest.approx(100, abs=3)
    assert mem.run().samples.query("series == 'managed'").mib.max() == pytest.approx(100, abs=1)


def test_what_dask_spills_is_a_series_and_a_caveat_in_the_advice(client, mem):
    future = client.submit(os.urandom, 20 * 2**20, workers=[0])
    wait(future)
    client.run(lambda dask_worker: dask_worker.data.evict(), workers=client.who_has()[future.key])
    assert mem.run().samples.query("series == 'spilled'").mib.max() == pytest.approx(20, abs=1)
    assert "Dask spilled up to 20 MiB" in str(mem.advise())


def test_a_spike_among_quick_tasks_is_its_own_and_no_others(client, mem):
    sizes = [60 if number % 50 == 25 else 0 for number in range(300)]
    keys = [f"quick-{number}" for number in range(300)]
    wait(client.map(spike, sizes, key=keys, workers=[0]))
    growth = mem.tasks().set_index("key").growth_mib[keys]
    errors = growth - sizes
    assert errors.max(skipna=False) <= SHARP
    # With no core to spare, the probe can be late for any one spike.
    assert (errors < -SHARP).sum() <= 2


def test_a_task_that_fails_is_measured_too(client, mem):
    assert sampled_growth(client, mem, lambda: spike(80) / 0) == pytest.approx(80, abs=SHARP)


def test_a_coroutine_is_measured(client, mem):
    async def asynchronous_spike():
        await asyncio.sleep(0)
        return spike(80)

    assert sampled_growth(client, mem, asynchronous_spike) == pytest.approx(80, abs=SHARP)


def test_a_child_process_counts_for_its_task_the_timeline_and_the_advice(client, mem, tmp_path):
    parent = client.submit(workloads.start_child, (300, tmp_path / "gate"), workers=[0])
    after = client.submit(noop, parent, workers=[0])
    wait_until(lambda: any(rank.children_peak > 295 for rank in record(client).ranks))
    (tmp_path / "gate").touch()
    wait(after)
    assert row(mem, parent).growth_mib == pytest.approx(300, abs=12)
    assert row(mem, after).peak_mib < row(mem, parent).peak_mib - 280
    assert mem.run().samples.query("series == 'children'").mib.max() == pytest.approx(300, abs=12)
    assert mem.advise().memory > row(mem, parent).peak_mib * 2**20
    assert "Child processes held" in str(mem.advise())


def test_the_cost_of_moving_a_result_is_put_down_to_the_transfer(client, mem):
    source = client.submit(lambda: [os.urandom(1024) for _ in range(60 * 1024)], workers=[0])
    user = client.submit(len, source, workers=[1])
    wait(user)
    tasks = mem.tasks().set_index("prefix")
    assert tasks.loc["(transfer in)", "growth_mib"] > 100
    assert tasks.loc["(transfer in)", "worker"] == "1"
    assert source.key in tasks.loc["(transfer in)", "key"]
    assert tasks.loc["(transfer out)", "worker"] == "0"
    assert row(mem, user).growth_mib < 5


def test_quick_tasks_each_get_a_real_figure(client, mem):
    wait(client.map(noop, range(1000)))
    tasks = mem.tasks()
    assert tasks.key.nunique() == len(tasks) == 1000
    assert tasks.peak_mib.min() > 30
    assert mem.prefixes().calls.tolist() == [1000]


def count_readings(client):
    """Have the workers count how often they read their own memory. Returns what gives the count."""

    def begin(dask_worker):
        memory = dask_worker.plugins["memnesia"].hooks._probe._memory
        memory.read = Mock(wraps=memory.read)

    def count(dask_worker):
        return dask_worker.plugins["memnesia"].hooks._probe._memory.read.call_count

    client.run(begin)
    return lambda: sum(client.run(count).values())


def test_memory_is_seldom_read_for_tasks_that_have_proved_quick_but_always_in_a_profile(
    client, mem
):
    readings = count_readings(client)

    def readings_for_30_calls():
        before = readings()
        wait(client.map(noop, range(30), workers=[0], pure=False))
        return readings() - before

    assert readings_for_30_calls() == 60
    wait_until(lambda: readings_for_30_calls() < 15)  # a busy machine breaks some streaks
    with mem.profile():
        assert readings_for_30_calls() == 60
    tasks = mem.tasks()
    assert set(tasks.function) == {"noop"}
    assert tasks.growth_mib.max(skipna=False) < SHARP


def test_a_heavy_call_after_many_quick_ones_has_its_figure_arguments_and_line(client, mem):
    def take(mib):
        if mib:
            kept = bytearray(b"x") * (mib << 20)
            time.sleep(0.2)
            del kept

    for round_ in range(3):  # at least two of the heavy calls begin with no reading
        wait(client.map(take, [0] * (40 + round_), workers=[0], pure=False))
        heavy = client.submit(take, 150, workers=[0], pure=False)
        wait(heavy)
        found = row(mem, heavy)
        assert (found.growth_mib, found.arguments) == (pytest.approx(150, abs=SHARP), "150")
    assert mem.lines().source[0] == 'kept = bytearray(b"x") * (mib << 20)'


def test_a_quick_task_that_takes_nothing_has_a_whole_row(client, mem):
    large = client.submit(workloads.fill, 40, workers=[0])
    for _ in range(50):
        client.submit(noop, large, workers=[0], pure=False).result()
    tasks = mem.tasks().query("prefix == 'noop'")
    assert len(tasks) == 50
    assert (tasks.stop >= tasks.start).all()
    assert set(tasks.function) == {"noop"}
    assert set(tasks.arguments) == {f"<bytes of {40 * 2**20:,}>"}
    assert tasks.input_mib.tolist() == pytest.approx([40] * 50, abs=0.1)
    assert tasks.peak_mib.tolist() == pytest.approx([row(mem, large).peak_mib] * 50, abs=SHARP)
    assert tasks.growth_mib.median() == tasks.retained_mib.median() == 0


def test_an_odd_key_is_kept_as_text(client, mem):
    keys = ['<b>"\n\N{SNOWMAN}', "long" * 2000]
    wait([client.submit(noop, 0, key=key) for key in keys])
    assert sorted(mem.tasks().key) == [keys[0], keys[1][:600]]


def test_a_task_that_was_running_before_the_plugin_came_carries_on(client, tmp_path):
    def knows_itself(gate):
        hold(1, gate)
        return get_worker().get_current_task()

    gate = tmp_path / "gate"
    future = client.submit(knows_itself, gate)
    wait_until(lambda: holders(gate))
    mem = Memnesia(client)
    gate.touch()
    assert future.result() == future.key
    assert mem.tasks().growth_mib.isna().tolist() == [True]


def test_ru_maxrss_keeps_its_meaning_and_spikes_below_it_are_read_all_the_same(client, mem):
    def highest_mib():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    sizes = [400, 40, 120, 60]
    growth = [sampled_growth(client, mem, spike, size) for size in sizes]
    assert growth == pytest.approx(sizes, abs=SHARP)
    assert client.submit(highest_mib, workers=[0]).result() > 400
    assert told(client) == []


def test_only_the_function_that_keeps_growing_is_a_leak(client, mem):
    innocent = [
        workloads.warm_cache,
        workloads.plain_result,
        workloads.opaque_result,
        workloads.tidy,
    ]
    held = []
    for call in range(20):
        held += [client.submit(f, call, workers=[0]) for f in (workloads.leak, *innocent)]
        wait(held)
    (leak,) = mem.leaks().itertuples()
    assert (leak.prefix, leak.calls) == ("leak", 20)
    assert leak.mib_per_call == pytest.approx(2, abs=0.3)
    assert "Mend the leak in leak" in str(mem.advise())


def test_a_leak_is_not_hidden_by_a_result_that_is_the_tasks_own_input(client, mem):
    def passes_on(block, call):
        workloads.leak(call)
        return block

    block = client.submit(workloads.fill, 5, workers=[0])
    for call in range(20):
        wait(client.submit(passes_on, block, call, workers=[0]))
    (leak,) = mem.leaks().itertuples()
    assert (leak.function, leak.mib_per_call) == ("passes_on", pytest.approx(2, abs=0.3))


def test_streaming_a_large_file_does_not_raise_the_advice(client, mem, tmp_path):
    def stream(path):
        with open(path, "wb") as file:
            for _ in range(200):
                file.write(workloads.fill(1))
        os.unlink(path)

    wait(client.submit(noop, 0))
    before = mem.advise().memory
    wait(client.submit(stream, tmp_path / "large"))
    assert mem.advise().memory < before + 50 * 2**20


@pytest.mark.slow
def test_tasks_that_overlap_are_shared_and_none_is_blamed_for_anothers_leak(tmp_path):
    with local_client(threads_per_worker=2) as client:
        mem = Memnesia(client)
        gate = tmp_path / "gate"
        bystander = client.submit(hold, 1, gate)
        wait_until(lambda: holders(gate))
        wait(client.map(workloads.leak, range(20)))
        gate.touch()
        wait(bystander)
        alone = client.submit(time.sleep, 0)
        wait(alone)
        assert mem.tasks().query("not shared").key.tolist() == [alone.key]
        assert set(mem.leaks().prefix) <= {"leak"}

        wait(client.map(workloads.tidy, range(60)))
        wait(client.map(workloads.leak, range(100, 160)))
        (leak,) = mem.leaks().itertuples()
        assert leak.prefix == "leak"
        assert leak.mib_per_call == pytest.approx(2, abs=0.5)


@pytest.mark.slow
def test_work_rerun_at_the_advised_size_is_neither_paused_nor_killed():
    def work(client):
        blocks = client.map(workloads.fill, [30, 31, 32, 33])
        peaks = client.map(lambda block: spike(200) + len(block), blocks)
        return client.submit(sum, peaks).result()

    with local_client(memory_limit="4GiB") as client:
        mem = Memnesia(client)
        expected = work(client)
        advice, peak = mem.advise(), mem.run().ranks.peak_total_mib.max()
    assert not advice.at_least
    assert peak < advice.memory / 2**20 <= 2 * peak
    assert "Of the 4 GiB reserved for each worker" in str(advice)

    with local_client(memory_limit=advice.memory) as client:
        mem = Memnesia(client)
        assert work(client) == expected
        assert mem.deaths().empty
        assert mem.run().ranks.peak_total_mib.max() * 2**20 < 0.8 * advice.memory
        assert "'paused'" not in str(client.get_events())
