"""Pools that are kept from one loop to the next, and how they scale."""

import os
from datetime import datetime, timezone

import pytest

import dask_hpcmem as hm
from dask_hpcmem.azure.errors import NodesFailed
from dask_hpcmem.errors import BadOption
from tests.support import wait_until

pytest.importorskip("azure.batch", reason="the azure extra is not installed")

pytestmark = pytest.mark.slow


def named(**options):
    return hm.AzureBatchBackend(pool="team", vm_size="Standard_D2d_v5", **options)


def targets(azure):
    [pool] = azure.pools()
    return pool["targetDedicatedNodes"], pool["targetLowPriorityNodes"]


def test_a_named_pool_is_made_by_its_first_loop_and_kept_until_deleted(azure):
    commands = ["HOME=ready TMPDIR=$HOME", "echo $TMPDIR"]  # which the node's agent must not expand
    backend = named(tasks_per_node=2, start_commands=commands, cloud_merge=False)

    assert hm.foreach(os.getenv, ["AZ_BATCH_POOL_ID"], on=backend) == ["team"]

    later = hm.AzureBatchBackend(pool="team")
    [listed] = later.list_pools().to_dict("records")
    assert (listed["name"], listed["dedicated_nodes"], listed["ours"]) == ("team", 1, True)
    assert (hm.worker_count(later), azure.jobs()) == (2, [])
    [node] = later.pool.nodes()["node_id"]
    assert later.pool.node_file(node, "startup/stdout.txt") == b"ready\n"
    later.pool.delete()
    assert backend.pool.create().wait() == 1  # once the name is free
    later.pool.delete()
    wait_until(lambda: not later.pool.exists())


def test_a_pool_goes_from_a_fixed_size_to_a_range_and_back(azure):
    pool = named(dedicated_nodes=1).pool.create()

    pool.resize(dedicated_nodes=2, spot_nodes=1)
    assert pool.wait() == 3
    pool.resize(dedicated_nodes=(1, 5), autoscale="QUEUE")
    wait_until(lambda: targets(azure) == (1, 0))
    pool.resize(spot_nodes=2)

    assert (pool.wait(), targets(azure)) == (2, (0, 2))
    with pytest.raises(BadOption, match="chooses from a range"):
        pool.resize(autoscale="WORKDAY")


def test_a_range_grows_with_the_queue_on_spot_nodes_first_and_falls_to_its_least(azure, witness):
    backend = named(dedicated_nodes=(0, 4), spot_nodes=(0, 1), tasks_per_node=2, cloud_merge=False)

    job = hm.submit_foreach(witness.holding(0, 1, 2), range(3), on=backend)

    wait_until(lambda: len(witness.calls) == 3)
    assert targets(azure) == (1, 1)
    witness.release()
    assert job.result() == [0, 10, 20]
    wait_until(lambda: targets(azure) == (0, 0))


@pytest.mark.parametrize(
    ("formula", "is_large"),
    [
        ("WORKDAY", lambda now: now.weekday() < 5 and 8 <= now.hour < 18),
        ("weekend", lambda now: now.weekday() >= 5),
        ("MAX_CPU", lambda now: False),
        ("$TargetDedicatedNodes = 2; $TargetLowPriorityNodes = 3;", lambda now: True),
    ],
)
def test_each_formula_chooses_within_both_ranges(azure, formula, is_large):
    named(dedicated_nodes=(1, 2), spot_nodes=(0, 3), autoscale=formula).pool.create()

    wait_until(
        lambda: targets(azure) == ((2, 3) if is_large(datetime.now(timezone.utc)) else (1, 0))
    )
    assert "error" not in azure.pools()[0]["autoScaleRun"]


def test_a_cluster_file_of_doazureparallel_describes_a_named_pool(azure):
    sizes = {"dedicatedNodes": {"min": 1, "max": 1}, "lowPriorityNodes": {"min": 2, "max": 2}}
    file = {
        "name": "from-r",
        "vmSize": "Standard_F2s_v2",
        "maxTasksPerNode": 2,
        "poolSize": {**sizes, "autoscaleFormula": "QUEUE"},
    }
    backend = hm.AzureBatchBackend.from_cluster_file(file)

    assert backend.pool.create().wait() == 3
    assert (backend.pool.name, backend.worker_count(), targets(azure)) == ("from-r", 6, (1, 2))


def test_a_loop_takes_the_container_image_of_its_named_pool(azure):
    named(dedicated_nodes=0, container_image="python:3").pool.create()

    hm.submit_foreach(abs, [1], on=hm.AzureBatchBackend(pool="team"))

    tasks = azure.tasks(azure.jobs()[0]["id"])
    assert {task["containerSettings"]["imageName"] for task in tasks} == {"python:3"}


def test_waiting_for_a_pool_tells_of_missing_and_broken_nodes(azure):
    azure.faults.limit_allocation(nodes=2)
    pool = named(dedicated_nodes=4).pool.create()
    with pytest.warns(hm.HpcMemWarning, match="2 are ready.*AllocationTimedout"):
        assert pool.wait() == 2

    broken = hm.AzureBatchBackend(pool="broken", start_commands="echo no disk >&2; false").pool
    with pytest.raises(NodesFailed, match=r"start task failed(?s:.*)no disk"):
        broken.create().wait()


def test_a_formula_that_fails_is_warned_of(azure):
    formula = "$TargetDedicatedNodes = max($ActiveTasks.GetSample(TimeInterval_Minute * 15, 70));"
    backend = named(autoscale=formula)
    with pytest.warns(hm.HpcMemWarning, match="formula of the pool team failed.*wanted 70%"):
        assert backend.pool.create().wait() == 0

    with pytest.warns(hm.HpcMemWarning, match="InsufficientSampleData") as warned:  # noqa: PT031
        job = hm.submit_foreach(abs, [1], on=backend)
        wait_until(lambda: "formula" in job.status().reason and warned.list)


def test_a_loop_whose_pool_is_deleted_fails_and_can_move_to_its_own(azure):
    backend = named(dedicated_nodes=0)
    job = hm.submit_foreach(abs, [-1], on=backend)
    wait_until(lambda: "the pool has no nodes" in job.status().reason)

    backend.pool.delete()

    with pytest.raises(hm.LoopError, match="pool team has been deleted"):
        job.result()
    assert job.resume(pool=None, dedicated_nodes=1).result() == [1]
