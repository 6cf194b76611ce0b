"""`AzureBatchBackend` in an account where things go wrong."""

import os
import re
import time
from datetime import datetime, timedelta, timezone
from urllib.parse import unquote

import dask.config
import pytest

import dask_hpcmem as hm
from dask_hpcmem.azure.api.service import Service
from dask_hpcmem.azure.errors import AzureError
from dask_hpcmem.errors import BadOption
from tests.azure.support import left_in
from tests.loops.azure_work import with_place
from tests.loops.conftest import detach_all, python
from tests.loops.work import Witness, inverse
from tests.support import PATIENCE, wait_until

pytest.importorskip("azure.batch", reason="the azure extra is not installed")

pytestmark = pytest.mark.slow


def has_wound_down(azure):
    return not azure.pools() and all(job["state"] == "completed" for job in azure.jobs())


def dying_once(witness):
    def dies_once(item):
        if witness.count(item) == 1:
            witness.hold()
            os._exit(9)
        return item

    return dies_once


@pytest.fixture
def never_starts(azure):
    """A back end whose tasks are queued on a pool of no nodes."""
    return hm.AzureBatchBackend(pool="empty", vm_size="Standard_D2d_v5", dedicated_nodes=0)


@pytest.fixture
def no_merge(azure):
    """A back end that spares a test the merge's process."""
    return hm.AzureBatchBackend(cloud_merge=False)


def test_combine_runs_in_a_dependent_task_and_a_failed_item_does_not_block_it(azure, azure_backend):
    (values, task) = hm.foreach(
        inverse, [1, 0, 2], on=azure_backend, errors="remove", combine=with_place
    )

    assert (values, task) == ([1, 0.5], "3")
    merge = azure.tasks(azure.jobs()[0]["id"])[-1]
    assert merge["dependsOn"]["taskIdRanges"] == [{"start": 0, "end": 2}]
    wait_until(lambda: has_wound_down(azure))


def test_without_cloud_merge_combine_runs_here_and_nothing_is_left(azure):
    backend = hm.AzureBatchBackend(cloud_merge=False, dedicated_nodes=20)

    assert hm.foreach(abs, [-1], on=backend, combine=with_place) == ([1], None)

    [created] = [each.body for each in azure.requests if each.operation == "create_job"]
    formula = created["poolInfo"]["autoPoolSpecification"]["pool"]["autoScaleFormula"]
    assert formula.startswith("dedicated = 1;")
    assert left_in(azure) == []


def test_a_merge_that_cannot_download_is_done_here_before_anything_is_deleted(azure, azure_backend):
    azure.faults.fail_download(task="2")

    with pytest.warns(hm.HpcMemWarning, match="merged on this machine.*BlobDownloadMiscError"):
        answer = hm.foreach(abs, range(5), on=azure_backend, chunk_size=3, combine=with_place)

    assert answer == ([0, 1, 2, 3, 4], None)
    assert left_in(azure) == []


@pytest.fixture(params=["terminating", "completed"])
def stalls_until_the_job_ends(request, azure, witness, monkeypatch):
    """Between a listing of tasks and the look at their Batch job, the job gets to this state."""
    read_job = Service.job

    def read_late(service, job_id):
        if not witness.calls:
            return read_job(service, job_id)
        monkeypatch.setattr(Service, "job", read_job)
        azure.faults.slow_down(3600 if request.param == "terminating" else 0)
        witness.release()
        wait_until(lambda: azure.jobs()[0]["state"] == request.param)
        found = read_job(service, job_id)
        azure.faults.slow_down(0)
        return found

    monkeypatch.setattr(Service, "job", read_late)


@pytest.mark.usefixtures("stalls_until_the_job_ends")
def test_a_merge_that_fails_during_a_poll_is_told_of_in_its_own_words(
    azure, azure_backend, witness
):
    azure.faults.fail_download(task="1")

    with pytest.warns(hm.HpcMemWarning, match="merged on this machine.*BlobDownloadMiscError"):
        assert hm.foreach(witness.holding(0), [0], on=azure_backend) == [0]


@pytest.mark.usefixtures("stalls_until_the_job_ends")
def test_a_last_chunk_that_dies_during_a_poll_is_retried(azure_backend, witness):
    job = hm.submit_foreach(dying_once(witness), [7], on=azure_backend)

    assert job.result() == [7]
    assert "exit code 9" in job.memory().findings.deaths["message"][0]


