"""What a worker's tasks call and hold, from Dask's undocumented task specifications."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from dask._task_spec import Alias, DataNode, NestedContainer, Task, TaskRef
from dask.typing import Key
from distributed import Worker

from dask_hpcmem._dask.worker import result_in_memory
from dask_hpcmem.units import MIB

_MOST_PARTS, _MOST_PARTS_OF_ONE = 400, 40
_MOST_RESULTS = 500
_PLAIN = int, str, float


class TaskCall:
    """A task that is about to run.

    Attributes
    ----------
    kind
        Is the same for the tasks that call the same functions.
    prefix
        As ``key_split`` gives it.
    input_size
        Of the results that it takes.
    runs_in_thread
        False for a coroutine, and for a task in an executor that is no thread pool.
    """

    def __init__(self, worker: Worker, key: Key) -> None:
        task = worker.state.tasks[key]
        spec: Any = task.run_spec
        self._worker, self._task, self._spec = worker, task, spec
        function = getattr(spec, "func", None)
        self.prefix: str = task.prefix
        group = key[0] if type(key) is tuple else self.prefix
        # A script's function is unpickled anew for each task, with equal code.
        self.kind = group, function.__code__ if type(function) is FunctionType else id(function)
        self.input_size = 0
        for each in task.dependencies:
            self.input_size += each.nbytes or 0
        executor = task.annotations and task.annotations.get("executor")
        self.runs_in_thread = not getattr(spec, "is_coro", False) and (
            not executor or "ThreadPoolExecutor" in str(type(worker.executors.get(executor)))
        )

    def is_direct(self) -> bool:
        """False where the call is Dask's own, and so its `arguments` mean nothing to a user."""
        return type(self._spec) is Task and not _is_defined_by_dask(self._spec.func)

    def inputs(self) -> Iterator[object]:
        """The results that it takes. One that is on disk is a `Spilled`."""
        return (self._result(each.key) for each in self._task.dependencies)

    def arguments(self) -> tuple[list[Any], dict[str, Any]] | None:
        """By position and by name; None where other calls are fused in."""
        spec, positional, named = self._spec, [], {}
        for each in spec.args:
            if type(each) is Task:
                return None
            positional.append(each if type(each) in _PLAIN else self._value(each))
        for name, each in spec.kwargs.items():
            if name[:1] != "_":
                named[name] = self._value(each)
        return positional, named

    def parts(self) -> Iterator[object]:
        """Some of the functions and values in it, outermost first."""
        found = [self._spec]
        for part in islice(found, _MOST_PARTS):  # grows as we go
            yield part
            found += islice(_parts_of(part), _MOST_PARTS_OF_ONE)

    def _result(self, key: Key) -> object:
        return result_in_memory(self._worker, key, Spilled())

    def _value(self, argument: Any) -> object:
        kind = type(argument)
        if kind is TaskRef or kind is Alias:
            return self._result(getattr(argument, "target", argument.key))
        if issubclass(kind, NestedContainer) and len(argument.args) <= _MOST_PARTS_OF_ONE:
            values = list(map(self._value, argument.args))
            is_mapping = argument.klass is dict
            return dict(zip(values[::2], values[1::2], strict=True)) if is_mapping else values
        return argument.value if kind is DataNode else argument


class Spilled:
    """Stands for an input that is on disk."""


def _is_defined_by_dask(function: object) -> bool:
    module = function.__module__ if type(function) is FunctionType else type(function).__module__
    return type(module) is str and module.startswith(("dask.", "distributed."))


def _parts_of(part: Any) -> Any:
    """Types are compared directly, since ``isinstance`` may run a user's ``__class__``."""
    kind = type(part)
    if kind is list or kind is tuple:
        return part
    if kind is dict:
        return part.values()
    if issubclass(kind, Task):
        return [part.func, *part.args[:_MOST_PARTS_OF_ONE], part.kwargs]
    if kind is DataNode:
        return [part.value]
    if issubclass(kind, partial):
        return [part.func, part.args, part.keywords]
    if kind is MethodType:
        return [part.__func__]
    if kind is not FunctionType and kind.__module__.startswith(("dask.", "toolz.")):
        return getattr(part, "__dict__", {}).values()
    return ()


def held_size(workers: Iterable[Worker]) -> int:
    """Of all their results, in memory or not."""
    size = 0
    for worker in workers:
        size += worker.state.nbytes
    return size


def results_by_prefix(worker: Worker) -> dict[str, int]:
    """Dask's estimates for the results in memory; of very many, for an even sample.

    A running task keeps its inputs in memory, even those that Dask has spilled.
    """
    if worker.state.nbytes < MIB:
        return {}
    memory = getattr(worker.data, "fast", worker.data)
    step = len(memory) // _MOST_RESULTS + 1
    sizes: dict[str, int] = {}
    for task in filter(None, map(worker.state.tasks.get, list(islice(memory, 0, None, step)))):
        sizes[task.prefix] = sizes.get(task.prefix, 0) + (task.nbytes or 0) * step
    for task in {each for running in worker.state.executing for each in running.dependencies}:
        if task.key not in memory:
            sizes[task.prefix] = sizes.get(task.prefix, 0) + (task.nbytes or 0)
    return sizes


def shuffle_size(worker: Worker) -> int:
    """What the buffers of peer-to-peer shuffles and rechunks hold in memory."""
    plugin: Any = worker.plugins.get("shuffle")
    size = 0
    for run in plugin.shuffle_runs._active_runs.values() if plugin else ():
        store = run._disk_buffer
        size += run._comm_buffer.bytes_memory + store.bytes_memory
        if not hasattr(store, "directory"):
            size += max(store.bytes_written - store.bytes_read, 0)
    return size


def spilled_size_on_disk(worker: Worker) -> int:
    _, size = getattr(worker.data, "spilled_total", (0, 0))
    return int(size)
