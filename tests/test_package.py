"""What importing the package costs, and what it promises."""

import subprocess
import sys

import pytest


def run(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


@pytest.mark.parametrize("module", ["dask_hpcmem", "dask_hpcmem.loops.detached.runner"])
def test_importing_loads_nothing_heavy(module):
    heavy = {"azure", "bokeh", "dask", "matplotlib", "numpy", "pandas"}
    assert run(f"import sys, {module}; print({heavy} & set(sys.modules))") == "set()"


@pytest.mark.slow
def test_defaults_outlive_the_block_in_which_they_were_first_loaded():
    program = """if True:
        import dask
        with dask.config.set({"hpcmem.batch.start-attempts": 1, "jobqueue.lsf.queue": "q"}):
            from dask_hpcmem.lsf.cluster import LSFJob, config
        print(config.get("batch.start-attempts"), LSFJob(cores=1, memory="1GB").job_name)
    """
    assert run(program) == "3 dask-worker"


@pytest.mark.slow
def test_using_lsfcluster_leaves_ctrl_c_alone_and_works_in_any_thread():
    program = """if True:
        import signal, dask_hpcmem as hm
        from concurrent.futures import ThreadPoolExecutor
        before = signal.getsignal(signal.SIGINT)
        cluster = ThreadPoolExecutor().submit(lambda: hm.LSFCluster).result()
        print(cluster.__name__, signal.getsignal(signal.SIGINT) is before)
    """
    assert run(program) == "LSFCluster True"


def test_an_unknown_name_is_an_attribute_error():
    import dask_hpcmem as hm

    with pytest.raises(AttributeError, match="NoSuchCluster"):
        hm.NoSuchCluster  # noqa: B018
