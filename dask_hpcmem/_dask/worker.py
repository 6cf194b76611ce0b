"""Every undocumented part of Dask's worker that the hooks touch."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import dask.config
from dask.typing import Key
from distributed import Nanny, Worker

from dask_hpcmem.probe.frames import TRANSFER_IN, TRANSFER_OUT

Undo = Callable[[], object]
EdgeHook = Callable[[Key], None]
TransferHook = Callable[[str, Collection[Key], int], AbstractContextManager[None]]


class _ActiveThreads(dict[int, Key]):
    """Dask adds and removes a task here, in the task's own thread, just around the call."""

    hooks: tuple[EdgeHook, EdgeHook] | None = None

    def __init__(self, replaced: dict[int, Key]) -> None:
        self._replaced = replaced

    def __missing__(self, thread: int) -> Key:
        # A task that began before we came, asking for its own key.
        return self._replaced[thread]

    def __setitem__(self, thread: int, key: Key) -> None:
        if hooks := self.hooks:  # first, or Dask's profiler would take the hook for the task
            hooks[0](key)
        dict.__setitem__(self, thread, key)

    def __delitem__(self, thread: int) -> None:
        key = self.pop(thread)
        if hooks := self.hooks:
            hooks[1](key)


def hook_task_threads(worker: Worker, on_start: EdgeHook, on_stop: EdgeHook) -> Undo:
    """Call the hooks, which must not raise, around each task that runs in a thread."""
    if not isinstance(worker.active_threads, _ActiveThreads):
        worker.active_threads = _ActiveThreads(worker.active_threads)
    threads = worker.active_threads
    threads.hooks = on_start, on_stop
    # The dictionary stays, since running tasks hold it.
    return lambda: setattr(threads, "hooks", None)


def running_keys(worker: Worker) -> list[Key]:
    """The tasks that are running now."""
    return [task.key for task in worker.state.all_running_tasks]


def task_counts(worker: Worker) -> tuple[int, int]:
    """How many tasks are running, and how many have ended."""
    return worker.state.executing_count, worker.state.executed_count


def hook_transfers(worker: Worker, transfer: TransferHook) -> Undo:
    """Enter ``transfer(direction, keys, estimated bytes)`` around each transfer of results."""
    gather_dep, get_data = worker.gather_dep, worker.handlers["get_data"]

    async def receive(peer: str, keys: Collection[Key], total_nbytes: int, **kwargs: Any) -> Any:
        with transfer(TRANSFER_IN, keys, total_nbytes):
            return await gather_dep(peer, keys, total_nbytes=total_nbytes, **kwargs)

    async def send(comm: Any, keys: Collection[Key], **kwargs: Any) -> Any:
        with transfer(TRANSFER_OUT, keys, sum(estimated_size(worker, key) for key in keys)):
            return await get_data(comm, keys=keys, **kwargs)

    def undo() -> None:
        vars(worker).pop("gather_dep", None)
        worker.handlers["get_data"] = get_data

    _expect(gather_dep, "worker", "to_gather", "total_nbytes", "stimulus_id")
    _expect(get_data, "comm", "keys", "who", "serializers")
    vars(worker)["gather_dep"] = receive
    worker.handlers["get_data"] = send
    return undo


def _expect(method: Callable[..., Any], *parameters: str) -> None:
    """Refuse to wrap a method that has changed: a wrong call would fail the transfer."""
    if tuple(inspect.signature(method).parameters)[: len(parameters)] != parameters:
        raise TypeError(f"{method.__name__} no longer takes {', '.join(parameters)}")


def estimated_size(worker: Worker, key: Key) -> int:
    """What Dask takes a result's size to be; 0 for one that it does not know."""
    return getattr(worker.state.tasks.get(key), "nbytes", None) or 0


def error_name(worker: Worker, key: Key) -> str:
    """The type of what a task raised, while the task is in the state ``"error"``."""
    name, bracket, _ = worker.state.tasks[key].exception_text.partition("(")
    return name if bracket and name.isidentifier() else "Exception"


def error_message(worker: Worker, key: Key) -> str:
    """Its message. Dask keeps the exception pickled, so this may run the user's code."""
    kept: Any = worker.state.tasks[key].exception
    return str(pickle.loads(kept.data) if isinstance(kept.data, bytes) else kept.data)


def result_in_memory(worker: Worker, key: Key, default: object = None) -> object:
    """A result, or ``default`` where reading it would bring it back from disk."""
    memory = worker.data if type(worker.data) is dict else getattr(worker.data, "fast", {})
    return memory.get(key, default)


def estimates(worker: Worker) -> tuple[int, int]:
    """Dask's own figures for the results that it holds in memory, and has spilled, in bytes."""
    spilled, _ = getattr(worker.data, "spilled_total", (0, 0))
    return max(0, worker.state.nbytes - spilled), spilled


def thresholds(worker: Worker) -> dict[str, float]:
    """The shares of the memory limit at which Dask steps in, where they are on."""
    manager = worker.memory_manager
    shares = {
        "spill": manager.memory_spill_fraction,
        "pause": manager.memory_pause_fraction,
        "terminate": worker.nanny and dask.config.get("distributed.worker.memory.terminate"),
    }
    return {name: float(share) for name, share in shares.items() if share}


def memory_limit(server: Worker | Nanny) -> int | None:
    return server.memory_manager.memory_limit


def clock_skew(worker: Worker) -> float:
    """The seconds to add to the worker's clock to get the scheduler's."""
    return worker.scheduler_delay


def add_handler(worker: Worker, op: str, handler: Callable[..., Any], *, stream: bool) -> None:
    """Let the scheduler call ``handler``: with no answer, over the ``stream``, or else with one."""
    (worker.stream_handlers if stream else worker.handlers)[op] = handler


def heartbeat_period(worker: Worker) -> float:
    """In seconds. The scheduler lengthens it as the cluster grows."""
    return float(worker.periodic_callbacks["heartbeat"].callback_time) / 1000
