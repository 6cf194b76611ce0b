"""Gives a job's nodes a Python environment like ours, through its preparation task."""

from __future__ import annotations

import base64
import importlib.util
import io
import json
import os
import platform
import re
import shlex
import sys
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from dask_hpcmem import config
from dask_hpcmem.azure.api.credentials import AzureCredentials, Registry
from dask_hpcmem.azure.api.masking import HoldsSecrets, mask
from dask_hpcmem.azure.api.sdk import models
from dask_hpcmem.azure.api.storage import Container
from dask_hpcmem.azure.node import sealed
from dask_hpcmem.azure.pools.options import as_list, pool_user, registry_reference
from dask_hpcmem.azure.pools.resources import Resources
from dask_hpcmem.errors import BadOption

_PACKAGE = Path(__file__).parents[2]
_CLIENT_ONLY = ("cli", "data", "emulators", "hpc", "lsf", "slurm")
# A finished task's folder stays this long. Batch's own 7 days would let them fill the disk.
_RETENTION = timedelta(minutes=15)
_SECRET = re.compile(r"(?i)(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|SAS|CONNECTION_STRING)(_|$)")
_ARCHIVES = (".whl", ".tar.gz", ".zip")

# What nodes import, and what must agree between a client, its scheduler and its workers.
MATCHED = [
    "bokeh",
    "charset-normalizer",
    "click",
    "cloudpickle",
    "cryptography",
    "dask",
    "dask-expr",
    "distributed",
    "fsspec",
    "jinja2",
    "lazy-loader",
    "lz4",
    "markupsafe",
    "matplotlib",
    "msgpack",
    "numpy",
    "pandas",
    "psutil",
    "py-spy",
    "pyarrow",
    "pyyaml",
    "tblib",
    "tenacity",
    "toolz",
    "tornado",
    "tqdm",
]


class NodeEnvironment(HoldsSecrets):
    """What a job's tasks find on a node: Python, packages, variables and files.

    Parameters
    ----------
    packages
        pip requirements, git URLs, or wheels on this machine.
    container_image, registry
        The container that tasks run in. Its own Python and packages are used.
    variables
        Environment variables, for the installation and for the tasks.
    files
        Linked into each task's working directory: see `Resources`.
    """

    def __init__(
        self,
        packages: Iterable[str] | str | None = None,
        *,
        container_image: str | None = None,
        registry: Registry | None = None,
        variables: Mapping[str, object] | None = None,
        files: Any = None,
    ) -> None:
        if not isinstance(variables, Mapping | None):
            raise BadOption("env must be a dict, such as {'OMP_NUM_THREADS': 1}.")
        self._packages = [_requirement(package) for package in as_list(packages)]
        self._container_image = container_image
        self._registry = registry
        self._variables = {name: str(value) for name, value in (variables or {}).items()}
        self._files = Resources(files)
        for name in self._variables:
            if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
                raise BadOption(f"{name!r} cannot name an environment variable.")

    @property
    def in_container(self) -> bool:
        return bool(self._container_image)

    def secret_names(self, credentials: AzureCredentials) -> list[str]:
        """Of the variables that look like secrets, and the token for GitHub."""
        names = [name for name in self._variables if _SECRET.search(name)]
        return names + ["the GitHub token"] * bool(credentials.github_token)

    def task_fields(self, module: str, variables: Mapping[str, object] = {}) -> dict[str, Any]:
        """Arguments for an SDK task that runs ``python -m module``.

        Whoever can read the job can read ``variables``.
        """
        launcher = '"$AZ_BATCH_JOB_PREP_WORKING_DIR/python.sh"'
        settings = [models.EnvironmentSetting(name=k, value=str(v)) for k, v in variables.items()]
        return {
            "command_line": f"/bin/sh -c 'exec /bin/sh {launcher} -m {module}'",
            "environment_settings": settings or None,
            "container_settings": self.container_settings(),
            "user_identity": pool_user(),
            "constraints": models.BatchTaskConstraints(retention_time=_RETENTION),
        }

    def private_files(self, credentials: AzureCredentials) -> dict[str, str]:
        """What may hold secrets. Tasks find these in ``$HPCMEM_PRIVATE``."""
        wanted = [p if isinstance(p, str) else f"./wheels/{p.name}" for p in self._packages]
        theirs = {
            _project(p if isinstance(p, str) else p.name.split("-")[0]) for p in self._packages
        }
        plan = {
            "python": "{}.{}".format(*sys.version_info),
            "release": platform.python_version(),
            "matched": {name: pin for name, pin in _pins().items() if name not in theirs},
            "packages": wanted,
            "in_container": self.in_container,
            "downloads": self._files.downloads,
        }
        variables = {**_git_variables(credentials), **self._variables}
        exports = (f"export {name}={shlex.quote(text)}\n" for name, text in variables.items())
        return {"plan.json": json.dumps(plan), "variables.sh": "".join(exports)}

    def upload(
        self, container: Container, lifetime: timedelta, private: Mapping[str, str] | None
    ) -> models.BatchJobPreparationTask:
        """Store what nodes need, and return the task that installs it.

        With no ``private`` files, each node asks for them: see `dask_hpcmem.azure.node.sealed`.
        """
        texts = {name: script(name) for name in ("prepare.sh", "prepare.py", "python.sh")}
        if private is None:
            texts |= {"sealed.py": script("sealed.py"), sealed.LINK: container.url("r", lifetime)}
        # Batch names the preparation task's folder to every task of the job but that one.
        folder = sealed.FOLDER if private is None else '"${AZ_BATCH_JOB_PREP_WORKING_DIR:-$PWD}"'
        texts |= {"private.sh": f"export HPCMEM_PRIVATE={folder}\n", **(private or {})}
        own = {name: text.encode() for name, text in texts.items()} | _pip()
        own["dask_hpcmem.zip"] = _zip(_PACKAGE, *_CLIENT_ONLY)
        theirs = {f"wheels/{p.name}": p for p in self._packages if isinstance(p, Path)}
        theirs |= self._files.uploads
        container.put_all({**{f"node/{name}": data for name, data in own.items()}, **theirs})

        folders = sorted({name.partition("/")[0] for name in theirs})
        resources = [container.resource_file(f"node/{name}", lifetime, name) for name in own]
        resources += [container.resource_folder(f"{folder}/", lifetime) for folder in folders]
        return models.BatchJobPreparationTask(
            id="prepare",
            command_line="/bin/sh prepare.sh",
            resource_files=resources + self._files.listed,
            container_settings=self.container_settings(),
            user_identity=pool_user(),
            constraints=preparation_limits(lifetime),
            wait_for_success=True,
            rerun_on_node_reboot_after_success=True,
        )

    def release_task(self) -> models.BatchJobReleaseTask:
        """Removes the job's Python, files and secrets from a node that outlives the job."""
        folders = f'{sealed.FOLDER} "$AZ_BATCH_JOB_PREP_WORKING_DIR"'
        return models.BatchJobReleaseTask(
            command_line=f"/bin/sh -c 'rm -rf {folders}'",
            retention_time=_RETENTION,
            container_settings=self.container_settings(),
            user_identity=pool_user(),
        )

    def container_settings(self) -> models.BatchTaskContainerSettings | None:
        if not self._container_image:
            return None
        return models.BatchTaskContainerSettings(
            image_name=self._container_image,
            container_run_options="--rm --network=host --volume=/var/tmp:/var/tmp --entrypoint=",
            registry=registry_reference(self._registry),
        )


