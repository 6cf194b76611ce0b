"""Each failure is named, and a start that fails leaves nothing behind."""

import base64
import os
import socket

import dask.config
import pytest
from distributed import Client

import dask_hpcmem as hm
from dask_hpcmem.azure import errors
from dask_hpcmem.emulators.azure import catalog
from dask_hpcmem.errors import BadOption
from tests.azure.support import (
    LEAN,
    LOCAL,
    NEVER_READY,
    SUBNET,
    keys_of,
    left_in,
    python_that,
)
from tests.lsf.conftest import heard
from tests.support import PATIENCE, eventually

WRONG_KEY = base64.b64encode(b"not the key of this account" * 2).decode()


@pytest.fixture
def failed_start(azure, told):
    """Gives the message of the error with which a cluster fails to start."""

    def start(error, **options):
        with pytest.raises(error) as caught:
            hm.AzureBatchCluster(**{**LEAN, **options}).close()
        assert left_in(azure) == []
        assert not heard(told, "may be left")
        assert not any(key in str(caught.getrepr(funcargs=True)) for key in keys_of(azure))
        return str(caught.value)

    return start


def test_a_wrong_batch_key(failed_start, monkeypatch):
    monkeypatch.setenv("AZURE_BATCH_ACCESS_KEY", WRONG_KEY)
    message = failed_start(errors.AzureError)
    assert "Azure Batch refused" in message
    assert "AuthenticationFailed" in message
    assert "Check the credentials" in message
    assert WRONG_KEY not in message


def test_a_wrong_storage_key(azure, failed_start, monkeypatch):
    storage = os.environ["AZURE_STORAGE_CONNECTION_STRING"].replace(keys_of(azure)[1], WRONG_KEY)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", storage)
    message = failed_start(errors.AzureError)
    assert "Azure Storage refused to create container" in message
    assert "Check the credentials" in message
    assert azure.count("create_job") == 0


def test_a_service_that_does_not_answer(azure, failed_start):
    azure.faults.go_down()
    with dask.config.set({"hpcmem.azure.retry-timeout": "0.3s"}):
        assert "in 0.3 s of trying" in failed_start(errors.AzureUnavailable)


def test_a_refused_job_is_raised_at_once_with_no_tasks_added(azure, failed_start):
    azure.faults.refuse("create_job", status=403, code="AuthorizationFailure", times=None)
    assert "AuthorizationFailure" in failed_start(errors.AzureError, n_workers=2)
    assert (azure.count("create_job"), azure.count("create_task*")) == (1, 0)


def test_a_full_quota_of_jobs(azure, failed_start):
    azure.faults.set_quota(jobs=0)
    with dask.config.set({"hpcmem.azure.quota-timeout": "0.3s"}):
        message = failed_start(errors.AzureError)
    assert "ActiveJobAndScheduleQuotaReached" in message
    assert "dask-hpcmem azure list" in message


def test_a_full_quota_of_pools(azure, failed_start):
    azure.faults.set_quota(pools=0)
    message = failed_start(hm.HpcMemError)
    assert "quota" in message.lower()


def test_no_quota_of_cores(azure, failed_start):
    azure.faults.set_quota(dedicated_cores=0)
    message = failed_start(errors.NodesFailed)
    assert "raise the batch account's quota for standard_d4d_v5" in message.lower()


def test_a_resize_that_yields_no_node(azure, failed_start):
    azure.faults.limit_allocation(0)
    assert "no node: AllocationTimedout" in failed_start(errors.NodesFailed)


def test_an_unknown_size(failed_start):
    assert "Standard_Nonsense" in failed_start(hm.HpcMemError, vm_size="Standard_Nonsense")


def test_an_image_that_is_no_longer_listed(azure, failed_start):
    image = "microsoft-azure-batch:ubuntu-server-container:20-04-lts"
    message = failed_start(BadOption, image=image)
    assert "has been retired. Set image= to one of: " in message
    assert "canonical:ubuntu-24_04-lts:server" in message
    assert azure.count("create_job") == 0


def test_an_image_that_is_past_its_end_of_life(failed_start, monkeypatch):
    monkeypatch.setitem(catalog.IMAGES[0], "batchSupportEndOfLife", "2025-04-23T00:00:00Z")
    message = failed_start(BadOption, image="canonical:ubuntu-24_04-lts:server")
    assert "was retired from Azure Batch on 2025-04-23" in message


def test_an_image_with_no_docker(failed_start):
    options = {"image": "canonical:ubuntu-24_04-lts:server", "container_image": "lab/dask"}
    assert "cannot run containers" in failed_start(BadOption, **options)


def test_a_subnet_with_a_shared_key(failed_start):
    assert "Microsoft Entra" in failed_start(BadOption, subnet_id=SUBNET)


