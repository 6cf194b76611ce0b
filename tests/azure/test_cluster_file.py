"""doAzureParallel's cluster file."""

import base64
import json

import pytest

import dask_hpcmem as hm
from dask_hpcmem.azure.pools.cluster_file import cluster_arguments
from dask_hpcmem.errors import BadOption
from tests.azure.support import LEAN, LOCAL, SUBNET, bodies
from tests.lsf.conftest import heard
from tests.support import eventually


def described(dedicated=(0, 0), spot=(0, 0), **fields):
    sizes = {"dedicatedNodes": dedicated, "lowPriorityNodes": spot}
    sizes = {kind: {"min": least, "max": most} for kind, (least, most) in sizes.items()}
    return {"vmSize": "Standard_F2s_v2", "maxTasksPerNode": 2, "poolSize": sizes, **fields}


async def test_a_file_for_r_starts_a_cluster_and_says_what_has_no_meaning(azure, told, tmp_path):
    content = described(
        dedicated=(1, 3),
        name="monte-carlo",
        containerImage="rocker/tidyverse:latest",
        rPackages={"cran": ["data.table"], "github": [], "bioconductor": []},
        commandLine=["sleep 600"],
        subnetId="",
    )
    content["poolSize"]["autoscaleFormula"] = "QUEUE"
    path = tmp_path / "cluster.json"
    path.write_text(json.dumps(content), "utf-8-sig")

    options = {**LEAN, **LOCAL, "asynchronous": True}
    async with hm.AzureBatchCluster.from_file(path, **options) as cluster:
        assert (cluster._adaptive.minimum, cluster._adaptive.maximum) == (2, 6)
        await eventually(lambda: cluster.jobs()["job_id"].count() == 2)
        assert list(cluster.jobs()["name"]) == ["monte-carlo-0", "monte-carlo-1"]

    (job,) = bodies(azure, "create_job")
    pool = job["poolInfo"]["autoPoolSpecification"]["pool"]
    assert (pool["vmSize"], pool["taskSlotsPerNode"]) == ("Standard_F2s_v2", 2)
    assert pool["targetDedicatedNodes"] == 1
    assert b"sleep 600" in base64.b64decode(pool["startTask"]["environmentSettings"][0]["value"])
    assert "containerConfiguration" not in pool["virtualMachineConfiguration"]
    (warning,) = heard(told, "no meaning here")
    named = {line.split(":")[0].strip() for line in warning.splitlines()[1:]}
    assert named == {"containerImage", "rPackages", "poolSize.autoscaleFormula"}


@pytest.mark.parametrize(
    ("content", "overrides", "expected", "most"),
    [
        (described(dedicated=(3, 3)), {}, {"n_workers": 5}, 5),
        (described(spot=(0, 4)), {}, {"n_workers": 0, "spot": True}, 7),
        (described(dedicated=(1, 9)), {"n_workers": 2}, {"n_workers": 2}, 0),
        (described((1, 1), (2, 5), subnetId=SUBNET), {}, {"dedicated_nodes": 1, "spot": True}, 11),
        (described(containerImage="lab/dask:1"), {}, {"container_image": "lab/dask:1"}, 0),
        (described(maxTasksPerNode="4"), {}, {"workers_per_node": 4}, 0),
    ],
)
def test_nodes_become_workers_less_the_schedulers_place(content, overrides, expected, most):
    arguments, most_workers = cluster_arguments(content, overrides)
    assert {name: arguments[name] for name in expected} == expected
    assert most_workers == most


def test_without_a_subnet_a_mixed_pool_keeps_its_dedicated_nodes():
    with pytest.warns(hm.HpcMemWarning, match="lowPriorityNodes are left out"):
        arguments, most = cluster_arguments(described((2, 2), (5, 5)), {})
    assert ("spot" in arguments, most) == (False, 3)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ({}, "has no vmSize"),
        (described(dedicated=(3, 1)), "a min of 3, which is above its max of 1"),
        (described(dedicated=(-1, 1)), "dedicatedNodes.min as a whole number"),
        (described(maxTasksPerNode=1.5), "maxTasksPerNode as a whole number"),
        (described(commandLine=[1]), "commandLine as text"),
    ],
)
def test_a_bad_file_is_refused_by_the_fields_name(content, problem):
    with pytest.raises(BadOption, match=problem):
        hm.AzureBatchCluster.from_file(content)


def test_text_in_quotes_is_read_as_r_reads_it(tmp_path):
    commands = '"docker run\t-v a:b\r\n image", "echo 1\\necho \\ud83d\\ude00 http://x",'
    text = f'{{"vmSize": "Standard_F2", // small\n "commandLine": [{commands}],}}'
    (tmp_path / "cluster.json").write_bytes(text.encode())
    arguments, _ = cluster_arguments(tmp_path / "cluster.json", {})
    assert arguments["start_commands"] == ("docker run\t-v a:b image", "echo 1\necho 😀 http://x")


def test_what_r_lets_pass_is_read_as_it_reads_it(tmp_path):
    """As rjson 0.2.23 does, which doAzureParallel reads its files with."""
    text = '{"vmSize": "Standard_F2", "vmSize": "F4", "commandLine": [["a", "b"], null, "c"]}'
    (tmp_path / "cluster.json").write_text(text)
    with pytest.warns(hm.HpcMemWarning, match="gives vmSize twice. The first counts"):
        arguments, _ = cluster_arguments(tmp_path / "cluster.json", {})
    assert (arguments["vm_size"], arguments["start_commands"]) == ("Standard_F2", ("a", "b", "c"))


def test_a_backslash_that_is_no_escape_of_json_stays_in_its_command(tmp_path):
    text = '{"vmSize": "Standard_F2", "commandLine": "sed s/\\./\\\\n/ \\\n\\$x"}'
    (tmp_path / "cluster.json").write_text(text)
    arguments, _ = cluster_arguments(tmp_path / "cluster.json", {})
    assert arguments["start_commands"] == (r"sed s/\./\n/ \$x",)


@pytest.mark.filterwarnings("error::dask_hpcmem.HpcMemWarning")
def test_an_early_file_with_its_fields_under_pool_says_the_same():
    content = described(dedicated=(1, 3), name="early")
    assert cluster_arguments({"pool": content}, {}) == cluster_arguments(content, {})


def test_a_nan_is_not_taken_for_a_repeated_field(tmp_path):
    (tmp_path / "cluster.json").write_text(json.dumps(described(maxTasksPerNode=float("nan"))))
    with pytest.raises(BadOption, match="maxTasksPerNode as a whole number"):
        hm.AzureBatchCluster.from_file(tmp_path / "cluster.json")
