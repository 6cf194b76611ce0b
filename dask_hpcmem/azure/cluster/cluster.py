"""`AzureBatchCluster`: what a user may ask for. `DeployedCluster` carries it out."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from dask_hpcmem import config, history
from dask_hpcmem.arguments import size_in_bytes, whole_number
from dask_hpcmem.azure.api.credentials import CredentialsSource, Registry, resolve
from dask_hpcmem.azure.api.json_file import JsonSource
from dask_hpcmem.azure.cluster.deployed import DeployedCluster
from dask_hpcmem.azure.cluster.spec import ClusterSpec, borrowed_pool, new_pool
from dask_hpcmem.azure.pools.cluster_file import cluster_arguments
from dask_hpcmem.azure.pools.environment import NodeEnvironment
from dask_hpcmem.azure.pools.images import check_container
from dask_hpcmem.azure.pools.options import time_limit
from dask_hpcmem.deploy.auto_memory import AutoMemory
from dask_hpcmem.deploy.cluster import parse_max_job_memory
from dask_hpcmem.errors import BadOption

if TYPE_CHECKING:
    from dask_hpcmem.memnesia import MemnesiaPlugin


class AzureBatchCluster(DeployedCluster):
    """Run a Dask scheduler and its workers on Azure Batch, and leave nothing running.

    The scheduler takes one worker's place on a node. Its port is open to the internet, or to
    ``allowed_ips``, and mutual TLS with fresh keys keeps others out.

    Parameters
    ----------
    n_workers : int
        Workers to start with.
    vm_size : str
        By default ``"Standard_D4d_v5"``.
    workers_per_node : int
        Workers that share a node; by default 1.
    cores, memory : int and str, optional
        Threads and memory limit of each worker. By default, an equal share of the node.
        ``memory="auto"`` starts from what the last clusters of this ``name`` needed.
    max_job_memory : str, optional
        When a task dies of memory, run it on a worker of twice the size, up to this. A large
        worker takes the places of several usual ones, so this can be at most a node's memory.
    rescue : bool, optional
        When work is short of memory, run fewer tasks at once, restart a worker that stays paused,
        and explain a task that cannot fit. On by default, unless ``memnesia=False``.
    spot : bool
        Use spot nodes. Without a subnet the scheduler is on one too, and may be lost.
    dedicated_nodes : int, optional
        With ``spot`` in a subnet, this many nodes are dedicated. By default, the scheduler's.
    packages : list of str, optional
        pip requirements, git URLs or local wheels, beside your versions of Dask and its kin.
    image, node_agent : str, optional
        ``"publisher:offer:sku"``; or a gallery image's resource id, with its node agent.
    container_image, registry : str and Registry, optional
        Run in this container, which must have your minor version of Python.
    start_commands : list of str, optional
        Shell commands that root runs on each new node.
    os_disk_size : str, optional
        Such as ``"256GiB"``, for container images that do not fit on the usual system disk.
    resource_files : list or dict, optional
        Local files and folders, or URLs, that workers find in their working directory.
        A dict's keys name them there.
    env : dict, optional
        Environment variables for the scheduler, the workers and the installation of packages.
    subnet_id : str, optional
        A subnet's resource id. It needs a Microsoft Entra credential.
    allowed_ips : list of str, optional
        The addresses or ranges that may connect to the scheduler. By default, any.
    pool : str, optional
        An existing pool to run on.
    resize_pool, delete_pool : bool
        Allow nodes to be added to ``pool`` until the cluster closes; or delete it then.
    local_scheduler : bool
        Run the scheduler in this process, which the nodes must be able to reach.
    owner_timeout : str
        The cluster ends itself after this long with no word from this process.
        By default ``"10 minutes"``.
    max_runtime : str
        Azure ends the cluster after this long, whatever happens. By default ``"24 hours"``.
    credentials : AzureCredentials, azure-identity credential or path, optional
        A path is of doAzureParallel's credentials file. By default, from the environment.
    memnesia : bool or MemnesiaPlugin
        Whether to record memory, or the plugin to record it with.
    dashboard_port : int, optional
        On this machine's loopback. By default 8787, or any that is free.
    scheduler_options, worker_options : dict, optional
        For `distributed.Scheduler` and `distributed.Nanny`.
    quiet : bool
        Do not print what the start is waiting for.
    name, asynchronous, loop, silence_logs
        As for `distributed.SpecCluster`.

    Examples
    --------
    >>> with AzureBatchCluster(n_workers=8, packages=["scipy"]) as cluster:  # doctest: +SKIP
    ...     client = Client(cluster)
    ...     client.submit(sum, [1, 2]).result()
    3
    """

    def __init__(
        self,
        n_workers: int = 0,
        *,
        vm_size: str | None = None,
        workers_per_node: int | None = None,
        cores: int | None = None,
        memory: str | int | None = None,
        max_job_memory: str | int | None = None,
        rescue: bool | None = None,
        spot: bool = False,
        dedicated_nodes: int | None = None,
        packages: Iterable[str] | None = None,
        image: str | None = None,
        node_agent: str | None = None,
        container_image: str | None = None,
        registry: Registry | None = None,
        start_commands: Iterable[str] | None = None,
        os_disk_size: str | int | None = None,
        resource_files: Any = None,
        env: Mapping[str, object] | None = None,
        subnet_id: str | None = None,
        allowed_ips: Iterable[str] | None = None,
        pool: str | None = None,
        resize_pool: bool = False,
        delete_pool: bool = False,
        local_scheduler: bool = False,
        owner_timeout: str | float | timedelta | None = None,
        max_runtime: str | float | timedelta | None = None,
        credentials: CredentialsSource = None,
        memnesia: bool | MemnesiaPlugin = True,
        dashboard_port: int | None = None,
        scheduler_options: Mapping[str, Any] | None = None,
        worker_options: Mapping[str, Any] | None = None,
        quiet: bool = False,
        name: str | None = None,
        asynchronous: bool = False,
        loop: Any = None,
        silence_logs: bool | int = logging.WARNING,
    ) -> None:
        account = resolve(credentials)
        check_container(container_image)
        node_options = {
            "vm_size": vm_size,
            "workers_per_node": workers_per_node,
            "image": image,
            "node_agent": node_agent,
            "start_commands": start_commands,
            "os_disk_size": os_disk_size,
            "subnet_id": subnet_id,
            "allowed_ips": allowed_ips,
        }
        given = {option: value for option, value in node_options.items() if value is not None}
        cores = None if cores is None else whole_number("cores", cores, 1)
        if history.is_auto(memory):
            self._auto = AutoMemory("azure", name, {"cores": cores}, None, max_job_memory, memnesia)
        limit = self._auto.memory if self._auto else size_in_bytes("memory", memory)
        largest = size_in_bytes(
            "max_job_memory", config.get("cluster.max-job-memory", max_job_memory)
        )
        spec = ClusterSpec(
            pool=borrowed_pool(pool, resize_pool, delete_pool, given)
            or new_pool(given, container_image, registry, local_scheduler),
            environment=NodeEnvironment(
                packages,
                container_image=container_image,
                registry=(registry or account.registry) if pool else None,
                variables=env,
                files=resource_files,
            ),
            spot=spot,
            dedicated_nodes=dedicated_nodes and whole_number("dedicated_nodes", dedicated_nodes),
            local_scheduler=local_scheduler,
            cores=cores,
            memory=limit,
            is_auto=bool(self._auto),
            max_memory=parse_max_job_memory(largest, limit or 0, memnesia),
            owner_timeout=time_limit("owner_timeout", owner_timeout),
            max_runtime=time_limit("max_runtime", max_runtime),
            scheduler_options=dict(scheduler_options or {}),
            worker_options=dict(worker_options or {}),
        )
        if name is not None and not (isinstance(name, str) and name.isprintable()):
            raise BadOption(f"name must be printable text, not {name!r}.")
        if dashboard_port is not None:
            dashboard_port = whole_number("dashboard_port", dashboard_port, 0, 65535)
        self._rescue = rescue
        super().__init__(
            spec,
            account,
            n_workers=whole_number("n_workers", n_workers),
            memnesia=memnesia,
            dashboard_port=dashboard_port,
            quiet=quiet,
            name=name,
            asynchronous=asynchronous,
            loop=loop,
            silence_logs=silence_logs,
        )

    @classmethod
    def from_file(cls, source: JsonSource, **kwargs: Any) -> AzureBatchCluster:
        """Start the cluster that doAzureParallel's cluster file, or a dict like it, describes.

        It adapts between the file's least and most nodes, if those differ. ``kwargs`` add to
        the file or override it. A warning names the fields that have no meaning here.
        """
        arguments, most_workers = cluster_arguments(source, kwargs)
        cluster = cls(**arguments)
        if most_workers > arguments["n_workers"]:
            cluster.adapt(minimum=arguments["n_workers"], maximum=most_workers)
        return cluster
