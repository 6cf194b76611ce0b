"""How often the right task and line are named on a worker with four threads.

The peer for the order of tasks is the growth of the whole process while each task ran, which is
all that a profiler without threads can tell.

    python benchmarks/attribution.py
"""

import argparse
import random
import tempfile
import time

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster, wait

import dask_hpcmem as hm


def take(mib, huge_pages, delay):
    time.sleep(delay)
    block = np.ones(mib << 20, np.uint8) if huge_pages else b"x" * (mib << 20)
    time.sleep(0.5 - delay)
    return len(block)


def numpy_call(_):
    block = np.ones(150 << 20, np.uint8)  # here
    time.sleep(0.05)
    return len(block)


def pandas_merge(_):
    table = pd.DataFrame({"key": np.arange(20_000) % 100, "value": 1.0})
    pairs = table.merge(table, on="key")  # here
    time.sleep(0.05)
    return len(pairs)


def small_objects(_):
    words = [str(number) for number in range(1_500_000)]  # here
    time.sleep(0.05)
    return len(words)


def holding_the_gil(_):
    block = b"x" * (150 << 20)  # here
    time.sleep(0.05)
    return len(block)


def tidy(number):
    time.sleep(0.01)
    return len(np.ones(30 << 20, np.uint8) if number % 2 else b"x" * (10 << 20))


def order_of_tasks(client, mem, rounds, spread):
    ours, peer, errors = 0, 0, []
    for _ in range(rounds):
        sizes = [200, *(random.randint(10, 60) for _ in range(3))]
        keys = [f"take-{random.getrandbits(64):x}" for _ in sizes]
        kinds, delays = random.choices([True, False], k=4), [random.random() * spread for _ in keys]
        calls = random.sample(list(zip(keys, sizes, kinds, delays, strict=True)), 4)
        wait([client.submit(take, *arguments, key=key) for key, *arguments in calls])
        tasks = mem.tasks().set_index("key").loc[keys]
        ours += tasks.growth_mib.idxmax() == keys[0]
        totals = mem.run().samples.query("series == 'total'")
        before = np.interp(tasks.start, totals.time, totals.mib)
        peer += (tasks.peak_mib - before).idxmax() == keys[0]
        errors += list((tasks.growth_mib - sizes).abs())
    print(
        f"starts within {spread} s: the 200 MiB task is first in {ours} of {rounds} rounds "
        f"(by the process's growth: {peer}); off by {np.median(errors):.1f} MiB at the median",
        flush=True,
    )


def right_lines(client, mem, rounds):
    for function in (numpy_call, pandas_merge, small_objects, holding_the_gil):
        keys = [f"line-{random.getrandbits(64):x}" for _ in range(rounds)]
        for key in keys:
            wait([client.submit(function, 0, key=key), *client.map(tidy, range(3), pure=False)])
        lines = mem.run().findings.task_lines.query("key in @keys")
        heaviest = lines.sort_values("growth_mib").groupby("key").line.last().dropna()
        with open(__file__) as file:
            marked = {number for number, line in enumerate(file, 1) if line.endswith("# here\n")}
        print(f"{function.__name__}: the right line in {heaviest.isin(marked).sum()} of {rounds}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=1, threads_per_worker=4, dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(hm.MemnesiaPlugin(directory=folder))
        mem = hm.Memnesia(client)
        for spread in (0, 0.2):
            order_of_tasks(client, mem, rounds, spread)
        right_lines(client, mem, rounds)


if __name__ == "__main__":
    main()
