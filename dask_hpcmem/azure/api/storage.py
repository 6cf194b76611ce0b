"""Blob containers, and the signed links through which nodes reach them."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, timezone
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from dask_hpcmem.azure.api import calls, management
from dask_hpcmem.azure.api.credentials import AzureCredentials, is_resource_id
from dask_hpcmem.azure.api.masking import HoldsSecrets, Secret
from dask_hpcmem.azure.api.sdk import blob, models
from dask_hpcmem.azure.api.tags import Tags
from dask_hpcmem.azure.errors import AzureError, CredentialsError
from dask_hpcmem.errors import BadOption

T = TypeVar("T")

SYSTEM = "Azure Storage"
_CLOCK_SKEW = timedelta(minutes=15)
_MARGIN = timedelta(hours=1)  # for the last uploads of a job that is ended at its limit
_LONGEST_DELEGATION = timedelta(days=7)
_CONTAINER_NAME = re.compile(r"(?=.{3,63}\Z)[a-z0-9]+(-[a-z0-9]+)*")


class Storage(HoldsSecrets):
    """A storage account. Its methods, and those of its containers, block."""

    def __init__(self, credentials: AzureCredentials) -> None:
        source, options = credentials.storage.reveal(), calls.client_options()
        if is_resource_id(source):
            source = management.storage_connection_string(credentials)
        try:
            if "accountkey=" in source.lower():
                self.blobs = blob.BlobServiceClient.from_connection_string(source, **options)
            else:
                self.blobs = blob.BlobServiceClient(source, credentials.credential, **options)
            key = getattr(self.blobs.credential, "account_key", None)
            base64.b64decode(key or "", validate=True)
        except ValueError:
            raise CredentialsError(
                "The storage account's connection string or URL is malformed. "
                "Copy it again, whole, from the account's Access keys."
            ) from None
        self._key = Secret(key) if key else None
        self._delegation: tuple[datetime, blob.UserDelegationKey] | None = None

    def close(self) -> None:
        self.blobs.close()

    def container(self, name: str) -> Container:
        """A handle on a container, which need not exist."""
        if not _CONTAINER_NAME.fullmatch(name):
            raise BadOption(
                f"{name!r} cannot name a container: use 3 to 63 lower-case letters, digits "
                "and single hyphens."
            )
        return Container(self, name)

    def containers(self, prefix: str | None = None) -> dict[str, dict[str, str]]:
        """The tags of each container."""
        found = calls.request(
            SYSTEM,
            "list containers",
            lambda: list(self.blobs.list_containers(prefix, include_metadata=True)),
        )
        return {container.name: dict(container.metadata or {}) for container in found}

    def signing(self, lifetime: timedelta) -> dict[str, Any]:
        """The SDK's arguments for a signature that outlasts ``lifetime``, if there can be one."""
        now = datetime.now(timezone.utc)
        start, expiry = now - _CLOCK_SKEW, now + lifetime + _MARGIN
        terms = {"account_name": self.blobs.account_name, "start": start, "expiry": expiry}
        if self._key:
            return {**terms, "account_key": self._key.reveal()}
        latest = start + _LONGEST_DELEGATION
        if expiry > latest:
            raise BadOption(
                f"Links to storage must outlast the job's limit of {lifetime}, but those signed "
                "through Microsoft Entra last under 7 days. Lower the limit, or give storage= a "
                "connection string with an account key."
            )
        if self._delegation is None or self._delegation[0] < expiry:
            key = calls.request(
                SYSTEM, "sign links", lambda: self.blobs.get_user_delegation_key(start, latest)
            )
            self._delegation = latest, key
        return {**terms, "user_delegation_key": self._delegation[1]}