def test_a_merge_that_max_runtime_cuts_short_is_done_here_with_a_warning(azure, witness):
    def merge(values):
        if "AZ_BATCH_TASK_ID" in os.environ:
            witness.holding("merge")("merge")
        return values

    job = hm.submit_foreach(abs, [-1], on=hm.AzureBatchBackend(max_runtime="1h"), combine=merge)
    wait_until(lambda: witness.calls)

    azure.faults.advance(3601)

    with pytest.warns(hm.HpcMemWarning, match="merged on this machine.*reached its max_runtime"):
        assert job.result() == [1]


def test_a_combine_that_fails_everywhere_is_quoted_and_the_results_are_kept(azure_backend):
    with (
        pytest.warns(hm.HpcMemWarning, match="merged on this machine"),
        pytest.raises(hm.LoopError, match="combine failed: TypeError") as caught,
    ):
        hm.foreach(str, [1], on=azure_backend, combine=sum)

    assert list(caught.value.job.files("results/")) == ["results/0.0.ok"]


def test_a_preempted_chunk_and_merge_rerun_with_nobody_attached(azure, witness, tmp_path):
    def merge(values):
        if witness.count("merge") == 1:
            time.sleep(200)
        return values

    backend = hm.AzureBatchBackend(spot_nodes=1)
    job = hm.submit_foreach(witness.holding(2), range(3), on=backend, combine=merge)
    detach_all()
    wait_until(lambda: witness.calls["2"])
    azure.faults.preempt(task="2", returns_after=0.1)
    wait_until(lambda: witness.calls["2"] == 2)
    witness.release()
    wait_until(lambda: witness.calls["merge"])
    azure.faults.preempt(task="3", returns_after=0.1)
    wait_until(lambda: has_wound_down(azure))

    assert job.result() == [0, 10, 20]
    assert witness.calls == {"0": 1, "1": 1, "2": 2, "merge": 2}


def test_the_merge_follows_a_late_retry_onto_the_same_pool(
    azure, azure_backend, witness, tmp_path_factory
):
    first_try = Witness(tmp_path_factory.mktemp("first-try"))

    def dies_once(item):
        if witness.count(item) == 1:
            first_try.hold()
            os._exit(9)
        witness.hold()
        return item

    job = hm.submit_foreach(dies_once, [7], on=azure_backend, combine=with_place)
    detach_all()
    first_try.release()
    wait_until(lambda: has_wound_down(azure))

    job._attach()
    wait_until(lambda: len(azure.jobs()) == 2 == len(azure.tasks(azure.jobs()[1]["id"])))
    witness.release()

    assert job.result() == ([7], "11")
    assert len(azure.jobs()) == 2
    assert job.advise().text.startswith("Pick a vm_size with ")
    assert job.memory().ranks["hostname"].str.startswith("tvm").tolist() == [True, True]


def test_a_failed_upload_is_a_failure_though_the_exit_code_is_0(azure, azure_backend):
    azure.faults.fail_upload(task="0")
    azure.faults.capitalise_results()

    with pytest.raises(hm.LoopError, match=r"Item 0 .*FileUploadMiscError"):
        hm.foreach(abs, [1], on=azure_backend, retries=0)


def test_250_items_take_3_requests_and_one_upload_with_progress_from_the_start(
    azure, never_starts, capsys
):
    shared = os.urandom(500_000)

    job = hm.submit_foreach(lambda i: shared[i], range(250), on=never_starts, progress=True)

    assert azure.count("create_task_collection") == 3
    assert job.status().chunks == {"pending": 250}
    holders = [name for name in job.files() if shared[:64] in job.read_file(name)]
    assert holders == ["work.pickle"]
    assert re.search(r"250 items in 250 chunks(?s:.*)0/250.*storing", capsys.readouterr().err)


def test_every_link_outlasts_a_limit_of_ten_days(azure, never_starts):
    never_starts.pool.create()
    backend = hm.AzureBatchBackend(pool="empty", max_runtime="10 days", output_files="*.csv")

    hm.submit_foreach(abs, [1], on=backend)

    sent = str([request.body for request in azure.requests])
    ends = [unquote(end).replace("Z", "+00:00") for end in re.findall(r"[?&]se=([^&']+)", sent)]
    assert len(ends) == sent.count("sig=") > 10
    assert min(map(datetime.fromisoformat, ends)) > datetime.now(timezone.utc) + timedelta(days=10)


def test_a_limit_that_links_cannot_outlast_is_refused(azure):
    credentials = hm.AzureCredentials(
        endpoint=azure.token_endpoint,
        credential=azure.token_credential,
        storage=f"{azure.token_endpoint}/storage",
    )
    backend = hm.AzureBatchBackend(credentials, max_runtime="10 days")

    with pytest.raises(BadOption, match="under 7 days"):
        hm.foreach(abs, [1], on=backend)
    assert left_in(azure) == []


