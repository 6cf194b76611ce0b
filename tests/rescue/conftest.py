from contextlib import AsyncExitStack

import dask
import pytest
from distributed import Client, Scheduler, Worker


class InProcess:
    """A real scheduler, client and workers, all in the test's event loop."""

    def __init__(self, stack):
        self._stack, self.workers = stack, {}

    async def start(self):
        enter = self._stack.enter_async_context
        self.scheduler = await enter(Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0"))
        self.client = await enter(Client(self.scheduler.address, asynchronous=True))
        return self

    async def worker(self, name, **options):
        """Start a worker, and return the scheduler's record of it."""
        options = {"nthreads": 1, "memory_limit": "4GiB", "name": name, **options}
        worker = Worker(
            self.scheduler.address, host="127.0.0.1", dashboard_address="127.0.0.1:0", **options
        )
        await self._stack.enter_async_context(worker)
        self.workers[worker.address] = worker
        return self.scheduler.workers[worker.address]


@pytest.fixture
async def site(tmp_path):
    # The workers share this process, so its size says nothing about any of them.
    settings = {f"distributed.worker.memory.{name}": False for name in ("spill", "pause")}
    with dask.config.set(settings, temporary_directory=str(tmp_path)):
        async with AsyncExitStack() as stack:
            yield await InProcess(stack).start()
