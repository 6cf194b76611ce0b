"""A cluster as its user described it, checked before anything is paid for."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes

from dask_hpcmem.arguments import whole_number
from dask_hpcmem.azure.api.credentials import Registry
from dask_hpcmem.azure.node.task_config import Machine, share
from dask_hpcmem.azure.pools.environment import NodeEnvironment
from dask_hpcmem.azure.pools.options import OpenPort, PoolOptions, as_list, check_id
from dask_hpcmem.errors import BadOption

SCHEDULER_PORT = 8786

_OURS_TO_SET = {
    "scheduler_options": {"host", "interface", "port", "protocol", "security", "dashboard_address"},
    "worker_options": {"host", "interface", "name", "nthreads", "protocol", "security"},
}


@dataclass(frozen=True)
class Borrowed:
    """An existing pool, and what we may do to it."""

    name: str
    resize: bool
    delete: bool

    def __post_init__(self) -> None:
        check_id(self.name, "pool")


@dataclass(frozen=True)
class ClusterSpec:
    """Times are in seconds and memory in bytes. ``cores`` and ``memory`` are one worker's."""

    pool: PoolOptions | Borrowed
    environment: NodeEnvironment
    spot: bool
    dedicated_nodes: int | None
    local_scheduler: bool
    cores: int | None
    memory: int | None
    max_memory: int | None
    owner_timeout: float
    max_runtime: float
    scheduler_options: dict[str, Any]
    worker_options: dict[str, Any]
    #: ``memory`` comes from earlier runs, so a worker may take several places, up to a node.
    is_auto: bool = False

    def __post_init__(self) -> None:
        _check_options("worker_options", self.worker_options)
        if self.local_scheduler:
            self._check_local_scheduler()
        else:
            _check_options("scheduler_options", self.scheduler_options)
        if self.dedicated_nodes is not None:
            self._check_mix()
        if self.max_memory:
            self._check_large_jobs()

    def _check_local_scheduler(self) -> None:
        options = self.scheduler_options.keys()
        if ours := options & {"protocol", "security"}:
            raise BadOption(f"Leave {min(ours)} out of scheduler_options: TLS is always on.")
        cut_off = isinstance(self.pool, PoolOptions) and not self.pool.subnet_id
        if cut_off and not options & {"host", "interface", "contact_address"}:
            raise BadOption(
                "Nodes reach a local scheduler only inside your network: give subnet_id=. If they "
                "can reach this machine anyway, name it in scheduler_options={'host': ...}."
            )

    def _check_mix(self) -> None:
        whole_number("dedicated_nodes", self.dedicated_nodes, 0 if self.local_scheduler else 1)
        if not self.spot:
            raise BadOption("dedicated_nodes is for a pool of spot nodes: add spot=True.")
        if self.dedicated_nodes and isinstance(self.pool, PoolOptions) and not self.pool.may_mix:
            raise BadOption(
                "Azure mixes dedicated and spot nodes only in a subnet: give subnet_id=."
            )

    def _check_large_jobs(self) -> None:
        if self.local_scheduler:
            raise BadOption(
                "max_job_memory does not work with a local scheduler: it is the scheduler's node "
                "that tells us how much memory a node has."
            )
        if not self.memory and isinstance(self.pool, PoolOptions) and self.pool.slots_per_node == 1:
            raise BadOption(
                "max_job_memory has no room to grow into, since each worker has a whole node. "
                "Raise workers_per_node, so that a large job can take several workers' places."
            )


@dataclass(frozen=True)
class WorkerSize:
    """A usual worker, and the memory of a task slot. None is not known on this machine."""

    cores: int | None
    memory: int | None
    slot_memory: int | None = None
    max_memory: int | None = None

    @classmethod
    def on(cls, machine: Machine, slots: int, spec: ClusterSpec) -> WorkerSize:
        """Fit the user's wishes to a real node."""
        slot = share(machine, slots)
        memory, most = spec.memory or slot["memory"], spec.max_memory
        if spec.is_auto:
            most = most or slots * slot["memory"]
            memory = min(memory, most)
        size = cls(spec.cores or slot["cores"], memory, slot["memory"], most)
        has = f"a node has {format_bytes(machine['memory'])} for its tasks"
        if memory > slot["memory"] and not spec.is_auto:
            raise BadOption(
                f"{slots} workers of {format_bytes(size.memory or 0)} do not fit: {has}. "
                "Choose a larger vm_size, or lower memory or workers_per_node."
            )
        if size.slots_for(spec.max_memory) > slots:
            raise BadOption(
                f"max_job_memory is {format_bytes(spec.max_memory or 0)}, but {has}. "
                "Choose a larger vm_size, or lower it."
            )
        if spec.max_memory and spec.max_memory < (size.memory or 0):
            raise BadOption(
                "max_job_memory is less than a usual worker's share of a node, "
                f"{format_bytes(slot['memory'])}. Raise it, or set memory=."
            )
        return size

    def slots_for(self, memory: int | None) -> int:
        """The task slots that a job with this much memory takes up."""
        return math.ceil(memory / self.slot_memory) if memory and self.slot_memory else 1


def borrowed_pool(
    name: str | None, resize: bool, delete: bool, node_options: Mapping[str, Any]
) -> Borrowed | None:
    if name is None and (resize or delete):
        raise BadOption("resize_pool and delete_pool are for an existing pool: name it in pool=.")
    if name is not None and node_options:
        raise BadOption(
            f"The existing pool {name} has its own settings: leave out {', '.join(node_options)}."
        )
    return None if name is None else Borrowed(name, resize, delete)


def new_pool(
    node_options: Mapping[str, Any],
    container_image: str | None,
    registry: Registry | None,
    local_scheduler: bool,
) -> PoolOptions:
    """The pool for those of the cluster's arguments that describe its nodes."""
    options = dict(node_options)
    allowed = [str(source).strip() for source in as_list(options.pop("allowed_ips", None))]
    if "allowed_ips" in node_options and not allowed:
        raise BadOption("allowed_ips is empty. Name your address, or leave it out to allow any.")
    if allowed and local_scheduler:
        raise BadOption("With a local scheduler no port is opened: leave out allowed_ips.")
    if registry is not None and not isinstance(registry, Registry):
        raise BadOption("registry must be a Registry(server, username, password).")
    options["start_commands"] = [str(line) for line in as_list(options.get("start_commands"))]
    return PoolOptions(
        slots_per_node=options.pop("workers_per_node", 1),
        container_image=container_image,
        registry=registry,
        connected=True,
        open_port=None if local_scheduler else OpenPort(SCHEDULER_PORT, allowed),
        **options,
    )


def _check_options(name: str, options: Mapping[str, Any]) -> None:
    if ours := options.keys() & _OURS_TO_SET[name]:
        raise BadOption(f"Leave {min(ours)} out of {name}: the cluster sets it.")
    try:
        json.dumps(options)
    except (TypeError, ValueError) as error:
        raise BadOption(f"{name} go to another machine, so they must be plain: {error}.") from None
