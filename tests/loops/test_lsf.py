"""`LSFBackend` at a site where things go wrong."""

import errno
import os
import shutil
import stat
import subprocess
import threading
from pathlib import Path

import dask.config
import pandas as pd
import pytest

import dask_hpcmem as hm
from dask_hpcmem.batch import JobState, SubmissionRefused
from dask_hpcmem.errors import BadOption
from dask_hpcmem.loops import JobNotFound, LoopStatus, StoreError
from dask_hpcmem.lsf.parsing import read_report
from tests.loops.conftest import detach_all, python
from tests.loops.work import hog, inverse
from tests.support import PATIENCE, TRANSCRIPTS, wait_until

DIALECTS = ["ibm", "volclava"]


def calls(lsf, command):
    return [call for call in lsf.calls if call[0] == command]


def live(lsf):
    return [job for job in lsf.jobs() if job.state not in ("DONE", "EXIT")]


def test_the_defaults_are_two_cores_a_day_and_10000_mib(lsf, tmp_path):
    hm.submit_foreach(abs, [1], on=hm.LSFBackend(tmp_path, queue="stuck"))

    options = lsf.jobs()[0].options
    assert (options["-n"], options["-W"], options["-M"]) == ("2", "24:00", "10000")
    assert "rusage[mem=10000]" in options["-R"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_options_prologue_and_odd_paths_reach_the_job(start_lsf, dialect, tmp_path, monkeypatch):
    lsf = start_lsf(dialect, accept_stdin=False)
    here = tmp_path / "it's $(here)"
    here.mkdir()
    monkeypatch.chdir(here)
    backend = hm.LSFBackend(
        "my jobs",
        queue="short",
        memory="1GiB",
        walltime="0:05",
        job_extra_directives=["-P alpha"],
        job_script_prologue=["export GREETING=hello"],
        use_stdin=False,
    )

    job = hm.submit_foreach(lambda _: (os.environ["GREETING"], os.getcwd()), range(2), on=backend)

    assert job.result() == [("hello", str(here))] * 2
    assert [lsf.jobs()[0].options[flag] for flag in ("-q", "-P")] == ["short", "alpha"]
    folder = Path(job.location)
    assert [len(os.listdir(folder / part)) for part in ("scripts", "results", "logs")] == [1, 2, 4]


def test_a_thousand_rows_take_one_bsub_one_bkill_and_one_copy_of_shared_data(lsf, tmp_path):
    shared = os.urandom(1_000_000)
    backend = hm.LSFBackend(tmp_path / "jobs", queue="stuck")

    job = hm.submit_apply(pd.DataFrame({"i": range(1000)}), lambda i: shared[i], on=backend)

    assert (len(calls(lsf, "bsub")), len(lsf.jobs())) == (1, 1000)
    assert [name for name in job.files() if shared[:64] in job.read_file(name)] == ["work.pickle"]
    job.delete()
    assert (len(calls(lsf, "bkill")), live(lsf), os.listdir(backend.directory)) == (1, [], [])


def test_more_chunks_than_an_array_or_the_queue_may_hold_all_run(start_lsf, lsf_backend):
    start_lsf(max_array_size=3, max_pending=2, slots=2)

    with pytest.warns(hm.HpcMemWarning):
        assert hm.foreach(abs, range(-7, 0), on=lsf_backend) == [7, 6, 5, 4, 3, 2, 1]


def test_a_refusal_is_raised_in_lsfs_words_and_leaves_nothing(lsf, tmp_path):
    with pytest.raises(SubmissionRefused, match="nope: No such queue"):
        hm.submit_foreach(abs, [1, 2], on=hm.LSFBackend(tmp_path / "jobs", queue="nope"))

    assert (len(calls(lsf, "bsub")), os.listdir(tmp_path / "jobs")) == (1, [])


def test_a_passing_fault_of_bsub_is_got_over_before_submit_returns(lsf, lsf_backend):
    lsf.dispatching = False
    lsf.fail_next("bsub", "Request from non-LSF host rejected", times=2)

    hm.submit_foreach(abs, [1, 2], on=lsf_backend)

    assert len(lsf.jobs()) == 2


def test_a_long_wait_in_the_queue_is_explained(lsf, tmp_path):
    job = hm.submit_foreach(abs, [1], on=hm.LSFBackend(tmp_path, queue="stuck"))
    reason = wait_until(lambda: job.status().reason).partition("pending: ")[2]

    with (
        dask.config.set({"hpcmem.loops.notice-after": "0.1s"}),
        pytest.warns(hm.HpcMemWarning, match="Nothing has run"),
        pytest.raises(TimeoutError, match="1 pending: "),
    ):
        job.wait(timeout=0.6)
    assert reason


def test_chunks_too_short_to_be_seen_running_are_not_taken_for_a_long_wait(idle_backend, recwarn):
    job = hm.submit_foreach(abs, range(3), on=idle_backend)
    states = enumerate(["pending", "pending", "completed"], start=1)
    seen = iter([LoopStatus(job.id, state, 3, done, 0) for done, state in states])
    job._watch = lambda patience: next(seen)

    with dask.config.set({"hpcmem.loops.notice-after": "1us"}):
        assert job.wait().done == 3
    assert not [each for each in recwarn if "Nothing has run" in str(each.message)]


def test_an_administrators_kill_is_respected_and_quoted(lsf, lsf_backend, witness):
    job = hm.submit_foreach(witness.holding(0, 1), range(2), on=lsf_backend)
    wait_until(lambda: len(witness.calls) == 2 == hm.loops.worker_count(lsf_backend))

    lsf.kill("1[2]")

    with pytest.raises(hm.LoopError, match=r"Item 1 .*job 1\[2\].*TERM_ADMIN"):
        job.result()
    wait_until(lambda: not live(lsf))
    assert len(calls(lsf, "bsub")) == 1


def test_a_preempted_chunk_is_rerun(lsf, lsf_backend, witness):
    job = hm.submit_foreach(witness.holding(0), [0], on=lsf_backend)
    wait_until(lambda: witness.calls)

    lsf.kill(1, "TERM_PREEMPT")
    wait_until(lambda: witness.calls["0"] == 2)
    witness.release()

    assert job.result() == [0]
    assert job.memory().findings.deaths["cause"].tolist() == ["preempted"]


def test_a_job_that_vanishes_is_a_failure_and_no_endless_wait(lsf, lsf_backend, tmp_path):
    lsf.dispatching = False
    with dask.config.set({"hpcmem.batch.missing-timeout": "0.3s"}):
        job = hm.submit_foreach(abs, [1], on=lsf_backend, retries=0)
        lsf.forget(1)

        with pytest.raises(hm.LoopError, match="LSF does not list the job"):
            job.result()

    assert job.memory().ranks["hostname"].nunique() == 0
    assert (job.memory().report(tmp_path / "report") / "report.html").exists()


@pytest.mark.parametrize(("dialect", "said"), [("ibm", "TERM_MEMLIMIT"), ("volclava", "MAX MEM")])
def test_the_reason_comes_from_the_log_once_lsf_has_forgotten(
    start_lsf, dialect, said, tmp_path, witness
):
    lsf, backend = start_lsf(dialect), hm.LSFBackend(tmp_path / "jobs", memory="80MiB")
    job = hm.submit_foreach(
        lambda mib: witness.hold() or hog(mib, 60), [150], on=backend, retries=0
    )
    detach_all()
    witness.release()
    wait_until(lambda: not live(lsf))
    lsf.forget(1)

    with (
        dask.config.set({"hpcmem.batch.missing-timeout": 0}),
        pytest.raises(hm.LoopError, match=f"{said}.*needs more memory"),
    ):
        hm.get_job(job.id, on=backend).result()
    assert job.advise().at_least
    assert job.advise().memory >= 160 * 2**20


def test_a_real_report_is_read_and_its_copy_of_the_script_is_not():
    log = (TRANSCRIPTS / "limit_mem.txt").read_text().partition("$ cat mem_plain.out")[2]
    log = log.partition("\n$ ")[0].replace("User input\n", "User input\nTERM_ADMIN: x\nExited\n")

    status = read_report(log)

    assert (status.state, status.exit_code, status.host) == (JobState.FAILED, 130, "node01")
    assert (status.cause, status.peak_mib) == (None, 313)
    assert read_report("Exited with exit code 3.\n") is None


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_chunk_killed_for_memory_gets_twice_as_much_at_no_cost_in_retries(
    start_lsf, dialect, tmp_path
):
    lsf = start_lsf(dialect)
    backend = hm.LSFBackend(tmp_path / "jobs", memory="100MiB", max_job_memory="1GiB")

    def hungry(mib):
        return hog(mib, 60 if mib > 1 and os.environ["LSB_JOBID"] == "1" else 0)

    with pytest.warns(hm.HpcMemWarning, match="killed for memory"):
        answer = hm.foreach(hungry, [1, 120], on=backend, retries=0, name="hungry")

    assert answer == [1, 120]
    job = hm.get_job("hungry", on=backend)
    assert [each.options["-M"] for each in lsf.jobs()] == ["100", "100", "200"]
    run = job.memory()
    assert run.findings.deaths[["cause", "limit_mib"]].to_numpy().tolist() == [["memory", 100]]
    assert not job.advise().at_least


def test_an_item_killed_for_memory_is_named_with_its_line_and_is_not_repeated(
    lsf, tmp_path, witness
):
    def fit(mib):
        witness.count(mib)
        return hog(mib, 60 * (mib > 100))

    backend = hm.LSFBackend(tmp_path / "jobs", memory="150MiB")
    job = hm.submit_foreach(fit, [1, 200, 2], on=backend, errors="remove", chunk_size=3)
    with pytest.warns(hm.HpcMemWarning, match=r"Item 1 \(200\).*MEMLIMIT.*at work.py:"):
        assert job.result() == [1, 2]

    assert witness.calls == {"1": 1, "200": 1, "2": 1}
    [death] = job.memory().findings.deaths.itertuples()
    assert death.location == job.items()["location"][1]
    assert death.message.startswith("Item 1 (mib=200) gave no result")
    assert f'was `hog`, at {death.location}, `held = b"x" * (mib << 20)`' in death.message


def test_at_the_most_memory_it_fails_and_resume_takes_the_advised_size(lsf, tmp_path):
    backend = hm.LSFBackend(tmp_path / "jobs", memory="60MiB", max_job_memory="100MiB")

    def hungry(mib):
        return hog(mib, 60 if int(os.environ["LSB_JOBID"]) < 3 else 0.5)

    with pytest.warns(hm.HpcMemWarning), pytest.raises(hm.LoopError, match="MEMLIMIT") as caught:
        hm.foreach(hungry, [95], on=backend, retries=0)
    job = caught.value.job

    assert job.resume(memory=job.advise().memory).result() == [95]
    assert [each.options["-M"] for each in lsf.jobs()] == ["60", "100", "200"]
    assert (job.memory().report(tmp_path / "report") / "report.html").exists()


def test_retries_count_across_processes_and_use_the_jobs_own_settings(lsf, tmp_path, witness):
    lsf.dispatching = False
    backend = hm.LSFBackend(tmp_path / "jobs", queue="short", memory="1GiB", walltime=5)
    job_id = hm.submit_foreach(witness.dying(0), [0], on=backend, retries=2).id

    for submitted in (2, 3):
        detach_all()
        lsf.dispatching = True
        wait_until(lambda: not live(lsf))
        lsf.dispatching = False
        job = hm.get_job(job_id, on=hm.LSFBackend(tmp_path / "jobs"))
        job._attach()
        wait_until(lambda submitted=submitted: len(lsf.jobs()) == submitted)
    lsf.dispatching = True

    with pytest.raises(hm.LoopError, match=r"tries: 3(?s:.*)last words"):
        job.result()
    assert [each.options["-q"] for each in lsf.jobs()] == ["short"] * 3


@pytest.mark.parametrize("crash", ["before", "after"])
def test_a_crash_around_bsub_neither_loses_nor_repeats_a_chunk(
    lsf, lsf_backend, witness, tmp_path, crash
):
    code = f"""
        import os
        from dask_hpcmem.hpc.chunks import ChunkLauncher
        from tests.loops.work import Witness, turn_back_the_clock
        turn_back_the_clock()
        submit = ChunkLauncher.submit
        async def crashing(self, submission):
            if {crash == "after"}:
                await submit(self, submission)
            os._exit(0)
        ChunkLauncher.submit = crashing
        func = Witness({str(tmp_path)!r}).holding(0)
        hm.submit_foreach(func, range(2), on=hm.{lsf_backend!r}, name="cut-off")
    """
    python(code)

    job = hm.get_job("cut-off", on=lsf_backend).resume()
    wait_until(lambda: job.status().done == 1)
    witness.release()

    assert job.result() == [0, 10]
    assert (len(calls(lsf, "bsub")), witness.calls) == (1, {"0": 1, "1": 1})


def test_cancelling_from_another_process_is_not_taken_for_a_loss(lsf, lsf_backend, witness):
    job = hm.submit_foreach(witness.holding(0), [0], on=lsf_backend)
    wait_until(lambda: witness.calls)

    hm.get_job(job.id, on=lsf_backend).cancel()

    assert job.wait().state == "cancelled"
    wait_until(lambda: not live(lsf))
    assert len(lsf.jobs()) == 1


def test_deleting_from_another_process_ends_a_wait(lsf, lsf_backend):
    lsf.dispatching = False
    job = hm.submit_foreach(abs, [0], on=lsf_backend)
    shutil.rmtree(job.location)

    with pytest.raises(JobNotFound, match="has been deleted"):
        job.wait()


def test_a_number_that_lsf_has_given_to_another_job_is_left_alone(start_lsf, lsf_backend):
    start_lsf().dispatching = False
    job_id = hm.submit_foreach(abs, [0], on=lsf_backend).id
    detach_all()
    years_later = start_lsf()
    subprocess.run(["bsub", "-q", "stuck", "true"], check=True)

    job = hm.get_job(job_id, on=lsf_backend)
    assert job.status().state == "stalled"
    job.cancel()

    assert calls(years_later, "bkill") == []


def test_a_result_that_shows_late_is_waited_for(lsf, lsf_backend, witness):
    job = hm.submit_foreach(witness.holding(0), [0], on=lsf_backend)
    detach_all()
    witness.release()
    wait_until(lambda: not live(lsf))
    result = Path(job.location) / "results" / "0.0.ok"
    hidden = result.rename(result.with_name(".hidden"))

    job._attach()
    wait_until(lambda: "its result has yet to show" in job.status().reason)
    hidden.rename(result)

    assert (job.result(), len(lsf.jobs())) == ([0], 1)


def test_a_failed_items_output_is_quoted_though_its_log_has_yet_to_show(lsf, lsf_backend):
    job = hm.submit_foreach(inverse, [0], on=lsf_backend)
    job.wait()
    wait_until(lambda: not live(lsf))
    for log in Path(job.location).glob("logs/*.out"):
        log.unlink()

    with pytest.raises(hm.LoopError, match=r"Its log ends:\n +inverting 0"):
        job.result()


def test_a_job_that_ends_well_with_no_result_is_a_failure(lsf, lsf_backend):
    with (
        dask.config.set({"hpcmem.loops.file-timeout": "0.5s"}),
        pytest.raises(hm.LoopError, match=r"DONE.*no result showed within 0.5 s"),
    ):
        hm.foreach(os._exit, [0], on=lsf_backend, retries=0)


def test_a_job_waits_for_inputs_that_show_late(lsf, lsf_backend):
    lsf.dispatching = False
    job = hm.submit_foreach(abs, [-1], on=lsf_backend, retries=0)
    work = Path(job.location) / "work.pickle"
    hidden = work.rename(work.with_name(".hidden"))
    lsf.dispatching = True
    wait_until(lambda: job.status().state == "running")

    threading.Timer(1, hidden.rename, [work]).start()

    assert job.result() == [1]


def test_a_finished_job_is_collected_where_there_is_no_lsf(lsf, lsf_backend, monkeypatch):
    job_id = hm.submit_foreach(abs, [-1, -2], on=lsf_backend).id
    detach_all()
    wait_until(lambda: not live(lsf))
    monkeypatch.setenv("PATH", "/nowhere")

    assert hm.get_job(job_id, on=hm.LSFBackend(lsf_backend.directory)).result() == [1, 2]


def test_a_missing_python_is_named(lsf, tmp_path):
    with pytest.raises(hm.LoopError, match=r"exit code 127(?s:.*)/no/python"):
        hm.foreach(abs, [1], on=hm.LSFBackend(tmp_path, python="/no/python"), retries=1)


@pytest.mark.parametrize("harm", [lambda data: data[:-3], lambda data: data[:-3] + b"???"])
def test_a_damaged_result_is_named_and_resume_reruns_only_it(lsf, lsf_backend, witness, harm):
    job = hm.submit_foreach(witness.holding(), range(2), on=lsf_backend)
    job.wait()
    file = Path(job.location) / "results" / "1.0.ok"
    file.write_bytes(harm(file.read_bytes()))

    with pytest.raises(hm.LoopError, match=r"results/1.0.ok is damaged(?s:.*)resume"):
        job.result()

    assert job.resume().result() == [0, 10]
    assert witness.calls == {"0": 1, "1": 2}


def test_a_result_that_was_removed_is_run_again_and_not_waited_for(lsf, lsf_backend, witness):
    job = hm.submit_foreach(witness.holding(), range(2), on=lsf_backend)
    job.wait()
    (Path(job.location) / "results" / "1.0.ok").unlink()

    with dask.config.set({"hpcmem.loops.file-timeout": "1h"}):
        assert hm.get_job(job.id, on=lsf_backend).resume().result(PATIENCE) == [0, 10]
    assert witness.calls == {"0": 1, "1": 2}


def test_resume_leaves_passed_failures_unless_asked(lsf, lsf_backend, witness):
    def second_time_lucky(item):
        return 1 / (witness.count(item) - item)

    job = hm.submit_foreach(second_time_lucky, range(2), on=lsf_backend, errors="remove")

    assert job.result() == job.resume().result() == [1]
    assert job.resume(failed=True).result() == [1, 1]
    assert witness.calls == {"0": 1, "1": 2}


def test_a_full_disk_on_the_node_is_named(lsf, tmp_path):
    backend = hm.LSFBackend(tmp_path, job_script_prologue=["ulimit -f 64"])

    with pytest.raises(hm.LoopError, match="disk or your quota is full") as caught:
        hm.foreach(os.urandom, [1_000_000], on=backend, retries=0)

    assert os.listdir(Path(caught.value.job.location) / "results") == []


def test_a_full_disk_at_submission_is_named_and_nothing_is_left(lsf, lsf_backend, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(StoreError, match=r"No space left on device.*directory="):
        hm.foreach(abs, [1], on=lsf_backend)
    assert (os.listdir(lsf_backend.directory), lsf.jobs()) == ([], [])


def test_only_the_owner_may_write_to_a_store_and_one_that_others_can_is_refused(lsf, lsf_backend):
    before = os.umask(0)
    try:
        job = hm.submit_foreach(inverse, [1], on=lsf_backend)
        job.wait()
    finally:
        os.umask(before)
    folder = Path(job.location)
    ours = [path for path in (folder, *folder.rglob("*")) if path.parent.name != "logs"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in ours} == {0o700, 0o600}

    (folder / "results").chmod(0o777)

    with pytest.raises(StoreError, match="can be written by others"):
        job.result()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"walltime": "1h"}, "hours:minutes"),
        ({"memory": "lots"}, "4GiB"),
        ({"memory": 4000}, "4GiB"),
        ({"cores": 0}, "whole number"),
        ({"memory": "2GiB", "max_job_memory": "1GiB"}, "less than memory"),
        ({"max_job_memory": "1TiB", "job_extra_directives": ["-M 5"]}, "your own -M"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, said):
    with pytest.raises(BadOption, match=said):
        hm.LSFBackend(**arguments)
