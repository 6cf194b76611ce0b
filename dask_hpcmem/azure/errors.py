"""The ways in which Azure, or what we were told about it, can be wrong."""

from __future__ import annotations

from dask_hpcmem.batch import BatchError, Unavailable
from dask_hpcmem.errors import HpcMemError


class AzureNotInstalled(HpcMemError, ImportError):
    """Azure's packages are missing."""


class CredentialsError(HpcMemError):
    """Credentials are missing, malformed or about to be given away."""


class AzureError(BatchError):
    """Azure refused a request. ``code`` is its own word for why, such as ``PoolNotFound``."""

    def __init__(self, message: str, code: str = "", status: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class AzureUnavailable(AzureError, Unavailable):
    """Azure was busy, down or out of reach for as long as we kept trying."""


class NodesFailed(BatchError):
    """Azure gave us no node that works."""


class SchedulerLost(BatchError):
    """A cluster's scheduler or its Batch job has ended, and the cluster with it."""


class SchedulerUnreachable(BatchError):
    """The scheduler runs, but its port does not answer."""
