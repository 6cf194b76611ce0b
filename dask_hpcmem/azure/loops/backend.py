"""`AzureBatchBackend`: loops as Batch tasks and a blob container."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from dask_hpcmem.arguments import Duration
from dask_hpcmem.azure.api import calls, tags
from dask_hpcmem.azure.api.credentials import CredentialsSource, Registry, resolve
from dask_hpcmem.azure.api.json_file import JsonSource
from dask_hpcmem.azure.api.masking import HoldsSecrets
from dask_hpcmem.azure.api.service import Service
from dask_hpcmem.azure.api.storage import Storage
from dask_hpcmem.azure.loops.blobs import Blobs
from dask_hpcmem.azure.loops.job import AzureLoopJob
from dask_hpcmem.azure.loops.launcher import ChunkLauncher
from dask_hpcmem.azure.loops.options import BackendOptions
from dask_hpcmem.azure.loops.tasks import store_environment
from dask_hpcmem.azure.pools.cluster_file import read_cluster_file
from dask_hpcmem.azure.pools.environment import NodeEnvironment
from dask_hpcmem.azure.pools.formulas import Nodes
from dask_hpcmem.azure.pools.images import check_container
from dask_hpcmem.azure.pools.named import NamedPool, pools_table
from dask_hpcmem.azure.pools.options import as_list
from dask_hpcmem.errors import BadOption, HpcMemWarning
from dask_hpcmem.loops.detached.backend import DetachedBackend
from dask_hpcmem.loops.detached.store import Store
from dask_hpcmem.loops.plan import Plan

if TYPE_CHECKING:
    import pandas as pd

    from dask_hpcmem.loops.memory import Footprint

_CONTAINER_PREFIX = "hpcmem-loop-"
_CHANGEABLE = [
    *("pool", "vm_size", "dedicated_nodes", "spot_nodes", "autoscale", "tasks_per_node"),
    *("image", "node_agent", "subnet_id", "start_commands", "os_disk_size"),
    *("max_runtime", "cloud_merge"),
]


class AzureBatchBackend(DetachedBackend, HoldsSecrets):
    """Run each chunk of a loop as an Azure Batch task, with a container in place of a scheduler.

    The tasks go on when this process ends, and Batch reruns those whose node is pre-empted.
    Other lost chunks are retried while a process is attached: the one that submitted or resumed
    the job, or any that waits for it.

    Parameters
    ----------
    credentials : AzureCredentials, azure-identity credential, path or dict, optional
        By default, from the ``AZURE_*`` variables. A file or dict is doAzureParallel's.
    pool : str, optional
        The name of a pool that is kept. If there is none, a loop makes it, provided that
        ``vm_size`` is given. By default each loop has a pool of its own, which ends with it.
    vm_size : str, optional
        By default ``hpcmem.azure.vm-size``.
    dedicated_nodes, spot_nodes : int or (int, int), optional
        A number, or the least and the most. By default there is one dedicated node.
    autoscale : str, optional
        How a range is chosen from: ``"QUEUE_AND_RUNNING"`` (the default), ``"QUEUE"``,
        ``"WORKDAY"``, ``"WEEKEND"``, ``"MAX_CPU"``, or a Batch formula of your own.
    tasks_per_node : int
        Chunks that a node runs at once.
    image, node_agent, container_image, registry, subnet_id, start_commands, os_disk_size
        As for `AzureBatchCluster`.
    packages : list of str, optional
        pip requirements, git URLs or wheels, which each node installs before its first chunk.
    resource_files : list or dict, optional
        Files, folders or URLs that each task finds in its working directory.
    env : dict, optional
        Environment variables for the installation and the tasks.
    inputs : str, optional
        A container of your storage account that tasks may read, with `dask_hpcmem.azure.inputs`.
    output_files : list of str, optional
        Patterns, such as ``"plots/*.png"``, of files to keep from each task's working directory.
    output_container : str, optional
        A container for those that outlasts the job. By default they go in the job's own.
    cloud_merge : bool
        Whether a last task joins the results and calls ``combine``, so that one blob is fetched.
    max_runtime : str, optional
        Azure ends a loop after this, whatever has become of your machine. By default
        ``hpcmem.azure.max-runtime``, which is 24 hours.

    Examples
    --------
    >>> azure = AzureBatchBackend(spot_nodes=20, tasks_per_node=4)  # doctest: +SKIP
    >>> job = submit_foreach(simulate, range(1000), on=azure, combine=sum)  # doctest: +SKIP
    >>> get_job(job.id, on=AzureBatchBackend()).result()  # doctest: +SKIP
    """

    _job_class = AzureLoopJob
    _parallel_reads = 8

    def __init__(
        self,
        credentials: CredentialsSource = None,
        *,
        pool: str | None = None,
        vm_size: str | None = None,
        dedicated_nodes: Nodes | None = None,
        spot_nodes: Nodes = 0,
        autoscale: str | None = None,
        tasks_per_node: int = 1,
        image: str | None = None,
        node_agent: str | None = None,
        container_image: str | None = None,
        registry: Registry | None = None,
        subnet_id: str | None = None,
        start_commands: Sequence[str] | str | None = None,
        os_disk_size: str | int | None = None,
        packages: Iterable[str] | str | None = None,
        resource_files: Any = None,
        env: Mapping[str, object] | None = None,
        inputs: str | None = None,
        output_files: Sequence[str] | str | None = None,
        output_container: str | None = None,
        cloud_merge: bool = True,
        max_runtime: Duration | None = None,
    ) -> None:
        self._given = BackendOptions.of(locals())
        self._credentials = resolve(credentials)
        self._is_from_environment = credentials is None
        self._registry = registry
        self._node_options: dict[str, Any] = {
            "packages": as_list(packages),
            "variables": env,
            "files": resource_files,
        }
        self._environment(self._given)  # for its checks
        self._service, self._storage = Service(self._credentials), Storage(self._credentials)

    @classmethod
    def from_cluster_file(
        cls, source: JsonSource, credentials: CredentialsSource = None, **options: Any
    ) -> AzureBatchBackend:
        """A back end with the named pool of doAzureParallel's cluster file, or of a dict like it.

        ``options`` are further arguments, and win over the file's.
        """
        file = read_cluster_file(source)
        described: dict[str, Any] = {
            "pool": file.name,
            "vm_size": file.pool.vm_size,
            "tasks_per_node": file.pool.slots_per_node,
            "container_image": file.pool.container_image,
            "subnet_id": file.pool.subnet_id,
            "start_commands": list(file.pool.start_commands),
            "dedicated_nodes": file.dedicated,
            "spot_nodes": file.spot,
            "autoscale": file.formula,
        }
        return cls(credentials, **{**described, **options})

    def __repr__(self) -> str:
        pool = f"the pool {self._given.pool} of " if self._given.pool else ""
        return f"<AzureBatchBackend for {pool}{self._service.endpoint}>"

    @property
    def pool(self) -> NamedPool:
        """The named pool, to create, wait for, resize, autoscale or delete."""
        return self._pool_of(self._given)

    def list_pools(self) -> pd.DataFrame:
        """The account's pools, with their nodes and targets. ``ours`` marks those made here."""
        return pools_table(self._service)

    def worker_count(self) -> int:
        """Nodes times tasks on a node: those that a named pool has now, else the most asked for."""
        given = self._given
        return self.pool.worker_count() if given.pool else given.scaling.most * given.tasks_per_node

    def _address(self) -> str:
        return f"AzureBatchBackend({'' if self._is_from_environment else 'credentials'})"

    def _open(self, job_id: str) -> Store:
        return Store(Blobs(self._storage.container(_CONTAINER_PREFIX + job_id)))

    def _make(self, job_id: str) -> bool:
        with calls.ignoring("ContainerAlreadyExists"):
            self._storage.container(_CONTAINER_PREFIX + job_id).create(tags.new("loop", job_id))
            return True
        return False

    def _job_ids(self) -> list[str]:
        names = self._storage.containers(_CONTAINER_PREFIX)
        return sorted(name.removeprefix(_CONTAINER_PREFIX) for name in names)

    def _settings(self) -> dict[str, Any]:
        check_container(self._given.container_image)
        settings = self._ready(self._given)
        if settings.inputs and self._storage.container(settings.inputs).tags() is None:
            raise BadOption(f"The storage account has no container {settings.inputs!r} for inputs.")
        if settings.output_container:
            with calls.ignoring("ContainerAlreadyExists"):
                self._storage.container(settings.output_container).create({})
        if names := self._environment(settings).secret_names(self._credentials):
            warnings.warn(
                f"Whoever can read this Batch account's jobs can read {', '.join(names)}, since a "
                "loop's nodes start with nobody attached. An AzureBatchCluster keeps them private.",
                HpcMemWarning,
                stacklevel=2,
            )
        return asdict(settings)

    def _given_settings(self) -> dict[str, Any]:
        return asdict(self._given)

    def _check_settings(
        self, settings: Mapping[str, Any], changes: Mapping[str, Any]
    ) -> dict[str, Any]:
        for name in changes.keys() - _CHANGEABLE:
            raise BadOption(f"{name}= cannot be changed. These can: {', '.join(_CHANGEABLE)}.")
        checked = asdict(self._ready(BackendOptions.of({**settings, **changes})))
        return {name: checked[name] for name in [*changes, "container_image", "tasks_per_node"]}

    def _ready(self, settings: BackendOptions) -> BackendOptions:
        """Make sure that links can outlast a job, and that its pool can work."""
        self._storage.signing(settings.lifetime)
        if not settings.pool:  # its warnings come when it is made
            settings.pool_options(self._registry).check(self._service, lambda _: None)
            return settings
        named = self._pool_of(settings)
        pool = (named.create() if settings.vm_size else named)._get()
        settings = replace(settings, tasks_per_node=pool.task_slots_per_node or 1)
        machines = pool.virtual_machine_configuration
        containers = machines.container_configuration if machines else None
        if containers is None and settings.container_image:
            raise BadOption(f"The pool {named.name} was made without a container_image.")
        if containers and containers.container_image_names and not settings.container_image:
            return replace(settings, container_image=containers.container_image_names[0])
        return settings

    def _furnish(self, store: Store, plan: Plan) -> None:
        if plan.layout.chunks:
            settings = BackendOptions.of(store.manifest.settings)
            store_environment(store, self._environment(settings), self._credentials, settings)

    def _launcher(
        self, store: Store, settings: Mapping[str, Any], round_: int, warn: Callable[[str], None]
    ) -> ChunkLauncher:
        options = BackendOptions.of(settings)
        return ChunkLauncher(
            self._service, self._storage, store, options, self._registry, round_, warn
        )

    def _sized(self, footprint: Footprint) -> Footprint:
        headline = "Pick a vm_size with {size} for each of its tasks_per_node."
        return replace(footprint, terms=replace(footprint.terms, per="task", headline=headline))

    def _environment(self, settings: BackendOptions) -> NodeEnvironment:
        return NodeEnvironment(container_image=settings.container_image, **self._node_options)

    def _pool_of(self, settings: BackendOptions) -> NamedPool:
        if not settings.pool:
            raise BadOption(
                "This back end gives each loop a pool of its own. For one that is kept, "
                "pass pool='name'."
            )
        options = settings.pool_options(self._registry)
        return NamedPool(settings.pool, self._service, options, settings.scaling)