def test_a_refused_job_is_raised_at_once_with_no_task_added_and_no_container_left(
    azure, azure_backend
):
    azure.faults.refuse("create_job", 403, "AuthenticationFailed", times=None)

    with pytest.raises(AzureError, match=r"AuthenticationFailed.*Check the credentials"):
        hm.foreach(abs, [1], on=azure_backend)

    assert (azure.count("create_job"), azure.count("create_task*")) == (1, 0)
    assert left_in(azure) == []


def test_a_full_quota_of_jobs_is_waited_out_with_a_warning(azure, never_starts):
    azure.faults.refuse("create_job", 409, "ActiveJobAndScheduleQuotaReached", times=2)

    with pytest.warns(hm.HpcMemWarning, match="QuotaReached"):
        job = hm.submit_foreach(abs, [1], on=never_starts)

    assert (azure.count("create_job"), job.status().chunks) == (3, {"pending": 1})
    job.cancel()
    wait_until(lambda: azure.jobs()[0]["state"] == "completed")


def test_a_quota_that_stays_full_is_waited_for_only_so_long(azure, azure_backend):
    azure.faults.set_quota(jobs=0)

    with (
        dask.config.set({"hpcmem.azure.quota-timeout": "0.5s"}),
        pytest.warns(hm.HpcMemWarning, match="Trying again"),
        pytest.raises(AzureError, match="raise the quota"),
    ):
        hm.foreach(abs, [1], on=azure_backend)
    assert left_in(azure) == []


@pytest.mark.filterwarnings("ignore:.*QuotaReached")
def test_cancelling_ends_a_wait_for_quota_and_leaves_nothing_in_doubt(azure, no_merge):
    azure.faults.set_quota(jobs=0)
    # A submission that was waited for, or left in doubt, would now outlast the test.
    with dask.config.set({"hpcmem.batch.command-timeout": "1h"}):
        with pytest.raises(TimeoutError) as caught:
            hm.foreach(abs, [-1], on=no_merge, timeout=0.1)
        job = caught.value.job
        wait_until(lambda: azure.count("create_job"))

        job.cancel()

        assert job.status().state == "cancelled"
        azure.faults.clear()
        assert job.resume().result(PATIENCE) == [1]


def test_tasks_that_azure_drops_from_a_request_are_sent_again(azure, never_starts):
    azure.faults.reject_tasks(task="1", times=2)
    azure.faults.refuse("create_task_collection", after=True)

    hm.submit_foreach(abs, range(3), on=never_starts)

    assert sorted(task["id"] for task in azure.tasks(azure.jobs()[0]["id"])) == list("0123")


def test_half_of_the_nodes_are_used_with_a_warning(azure, witness):
    azure.faults.limit_allocation(nodes=1)
    backend = hm.AzureBatchBackend(dedicated_nodes=2, cloud_merge=False)

    with pytest.warns(hm.HpcMemWarning, match="short of nodes.*AllocationTimedout") as warned:  # noqa: PT031
        job = hm.submit_foreach(witness.holding(0), range(2), on=backend)
        wait_until(lambda: job.status() and any("short of" in str(w.message) for w in warned))
    witness.release()

    assert job.result() == [0, 10]


@pytest.mark.filterwarnings("ignore:.*short of nodes")
def test_a_short_pool_that_goes_with_its_job_is_not_taken_for_one_with_no_node(
    azure, witness, monkeypatch
):
    listing = Service.listing

    def list_late(service, method, *args, **kwargs):
        if method.__name__ != "list_nodes" or not witness.calls:
            return listing(service, method, *args, **kwargs)
        monkeypatch.setattr(Service, "listing", listing)
        azure.faults.slow_down(3600)
        witness.release()
        wait_until(lambda: azure.jobs()[0]["state"] == "terminating")
        azure.faults.advance(3601)
        wait_until(lambda: azure.jobs()[0]["state"] == "completed")
        nodes = listing(service, method, *args, **kwargs)
        azure.faults.slow_down(0)
        return nodes

    monkeypatch.setattr(Service, "listing", list_late)
    azure.faults.limit_allocation(nodes=1)
    backend = hm.AzureBatchBackend(dedicated_nodes=2, cloud_merge=False)

    assert hm.foreach(dying_once(witness), [7, 7], on=backend) == [7, 7]


def test_no_node_at_all_is_an_error_and_resume_can_try_another_size(azure, no_merge):
    azure.faults.limit_allocation(nodes=0)
    with pytest.raises(hm.LoopError, match="no node: AllocationTimedout") as caught:
        hm.foreach(abs, [-1], on=no_merge)
    wait_until(lambda: has_wound_down(azure))
    azure.faults.clear()

    job = caught.value.job.resume(vm_size="Standard_E2d_v5")

    assert job.result() == [1]
    assert job.settings["vm_size"] == "Standard_E2d_v5"
    assert "Standard_E2d_v5" in str(azure.jobs()[1]["poolInfo"])


