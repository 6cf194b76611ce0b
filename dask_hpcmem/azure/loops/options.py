"""`AzureBatchBackend`'s arguments as a job remembers them. They hold no credentials."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Any

from dask_hpcmem import config
from dask_hpcmem.arguments import strings
from dask_hpcmem.azure.api.credentials import Registry
from dask_hpcmem.azure.pools.formulas import Nodes, Scaling
from dask_hpcmem.azure.pools.options import PoolOptions, check_id, time_limit
from dask_hpcmem.errors import BadOption


@dataclass(frozen=True)
class BackendOptions:
    """See `AzureBatchBackend`. ``max_runtime`` is in seconds."""

    max_runtime: float
    pool: str | None = None
    vm_size: str | None = None
    dedicated_nodes: Nodes | None = None
    spot_nodes: Nodes = 0
    autoscale: str | None = None
    tasks_per_node: int = 1
    image: str | None = None
    node_agent: str | None = None
    container_image: str | None = None
    subnet_id: str | None = None
    start_commands: Sequence[str] = ()
    os_disk_size: str | int | None = None
    inputs: str | None = None
    output_files: Sequence[str] = ()
    output_container: str | None = None
    cloud_merge: bool = True

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> BackendOptions:
        """Check what a user gave or a job stored, and leave out any other keys."""
        known = {each.name: values[each.name] for each in fields(cls) if each.name in values}
        limit = time_limit("max_runtime", known.get("max_runtime"))
        lists = {
            name: strings(name, known.get(name)) for name in ("start_commands", "output_files")
        }
        settings = cls(**{**known, **lists, "max_runtime": limit})
        settings._check()
        return settings

    @property
    def lifetime(self) -> timedelta:
        return timedelta(seconds=self.max_runtime)

    @property
    def scaling(self) -> Scaling:
        usual = 0 if self.spot_nodes else 1
        dedicated = usual if self.dedicated_nodes is None else self.dedicated_nodes
        return Scaling.checked(dedicated, self.spot_nodes, self.autoscale)

    def pool_options(self, registry: Registry | None) -> PoolOptions:
        return PoolOptions(
            vm_size=config.get("azure.vm-size", self.vm_size),
            slots_per_node=self.tasks_per_node,
            image=self.image,
            node_agent=self.node_agent,
            container_image=self.container_image,
            registry=registry,
            subnet_id=self.subnet_id,
            start_commands=self.start_commands,
            os_disk_size=self.os_disk_size,
            unattended=True,
        )

    def _check(self) -> None:
        self.pool_options(None)
        scaling = self.scaling
        if self.pool is not None:
            check_id(self.pool, "pool")
        elif not scaling.most and not scaling.formula:
            raise BadOption("A pool of no nodes runs nothing: raise dedicated_nodes or spot_nodes.")
        for pattern in self.output_files:
            path = PurePosixPath(pattern)
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise BadOption(
                    "output_files takes patterns within a task's working directory, such as "
                    f"'plots/*.png', not {pattern!r}."
                )
