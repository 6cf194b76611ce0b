"""`compare`: whether a change to the code helped."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from dask_hpcmem.errors import BadOption
from dask_hpcmem.memnesia.client.profile import Profile
from dask_hpcmem.opening import read_runs
from dask_hpcmem.timeline import Run, changes


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Two runs side by side. A notebook shows their timelines overlaid, with `functions` below.

    Attributes
    ----------
    before, after : Run
        What was compared.
    functions : pandas.DataFrame
        Indexed by function, the greatest change first. ``before_mib`` and ``after_mib`` are the
        most that one call took, and ``change_mib`` is the second less the first. They are NaN
        where a run did not have the function.
    """

    before: Run
    after: Run
    functions: pd.DataFrame

    def report(self, directory: str | os.PathLike[str]) -> Path:
        """Write a report that opens on the comparison, and return its folder."""
        from dask_hpcmem.views.report import write_report

        return write_report([self.before, self.after], Path(directory).expanduser()).parent

    def __repr__(self) -> str:
        return changes.text(self.before, self.after)

    def _repr_html_(self) -> str:
        from dask_hpcmem.views.before_after import comparison_html

        return comparison_html(self.before, self.after)


def compare(
    before: Profile | Run | str | os.PathLike[str], after: Profile | Run | str | os.PathLike[str]
) -> Comparison:
    """Compare the memory of two runs, function by function, whatever their tasks' keys.

    Parameters
    ----------
    before, after : Profile, Run or path
        A path is of anything that `read_runs` finds one run in, such as a file from `Run.save`.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> compare("last-week.npz", mem.run()).functions.head()  # doctest: +SKIP
    """
    first, second = _one_run("before", before), _one_run("after", after)
    if first.name == second.name:
        first, second = replace(first, name="before"), replace(second, name="after")
    return Comparison(first, second, changes.functions(first, second))


def _one_run(argument: str, given: object) -> Run:
    if isinstance(given, Profile | Run):
        return given if isinstance(given, Run) else given.run
    if not isinstance(given, str | os.PathLike):
        raise BadOption(
            f"{argument} must be a profile, a Run or a path, not {type(given).__name__}. "
            "For a whole cluster pass mem.run(), and for a loop job.memory()."
        )
    runs = read_runs(given)
    if len(runs) > 1:
        raise BadOption(
            f"{given} holds {len(runs)} runs, and {argument} takes one. Pick it from read_runs()."
        )
    return runs[0]
