"""A cluster's part in ``memory="auto"``: start from the history, and add to it."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping
from typing import Any

from dask_hpcmem import config, history
from dask_hpcmem.arguments import size_in_bytes
from dask_hpcmem.errors import BadOption
from dask_hpcmem.memnesia.protocol import NAME
from dask_hpcmem.threads import in_thread
from dask_hpcmem.units import MIB, size

logger = logging.getLogger(__name__)

_GAP = 60.0  # seconds between records, for a process that is killed before it closes its cluster
_PATIENCE = 20.0


class AutoMemory:
    """Chooses `memory`, and the `most` that a larger job may have, when it is made.

    Parameters
    ----------
    kind, shape, first
        As for `history.History` and its ``start``.
    name, max_job_memory, memnesia
        The user's arguments.
    """

    def __init__(
        self,
        kind: str,
        name: object,
        shape: Mapping[str, int | None],
        first: int | None,
        max_job_memory: str | int | None,
        memnesia: object,
    ) -> None:
        if not (name and isinstance(name, str)):
            raise BadOption(
                "memory='auto' sizes a cluster from the last runs of the same name. "
                "Give it one, such as name='nightly'."
            )
        if not memnesia:
            raise BadOption("memory='auto' needs the memnesia plugin: leave out memnesia=False.")
        most = size_in_bytes("max_job_memory", config.get("cluster.max-job-memory", max_job_memory))
        self._history = history.History(kind, name)
        self._shape = {key: number for key, number in shape.items() if number}
        self.most = history.most_memory(most)
        self._start = self._history.start(self._shape, first, self.most)
        self._run = time.time(), secrets.token_hex(4)
        self._scheduler: Any = None
        self._recording: asyncio.Future[None] | None = None
        self._ending = asyncio.Event()
        self.memory = self._start.memory

    async def begin(self, scheduler_comm: Any, memory: int | None) -> None:
        """Say that jobs get ``memory``, and give rescue what it learned before."""
        self._scheduler, line = scheduler_comm, self._start.line
        if memory and memory < (self.memory or 0):
            line += f" A node has room for only {size(memory / MIB)} of that."
        history.announce(line)
        if self._start.learned:
            await scheduler_comm.hpcmem_teach(learned=self._start.learned)
        self._recording = asyncio.ensure_future(self._keep_recording())

    async def finish(self, *, scheduler_is_there: bool) -> None:
        """Record the run for the last time, while its workers are still there."""
        recording, self._recording = self._recording, None
        if recording:
            self._ending.set()
            await recording
            if scheduler_is_there:
                await self._record(is_last=True)

    async def _keep_recording(self) -> None:
        while not self._ending.is_set():
            try:
                await asyncio.wait_for(self._ending.wait(), _GAP)
            except asyncio.TimeoutError:
                await self._record(is_last=False)

    async def _record(self, *, is_last: bool) -> None:
        try:
            asking = getattr(self._scheduler, NAME)(question="need", arguments={"is_last": is_last})
            fields = (await asyncio.wait_for(asking, _PATIENCE)).get("answer")
        except Exception:  # the fleet tells of an outage, and an earlier record stands
            logger.debug("The run's need is not known", exc_info=True)
            return
        if fields:
            need = history.Need(**{**fields, "shape": self._shape})
            await in_thread(self._history.write, *self._run, need)
