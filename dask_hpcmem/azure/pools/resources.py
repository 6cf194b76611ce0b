"""A user's ``resource_files``, kept out of the job's request, whose size is limited."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from dask_hpcmem.azure.api.masking import mask
from dask_hpcmem.azure.api.sdk import models
from dask_hpcmem.azure.pools.options import as_list
from dask_hpcmem.errors import BadOption

#: In the container, and in the preparation task's working directory.
FOLDER = "files"
# Batch has refused lists of over 32,768 characters, and our own links need some of those.
_MOST_CHARACTERS = 24_000


class Resources:
    """Files and folders of this machine, URLs, or the SDK's ``ResourceFile``s.

    They come in a list, or in a dict whose keys are their paths in a task's working directory.

    Attributes
    ----------
    uploads, downloads
        By path under the preparation task: files to store, and URLs that the node fetches.
    listed
        What only Batch can fetch.
    """

    def __init__(self, files: Any) -> None:
        self.uploads: dict[str, Path] = {}
        self.downloads: dict[str, str] = {}
        self.listed: list[models.ResourceFile] = []
        for path, source in _by_path(files).items():
            if isinstance(source, Path):
                self.uploads[path] = source
            elif isinstance(source, str):
                self.downloads[path] = source
            elif source.http_url and source.keys() <= {"httpUrl", "filePath"}:
                self.downloads[path] = source.http_url
            else:
                self.listed.append(models.ResourceFile({**source.as_dict(), "filePath": path}))
        if len(json.dumps([file.as_dict() for file in self.listed])) > _MOST_CHARACTERS:
            raise BadOption(
                f"{len(self.listed)} ResourceFile objects are more than a Batch job can list. Give "
                "plain URLs or paths, or one ResourceFile with a storage_container_url."
            )


def _by_path(files: Any) -> dict[str, Path | str | models.ResourceFile]:
    named = isinstance(files, Mapping) and not isinstance(files, models.ResourceFile)
    pairs = files.items() if named else [(None, source) for source in as_list(files)]
    sources: dict[str, Path | str | models.ResourceFile] = {}
    for wanted, given in pairs:
        for name, source in _expand(wanted, given):
            path = PurePosixPath(name)
            is_folder = isinstance(source, models.ResourceFile) and not source.http_url
            if path.is_absolute() or ".." in path.parts or not (path.parts or is_folder):
                raise BadOption(f"A resource file needs a relative path on the node, not {name!r}.")
            if str(FOLDER / path) in sources:
                raise BadOption(f"Two resource files are called {path}: name them in a dict.")
            sources[str(FOLDER / path)] = source
    return sources


def _expand(name: str | None, source: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(source, models.ResourceFile):
        yield name or source.file_path or "", source
    elif isinstance(source, str) and source.startswith(("https://", "http://")):
        yield name or unquote(urlsplit(source).path.rpartition("/")[2]), source
    elif not isinstance(source, str | os.PathLike):
        raise BadOption(f"A resource file is a path or a URL, not a {type(source).__name__}.")
    elif (path := Path(os.path.abspath(Path(source).expanduser()))).is_dir():
        for file in filter(Path.is_file, sorted(path.rglob("*"))):
            yield f"{name or path.name}/{file.relative_to(path).as_posix()}", file
    elif path.is_file():
        yield name or path.name, path
    else:
        raise BadOption(f"The resource file {mask(source)} does not exist.")
