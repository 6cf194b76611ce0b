"""Shows what a function was called on, without giving away a secret.

No code of the user's runs here: not a ``__repr__``, a ``__len__`` or a property.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from itertools import islice
from types import FunctionType
from typing import Any

MOST_VALUES = 6
_LONGEST = 200

_SHAPED = ("numpy", "pandas", "xarray", "pyarrow", "scipy")
_SECRET_NAME = re.compile(r"pass|secret|token|credential|auth|key$|^pin$|^otp$", re.IGNORECASE)
_URL = re.compile(
    r"([a-z][a-z0-9+]{1,15}://)(?:.*@)?([\w.-]*(?::\d+\b)?)(/[^?#;]*)?", re.ASCII | re.DOTALL
)
_BEFORE_A_NAME = re.compile(r"\s|(?:pass|pwd|secret|token|auth|key|sig)\w*=[^/\s]*", re.IGNORECASE)
# A file is known by its suffix. Slashes and dots alone are as common in keys and tokens.
_FILE = re.compile(
    r"[\w./=+~ -]{1,500}\.(csv|tsv|txt|dat|bin|log|jsonl?|xml|ya?ml|parquet|parq|pq|orc|avro|arrow"
    r"|feather|xlsx?|np[yz]|h5|hdf5?|nc4?|zarr|grib2?|fits|root|mat|pkl|pickle|pt|tiff?|png|jpe?g"
    r"|dcm|nii|wav|mp[34]|fasta|fastq|fa|fq|[bs]am|vcf|bed|pdb|xtc|shp|gz|bz2|xz|zst|zip|tar"
    r"|cram|bcf|sdf|dcd|gpkg|geojson|la[sz]|segy|sgy|vt[ku]|h5ad|rds|dta|sas7bdat|sqlite|db|pdf)/?",
    re.IGNORECASE,
)


class Summary:
    """As the first argument of a task of ours, it is shown in place of them all."""

    def __init__(self, text: str) -> None:
        self.text = text


def brief(value: Any, depth: int = 1) -> str:
    """A number, a shape, or a file's name. Of any other text, only its length."""
    kind = type(value)
    if value is None or kind in (bool, float, complex) or (kind is int and abs(value) < 10**20):
        return repr(value)
    if kind is str:
        return _text(value)
    if kind.__module__.partition(".")[0] == "pathlib" and issubclass(kind, os.PathLike):
        path = str(value)
        return _text(path) if ":" in path or "?" in path else repr(_end_of(path))
    if kind in (list, tuple, dict) and depth and len(value) <= MOST_VALUES:
        if kind is not dict:
            return f"[{listed(value, {}, depth - 1)}]"
        # Its keys are strings like any other, and so are left out.
        values = (_named_value(name, each, depth - 1) for name, each in value.items())
        return "{" + ", ".join(values) + "}"
    if kind in (list, tuple, dict, set, bytes):
        return f"<{kind.__name__} of {len(value):,}>"
    if kind.__module__.partition(".")[0] in _SHAPED and type(getattr(value, "shape", 0)) is tuple:
        is_number = not value.shape and kind.__module__ == "numpy" and value.dtype.kind in "biuf"
        return str(value) if is_number else f"<{kind.__name__} {value.shape}>"
    return f"<{kind.__name__}>"


def listed(positional: Iterable[Any], named: dict[str, Any], depth: int = 2) -> str:
    """Arguments as they would stand in a call, each in `brief`."""
    words = []
    for value in positional:
        if type(value) is not FunctionType:
            words.append(brief(value, depth))
            if len(words) > MOST_VALUES:
                break
    for name, value in islice(named.items(), MOST_VALUES + 1) if named else ():
        words.append(f"{name}={_named_value(name, value, depth)}")
    if len(words) > MOST_VALUES:
        words[MOST_VALUES:] = ["..."]
    return ", ".join(words)[:_LONGEST]


def names_a_secret(name: str) -> bool:
    """Whether what goes by this name may be a secret, whatever it looks like."""
    return bool(_SECRET_NAME.search(name.rstrip("=: ")))


def is_plain_file(text: str) -> bool:
    """Whether it names a file, and has nothing in it to hide."""
    return _text(text) == repr(text)


def _named_value(name: object, value: object, depth: int) -> str:
    return "..." if type(name) is str and names_a_secret(name) else brief(value, depth)


def _text(text: str) -> str:
    if url := len(text) < 5000 and _URL.match(text.partition("?")[0]):
        scheme, host, path = url.groups("")
        if "@" not in text.partition("?")[2]:  # or else the "?" may be part of a password
            # A path that names no file may be the secret itself, as in a webhook.
            return repr(
                scheme + host + (_end_of(path) if _FILE.fullmatch(path) else path and "/...")
            )
    return repr(_end_of(text)) if _FILE.fullmatch(text) else f"<str of {len(text):,}>"


def _end_of(path: str) -> str:
    """What comes before a space may be a command, and ``token=...`` is no folder to show."""
    start = max([len(path) - 80, *(found.end() for found in _BEFORE_A_NAME.finditer(path))])
    return f"...{path[start:]}" if start > 0 else path


def is_secret(name: str, value: Any) -> bool:
    """Whether it is text under a name such as ``password``."""
    return isinstance(value, str | bytes) and bool(_SECRET_NAME.search(name))


def names_a_file(value: Any) -> bool:
    """Whether it is the name or the URL of a file."""
    return type(value) is str and len(value) < 5000 and bool(_FILE.match(value.split("//")[-1]))
