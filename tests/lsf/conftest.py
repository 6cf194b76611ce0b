import asyncio
import os
import sys
import warnings
from contextlib import AsyncExitStack, ExitStack

import dask
import pytest
from distributed import Client

import dask_hpcmem as hm
from dask_hpcmem.emulators.lsf import LocalLSF
from tests.loops.conftest import detach_all
from tests.private_slurm import SLURM
from tests.support import PATIENCE, ROOT, eventually

DIALECTS = ["ibm", "volclava"]
ON_SLURM = {"bsub": "sbatch", "bjobs": "squeue", "bkill": "scancel"}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
QUICK = {
    "hpcmem.batch.poll-interval": "0.4s",
    "hpcmem.batch.idle-poll-interval": "1s",
    "hpcmem.batch.retry-delay": "0.2s",
}


@pytest.fixture
def start_lsf(monkeypatch):
    """Starts a local LSF and puts it on PATH."""
    with ExitStack() as stack:

        def start(**options):
            lsf = stack.enter_context(LocalLSF(**{"terminate_interval": 2, **options}))
            for name, value in lsf.environment.items():
                monkeypatch.setenv(name, value)
            return lsf

        yield start
        detach_all()  # or a loop's thread would carry on with the next test's LSF


@pytest.fixture
def lsf(start_lsf):
    return start_lsf()


@pytest.fixture(params=DIALECTS)
def each_lsf(request, start_lsf):
    return start_lsf(dialect=request.param)


def _system(request):
    if request.param == "slurm":
        return request.getfixturevalue("slurm")
    return request.getfixturevalue("start_lsf")(dialect=request.param)


@pytest.fixture(params=["ibm", SLURM])
def each_system(request, start_lsf):
    """LSF, then Slurm. Name it before `open_cluster`, which then opens that system's cluster."""
    return _system(request)


@pytest.fixture(params=[*DIALECTS, SLURM])
def each_dialect(request, start_lsf):
    """`each_system`, with both kinds of LSF."""
    return _system(request)


def on_slurm():
    return "slurm" in map(os.environ.get, ("HPCMEM_TEST_REAL", "HPCMEM_TEST_ON"))


def words(lsf, slurm):
    """What the system that this test is on says for something."""
    return slurm if on_slurm() else lsf


@pytest.fixture
def cluster_options(tmp_path):
    """Arguments for a small cluster that stays on this machine and in the test's folder."""
    with dask.config.set(QUICK):
        yield {
            "cores": 1,
            "memory": "1GiB",
            "memnesia": False,
            "scheduler_options": LOOPBACK,
            "shared_temp_directory": str(tmp_path / "shared"),
            "local_directory": str(tmp_path / "scratch"),
            # Workers must be able to import the tasks in these tests.
            "python": f"env PYTHONPATH={ROOT} {sys.executable}",
        }


@pytest.fixture
def told():
    """The messages of our warnings so far."""
    messages = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", hm.HpcMemWarning)
        warnings.showwarning = lambda message, category, *_, **__: (
            messages.append(str(message)) if issubclass(category, hm.HpcMemWarning) else None
        )
        yield messages


@pytest.fixture
async def open_cluster(start_lsf, cluster_options, told):
    """Opens a cluster and a client, which close before the local LSF does."""
    async with AsyncExitStack() as stack:

        async def open_(**options):
            # A worker's dashboard is a third of the cost of starting it.
            options = {"worker_extra_args": ["--no-dashboard"], **cluster_options, **options}
            cluster = words(hm.LSFCluster, hm.SLURMCluster)(asynchronous=True, **options)
            await stack.enter_async_context(cluster)
            client = await Client(cluster, asynchronous=True)
            stack.push_async_callback(client.close)
            return cluster, client

        yield open_


def calls(lsf, command):
    """The runs of one of LSF's commands, or of Slurm's for the same job."""
    return [argv for argv in lsf.calls if argv[0] in (command, ON_SLURM.get(command))]


def alive(lsf):
    return [job for job in lsf.jobs() if not job.finished]


def heard(told, text):
    return [message for message in told if text in message]


async def nannies_started(client):
    """A nanny is still starting when its worker joins, and forgets what it is told until then."""

    async def started(dask_worker):
        while dask_worker.status.name != "running":
            await asyncio.sleep(0.05)

    await asyncio.wait_for(client.run(started, nanny=True), PATIENCE)


async def polls(lsf, count):
    """Wait until the cluster has asked LSF this many more times."""
    target = len(calls(lsf, "bjobs")) + count
    await eventually(lambda: len(calls(lsf, "bjobs")) >= target)
