"""A pool that is kept from one loop to the next."""

from __future__ import annotations

import time
import warnings
from functools import partial
from typing import TYPE_CHECKING

from dask_hpcmem import config, units
from dask_hpcmem.arguments import Duration, seconds
from dask_hpcmem.azure.api import calls, tags
from dask_hpcmem.azure.api.sdk import models, word
from dask_hpcmem.azure.api.service import Service, node_count
from dask_hpcmem.azure.errors import NodesFailed
from dask_hpcmem.azure.pools.formulas import Nodes, Scaling
from dask_hpcmem.azure.pools.options import START_FAILED, PoolOptions
from dask_hpcmem.azure.pools.status import PoolStatus, quote_failure
from dask_hpcmem.errors import BadOption, HpcMemWarning

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = {
    "name": "object",
    "state": "object",
    "vm_size": "object",
    "dedicated_nodes": "int64",
    "spot_nodes": "int64",
    "target_dedicated_nodes": "int64",
    "target_spot_nodes": "int64",
    "tasks_per_node": "int64",
    "autoscale": "bool",
    "ours": "bool",
}


class NamedPool:
    """``AzureBatchBackend(pool=name).pool``. It is billed until it shrinks or is deleted."""

    def __init__(self, name: str, service: Service, options: PoolOptions, scaling: Scaling) -> None:
        self.name = name
        self._service, self._options, self._scaling = service, options, scaling

    def __repr__(self) -> str:
        return f"<NamedPool {self.name}>"

    def exists(self) -> bool:
        """Whether the account has the pool, be it one that is being deleted."""
        return self._service.pool(self.name) is not None

    def create(self) -> NamedPool:
        """Make the pool as the back end's arguments describe it, unless it is there. See `wait`."""
        found = self._service.pool(self.name)
        if found is None or word(found.state) == "deleting":
            size = self._scaling.size(self._options.slots_per_node)
            marks = tags.new("pool", self.name)
            pool = self._options.named_pool(self.name, self._service, marks, size, _warn)
            with calls.ignoring("PoolExists"):
                self._service.create_pool(pool)
        return self

    def wait(self, timeout: Duration | None = None) -> int:
        """Wait for the nodes to be ready, and return how many are. None at all is an error.

        Parameters
        ----------
        timeout
            By default ``hpcmem.azure.start-timeout``.
        """
        limit = seconds("timeout", config.get("azure.start-timeout", timeout))
        deadline = time.monotonic() + limit
        while True:
            self._get()
            status = PoolStatus.read(self._service, self.name)
            if why := status.hopeless(self._service):
                raise NodesFailed(f"The pool {self.name} has no node that works. {why}")
            states = [word(status.nodes[name].state) for name in status.hopeful]
            ready = sum(map(status.is_ready, status.hopeful))
            is_sized = status.steady and (status.evaluated or not status.pool.enable_auto_scale)
            if is_sized and ready + states.count("preempted") == len(states):
                failures = self._start_failures(status)
                if failures and len(failures) == ready:
                    raise NodesFailed(f"The pool {self.name} has no node that works. {failures[0]}")
                ready -= len(failures)
                if trouble := failures[0] if failures else status.trouble(self._service):
                    _warn(f"The pool {self.name} is short of nodes: {ready} are ready. {trouble}")
                if status.formula_error:
                    _warn(status.formula_error)
                if ready or not status.resize_error:
                    return ready
            if time.monotonic() > deadline:
                raise NodesFailed(
                    f"{self.name} is not ready after {units.limit(limit)}: {status.waiting_for}"
                )
            time.sleep(config.seconds("batch.poll-interval"))

    def resize(
        self, dedicated_nodes: Nodes = 0, spot_nodes: Nodes = 0, autoscale: str | None = None
    ) -> None:
        """Fix the pool's size or, with ``(least, most)``, have it scale itself. See `wait`.

        The arguments are those of `AzureBatchBackend`, and a kind of node that is left out goes
        to 0. A node leaves once its tasks have ended.
        """
        scaling = Scaling.checked(dedicated_nodes, spot_nodes, autoscale)
        if autoscale and not scaling.formula:
            raise BadOption(
                f"autoscale={autoscale!r} chooses from a range: pass one, as in spot_nodes=(0, 10)."
            )
        service, batch, pool = self._service, self._service.batch, self._get()
        size = scaling.size(pool.task_slots_per_node or 1)
        if pool.enable_auto_scale and not size.formula:
            service.call(batch.disable_pool_auto_scale, self.name)
        self._halt_resize()
        if size.formula:
            service.enable_auto_scale(self.name, size.formula)
        else:
            targets = models.BatchPoolResizeOptions(
                **size.fields(), node_deallocation_option="taskcompletion"
            )
            service.begin(batch.begin_resize_pool, self.name, targets)

    def nodes(self) -> pd.DataFrame:
        """A row for each node: node_id, state, dedicated, running_tasks."""
        import pandas as pd

        self._get()
        rows = [
            (name, word(node.state), bool(node.is_dedicated), node.running_tasks_count or 0)
            for name, node in PoolStatus.read(self._service, self.name).nodes.items()
        ]
        return pd.DataFrame(rows, columns=["node_id", "state", "dedicated", "running_tasks"])

    def node_file(self, node_id: str, path: str) -> bytes:
        """A file of one node, such as ``startup/stderr.txt``."""
        download = self._service.batch.download_node_file
        return b"".join(self._service.listing(download, self.name, node_id, path))

    def worker_count(self) -> int:
        """The nodes that it has now, times the tasks that each runs at once."""
        pool = self._get()
        return node_count(pool) * (pool.task_slots_per_node or 1)

    def delete(self) -> None:
        """Remove the pool. Loops that still need it fail, and can be resumed on another."""
        self._service.delete_pool(self.name)

    def _get(self) -> models.BatchPool:
        pool = self._service.pool(self.name)
        if pool is None or word(pool.state) == "deleting":
            raise BadOption(
                f"There is no pool {self.name!r}. list_pools() shows those that there are; "
                "pool.create() makes it, as does a loop whose back end names a vm_size."
            )
        return pool

    def _start_failures(self, status: PoolStatus) -> list[str]:
        """Our start task always succeeds, and leaves a record of commands that did not."""
        nodes = filter(status.is_ready, status.nodes) if status.pool.start_task else ()
        read = partial(self._service.node_file, self.name, path=f"shared/{START_FAILED}")
        return [quote_failure(record) for record in calls.several_at_once(read, nodes) if record]

    def _halt_resize(self) -> None:
        """Batch takes a new size only from a steady pool."""
        deadline = time.monotonic() + config.seconds("azure.start-timeout")
        while (state := word(self._get().allocation_state)) != "steady":
            if time.monotonic() > deadline:
                raise NodesFailed(f"The pool {self.name} is still {state}: try again later.")
            if state == "resizing":
                with calls.ignoring(409):
                    self._service.begin(self._service.batch.begin_stop_pool_resize, self.name)
            time.sleep(config.seconds("batch.poll-interval"))


def pools_table(service: Service) -> pd.DataFrame:
    import pandas as pd

    rows = [
        (
            pool.id,
            "deleting" if word(pool.state) == "deleting" else word(pool.allocation_state),
            pool.vm_size,
            pool.current_dedicated_nodes or 0,
            pool.current_low_priority_nodes or 0,
            pool.target_dedicated_nodes or 0,
            pool.target_low_priority_nodes or 0,
            pool.task_slots_per_node or 1,
            bool(pool.enable_auto_scale),
            tags.are_ours(tags.from_metadata(pool.metadata)),
        )
        for pool in service.listing(service.batch.list_pools)
    ]
    return pd.DataFrame(rows, columns=list(_COLUMNS), dtype=object).astype(_COLUMNS)


def _warn(message: str) -> None:
    warnings.warn(message, HpcMemWarning, stacklevel=3)
