"""The checks that every cluster, back end and loop shares."""

import math
from datetime import timedelta

import dask
import numpy as np
import pytest

from dask_hpcmem import config
from dask_hpcmem.arguments import number, seconds, size_in_bytes, whole_number
from dask_hpcmem.errors import BadOption


@pytest.mark.parametrize(
    ("check", "given", "clean"),
    [
        (whole_number, 2.0, 2),
        (whole_number, np.int64(3), 3),
        (number, 1, 1.0),
        (size_in_bytes, "1.5GiB", 3 * 2**29),
        (size_in_bytes, np.int64(2**30), 2**30),
        (size_in_bytes, 4e9, 4 * 10**9),
        (seconds, "2h", 7200.0),
        (seconds, timedelta(minutes=1), 60.0),
    ],
)
def test_a_value_comes_back_as_a_plain_number(check, given, clean):
    assert (check("x", given), type(check("x", given))) == (clean, type(clean))


@pytest.mark.parametrize("check", [whole_number, number, size_in_bytes, seconds])
@pytest.mark.parametrize("given", [-1, math.nan, "lots", [1]])
def test_nonsense_is_refused_by_name(check, given):
    with pytest.raises(BadOption, match="cores must be"):
        check("cores", given)


def test_a_bad_setting_is_refused_by_its_key():
    with (
        dask.config.set({"hpcmem.batch.poll-interval": "soon"}),
        pytest.raises(BadOption, match=r"hpcmem\.batch\.poll-interval must be a time"),
    ):
        config.seconds("batch.poll-interval")
