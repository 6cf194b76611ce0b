"""The pool that a cluster runs on, whether it is our own or borrowed."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dask_hpcmem.azure.api.sdk import models, word
from dask_hpcmem.azure.api.service import Service
from dask_hpcmem.azure.cluster.spec import SCHEDULER_PORT, Borrowed, ClusterSpec
from dask_hpcmem.azure.pools.formulas import size_after_lease
from dask_hpcmem.azure.pools.options import (
    MOST_CONNECTED_NODES,
    SURELY_CONNECTED_NODES,
    PoolOptions,
    Size,
)
from dask_hpcmem.errors import BadOption


@dataclass(frozen=True)
class Placement:
    """
    Attributes
    ----------
    most_dedicated
        New nodes are dedicated up to this many, and spot after that.
    port
        Where a scheduler must listen.
    theirs
        The nodes that a borrowed pool had before we came.
    usual
        What a borrowed pool must shrink to if we vanish. None if it is not ours to size.
    """

    slots_per_node: int
    most_dedicated: float
    most_nodes: float
    resizable: bool
    scheduler_on_spot: bool
    port: int = SCHEDULER_PORT
    theirs: frozenset[str] = frozenset()
    usual: Size | None = None

    def grown(self, size: Size, more: int) -> Size:
        """``size`` with up to this many more nodes."""
        nodes, most = size.dedicated + size.spot, self.most_nodes
        if nodes < SURELY_CONNECTED_NODES < most < math.inf:
            most = SURELY_CONNECTED_NODES  # first, since a request for more may be refused whole
        more = int(max(0, min(more, most - nodes)))
        dedicated = int(max(0, min(more, self.most_dedicated - size.dedicated)))
        return Size(size.dedicated + dedicated, size.spot + more - dedicated)


def own_placement(spec: ClusterSpec, pool: PoolOptions) -> Placement:
    for_scheduler = int(pool.may_mix and not spec.local_scheduler)
    dedicated = (spec.dedicated_nodes or for_scheduler) if spec.spot else math.inf
    return Placement(
        slots_per_node=pool.slots_per_node,
        most_dedicated=dedicated,
        most_nodes=math.inf if pool.may_mix else MOST_CONNECTED_NODES,
        resizable=True,
        scheduler_on_spot=not dedicated and not spec.local_scheduler,
    )


def borrowed_placement(spec: ClusterSpec, borrowed: Borrowed, service: Service) -> Placement:
    """Look at an existing pool, and refuse one on which a cluster cannot work."""
    pool = service.pool(borrowed.name)
    if pool is None or word(pool.state) == "deleting":
        raise BadOption(f"There is no pool {borrowed.name} at {service.endpoint}.")
    if problem := _fault_of(pool, spec, borrowed):
        raise BadOption(f"The pool {borrowed.name} {problem}.")
    theirs, usual = _their_nodes(pool, service)
    may_size = (borrowed.resize or borrowed.delete) and not _has_their_formula(pool)
    dedicated, spot = pool.target_dedicated_nodes, pool.target_low_priority_nodes
    may_mix = not pool.enable_inter_node_communication
    if may_mix and spec.spot:
        most_dedicated: float = spec.dedicated_nodes or int(not spec.local_scheduler)
    else:
        all_spot = not may_mix and not dedicated and (spot or spec.spot)
        most_dedicated = 0 if all_spot else math.inf
    gets_dedicated = dedicated or (not spot and most_dedicated)
    forwarded = _forwarded_ports(pool)
    return Placement(
        slots_per_node=pool.task_slots_per_node or 1,
        most_dedicated=most_dedicated,
        most_nodes=math.inf if may_mix else MOST_CONNECTED_NODES,
        resizable=borrowed.resize,
        scheduler_on_spot=not spec.local_scheduler
        and (not gets_dedicated or (_has_their_formula(pool) and not dedicated)),
        port=SCHEDULER_PORT if SCHEDULER_PORT in forwarded or not forwarded else forwarded[0],
        theirs=theirs,
        usual=(Size() if borrowed.delete else usual) if may_size else None,
    )


def _their_nodes(pool: models.BatchPool, service: Service) -> tuple[frozenset[str], Size]:
    """All of its nodes, but for those that a cluster whose owner was killed has left there."""
    fields = ["id", "isDedicated", "allocationTime"]
    nodes = service.listing(service.batch.list_nodes, str(pool.id), select=fields)
    nodes.sort(key=lambda node: str(node.allocation_time))
    most = size_after_lease(pool) or Size(len(nodes), len(nodes))
    dedicated = [str(node.id) for node in nodes if node.is_dedicated][: most.dedicated]
    spot = [str(node.id) for node in nodes if not node.is_dedicated][: most.spot]
    return frozenset(dedicated + spot), Size(len(dedicated), len(spot))


def _has_their_formula(pool: models.BatchPool) -> bool:
    return bool(pool.enable_auto_scale) and not size_after_lease(pool)


def _forwarded_ports(pool: models.BatchPool) -> list[int]:
    """The ports that are open from outside, and that a task without privileges can take."""
    network = pool.network_configuration
    endpoints = network.endpoint_configuration if network else None
    rules = endpoints.inbound_nat_pools if endpoints else []
    return [r.backend_port for r in rules if word(r.protocol) == "tcp" and r.backend_port >= 1024]


def _fault_of(pool: models.BatchPool, spec: ClusterSpec, borrowed: Borrowed) -> str | None:
    in_subnet = pool.network_configuration and pool.network_configuration.subnet_id
    machines = pool.virtual_machine_configuration
    has_containers = bool(machines and machines.container_configuration)
    if machines and "windows" in machines.node_agent_sku_id.lower():
        return "runs Windows, and our nodes need Linux"
    if has_containers != spec.environment.in_container:
        return (
            "runs every task in a container: give container_image="
            if has_containers
            else "cannot run containers: leave out container_image="
        )
    if not in_subnet and not pool.enable_inter_node_communication:
        return "has neither a subnet nor inter-node communication, so workers could not meet"
    if not in_subnet and not spec.local_scheduler and not _forwarded_ports(pool):
        return f"has no inbound NAT pool for TCP port {SCHEDULER_PORT}, so we could not reach it"
    if borrowed.resize and _has_their_formula(pool):
        return "is sized by its autoscale formula: leave out resize_pool=True"
    has_nodes = pool.target_dedicated_nodes or pool.target_low_priority_nodes
    if not has_nodes and not borrowed.resize and not _has_their_formula(pool):
        return "has no nodes: add some, or pass resize_pool=True"
    return None
