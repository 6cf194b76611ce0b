"""What is checked before a loop is submitted, and where it runs by default."""

import copy
import functools
import itertools
import os
import threading

import pandas as pd
import pytest
from distributed import get_worker

import dask_hpcmem as hm
from dask_hpcmem.errors import BadOption
from dask_hpcmem.loops import LoopInputError, NeedsStore
from tests.loops.conftest import python


@pytest.mark.parametrize(
    ("iterables", "options", "said"),
    [
        ([[1, 2], [1]], {}, "unequal lengths: 2 and 1"),
        ([], {}, "nothing to loop over"),
        ([5], {}, "not iterable"),
        ([[1], itertools.repeat(2)], {}, "never ends"),
        ([[1], [2], [3]], {}, "cannot be called with 3 iterable"),
        ([[1, threading.Lock()]], {}, "Item 1 cannot be pickled"),
        ([[1]], {"kwargs": {"y": threading.Lock()}}, r"kwargs\['y'\] cannot be pickled"),
        ([[1]], {"combine": threading.Lock().acquire}, "combine cannot be pickled"),
        ([[1]], {"chunk_size": 0}, "chunk_size must be a whole number"),
        ([[1]], {"chunksize": 5}, "Did you mean chunk_size"),
        ([[1]], {"errors": "ignore"}, "'stop', 'remove' or 'pass'"),
        ([[1]], {"timeout": "soon"}, "such as '2h'"),
        ([[1]], {"reduce": True}, "pass combine="),
        ([[1]], {"retry_on": "OSError"}, "an exception class"),
        ([[1]], {"name": "../My Sweep"}, "as in 'my-sweep'"),
        ([range(10**9)], {}, "larger chunk_size"),
    ],
)
def test_a_bad_call_is_refused_and_leaves_nothing(idle_backend, iterables, options, said):
    with pytest.raises(BadOption, match=said):
        hm.foreach(lambda x, y=0: x, *iterables, on=idle_backend, **options)

    assert not list(idle_backend.directory.glob("*"))


def test_the_variable_that_keeps_a_function_from_travelling_is_named(client):
    guard = threading.Lock()

    with pytest.raises(LoopInputError, match=r"The variable 'guard'.*cannot be pickled"):
        hm.foreach(lambda _: guard.locked(), [1], on=client)


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        (["i"], "missing a required argument: 'group'"),
        (["i", "group", "extra"], "unexpected keyword argument 'extra'"),
        (["i", "group", "scale"], "also in kwargs"),
        (["i", "i", "group"], "come twice"),
        (["i", 0], "not named by strings"),
    ],
)
def test_columns_that_do_not_fit_the_function_are_refused(idle_backend, columns, said):
    df = pd.DataFrame([range(len(columns))], columns=columns)

    with pytest.raises(BadOption, match=said):
        hm.cluster_apply(df, lambda i, group, scale: i, on=idle_backend, kwargs={"scale": 1})

    assert not list(idle_backend.directory.glob("*"))


def test_frames_series_and_dicts_stack_under_their_rows_labels(client):
    def shaped(kind):
        return {
            "frame": pd.DataFrame({"n": [1, 2]}),
            "no rows": pd.DataFrame({"n": []}),
            "series": pd.Series({"n": 3}),
            "none": None,
            "dict": {"n": 4},
        }[kind]

    df = pd.DataFrame({"kind": ["frame", "no rows", "series", "none", "dict"]})
    df.index = pd.MultiIndex.from_arrays([list("vwxyz"), range(5)], names=["site", "run"])

    table = hm.cluster_apply(df, shaped, on=client, chunk_size=2)

    expected = pd.DataFrame({"n": [1, 2, 3, 4]}, index=df.index[[0, 0, 2, 4]])
    pd.testing.assert_frame_equal(table, expected)


def test_each_column_reaches_the_function_with_its_own_type(client):
    row = {"big": 2**60 + 1, "x": 0.5, "flag": True, "day": pd.Timestamp("2020-02-29"), "v": [1]}
    df = pd.DataFrame([row]).assign(level=pd.Categorical(["low"]), gap=pd.array([None], "Int64"))

    [seen] = hm.cluster_apply(df, lambda **given: given, on=client, combine=list)

    expected = {**row, "level": "low", "gap": pd.NA}
    assert repr(seen) == repr(expected)


def test_a_failed_row_is_named_by_its_label_and_arguments(client):
    df = pd.DataFrame({"x": [1, 0]}, index=["good", "bad"])

    with pytest.raises(hm.LoopError, match=r"Item 1, the row 'bad' \(x=0\) failed"):
        hm.cluster_apply(df, lambda x: 1 / x, on=client)
    kept = hm.cluster_apply(df, lambda x: 1 / x, on=client, errors="remove")

    assert kept.to_dict() == {"result": {"good": 1}}


def test_a_worker_that_gets_a_new_copy_of_the_function_does_not_initialize_again(client, witness):
    def set_up():
        witness.count(os.getpid())

    def swap_for_a_new_copy(item):
        """As when Dask drops a copy, or spills it, between two chunks."""
        data = get_worker().data
        for key in [key for key in list(data) if str(key).startswith("loop-function-")]:
            data[key] = copy.copy(data[key])
        return item

    assert hm.foreach(swap_for_a_new_copy, range(4), on=client, initializer=set_up) == [0, 1, 2, 3]
    assert set(witness.calls.values()) == {1}


def test_defaults_hold_until_a_call_says_otherwise(client):
    hm.set_default_backend(client, chunk_size=2, reduce=True)

    assert hm.foreach(abs, range(5), combine=tuple) == ((0, 1), (2, 3), (4,))
    assert hm.foreach(abs, range(3), combine=tuple, chunk_size=3) == ((0, 1, 2),)
    assert hm.worker_count() == 2


def test_a_loop_runs_on_a_cluster_or_the_current_client(client):
    square = functools.partial(pow, exp=2)

    assert hm.foreach(square, [3], on=client.cluster) == [9]
    with client.as_current():
        assert hm.foreach(square, [4]) == [16]


@pytest.mark.slow
def test_with_nowhere_to_run_the_choices_are_listed():
    said = python("""
        try:
            hm.foreach(abs, [1])
        except hm.HpcMemError as error:
            print(error)
    """)

    assert "a cluster, LSFBackend(...), SLURMBackend(...) or AzureBatchBackend(...)" in said


def test_a_client_says_what_needs_a_store(client):
    job = hm.submit_foreach(abs, [], on=client)

    for call in (
        job.resume,
        job.files,
        lambda: hm.get_job(job.id, on=client),
        lambda: hm.list_jobs(on=client),
        lambda: hm.foreach(abs, [1], on=client, packages=["scipy"]),
    ):
        with pytest.raises(NeedsStore, match="needs a store"):
            call()