def test_an_unusable_node(azure, failed_start):
    azure.faults.fail_new_nodes(code="ContainerInvalidImage")
    assert "is unusable: ContainerInvalidImage" in failed_start(errors.NodesFailed)


def test_start_commands_that_bash_cannot_read(azure, failed_start):
    message = failed_start(BadOption, start_commands=["true", "echo 'no end"])
    assert "start_commands: line 2: unexpected EOF" in message
    assert azure.count("create_job") == 0


def test_a_start_command_that_fails(failed_start):
    commands = ["echo no such mount >&2", "(exit 32)", "echo never reached >&2"]
    message = failed_start(errors.NodesFailed, start_commands=commands)
    assert "The start task failed on node tvmps_" in message
    assert message.endswith("with exit code 32. Its log ends:\n    no such mount")


def test_a_package_that_does_not_exist(failed_start):
    options = {"packages": ["no-such-pkg"], "env": {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": "."}}
    message = failed_start(errors.NodesFailed, **options)
    assert "Setting up Python and its packages failed on node tvmps_" in message
    assert "No matching distribution found for no-such-pkg" in message


def test_files_that_a_node_cannot_download(azure, failed_start):
    azure.faults.fail_download(times=None)
    assert "BlobDownloadMiscError" in failed_start(errors.NodesFailed)


def test_a_node_that_never_gets_ready(failed_start):
    with dask.config.set({"hpcmem.azure.start-timeout": "1s"}):
        message = failed_start(errors.NodesFailed, **NEVER_READY)
    assert "after 1 s (hpcmem.azure.start-timeout)" in message


@pytest.mark.usefixtures("short_dials")
def test_a_scheduler_that_exits_127(failed_start, tmp_path):
    options = python_that(tmp_path, "scheduler", "echo dask: not found >&2; exit 127")
    message = failed_start(errors.SchedulerLost, **options)
    assert message == "The scheduler ended with exit code 127. Its log ends:\n    dask: not found"


@pytest.mark.parametrize(
    ("allowed", "advice"),
    [(None, "any address (0.0.0.0/0)"), (["203.0.113.0/24"], "allowed_ips: 203.0.113.0/24")],
)
@pytest.mark.usefixtures("short_dials")
def test_a_port_that_cannot_be_reached(failed_start, tmp_path, allowed, advice):
    options = python_that(tmp_path, "scheduler", "exec sleep 600")
    with dask.config.set({"hpcmem.azure.connect-timeout": "0.5s"}):
        message = failed_start(errors.SchedulerUnreachable, allowed_ips=allowed, **options)
    assert "tls://127." in message
    assert ":20000 did not answer" in message
    assert advice in message


@pytest.mark.usefixtures("short_dials")
def test_a_subnet_that_lets_nobody_in(failed_start, entra, tmp_path):
    options = {"subnet_id": SUBNET, **python_that(tmp_path, "scheduler", "exec sleep 600")}
    with dask.config.set({"hpcmem.azure.connect-timeout": "0.5s"}):
        message = failed_start(errors.SchedulerUnreachable, credentials=entra, **options)
    assert ":20000 and tls://127." in message
    assert "network security group must allow TCP port 8786" in message


def test_a_dashboard_port_that_is_taken(azure, failed_start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = failed_start(BadOption, dashboard_port=taken.getsockname()[1])
    assert "Choose another dashboard_port" in message
    assert azure.requests == []


def test_workers_that_do_not_fit_on_a_node(failed_start):
    assert "Choose a larger vm_size" in failed_start(BadOption, memory="100TiB")


async def test_passing_faults_are_ridden_out(azure, open_cluster, told):
    azure.faults.refuse("create_job", code="ActiveJobAndScheduleQuotaReached", times=2)
    azure.faults.refuse("create_job", code="OperationTimedOut", after=True)
    azure.faults.throttle(times=3, operation="create_task_collection", retry_after=None)
    azure.faults.reject_tasks(times=2)
    azure.faults.refuse("list_*", code="ServerBusy", times=4)
    cluster = await open_cluster(3, **LOCAL, **NEVER_READY)

    await eventually(lambda: cluster.jobs()["job_id"].count() == 3)
    assert {task["id"] for task in azure.tasks(cluster.job_id)} == set(cluster.jobs()["job_id"])
    (warning,) = told
    assert "ActiveJobAndScheduleQuotaReached" in warning
    assert "Trying again for up to 5 minutes" in warning


async def test_half_of_the_nodes_are_used_with_a_warning(azure, open_cluster, told):
    azure.faults.limit_allocation(2)
    cluster = await open_cluster(4, **LOCAL)
    await cluster.wait_for_workers(2)
    await eventually(lambda: heard(told, "Carrying on with 2 of 4 nodes: AllocationTimedout"))

    with pytest.raises(errors.NodesFailed, match="no more nodes: AllocationTimedout"):
        await cluster.wait_for_workers(4)
    async with Client(cluster, asynchronous=True) as client:
        assert await client.submit(abs, -2) == 2


async def test_a_computation_fails_when_no_node_comes_and_scale_tries_again(azure, open_cluster):
    azure.faults.set_quota(dedicated_cores=0)
    cluster = await open_cluster(1, **LOCAL, **NEVER_READY)
    async with Client(cluster, asynchronous=True) as client:
        with pytest.raises(hm.JobsFailed, match="Raise the Batch account's quota"):
            await client.submit(abs, -1)

    azure.faults.set_quota(dedicated_cores=100)
    cluster.scale(1)
    await eventually(azure.nodes)


async def test_broken_nodes_are_replaced_a_few_times_and_then_removed(azure, open_cluster):
    azure.faults.fail_new_nodes()
    cluster = await open_cluster(1, **LOCAL)
    with pytest.raises(errors.NodesFailed, match="is unusable: ContainerInvalidImage"):
        await cluster.wait_for_workers(1)
    await eventually(lambda: not azure.nodes())
    assert azure.count("remove_nodes") == 3


async def test_a_broken_node_is_removed_though_its_log_cannot_be_read(azure, open_cluster):
    azure.faults.refuse("*_node_file*", status=500, code="OperationTimedOut", times=None)
    with dask.config.set({"hpcmem.azure.retry-timeout": "0.2s", "hpcmem.batch.start-attempts": 1}):
        cluster = await open_cluster(1, **LOCAL, start_commands=["exit 3"])
        with pytest.raises(errors.NodesFailed, match=r"start task failed .* exit code 3"):
            await cluster.wait_for_workers(1, timeout=PATIENCE)
        await eventually(lambda: not azure.nodes())


async def test_a_workers_node_that_never_gets_ready_is_given_up_too(azure, open_cluster):
    with dask.config.set({"hpcmem.azure.start-timeout": "0.2s", "hpcmem.batch.start-attempts": 1}):
        cluster = await open_cluster(1, **LOCAL, **NEVER_READY)
    with pytest.raises(errors.NodesFailed, match=r"Node tvmps_\w+ is still \w+ after 0\.2 s"):
        await cluster.wait_for_workers(1)
    await eventually(lambda: not azure.nodes())


async def test_workers_that_die_at_the_start_are_given_up_with_their_log(open_cluster, tmp_path):
    options = python_that(tmp_path, "worker", "echo libfoo.so is missing >&2; exit 3")
    cluster = await open_cluster(1, **LOCAL, **options)
    with pytest.raises(hm.JobsFailed, match=r"(?s)tries: 3.*exit code 3.*libfoo.so is missing"):
        await cluster.wait_for_workers(1)
    logs = await cluster.get_logs()
    assert "libfoo.so" in logs[f"Job {cluster.jobs()['job_id'][2]}"]


async def test_a_scheduler_on_spot_warns_at_the_start_and_its_loss_ends_the_cluster(
    azure, open_cluster, told
):
    cluster = await open_cluster(spot=True)
    assert heard(told, "The scheduler will run on a spot node")
    node = azure.faults.preempt(task="scheduler", returns_after=0.1)

    with pytest.raises(errors.SchedulerLost, match=f"spot node, {node}, was pre-empted"):
        await cluster.wait_for_workers(1)
    with pytest.raises(errors.SchedulerLost):
        cluster.scale(1)
    await eventually(lambda: left_in(azure) == [])
    assert heard(told, "The cluster has ended")
    assert "was pre-empted" in (await cluster.get_logs())["Cluster"]


async def test_an_unforeseen_error_does_not_stop_the_signs_of_life(open_cluster, monkeypatch, told):
    def extend(seconds):
        if not heard(told, "Lost touch with the cluster"):
            raise ValueError("IOStream is not idle; cannot convert to SSL")

    monkeypatch.setattr("dask_hpcmem.azure.cluster.connection._LONGEST_GAP", 0.1)
    cluster = await open_cluster(**LOCAL)
    monkeypatch.setattr(cluster._deployment, "extend", extend)
    await eventually(lambda: heard(told, "In touch with the cluster again"))


async def test_one_missed_sign_of_life_is_repeated_soon_and_is_no_news(azure, open_cluster, told):
    azure.faults.refuse("update_job", status=400, code="InvalidHeaderValue")
    await open_cluster(**LOCAL)
    await eventually(lambda: azure.count("update_job") >= 2)
    assert told == []


async def test_a_job_that_somebody_deletes_ends_the_cluster(azure, service, open_cluster):
    cluster = await open_cluster(1, **LOCAL, **NEVER_READY)
    service.begin(service.batch.begin_delete_job, cluster.job_id)
    await eventually(lambda: left_in(azure) == [])
    with pytest.raises(errors.SchedulerLost, match="was deleted"):
        await cluster.wait_for_workers(1)
