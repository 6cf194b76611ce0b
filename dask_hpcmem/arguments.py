"""Checks of what users give us. Each takes the argument's name first, and returns a clean value."""

from __future__ import annotations

import math
from contextlib import suppress
from datetime import timedelta
from numbers import Real
from typing import Any

from dask.utils import parse_bytes, parse_timedelta

from dask_hpcmem.errors import BadOption
from dask_hpcmem.units import duration

Duration = float | str | timedelta

_MOST = 10**6


def whole_number(name: str, value: Any, least: int = 0, most: float = _MOST) -> int:
    """An integer, which may be given as ``2.0``."""
    if not _is_number(value) or value % 1 != 0 or not least <= value <= most:
        raise BadOption(f"{name} must be a whole number {_span(least, most)}, not {value!r}.")
    return int(value)


def number(name: str, value: Any, most: float = _MOST) -> float:
    """A number of workers, jobs or cores, which Dask lets be a fraction."""
    if not _is_number(value) or not 0 <= value <= most:
        raise BadOption(f"{name} must be a number {_span(0, most)}, not {value!r}.")
    return float(value)


def size_in_bytes(
    name: str, value: Any, may_be_zero: bool = False, least: int = 2**20
) -> int | None:
    """A size, or None. One that is too small is taken for a number that lacks its unit."""
    if value is None:
        return None
    with suppress(AttributeError, OverflowError, TypeError, ValueError):
        size = int(value) if _is_number(value) else parse_bytes(value)
        if size >= least or (size == 0 and may_be_zero):
            return size
    raise BadOption(f"{name} must be a size with its unit, such as '4GiB', not {value!r}.")


def seconds(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    """A duration, given as seconds, a string or a ``timedelta``."""
    wanted = "such as '2h', or seconds"
    with suppress(AttributeError, IndexError, KeyError, TypeError, ValueError):
        parsed = float(value if _is_number(value) else parse_timedelta(value))
        if least <= parsed <= most:
            return parsed
        wanted = f"of at most {duration(most)}" if parsed > most else f"of {least} s or more"
    raise BadOption(f"{name} must be a time {wanted}, not {value!r}.")


def strings(name: str, value: Any) -> list[str]:
    """A list of strings. One string counts as a list of one."""
    values = [value] if isinstance(value, str) else value or []
    if not isinstance(values, list | tuple) or not all(isinstance(each, str) for each in values):
        raise BadOption(f"{name} must be a list of strings, not {value!r}.")
    return list(values)


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise BadOption(f"{name} must be a function, not a {type(value).__name__}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _span(least: float, most: float) -> str:
    return f"from {least} up" if most == math.inf else f"from {least} to {most}"
