"""Says which of the user's functions a task calls, and on what. None of the user's code runs."""

from __future__ import annotations

from itertools import islice

from dask_hpcmem._dask.tasks import TaskCall
from dask_hpcmem.memnesia.worker.footprint import borrowed_share
from dask_hpcmem.probe.arguments import MOST_VALUES, Summary, listed, names_a_file
from dask_hpcmem.probe.messages import LONGEST_NAME
from dask_hpcmem.probe.stacks import users_function

_MOST_FUNCTIONS = 3
_MOST_KINDS = 1000
_CALLS_PER_COMPARISON = 7  # comparing two tables takes half a millisecond


class Calls:
    """Remembers of each kind of task what takes a search to find."""

    def __init__(self) -> None:
        self._functions: dict[object, tuple[str | None, str | None]] = {}
        self._borrowed: dict[object, tuple[int, float]] = {}  # calls, and their share

    def function(self, call: TaskCall) -> tuple[str | None, str | None]:
        """The names of the user's own functions in a task, and the file of the first."""
        if not (known := self._functions.get(call.kind)):
            if len(self._functions) >= _MOST_KINDS:
                self._functions.clear()
                self._borrowed.clear()
            files = dict(filter(None, map(users_function, call.parts())))
            names = ", ".join(islice(files, _MOST_FUNCTIONS))[:LONGEST_NAME]
            known = self._functions[call.kind] = names or None, next(iter(files.values()), None)
        return known

    def borrowed(self, call: TaskCall, result: object) -> float:
        """The least `borrowed_share` in a sample of the results of its kind."""
        calls, share = self._borrowed.get(call.kind, (0, 1.0))
        if share and calls % _CALLS_PER_COMPARISON == 0:
            share = min(share, borrowed_share(result, call.inputs()))
        self._borrowed[call.kind] = calls + 1, share
        return share


def arguments_of(call: TaskCall) -> str | None:
    """As they would stand in the call; of fused calls, the inputs, or the files that they name."""
    if given := call.arguments():
        first = next(iter(given[0]), None)
        return first.text if type(first) is Summary else listed(*given) or None
    values = list(islice(call.inputs(), MOST_VALUES + 1))
    return listed(values or dict.fromkeys(filter(names_a_file, call.parts())), {}) or None
