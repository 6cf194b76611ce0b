import gc
import os
import signal
import sys
from pathlib import Path

import dask
import pytest
from hypothesis import HealthCheck, settings

from tests.azure.emulator import local_azure  # noqa: F401
from tests.browser import browser, page  # noqa: F401
from tests.private_slurm import slurm  # noqa: F401
from tests.support import variable_for

pytest.register_assert_rewrite("tests.contract.suite")

# The same examples every time, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "steady", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("steady")

# A shell has its background jobs ignore Ctrl-C, and every process of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A test that uses one of these starts workers, a batch system, Azure's services or a browser.
SLOW_FIXTURES = {
    "browser",
    "client",
    "local_azure",
    "lsf",
    "on",
    "site",
    "slurm",
    "start_dask",
    "start_lsf",
}

# These two timers are most of what an idle scheduler or worker costs.
QUIET_DASK = {
    "distributed.admin.tick.interval": "500ms",
    "distributed.worker.profile.enabled": False,
}


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would visit all that the tests have imported


@pytest.fixture(autouse=True, scope="session")
def _own_environment(tmp_path_factory):
    """Keep out of the user's cache, find our commands however pytest is run, and idle cheaply."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        for key, value in QUIET_DASK.items():
            patch.setenv(variable_for(key), str(value))
        with dask.config.set(QUIET_DASK):
            yield


@pytest.fixture
def dasks_defaults(monkeypatch):
    """For processes that are to run just as a user's would."""
    for key in QUIET_DASK:
        monkeypatch.delenv(variable_for(key))
