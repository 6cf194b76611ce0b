"""The notebooks, each on a real Jupyter kernel beside an emulator."""

import os
import tempfile

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

from tests.azure.conftest import azure, no_account  # noqa: F401
from tests.lsf.conftest import LOOPBACK, alive, lsf, start_lsf  # noqa: F401
from tests.record.conftest import MPI_SETTINGS
from tests.support import PATIENCE, ROOT, need_program, wait_until

NOTEBOOKS = ROOT / "notebooks"


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch, dasks_defaults):
    monkeypatch.setenv("HOME", str(tmp_path))


def cells_of(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4).cells


def execute(cells, **options):
    """Run cells in a new kernel, and return the text that they showed."""
    notebook = nbformat.v4.new_notebook(cells=cells)
    # Not TCP: Jupyter picks ports seconds before the kernel binds them, and other tests take some.
    with tempfile.TemporaryDirectory() as sockets:
        NotebookClient(
            notebook,
            config=Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"}),
            resources={"metadata": {"path": NOTEBOOKS}},
            startup_timeout=PATIENCE,
            timeout=2 * PATIENCE,
            iopub_timeout=PATIENCE,  # past this, a cell's output is dropped
            **options,
        ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = "\n".join(out.get("text") or out["data"].get("text/plain", "") for out in outputs)
    assert "Traceback" not in "".join(out.get("text", "") for out in outputs), shown
    return shown


def tagged(cells, tag):
    return [n for n, cell in enumerate(cells) if tag in cell.metadata.get("tags", ())]


@pytest.mark.parametrize("name", sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")))
def test_one_cell_is_marked_for_the_users_site(name):
    cells = cells_of(name)
    (marked,) = tagged(cells, "your-site")
    assert cells[marked].source.startswith("# Change this cell for your site")
    assert not any(cell.get("outputs") for cell in cells)


def test_dask_on_lsf(lsf):  # noqa: F811
    shown = execute(cells_of("1-dask-on-lsf"))
    assert "[(27, 55252), " in shown
    assert "distances = np.hypot(" in shown
    assert "times the median" in shown
    assert "Ask for memory=" in shown or "Keep memory=" in shown
    assert "HpcMemWarning" not in shown


def test_a_worker_dies_of_memory(lsf):  # noqa: F811
    shown = execute(cells_of("2-a-worker-dies-of-memory"))
    assert "killed for memory" in shown
    assert "offsets = places[:, None] - places" in shown
    assert "The nearest rival is 0.202 km" in shown
    assert "The highest peak fell from" in shown


@pytest.mark.slow
def test_mpi_logs(monkeypatch, tmp_path):
    need_program("mpicc", remedy="install openmpi-bin and libopenmpi-dev")
    for name, value in {**MPI_SETTINGS, "OMPI_MCA_orte_tmpdir_base": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    shown = execute(cells_of("3-mpi-logs"))
    assert "The highest peak is on rank 10" in shown
    assert "Rank 1 died first" in shown
    assert "Rank 1 grows steadily" in shown
    assert "MPI_Comm_dup" in shown


def test_azure_batch(azure):  # noqa: F811
    cells = cells_of("4-azure-batch")
    (restart,) = tagged(cells, "after-restart")
    assert "49999995000000" in execute(cells[:restart])
    assert "pi is about 3.14" in execute(cells[restart:])
    wait_until(lambda: not (azure.jobs() or azure.pools() or azure.containers()))


def test_a_parameter_sweep(lsf):  # noqa: F811
    shown = execute(cells_of("5-parameter-sweep"))
    assert "0.642857" in shown  # the fixed point, 1 - 1/2.8
    assert "the population went negative" in shown


def test_a_cluster_that_gives_up_says_so_in_the_notebook(lsf):  # noqa: F811
    source = f"""
import dask_hpcmem as hm, distributed
cluster = hm.LSFCluster(1, cores=1, memory="1GiB", queue="nope", scheduler_options={LOOPBACK})
distributed.wait(distributed.Client(cluster).submit(abs, -1))
"""
    assert "nope: No such queue" in execute([nbformat.v4.new_code_cell(source)])


@pytest.mark.parametrize("how", ["graceful", "immediate"])
def test_ending_the_kernel_leaves_no_jobs(lsf, how):  # noqa: F811
    source = f"""
import time, dask_hpcmem as hm
cluster = hm.LSFCluster(3, cores=1, memory="1GiB", queue="stuck", scheduler_options={LOOPBACK})
while cluster.jobs().job_id.count() < 3: time.sleep(0.1)
"""
    execute([nbformat.v4.new_code_cell(source)], shutdown_kernel=how)
    assert len(lsf.jobs()) == 3
    wait_until(lambda: not alive(lsf))
    wait_until(lambda: not any(".dask-hpcmem-" in name for name in os.listdir(os.environ["HOME"])))
