"""What a cluster asks of its pool, and how it treats one that is not its own."""

import pytest
from distributed import Client

import dask_hpcmem as hm
from dask_hpcmem.azure.api.sdk import models
from dask_hpcmem.azure.cluster.scaler import PoolScaler
from dask_hpcmem.azure.errors import NodesFailed
from dask_hpcmem.azure.pools.options import OpenPort, PoolOptions, Size
from dask_hpcmem.errors import BadOption
from tests.azure.emulator import calls_under_way
from tests.azure.support import LEAN, LOCAL, NEVER_READY, SUBNET, bodies, left_in, node_ids
from tests.lsf.conftest import heard
from tests.support import eventually, wait_until


@pytest.fixture
def their_pool(azure, service):
    """Makes a steady pool that carries no tags of ours."""

    def make(size, **options):
        pool = PoolOptions(**{"connected": True, "open_port": OpenPort(9000), **options})
        service.create_pool(pool.named_pool("theirs", service, {}, size, print))
        wait_until(lambda: azure.pools()[0]["allocationState"] == "steady")
        return "theirs"

    return make


def changes_to_pools(azure):
    return sum(map(azure.count, ("resize_pool", "remove_nodes", "delete_pool", "*_auto_scale")))


async def test_an_existing_pool_is_used_despite_an_old_error_and_left_as_it_was(
    azure, their_pool, open_cluster
):
    azure.faults.limit_allocation(1)
    pool = their_pool(Size(dedicated=2), slots_per_node=2)
    before = node_ids(azure)
    assert azure.pools()[0]["resizeErrors"]

    cluster = await open_cluster(1, pool=pool)
    async with Client(cluster, asynchronous=True) as client:
        assert await client.submit(abs, -3) == 3
        assert await client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.port) == 9000
    cluster.scale(2)
    with pytest.raises(NodesFailed, match=r"room for 1 worker\. .*resize_pool=True"):
        await cluster.wait_for_workers(2)

    await cluster.close()
    assert left_in(azure) == [pool]
    assert node_ids(azure) == before
    assert changes_to_pools(azure) == 0


async def test_a_pool_that_may_be_resized_gets_back_just_its_own_nodes(
    azure, their_pool, open_cluster
):
    pool = their_pool(Size(dedicated=1), **NEVER_READY)
    before = node_ids(azure)
    cluster = await open_cluster(3, pool=pool, resize_pool=True, **LOCAL)
    await eventually(lambda: len(azure.nodes()) == 3)
    await cluster.close()
    await eventually(lambda: node_ids(azure) == before)
    assert (azure.pools()[0]["targetDedicatedNodes"], azure.pools()[0]["enableAutoScale"]) == (
        1,
        False,
    )


async def abandon(cluster):
    """End it here, and remove nothing in Azure, as if its process had been killed."""
    cluster._deployment._made.clear()
    await cluster.close()


@pytest.mark.parametrize(("option", "left"), [("resize_pool", 1), ("delete_pool", 0)])
async def test_a_borrowed_pool_shrinks_by_itself_when_the_owner_is_gone(
    azure, their_pool, open_cluster, option, left
):
    pool = their_pool(Size(dedicated=1), **NEVER_READY)
    cluster = await open_cluster(2 * left, pool=pool, **{option: True}, **LOCAL)
    await eventually(lambda: azure.pools()[0]["enableAutoScale"] and len(azure.nodes()) > left)
    await abandon(cluster)

    azure.faults.advance(41 * 60)
    await eventually(lambda: len(azure.nodes()) == left)


async def test_a_living_owner_renews_the_lease_and_a_later_one_takes_it_over(
    azure, their_pool, open_cluster, monkeypatch
):
    monkeypatch.setattr("dask_hpcmem.azure.cluster.lease.RENEWAL", 0.5)
    options = {"pool": their_pool(Size(dedicated=1), **NEVER_READY), "resize_pool": True, **LOCAL}
    before = node_ids(azure)
    killed = await open_cluster(2, **options)
    await eventually(lambda: len(set(map(str, bodies(azure, "enable_pool_auto_scale")))) > 1)
    await abandon(killed)
    assert len(azure.nodes()) == 2

    await (await open_cluster(**options)).close()
    await eventually(lambda: node_ids(azure) == before)
    assert not azure.pools()[0]["enableAutoScale"]


