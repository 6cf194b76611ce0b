"""What watching costs: CPU with memnesia or memray, beside no plugin.

There are two workloads: no-op tasks, and a merge of Parquet files with a skewed groupby. The CPU is
that of the client, the scheduler, the nannies, the workers, the probes and py-spy together.

On a shared machine the same work can take a quarter more CPU from one minute to the next. So each
round starts two fresh clusters, one with no plugin, and lets them run in turns while the other is
stopped. A round of no plugin against no plugin shows the noise that is left.

The clock runs on while a cluster is stopped, and all its timers fire as it resumes. Short turns
have less noise, but make periodic work weigh up to twice as much as in an unbroken run.

    pip install memray
    python benchmarks/plugin_cost.py
"""

import argparse
import contextlib
import gc
import importlib.util
import json
import logging
import os
import select
import signal
import subprocess
import sys
import tempfile
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from distributed import Client, LocalCluster, wait

import dask_hpcmem as hm

LONGEST_ROUND = 150  # seconds


def noop(_):
    pass


def no_ops(client, folder, scale):
    futures = client.map(noop, range(round(5000 * scale)), pure=False)
    wait(futures)


def pairwise_score(group):
    values = group["x"].to_numpy()[::100]
    return np.abs(values[:, None] - values[None, :]).sum()


def dataframe(client, folder, scale):
    left, right = dd.read_parquet(f"{folder}/left"), dd.read_parquet(f"{folder}/right")
    for _ in range(max(round(3 * scale), 1)):
        groups = left.merge(right, on="id").groupby("k")[["x", "z"]]
        groups.apply(pairwise_score, meta=("score", "f8")).compute()


def write_tables(folder, rows=400_000, files=12):
    dice = np.random.default_rng(0)
    for side in ("left", "right"):
        os.mkdir(f"{folder}/{side}")
    for number in range(files):
        keys = np.where(dice.random(rows) < 0.08, 7, dice.integers(0, 500, rows))
        left = {"k": keys, "id": dice.integers(0, rows * files, rows), "x": dice.random(rows)}
        right = {"id": np.arange(rows) + number * rows, "z": dice.random(rows)}
        pd.DataFrame(left).to_parquet(f"{folder}/left/{number}.parquet")
        pd.DataFrame(right).to_parquet(f"{folder}/right/{number}.parquet")


WORKLOADS = {  # with the number of workers, and the threads of each
    "no-op": (no_ops, 2, 1),
    "dataframe": (dataframe, 2, 2),
    "one-worker": (dataframe, 1, 4),
    "one-thread": (dataframe, 2, 1),
}


def start_memray(folder, dask_worker):
    import memray

    dask_worker.tracker = memray.Tracker(f"{folder}/{os.getpid()}.memray")
    dask_worker.tracker.__enter__()


def cpu_seconds(processes):
    """With those of their children that have ended."""
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def trial(kind, workload, tables):
    """Says when it is ready, starts at a line of input, and prints what the work cost."""
    work, workers, threads = WORKLOADS[workload]
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        work(client, tables, 0.04)
        if kind == "memnesia":
            client.register_plugin(hm.MemnesiaPlugin(directory=folder))
            mem = hm.Memnesia(client)
        elif kind == "memray":
            client.run(start_memray, folder)
        no_ops(client, tables, 0.04)
        gc.collect()  # or imports bring a full collection forward into one of the two runs
        client.run(gc.collect)
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        probes = [process for process in processes if "sidecar" in " ".join(process.cmdline())]
        print("ready", flush=True)
        input()

        before, probes_before = cpu_seconds(processes), cpu_seconds(probes)
        work(client, tables, 1)
        time.sleep(0.6)  # for the last batches
        cost = cpu_seconds(processes) - before, cpu_seconds(probes) - probes_before
        print(json.dumps(cost), flush=True)
        if kind == "memnesia" and workload == "no-op":
            assert len(mem.tasks()) == 5200
        elif kind == "memnesia":
            assert mem.lines().function[0] == "pairwise_score", mem.lines()


@contextlib.contextmanager
def ready_and_stopped(*arguments):
    command = [sys.executable, __file__, "--trial", *arguments]
    with tempfile.TemporaryFile("w+") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
            try:
                if process.stdout.readline():
                    os.killpg(process.pid, signal.SIGSTOP)
                    print(file=process.stdin, flush=True)
                    yield process
            finally:
                os.killpg(process.pid, signal.SIGCONT)
                if process.wait() not in (0, -signal.SIGKILL):
                    log.seek(0)
                    sys.exit(log.read())


def in_turns(turn, kinds, *arguments):
    """The CPU seconds of each kind's trial: in all, and of its probes."""
    with contextlib.ExitStack() as stack:
        trials = [stack.enter_context(ready_and_stopped(kind, *arguments)) for kind in kinds]
        costs = {}
        deadline = time.monotonic() + LONGEST_ROUND
        while running := [process for process in trials if process not in costs]:
            if time.monotonic() > deadline:  # Dask's shuffle can hang after it has been stopped
                for process in trials:
                    os.killpg(process.pid, signal.SIGKILL)
                raise TimeoutError
            for process in running:
                os.killpg(process.pid, signal.SIGCONT)
                if select.select([process.stdout], [], [], turn)[0]:
                    costs[process] = json.loads(process.stdout.readline())
                os.killpg(process.pid, signal.SIGSTOP)
        return [costs[process] for process in trials]


def compare(kind, workload, tables, rounds, turn):
    ratios, shares = [], []
    for number in range(rounds):
        order = -1 if number % 2 else 1
        try:
            costs = in_turns(turn, ["no plugin", kind][::order], workload, tables)
        except TimeoutError:
            print(f"A round took over {LONGEST_ROUND} s, and is left out.", flush=True)
            continue
        (bare, _), (cost, probes) = costs[::order]
        ratios.append(cost / bare)
        shares.append(probes / bare)
    error = np.std(ratios, ddof=1) / len(ratios) ** 0.5
    print(
        f"{workload:10} {kind:9} {np.mean(ratios):.3f} ± {error:.3f} of no plugin's {bare:.0f} s "
        f"({len(ratios)} rounds, {min(ratios):.3f} to {max(ratios):.3f}); "
        f"the probes are {np.mean(shares):.3f}; load {os.getloadavg()[0]:.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--turn", type=float, default=1.0, help="seconds")
    kinds = ["no plugin", "memnesia", "memray"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--trial", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trial:
        trial(*options.trial)
        return
    if "memray" in options.kinds and not importlib.util.find_spec("memray"):
        parser.error("pip install memray, or leave it out of --kinds")
    with tempfile.TemporaryDirectory() as tables:
        write_tables(tables)
        for workload in options.workloads:
            for kind in options.kinds:
                compare(kind, workload, tables, options.rounds, options.turn)


if __name__ == "__main__":
    main()
