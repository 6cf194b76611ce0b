"""Reads a JSON file of settings as people and R write them."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import json5

from dask_hpcmem import files
from dask_hpcmem.errors import BadOption, HpcMemWarning

JsonSource = str | os.PathLike[str] | Mapping[str, Any]

_LARGEST = 2**20
# R's reader joins a file's lines, so a line break inside quotes is no part of the text.
# This one can be told from an escaped "\n" afterwards, and still ends a comment.
_LINE_BREAK = "\u2028\n"


class JsonFile:
    """Fields by dotted path, in any case. Errors quote no value, which might be a key."""

    def __init__(self, source: JsonSource, kind: str) -> None:
        self.title = f"The {kind}" if isinstance(source, Mapping) else f"The {kind} file {source}"
        self._repeated: dict[str, None] = {}
        content = source if isinstance(source, Mapping) else self._load(Path(source).expanduser())
        if not isinstance(content, Mapping):
            raise self.error("must hold one JSON object, in { }")
        self._fields = {path.lower(): (path, value) for path, value in _leaves(content)}
        self._unread = dict.fromkeys(self._fields)

    def _load(self, path: Path) -> Any:
        try:
            with path.open("rb") as file:
                data = file.read(_LARGEST + 1)
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None
        if len(data) > _LARGEST:
            raise self.error("is over 1 MiB, so it is not a file of settings")
        text = re.sub(r"\r\n?|\n", _LINE_BREAK, files.decode(data).rstrip("\x1a\0"))
        text = re.sub(r"\\(.)", _escape, text)
        if not text.strip():
            raise self.error("is empty")
        try:
            content, problem, at = json5.parse(
                text, strict=False, object_pairs_hook=self._without_repeats
            )
        except RecursionError:
            raise self.error("is not JSON: it is nested too deeply") from None
        if problem:  # which is not passed on, since it quotes the text
            line = text.count("\n", 0, at) + 1
            raise self.error(f"is not JSON: it cannot be read at line {line}")
        if self._repeated:
            message = (
                f"{self.title} gives {', '.join(self._repeated)} twice. The first counts, as in R."
            )
            warnings.warn(message, HpcMemWarning, stacklevel=5)
        return content

    def _without_repeats(self, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for name, value in pairs:
            if content.setdefault(name, value) is not value and content[name] != value:
                self._repeated[name] = None
        return content

    def error(self, problem: str) -> BadOption:
        return BadOption(f"{self.title} {problem}.")

    def has(self, path: str) -> bool:
        return any(f"{known}.".startswith(f"{path.lower()}.") for known in self._fields)

    def _take(self, path: str) -> list[Any]:
        self._unread.pop(path.lower(), None)
        _, value = self._fields.get(path.lower(), (path, []))
        return list(_flat(value))

    def put_back(self, path: str) -> None:
        """Count a field as unread after all."""
        if path.lower() in self._fields:
            self._unread[path.lower()] = None

    def texts(self, path: str) -> list[str]:
        values = self._take(path)
        if not all(isinstance(value, str) for value in values):
            raise self.error(f"must give {path} as text, in quotes")
        # The parser leaves an escaped character beyond U+FFFF in two halves.
        whole = (v.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for v in values)
        return [text for value in whole if (text := value.replace(_LINE_BREAK, "").strip())]

    def text(self, path: str) -> str | None:
        values = self.texts(path)  # R writes a single value as a list of one
        if len(values) > 1:
            raise self.error(f"must give one value for {path}, not a list")
        return values[0] if values else None

    def required(self, path: str) -> str:
        if value := self.text(path):
            return value
        raise self.error(f"has no {path}")

    def count(self, path: str, default: int) -> int:
        values = self._take(path)
        if not values:
            return default
        if len(values) == 1 and (match := re.fullmatch(r"\s*(\d{1,9})(\.0)?\s*", str(values[0]))):
            return int(match[1])
        raise self.error(f"must give {path} as a whole number, 0 or more")

    def warn_of_unread(self, reasons: Mapping[str, str]) -> None:
        """Name the fields that nothing asked for, with the reason where one is known."""
        lines: dict[str, None] = {}
        for key in self._unread:
            known = [name for name in reasons if f"{key}.".startswith(f"{name.lower()}.")]
            path = known[0] if known else self._fields[key][0]
            lines[f"  {path}: {reasons.get(path, 'not a known field')}"] = None
        if lines:
            message = "\n".join([f"{self.title} has fields with no meaning here:", *lines])
            warnings.warn(message, HpcMemWarning, stacklevel=4)


def _escape(match: re.Match[str]) -> str:
    """JSON5 would drop the backslash of ``\\.`` or ``\\$``, and so change a command."""
    if match[1] == _LINE_BREAK[0]:
        return match[1]
    return match[0] if match[1] in "\"'\\/bfnrtu" else f"\\{match[0]}"


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _flat(each)
    elif value is not None:
        yield value


def _leaves(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        path = prefix + str(name).strip()
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{path}.")
        elif value not in (None, "", [], [""], [None]):
            yield path, value