async def test_a_resize_that_is_being_retried_adds_no_node_after_the_close(
    azure, their_pool, open_cluster
):
    pool = their_pool(Size(dedicated=0), **NEVER_READY)
    azure.faults.throttle(operation="enable_pool_auto_scale", retry_after=1)
    earlier = calls_under_way()
    cluster = await open_cluster(1, pool=pool, resize_pool=True, **LOCAL)
    await eventually(lambda: azure.count("enable_pool_auto_scale"))
    await cluster.close()
    await eventually(lambda: calls_under_way() <= earlier)
    await eventually(lambda: azure.pools()[0]["allocationState"] == "steady")
    assert azure.nodes() == []


async def test_a_node_that_runs_another_jobs_task_is_not_taken_from_it(
    azure, service, their_pool, open_cluster, told, monkeypatch
):
    monkeypatch.setattr(PoolScaler, "_spare", lambda *_: [])  # or it might go before its task comes
    pool = their_pool(Size(dedicated=0))
    cluster = await open_cluster(pool=pool, resize_pool=True, **LOCAL)
    job = models.BatchJobCreateOptions(id="other", pool_info=models.BatchPoolInfo(pool_id=pool))
    service.call(service.batch.create_job, job)
    service.add_tasks("other", [models.BatchTaskCreateOptions(id="t", command_line="sleep 600")])
    size = models.BatchPoolResizeOptions(target_dedicated_nodes=1)
    service.begin(service.batch.begin_resize_pool, pool, size)
    await eventually(lambda: azure.tasks("other")[0]["state"] == "running")
    await cluster.close()
    assert azure.count("remove_nodes") == 0
    assert heard(told, "other jobs are using")


async def test_a_pool_is_deleted_when_that_was_asked_for(azure, their_pool, open_cluster):
    cluster = await open_cluster(pool=their_pool(Size(dedicated=1)), delete_pool=True, **LOCAL)
    await cluster.close()
    assert left_in(azure) == []


@pytest.mark.parametrize(
    ("size", "pool", "options", "problem"),
    [
        (Size(1), {}, {"pool": "other"}, "There is no pool other"),
        (Size(1), {"connected": False}, {}, "workers could not meet"),
        (Size(1), {"open_port": None}, {}, "no inbound NAT pool"),
        (Size(1), {"container_image": "lab/dask"}, {}, "give container_image="),
        (Size(1), {}, {"container_image": "lab/dask"}, "cannot run containers"),
        (Size(0), {}, {}, "has no nodes"),
        (Size(formula="$TargetDedicatedNodes = 0;"), {}, {"resize_pool": True}, "autoscale"),
    ],
)
def test_a_pool_on_which_no_cluster_can_work_is_refused_and_kept(
    azure, their_pool, size, pool, options, problem
):
    name = their_pool(size, **pool)
    with pytest.raises(BadOption, match=problem):
        hm.AzureBatchCluster(**{**LEAN, "pool": name, "delete_pool": True, **options})
    assert left_in(azure) == [name]


async def test_a_container_and_its_registry_reach_the_pool_and_every_task(azure, open_cluster):
    registry = hm.Registry("lab.azurecr.io", "ana", "a long password")
    cluster = await open_cluster(
        1, workers_per_node=2, container_image="lab.azurecr.io/dask:1", registry=registry
    )
    await eventually(lambda: [t["state"] for t in azure.tasks(cluster.job_id)] == ["running"] * 2)

    (job,) = bodies(azure, "create_job")
    machines = job["poolInfo"]["autoPoolSpecification"]["pool"]["virtualMachineConfiguration"]
    assert machines["imageReference"]["offer"] == "ubuntu-hpc"
    assert machines["containerConfiguration"]["containerImageNames"] == ["lab.azurecr.io/dask:1"]
    assert machines["containerConfiguration"]["containerRegistries"] == [
        {"registryServer": "lab.azurecr.io", "username": "ana", "password": "a long password"}
    ]
    for task in (job["jobPreparationTask"], *azure.tasks(cluster.job_id)):
        assert "--network=host" in task["containerSettings"]["containerRunOptions"]


async def test_in_a_subnet_a_pool_mixes_nodes_and_has_no_limit_of_100(azure, entra, open_cluster):
    azure.faults.limit_allocation(0)
    await open_cluster(
        300,
        vm_size="Standard_E8ds_v5",
        workers_per_node=2,
        spot=True,
        dedicated_nodes=10,
        image="canonical:ubuntu-24_04-lts:server-gen1",
        subnet_id=SUBNET,
        credentials=entra,
        **LOCAL,
    )
    (job,) = bodies(azure, "create_job")
    pool = job["poolInfo"]["autoPoolSpecification"]["pool"]
    assert (pool["targetDedicatedNodes"], pool["targetLowPriorityNodes"]) == (10, 140)
    assert (pool["vmSize"], pool["taskSlotsPerNode"]) == ("Standard_E8ds_v5", 2)
    assert pool["virtualMachineConfiguration"]["imageReference"]["sku"] == "server-gen1"
    assert pool["networkConfiguration"] == {"subnetId": SUBNET}
    assert not pool["enableInterNodeCommunication"]


