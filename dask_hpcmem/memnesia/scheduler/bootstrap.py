"""The worker plugin as it travels: whole, so that a worker without this package survives it."""

from __future__ import annotations

from typing import Any

import cloudpickle
from distributed import Worker, WorkerPlugin

from dask_hpcmem.memnesia.protocol import WORKER_TOPIC, RunOptions


def pickled_worker_plugin(options: RunOptions) -> bytes:
    """A plugin that loads the hooks, or reports why it could not.

    A worker that cannot unpickle a plugin fails to start. A class that is defined in a function
    is pickled by value, so this one may refer to nothing of ours until it has been set up.
    """

    class Memnesia(WorkerPlugin):
        hooks: Any = None

        async def setup(self, worker: Worker) -> None:
            try:
                from dask_hpcmem.memnesia.worker.hooks import WorkerHooks

                self.hooks = WorkerHooks(worker, options)
                self.transition = self.hooks.tasks.transition  # type: ignore[method-assign]
                await self.hooks.start()
            except Exception as error:
                text = f"The memory of worker {worker.name} is not recorded: {error!r}."
                if isinstance(error, ImportError):
                    text += " Install the scheduler's release of dask-hpcmem where the workers run."
                worker.log_event(WORKER_TOPIC, {"report": ("Problem", "setup", text)})

        async def teardown(self, worker: Worker) -> None:
            if self.hooks:
                await self.hooks.stop()

    return bytes(cloudpickle.dumps(Memnesia()))