def preparation_limits(lifetime: timedelta, margin: float = 0) -> models.BatchTaskConstraints:
    """The preparation task's folder holds the job's Python, so it must last as long as the job."""
    return models.BatchTaskConstraints(
        max_wall_clock_time=timedelta(seconds=config.seconds("azure.start-timeout") + margin),
        max_task_retry_count=0,
        retention_time=lifetime,
    )


def script(name: str) -> str:
    """As text, so that a checkout with Windows line ends still gives a script that runs."""
    return (_PACKAGE / "azure" / "node" / name).read_text("utf-8")


def _requirement(package: object) -> str | Path:
    text = os.fspath(package).strip() if isinstance(package, str | os.PathLike) else ""
    if not text or text.startswith("-") or "\n" in text:
        raise BadOption(
            f"{mask(repr(package))} is not a package: give a pip requirement such as "
            "'scipy>=1.13', a git URL or a wheel."
        )
    if "://" in text:
        is_repository = re.fullmatch(r"https://(\S+\.git(@\S+)?|github\.com/[^/\s]+/[^/\s]+)", text)
        return f"git+{text}" if is_repository else text
    if text.endswith(_ARCHIVES) or text.startswith((".", "/", "~")):
        if not (path := Path(text).expanduser()).is_file() or not text.endswith(_ARCHIVES):
            raise BadOption(f"The package {text} is no wheel or source archive on this machine.")
        return path.absolute()
    try:
        Requirement(re.split(r"\s+(?:#|--)", text)[0])  # less a comment, or pip's own options
    except InvalidRequirement as error:
        raise BadOption(f"{mask(text)!r} is not a package: {str(error).splitlines()[0]}.") from None
    return text


def _project(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement, maxsplit=1)[0])


def _pins() -> dict[str, str]:
    pins = {"py-spy": "py-spy"}  # which only a client on Linux has
    for name in MATCHED:
        with suppress(metadata.PackageNotFoundError):
            pins[name] = f"{name}=={metadata.version(name).partition('+')[0]}"
    return pins


def _git_variables(credentials: AzureCredentials) -> dict[str, str]:
    if not credentials.github_token:
        return {}
    login = base64.b64encode(f"x-access-token:{credentials.github_token.reveal()}".encode())
    return {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": "http.https://github.com/.extraheader",
        "GIT_CONFIG_VALUE_0": f"Authorization: Basic {login.decode()}",
    }


def _pip() -> dict[str, bytes]:
    """A pip that runs from its archive, because Azure's images come with none.

    If we have none either, a node fetches it from the package index.
    """
    for module in ("ensurepip", "pip"):
        if (spec := importlib.util.find_spec(module)) and spec.origin:
            folder = Path(spec.origin).parent
            if module == "pip":
                return {"pip.zip": _zip(folder)}
            for wheel in folder.glob("*/pip-*.whl"):
                return {"pip.zip": wheel.read_bytes()}
    return {}


@cache
def _zip(package: Path, *leave_out: str) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in filter(Path.is_file, sorted(package.rglob("*"))):
            parts = file.relative_to(package).parts
            if parts[0] not in leave_out and "__pycache__" not in parts:
                archive.write(file, "/".join([package.name, *parts]))
    return buffer.getvalue()
