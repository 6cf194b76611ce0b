"""Takes the text of the user's own modules along, and has another process import that text.

A module keeps its ``__file__`` where the other machine sees that folder, so data files and compiled
extensions beside it are still found.
"""

from __future__ import annotations

import importlib.util
import itertools
import linecache
import os
import re
import site
import sys
import sysconfig
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import psutil

_NEVER_SENT = {"__main__", "__mp_main__", "dask_hpcmem"}
_MOST_ENTRIES = 5_000  # to look at in a folder with no __init__.py, which may well hold data

_IN_SOURCE = re.compile(r"""\b(?:import|from) +([\w., ]+)|["']([\w.]+)["'{:]""")
# A pickle holds each name of a module, and each name that a function uses, as a short string.
_IN_PICKLE = re.compile(rb"\x8c.([A-Za-z_][\w.]*)", re.DOTALL)

#: Is entered around the import of one of these modules, but not of those that it imports in turn.
around_import: ContextVar[Callable[[], AbstractContextManager[None]]]
around_import = ContextVar("around_import", default=nullcontext)


@dataclass(frozen=True)
class UserModules:
    """The user's own modules at one moment, in values that JSON holds.

    Attributes
    ----------
    sources
        Each module's file and text, by its name.
    folders
        The entries of ``sys.path`` that another start of this Python would lack.
    """

    sources: Mapping[str, Sequence[str]] = field(default_factory=dict)
    folders: Sequence[str] = ()

    @classmethod
    def named_by(cls, words: Iterable[str]) -> UserModules:
        """The modules and packages that ``words`` name, and those that these name in turn."""
        folders = search_path()
        tops = {name.partition(".")[0] for name in [*sys.modules, *_entries(folders)]}
        sources = _read(words, tops, importlib.util.find_spec)
        # A loop inside a loop passes on what it was given.
        return cls({**sources, **_finder.sources}, folders)

    def as_they_are_now(self) -> UserModules:
        """The same modules, read again from where they were, with any that they now import."""
        roots = [
            str(Path(file).parents[name.count(".") + file.endswith("__init__.py")])
            for name, (file, _) in self.sources.items()
        ]
        folders = list(dict.fromkeys([*roots, *self.folders]))
        tops = {name.partition(".")[0] for name in _entries(folders)}
        importlib.invalidate_caches()
        words = {word for name in self.sources for word in name.split(".")}
        now = _read(words, tops, lambda name: PathFinder.find_spec(name, folders))
        return UserModules({**self.sources, **now}, self.folders)

    def install(self) -> None:
        """From now on, import these modules from their text."""
        with _finder.lock:
            sys.path += [each for each in self.folders if each not in sys.path]
            _finder.serve(self.sources)

    def loaded(self) -> list[ModuleType]:
        """Those that this process has imported."""
        return [sys.modules[name] for name in self.sources if name in sys.modules]


def words_in(pickled: bytes) -> set[str]:
    """Whatever in a pickle could be the name of a module."""
    return set(b".".join(set(_IN_PICKLE.findall(pickled))).decode().split("."))


def imported_words() -> set[str]:
    """What names the modules that this process has imported, installed ones among them."""
    words = set()
    for top, *rest in (name.split(".") for name in list(sys.modules)):
        has_file = getattr(sys.modules.get(top), "__dict__", {}).get("__file__")
        words.update([top] if has_file else [top, *rest])  # a plain folder is not read whole
    return words