async def test_a_client_inside_a_guarded_subnet_uses_the_private_address(
    azure, entra, open_cluster
):
    azure.faults.block_ports()
    cluster = await open_cluster(subnet_id=SUBNET, credentials=entra, os_disk_size="200GiB")
    assert cluster.scheduler_address == f"tls://{azure.nodes()[0]['ipAddress']}:8786"
    async with Client(cluster, asynchronous=True) as client:
        assert await client.run_on_scheduler(abs, -1) == 1
    assert azure.pools()[0]["virtualMachineConfiguration"]["osDisk"] == {"diskSizeGB": 200}


async def test_an_account_that_connects_80_nodes_gets_that_many_and_is_told(azure, open_cluster):
    azure.faults.set_quota(connected_nodes=80, dedicated_cores=400)
    azure.faults.fail_new_nodes(code="")  # which spares us 80 start tasks
    cluster = await open_cluster(90, **LOCAL)
    await eventually(lambda: 400 in [request.status for request in azure.requests])
    with pytest.raises(NodesFailed, match="user-subscription account allows 80"):
        await cluster.wait_for_workers(90)
    assert len(azure.nodes()) == 80


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"n_workers": -1}, "n_workers must be a whole number"),
        ({"n_workers": "4"}, "n_workers must be a whole number"),
        ({"workers_per_node": 0}, "workers on a node must be"),
        ({"cores": 1.5}, "cores must be a whole number"),
        ({"memory": 16}, "with its unit"),
        ({"memory": "lots"}, "with its unit"),
        ({"memory": "2GiB", "max_job_memory": "1GiB"}, "less than the memory"),
        ({"max_job_memory": "8GiB"}, "no room to grow"),
        ({"name": "lab\0"}, "name must be printable"),
        ({"vm_size": "D4 v5"}, "vm_size must be such as"),
        ({"vm_size": "D4d_v5"}, "vm_size must be such as"),
        ({"os_disk_size": 200}, "with its unit"),
        ({"container_image": "Lab/Dask 1"}, "container_image must be such as"),
        ({"container_image": "python:3.4-slim"}, "has Python 3.4, but this is"),
        ({"container_image": "ghcr.io/dask/dask:2020.1.0-py3.4"}, "has Python 3.4, but this is"),
        ({"packages": ["scipy=1.13"]}, "is not a package"),
        ({"packages": "scipy, xarray"}, "is not a package"),
        ({"image": "ubuntu"}, "image must be such as"),
        ({"subnet_id": "default"}, "whole resource id"),
        ({"allowed_ips": []}, "allowed_ips is empty"),
        ({"allowed_ips": ["my laptop"]}, "IPv4 addresses and ranges"),
        ({"owner_timeout": "soon"}, "owner_timeout must be a time"),
        ({"max_runtime": 0}, "max_runtime must be a time"),
        ({"max_runtime": float("inf")}, "max_runtime must be a time"),
        ({"max_runtime": "200 days"}, "180 days"),
        ({"dedicated_nodes": 2}, "add spot=True"),
        ({"dedicated_nodes": 2, "spot": True}, "only in a subnet"),
        ({"local_scheduler": True}, "give subnet_id="),
        ({"pool": "p", "vm_size": "Standard_D2_v5"}, "leave out vm_size"),
        ({"pool": "a b"}, "cannot name a pool"),
        ({"delete_pool": True}, "name it in pool="),
        ({"packages": ["--index-url=x"]}, "is not a package"),
        ({"packages": ["./missing.whl"]}, "no wheel or source archive"),
        ({"resource_files": ["/no/such/file"]}, "does not exist"),
        ({"resource_files": {"../up": __file__}}, "relative path"),
        ({"env": {"A B": 1}}, "cannot name an environment variable"),
        ({"env": ["A=1"]}, "env must be a dict"),
        ({"registry": "lab.azurecr.io"}, "must be a Registry"),
        ({"scheduler_options": {"protocol": "tcp"}}, "the cluster sets it"),
        ({"worker_options": {"preload": print}}, "must be plain"),
    ],
)
def test_a_bad_option_is_refused_before_any_request(azure, options, problem):
    with pytest.raises(ValueError, match=problem):
        hm.AzureBatchCluster(**options)
    assert azure.requests == []
