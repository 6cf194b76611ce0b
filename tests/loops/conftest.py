import os
import shutil
import subprocess
import sys
import textwrap

import dask.config
import pytest
from distributed import Client

import dask_hpcmem as hm
from dask_hpcmem.emulators.lsf import LocalLSF
from dask_hpcmem.loops import set_default_backend
from dask_hpcmem.loops.detached import attachment
from dask_hpcmem.lsf.backend import LSFBackend
from tests.azure.emulator import as_the_account
from tests.loops.work import Witness
from tests.private_slurm import SLURM
from tests.support import PATIENCE, ROOT, variable_for

QUICK = {
    "batch.poll-interval": "0.2s",
    "batch.idle-poll-interval": "0.5s",
    "batch.retry-delay": "0.1s",
}


def detach_all():
    """As if every process that is attached to a job had ended."""
    attachment.leave_all()


def python(code, *, wait=True, **options):
    """Run code in another process, which has ``hm`` imported."""
    command = [sys.executable, "-c", "import dask_hpcmem as hm\n" + textwrap.dedent(code)]
    options = {"cwd": ROOT, "text": True, "stdout": subprocess.PIPE, **options}
    if not wait:
        return subprocess.Popen(command, **options)
    return subprocess.run(command, check=True, timeout=PATIENCE, **options).stdout.strip()


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    for key, value in QUICK.items():
        monkeypatch.setenv(variable_for(f"hpcmem.{key}"), value)
    with dask.config.set({f"hpcmem.{key}": value for key, value in QUICK.items()}):
        yield
    set_default_backend()


@pytest.fixture
def witness(tmp_path):
    witness = Witness(tmp_path)
    yield witness
    witness.release()


@pytest.fixture(scope="module")
def _cluster_client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        # Or a killed worker that is not back 15 s later would be given up for good.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        Client(**options, dashboard_address="127.0.0.1:0", set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(_cluster_client):
    _cluster_client.wait_for_workers(2, PATIENCE)
    return _cluster_client


@pytest.fixture
def start_lsf(monkeypatch):
    """Starts an LSF with the given options, and puts it on PATH."""
    sites = []

    def start(dialect="ibm", **options):
        sites.append(LocalLSF(dialect, **{"terminate_interval": 1, **options}).__enter__())
        for name, value in sites[-1].environment.items():
            monkeypatch.setenv(name, value)
        return sites[-1]

    yield start
    detach_all()
    for site in sites:
        site.__exit__()


@pytest.fixture
def lsf(start_lsf):
    return start_lsf()


@pytest.fixture
def lsf_backend(tmp_path):
    return LSFBackend(tmp_path / "jobs", cores=1, memory="500MiB")


@pytest.fixture
def idle_backend(lsf, tmp_path):
    """On a queue that dispatches nothing."""
    return LSFBackend(tmp_path / "jobs", queue="stuck")


@pytest.fixture
def old_backend(tmp_path):
    """Has a copy of the job "sample", which `test_format` describes."""
    copy = shutil.copytree(ROOT / "tests" / "data" / "loop-format-1", tmp_path / "old" / "sample")
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o700)
    yield LSFBackend(copy.parent)
    detach_all()


@pytest.fixture
def azure(local_azure, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    with as_the_account(local_azure):
        yield local_azure
        detach_all()


@pytest.fixture
def azure_backend(azure):
    return hm.AzureBatchBackend(tasks_per_node=4)


def _backend(request):
    if request.param == "client":
        return request.getfixturevalue("client")
    if request.param == "azure":
        return request.getfixturevalue("azure_backend")
    if request.param == "slurm":
        request.getfixturevalue("slurm")
        return hm.SLURMBackend(
            request.getfixturevalue("tmp_path") / "jobs", cores=1, memory="500MiB"
        )
    if request.param == "real-lsf":
        request.addfinalizer(detach_all)
    else:
        request.getfixturevalue("start_lsf")(request.param)
    return request.getfixturevalue("lsf_backend")


# HPCMEM_LOOPS_ON=real-lsf runs the contract on the LSF that is on PATH, and on nothing else.
_ASKED_FOR = os.environ.get("HPCMEM_LOOPS_ON", "").split()


@pytest.fixture(params=_ASKED_FOR or ["client", "ibm", SLURM, "azure"])
def on(request):
    """Each back end in turn."""
    return _backend(request)


@pytest.fixture(
    params=[name for name in _ASKED_FOR if name != "client"] or ["volclava", SLURM, "azure"]
)
def detached(request):
    """Each back end that has a store."""
    return _backend(request)
