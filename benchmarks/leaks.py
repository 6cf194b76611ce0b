"""Whether a leak in real work is found and put down to its function, and nothing else is.

Each workload runs with and without its leak, on a new worker each time. The peer for a worker with
four threads is one with a single thread, where every call is measured.

    python benchmarks/leaks.py
"""

import argparse
import json
import sys
from collections import Counter

import dask.array as da
import dask.bag as db
import dask.datasets
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client, LocalCluster

import dask_hpcmem as hm

PARTS = 60


def remember(value, leaks):
    if leaks:
        vars(sys).setdefault("remembered", []).append(value)


def readings():
    days = pd.date_range("2000", periods=PARTS + 1)
    return dask.datasets.timeseries(days[0], days[-1], freq="1s", partition_freq="1D", seed=1)


def grid():
    return da.random.random((PARTS * 1000, 1000), chunks=1000)


def add_column(leaks):
    def culprit(part):
        remember(np.tile(part["x"].to_numpy(), 5), leaks)
        return part.assign(z=part["x"] * part["y"])

    return readings().map_partitions(culprit)["z"].sum()


def filter_and_group(leaks):
    def culprit(part):
        remember(part.set_index("id").sort_index(), leaks)
        return part[part["x"] > 0]

    return readings().map_partitions(culprit).groupby("name")["x"].mean()


def blocks_beside_a_mean(leaks):
    def culprit(block):
        remember(block * 2, leaks)
        return np.sort(block, axis=0)

    values = grid()
    return values.map_blocks(culprit, dtype=float).sum(), np.sin(values).mean()


def stencil(leaks):
    def culprit(block):
        slope = np.gradient(block, axis=0)
        remember(slope.astype("f4"), leaks)
        return slope

    return grid().map_overlap(culprit, depth=1, boundary="reflect", dtype=float).max()


def spectra(leaks):
    def culprit(block):
        spectrum = np.fft.rfft(block)
        remember(np.abs(spectrum), leaks)
        return np.fft.irfft(spectrum)

    series, along = xr.DataArray(grid(), dims=("place", "time")), [["time"]]
    return xr.apply_ufunc(
        culprit,
        series,
        input_core_dims=along,
        output_core_dims=along,
        dask="parallelized",
        output_dtypes=[float],
    ).std("place")


def records(leaks):
    def culprit(lines):
        rows = [json.loads(line) for line in lines]
        remember(rows, leaks)
        return [row["number"] % 10 for row in rows]

    template = '{"number": %d, "text": "' + "x" * 200 + '"}'
    lines = db.range(PARTS * 5000, PARTS).map(template.__mod__)
    return lines.map_partitions(culprit).frequencies()


WORKLOADS = [add_column, filter_and_group, blocks_beside_a_mean, stencil, spectra, records]


def named(workload, leaks, threads):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=threads, **loopback) as cluster,
        Client(cluster) as client,
    ):
        mem = hm.Memnesia(client)
        dask.compute(workload(leaks))
        return mem.leaks()[["function", "mib_per_call"]].to_numpy().tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1)
    runs, right = WORKLOADS * parser.parse_args().rounds, Counter()
    for workload in runs:
        for threads in (1, 4):
            for leaks in (True, False):
                found = named(workload, leaks, threads)
                right[threads, leaks] += [name for name, _ in found] == ["culprit"] * leaks
                print(f"{workload.__name__}, {threads=}, {leaks=}: {found}", flush=True)
    for (threads, leaks), count in right.items():
        print(f"{threads=}, {leaks=}: right in {count} of {len(runs)}")


if __name__ == "__main__":
    main()