class Container(HoldsSecrets):
    """A private container. A missing container or blob is an `AzureError` with status 404."""

    def __init__(self, storage: Storage, name: str) -> None:
        self.name = name
        self.client = storage.blobs.get_container_client(name)
        self._storage = storage

    def __repr__(self) -> str:
        return f"<Container {self.name}>"

    def request(self, action: str, send: Callable[[], T]) -> T:
        return calls.request(SYSTEM, f"{action} container {self.name}", send)

    def create(self, tags: Tags) -> None:
        """Make the container. One of that name with other tags is ``ContainerAlreadyExists``."""
        send = partial(self.client.create_container, metadata=dict(tags))
        try:
            calls.once_deleted(f"container {self.name}", lambda: self.request("create", send))
        except AzureError as error:
            if error.code != "ContainerAlreadyExists" or self.tags() != dict(tags):
                raise

    def tags(self) -> dict[str, str] | None:
        """The container's tags, or None if it does not exist."""
        with calls.ignoring(404):
            return dict(self.request("read", self.client.get_container_properties).metadata or {})
        return None

    def delete(self) -> None:
        with calls.ignoring(404, "ContainerBeingDeleted"):
            self.request("delete", self.client.delete_container)

    def put(self, name: str, content: bytes | Path) -> None:
        """Write a blob, from bytes or from a file. Readers see all of it or none."""

        def send() -> None:
            if isinstance(content, bytes):
                self.client.upload_blob(name, content, overwrite=True)
            else:
                with content.open("rb") as file:
                    self.client.upload_blob(name, file, overwrite=True)

        self.request(f"write {name} to", send)

    def put_all(self, contents: Mapping[str, bytes | Path]) -> None:
        calls.several_at_once(lambda name: self.put(name, contents[name]), contents)

    def get(self, name: str, size: int | None = None) -> bytes:
        """A blob, or its first ``size`` bytes."""
        start, download = 0 if size else None, self.client.download_blob
        return self.request(f"read {name} from", lambda: download(name, start, size).readall())

    def sizes(self, prefix: str | None = None) -> dict[str, int]:
        """The bytes in each blob whose name starts with ``prefix``."""
        blobs = self.request("list", lambda: list(self.client.list_blobs(prefix)))
        return {found.name: found.size for found in blobs}

    def remove(self, name: str) -> None:
        with calls.ignoring(404):
            self.request(f"delete {name} from", lambda: self.client.delete_blob(name))

    def url(self, permission: str, lifetime: timedelta) -> str:
        """A signed link to the container. ``permission`` is some of ``racwdl``, in that order."""
        terms = self._storage.signing(lifetime)
        token = blob.generate_container_sas(
            container_name=self.name, permission=permission, **terms
        )
        return f"{self.client.url}?{token}"

    def resource_folder(self, prefix: str, lifetime: timedelta) -> models.ResourceFile:
        """Has a task download the blobs that start with ``prefix``. The link can read any blob."""
        url = self.url("rl", lifetime)
        return models.ResourceFile(storage_container_url=url, blob_prefix=prefix, file_mode="0700")

    def resource_file(
        self, name: str, lifetime: timedelta, path: str | None = None, mode: str = "0600"
    ) -> models.ResourceFile:
        """Has a task download one blob to ``path``, through a link that can only read it."""
        terms = self._storage.signing(lifetime)
        token = blob.generate_blob_sas(
            container_name=self.name, blob_name=name, permission="r", **terms
        )
        url = f"{self.client.get_blob_client(name).url}?{token}"
        return models.ResourceFile(http_url=url, file_path=path or name, file_mode=mode)


def output_file(
    pattern: str, url: str, path: str, when: str = "taskcompletion"
) -> models.OutputFile:
    """Has Batch upload a task's files to ``path`` in the container at ``url``."""
    container = models.OutputFileBlobContainerDestination(container_url=url, path=path)
    return models.OutputFile(
        file_pattern=pattern,
        destination=models.OutputFileDestination(container=container),
        upload_options=models.OutputFileUploadConfiguration(upload_condition=when),
    )
