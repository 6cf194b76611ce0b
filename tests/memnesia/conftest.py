import contextlib
import json
import os
import pickle
import sys

import dask
import psutil
import pytest
from distributed import Client, LocalCluster

from dask_hpcmem import Memnesia
from tests.memnesia.workloads import tidy_up
from tests.support import ROOT, kill_together, wait_until

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@contextlib.contextmanager
def local_client(config=(), **options):
    """A client of one single-threaded worker, which is not retried after a death."""
    options = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": "2GiB", **options}
    settings = {
        "distributed.scheduler.allowed-failures": 0,
        "distributed.worker.profile.enabled": True,  # as for users, since it keeps frames alive
    }
    with dask.config.set({**settings, **dict(config)}):
        cluster = LocalCluster(**LOOPBACK, **options)
    # LocalCluster ends a nanny that happens to have no worker this long after it lost one.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with patient, cluster, Client(cluster) as client:
        yield client


def told(client):
    """Every warning that the scheduler has sent to its clients."""
    events = [event for _, event in client.get_events("warn")]
    return [event if isinstance(event, str) else pickle.loads(event["message"]) for event in events]


def printed(client):
    """Every notice that the scheduler has had its clients print."""
    return [event["args"][0] for _, event in client.get_events("print")]


def death_events(client):
    return [event for _, event in client.get_events("memnesia-deaths")]


def record(client):
    """What the scheduler has heard so far, with nobody having asked."""
    return client.cluster.scheduler.plugins["memnesia-session"].record


@pytest.fixture(scope="module")
def _two_workers():
    with local_client(n_workers=2) as client:
        yield client


@pytest.fixture
def client(_two_workers):
    """Two single-threaded workers, shared by the tests of a module."""
    yield _two_workers
    Memnesia(_two_workers).detach()
    _two_workers.run(tidy_up)
    _two_workers.run_on_scheduler(lambda dask_scheduler: dask_scheduler._broker.truncate())


@pytest.fixture
def mem(client):
    """A fresh recording."""
    return Memnesia(client)


class DaskCommands:
    """Schedulers and workers as a user starts them, each a process of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def scheduler(self, *options):
        file = self.folder / "scheduler.json"
        loopback = ["--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0"]
        self._start("scheduler", *loopback, "--no-dashboard", "--scheduler-file", file, *options)
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        return json.loads(file.read_text())["address"]

    def worker(self, address, *options, **environment):
        loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        return self._start("worker", address, *loopback, "--nthreads=1", *options, **environment)

    def family(self, process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [process, *process.children(recursive=True)]
        return []

    def _start(self, role, *arguments, **environment):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *arguments]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
        self.processes.append(psutil.Popen(command, env=environment, cwd=self.folder))
        return self.processes[-1]


@pytest.fixture
def start_dask(tmp_path):
    commands = DaskCommands(tmp_path)
    yield commands
    for process in commands.processes:
        kill_together(commands.family(process))
        process.wait()