def search_path() -> tuple[str, ...]:
    """The entries of ``sys.path`` that another start of this Python would lack."""
    paths = dict.fromkeys(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    usual = _installation()
    return tuple(p for p in paths if os.path.exists(p) and not (p + os.sep).startswith(usual))


def _read(
    words: Iterable[str], tops: set[str], find: Callable[[str], ModuleSpec | None]
) -> dict[str, tuple[str, str]]:
    """A package is read whole. A folder with no ``__init__.py`` counts once a word names it."""
    sources: dict[str, tuple[str, str]] = {}
    named: set[str] = set()
    unnamed: dict[str, list[tuple[str, str]]] = defaultdict(list)
    pending = list(words)

    def take(name: str, path: str) -> None:
        if path.endswith(".py"):
            # What cannot be read cannot be imported either, and that error is the clearer one.
            with suppress(OSError, SyntaxError, UnicodeError):
                sources[name] = path, importlib.util.decode_source(Path(path).read_bytes())
                pending.extend(_words_in_source(sources[name][1]))
            return
        is_package = _is_package(path)
        for entry in _entries([path], None if is_package else _MOST_ENTRIES):
            inner, stem = os.path.join(path, entry), entry.removesuffix(".py")
            if not stem.isidentifier():
                continue
            dotted = name if stem == "__init__" else f"{name}.{stem}"
            if stem in named or (is_package and (stem != entry or _is_package(inner))):
                take(dotted, inner)
            else:
                unnamed[stem].append((dotted, inner))

    while pending:
        if (word := pending.pop()) not in named:
            named.add(word)
            places = _own_places(word, find) if word in tops else ()
            for name, path in [*((word, place) for place in places), *unnamed.pop(word, ())]:
                take(name, path)
    return sources


@lru_cache(maxsize=_MOST_ENTRIES)  # a notebook's modules are read again before every cell
def _words_in_source(text: str) -> frozenset[str]:
    said = " ".join(map("".join, _IN_SOURCE.findall(text)))
    return frozenset(re.findall(r"\w+", said))


def _own_places(name: str, find: Callable[[str], ModuleSpec | None]) -> list[str]:
    """A top-level module's file, or a package's folders, unless it is installed."""
    if name and name not in _NEVER_SENT:
        with suppress(ImportError, ValueError):
            if spec := find(name):
                places = spec.submodule_search_locations or [spec.origin or ""]
                return [p for p in places if os.path.isabs(p) and not _is_installed(p)]
    return []


def _entries(folders: Iterable[str], most: int | None = None) -> Iterator[str]:
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            yield from [entry.name for entry in itertools.islice(entries, most)]


def _is_package(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "__init__.py"))


def _is_installed(path: str) -> bool:
    # A site's environment modules put their libraries on PYTHONPATH.
    in_library = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return in_library or (path + os.sep).startswith(_installation())


@cache
def _installation() -> tuple[str, ...]:
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib")]
    folders = [*libraries, *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.abspath(folder) + os.sep for folder in folders)


class _Finder:
    """Comes first in ``sys.meta_path``, with the latest text of each module that it was given."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.sources: dict[str, Sequence[str]] = {}
        self._copies: tempfile.TemporaryDirectory[str] | None = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        file, text = self.sources[name]
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file, text))

    def serve(self, sources: Mapping[str, Sequence[str]]) -> None:
        if any(self._is_outdated(name, *source) for name, source in sources.items()):
            for name in sources:  # all, since each may hold what it imported from the others
                sys.modules.pop(name, None)
        tops = {name: name.partition(".")[0] for name in sources}
        seen = {tops[name] for name, (file, _) in sources.items() if os.path.exists(file)}
        # Such as a package that the user works on here, and has installed there as a wheel.
        installed = {top for top in set(tops.values()) - seen if self._has_installed(top)}
        for name, (file, text) in sources.items():
            if tops[name] not in installed:
                place = file if tops[name] in seen else self._copy(name, file, text)
                self.sources[name] = place, text
        if sources and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        importlib.invalidate_caches()

    def _is_outdated(self, name: str, file: str, text: str) -> bool:
        """Whether a worker that outlasts an edit may hold an older version."""
        if name not in sys.modules:
            return False
        if name in self.sources:
            return self.sources[name][1] != text
        with suppress(OSError):
            return os.path.getmtime(file) > psutil.Process().create_time()
        return False

    def _has_installed(self, name: str) -> bool:
        spec = PathFinder.find_spec(name)
        return bool(spec and spec.origin and _is_installed(spec.origin))

    def _copy(self, name: str, file: str, text: str) -> str:
        """Write a module out, so that child processes and ``pkgutil`` find it too."""
        if self._copies is None:
            self._copies = tempfile.TemporaryDirectory(prefix="hpcmem-modules-")
            sys.path.append(self._copies.name)
        ending = "/__init__.py" if file.endswith("__init__.py") else ".py"
        copy = Path(self._copies.name, name.replace(".", "/") + ending)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, "utf-8")
        return str(copy)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, text: str) -> None:
        super().__init__(name, file)
        self._text = text

    def get_source(self, fullname: str) -> str:
        return self._text

    def get_code(self, fullname: str) -> CodeType:
        # With no time stamp, tracebacks go on quoting this text whatever becomes of the file.
        lines = [f"{line}\n" for line in self._text.split("\n")]
        linecache.cache[self.path] = (len(self._text), None, lines, self.path)
        return compile(self._text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        with around_import.get()():
            outer = around_import.set(nullcontext)
            try:
                super().exec_module(module)
            finally:
                around_import.reset(outer)


_finder = _Finder()
