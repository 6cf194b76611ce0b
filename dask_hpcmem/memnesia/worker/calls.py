"""Says which of the user's functions a task calls, and on what. None of the user's code runs."""

from __future__ import annotations

from itertools import islice

from dask_hpcmem._dask.tasks import TaskCall
from dask_hpcmem.memnesia.worker.footprint import borrowed_share
from dask_hpcmem.probe.arguments import MOST_VALUES, Summary, listed, names_a_file
from dask_hpcmem.probe.messages import LONGEST_NAME
from dask_hpcmem.probe.stacks import users_function
from dask_hpcmem.units import MIB

_MOST_FUNCTIONS = 3
_MOST_KINDS = 1000
_CALLS_PER_COMPARISON = 7  # comparing two tables takes half a millisecond

#: A task's prefix, then the fields that end its `Activity`: function, arguments, input and file.
Description = tuple[str, str | None, str | None, float | None, str | None]
UNDESCRIBED: Description = "", None, None, None, None
# The names of the user's own functions, the file of the first, and `TaskCall.is_direct`.
_Kind = tuple[str | None, str | None, bool]


class Calls:
    """Remembers of each kind of task what takes a search to find."""

    def __init__(self) -> None:
        self._kinds: dict[object, _Kind] = {}
        self._borrowed: dict[object, tuple[int, float]] = {}  # calls, and their share

    def describe(self, call: TaskCall) -> Description:
        """The arguments are as in the call; of fused calls, the inputs, or the files they name."""
        function, file, is_direct = self._kinds.get(call.kind) or self._learn(call)
        if given := is_direct and call.arguments():
            positional, named = given
            is_summary = positional and type(positional[0]) is Summary
            arguments = positional[0].text if is_summary else listed(positional, named)
        else:
            values = list(islice(call.inputs(), MOST_VALUES + 1))
            arguments = listed(values or dict.fromkeys(filter(names_a_file, call.parts())), {})
        input_mib = round(100 * call.input_size / MIB) / 100  # round(_, 2) is far slower
        return call.prefix, function, arguments or None, input_mib, file

    def borrowed(self, call: TaskCall, result: object) -> float:
        """The least `borrowed_share` in a sample of the results of its kind."""
        calls, share = self._borrowed.get(call.kind, (0, 1.0))
        if share and calls % _CALLS_PER_COMPARISON == 0:
            share = min(share, borrowed_share(result, call.inputs()))
        self._borrowed[call.kind] = calls + 1, share
        return share

    def _learn(self, call: TaskCall) -> _Kind:
        if len(self._kinds) >= _MOST_KINDS:
            self._kinds.clear()
            self._borrowed.clear()
        files = dict(filter(None, map(users_function, call.parts())))
        names = ", ".join(islice(files, _MOST_FUNCTIONS))[:LONGEST_NAME]
        self._kinds[call.kind] = names or None, next(iter(files.values()), None), call.is_direct()
        return self._kinds[call.kind]