def test_max_runtime_ends_a_loop_that_nobody_watches(azure, witness):
    job = hm.submit_foreach(witness.holding(0), [0], on=hm.AzureBatchBackend(max_runtime="1h"))
    detach_all()
    wait_until(lambda: witness.calls)

    azure.faults.advance(3601)

    wait_until(lambda: has_wound_down(azure))
    with pytest.raises(hm.LoopError, match="reached its max_runtime"):
        job.result()


def test_a_chunk_whose_batch_job_has_vanished_is_rerun(azure, no_merge, witness):
    with dask.config.set({"hpcmem.batch.missing-timeout": "0.3s"}):
        job = hm.submit_foreach(witness.holding(0), [0], on=no_merge)
        wait_until(lambda: witness.calls)
        service = no_merge._service

        service.begin(service.batch.begin_delete_job, azure.jobs()[0]["id"])

        wait_until(lambda: witness.calls["0"] == 2)
        witness.release()
        assert job.result() == [0]


def test_an_outage_of_batch_costs_no_result(azure, no_merge, witness):
    with dask.config.set({"hpcmem.azure.retry-timeout": "0.1s"}):
        job = hm.submit_foreach(witness.holding(0), [0], on=no_merge)
        azure.faults.go_down()
        witness.release()

        with pytest.warns(hm.HpcMemWarning, match="Azure Batch did not"):
            assert job.result() == [0]
    assert witness.calls == {"0": 1}


def test_a_crash_between_two_requests_neither_loses_nor_repeats_a_chunk(azure, witness, tmp_path):
    python(f"""
        import os
        from dask_hpcmem.azure.loops.launcher import ChunkLauncher
        from tests.loops.work import Witness, turn_back_the_clock
        turn_back_the_clock()
        ChunkLauncher._end_with_last_task = lambda *_: os._exit(0)
        func = Witness({str(tmp_path)!r}).holding(1)
        hm.submit_foreach(func, range(2), on=hm.AzureBatchBackend(), name="cut-off")
    """)
    wait_until(lambda: witness.calls["1"])

    job = hm.get_job("cut-off", on=hm.AzureBatchBackend()).resume()
    wait_until(lambda: "running" in job.status().chunks)
    witness.release()

    assert job.result() == [0, 10]
    assert witness.calls == {"0": 1, "1": 1}
    wait_until(lambda: has_wound_down(azure))


def test_a_deleted_loops_name_can_be_used_again_at_once(never_starts, caplog):
    hm.submit_foreach(abs, [1], on=never_starts, name="nightly").delete()

    assert hm.submit_foreach(abs, [1], on=never_starts, name="nightly").id == "nightly"
    assert "finish deleting the earlier container" in caplog.text


def test_deleting_backs_off_when_throttled_or_else_says_what_is_left(azure, never_starts):
    first, second = (hm.submit_foreach(abs, [1], on=never_starts) for _ in range(2))

    azure.faults.throttle(times=5, operation="delete_job")
    first.delete()
    [left] = azure.jobs()

    azure.faults.throttle(times=None, operation="delete_job")
    with (
        dask.config.set({"hpcmem.azure.retry-timeout": "0.2s"}),
        pytest.raises(AzureError, match=f"{left['id']}(?s:.*)jobs delete --azure {second.id}"),
    ):
        second.delete()
    assert hm.list_jobs(never_starts)["id"].tolist() == [second.id]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"dedicated_nodes": 0}, "no nodes"),
        ({"spot_nodes": (3, 1)}, r"\(least, most\)"),
        ({"spot_nodes": (0, 3), "autoscale": "NIGHTS"}, "WORKDAY"),
        ({"pool": "my pool"}, "cannot name a pool"),
        ({"output_files": "/etc/*"}, "within a task's working directory"),
        ({"resource_files": ["no-such-file"]}, "does not exist"),
        ({"packages": ["--index-url=x"]}, "not a package"),
        ({"vm_size": "Standard_D2_v3", "container_image": "lab/dask"}, "cannot boot it"),
        ({"start_commands": "if true; then"}, "bash cannot read"),
        ({"max_runtime": "200 days"}, "180 days"),
        ({"inputs": "no-such-container"}, "no container 'no-such-container'"),
        ({"pool": "nowhere"}, "There is no pool 'nowhere'"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_made(azure, arguments, said):
    with pytest.raises(BadOption, match=said):
        hm.foreach(abs, [1], on=hm.AzureBatchBackend(**arguments))

    assert left_in(azure) == []
