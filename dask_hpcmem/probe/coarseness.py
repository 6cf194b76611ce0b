"""How closely a probe watches. Waking is most of its cost, so it spares looks where it can."""

from __future__ import annotations

#: Up to this coarseness a probe finds a spike's line, and the top of one that holds the GIL.
FINDS_LINES = 2
_COARSEST = 25

#: For so many seconds after the user's code has run, more is expected.
EXPECTED_FOR = 0.15
_OVERLAP_EXPECTED_FOR = 0.4

# What a process can take between two looks must not carry it to its limit.
_ROOM_MIB_PER_STEP = 64


class Coarseness:
    """How many times as seldom as at its best a probe looks.

    Where none of the user's code runs there is no line to find, and the figures of tasks that
    overlap are only estimates. Near the limit, any look may be the last.

    Attributes
    ----------
    users_code, overlap
        Set these to when each was last seen.
    idle
        The coarseness while nothing runs, which is the most that there is room for.
    """

    def __init__(self, limit_mib: float) -> None:
        self.users_code = self.overlap = float("-inf")
        self.idle = 1.0
        self._limit_mib = limit_mib

    def set_level(self, mib: float, *, closely: bool = False) -> None:
        """Note the process's size, and whether it is to be watched ``closely`` all the same."""
        room = (self._limit_mib - mib) / _ROOM_MIB_PER_STEP
        self.idle = 1.0 if closely or room < 1 else min(room, _COARSEST)

    def at(self, time: float) -> float:
        """While tasks run. It is at least 1."""
        has_lines = time < self.users_code + EXPECTED_FOR
        if time < self.overlap + _OVERLAP_EXPECTED_FOR:
            wanted = FINDS_LINES if has_lines else _COARSEST
        else:
            wanted = 1 if has_lines else FINDS_LINES
        return min(wanted, self.idle)
