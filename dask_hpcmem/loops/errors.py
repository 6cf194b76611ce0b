"""The ways in which a loop can fail."""

from __future__ import annotations

from typing import Any

from dask_hpcmem.errors import BadOption, HpcMemError


class LoopError(HpcMemError):
    """A loop has no answer to give. If an item raised, its exception is the ``__cause__``.

    Attributes
    ----------
    job : LoopJob
        The job, with all that did finish.
    index : int or None
        The position of the item at fault, counted from 0; of a lost chunk, its first item.
    """

    def __init__(self, message: str, job: Any = None, index: int | None = None) -> None:
        super().__init__(message)
        self.job = job
        self.index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), None, self.index)  # a job holds threads and connections


class LoopTimeout(LoopError, TimeoutError):
    """The caller's patience ran out before the loop ended."""


class LoopInputError(BadOption):
    """A loop cannot run on these inputs. Nothing was submitted."""


class NeedsStore(HpcMemError):
    """A Dask client was asked for something that only a detached back end can do."""


class StoreError(HpcMemError):
    """A job's files cannot be written, read or trusted."""


class JobNotFound(StoreError, LookupError):
    """There is no such job, or it has been deleted."""


class ChunkLost(HpcMemError):
    """In place of an item's result: its chunk was killed or lost on every try."""


class RemoteError(HpcMemError):
    """In place of an item's exception, where that could not travel or be rebuilt."""
