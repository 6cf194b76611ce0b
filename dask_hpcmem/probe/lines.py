"""Puts the memory of one task down to the lines that were running as it rose."""

from __future__ import annotations

from dask_hpcmem.probe.frames import Line, Place

_MOST_LINES = 4
_LEAST_MIB = 4
_MOST_PLACES = 1000
_LEAST_MIB_TO_CORRECT = 16  # py-spy also finds lines that merely run while a little is taken
# A stack shows the line that takes memory only if the rise goes on within this time of it.
_CONFIRMATION_SECONDS = 0.009
#: The same for a stack from py-spy, before and after it: its moment is known less well.
SPY_LAG = 0.015

#: By the place where a thread is found after a call that held the GIL, the place of that call.
Corrections = dict[Place, Place]


class LineTally:
    """What each line holds, and the most that it has held. All sizes are in MiB.

    A rise waits until a stack says whose it is. A fall is taken from the latest line first.

    Attributes
    ----------
    in_doubt
        The latest rise went to a line that was seen only afterwards.
    """

    def __init__(self, function: str | None, corrections: Corrections) -> None:
        self._nowhere = Place(function, None, None, None)
        self.in_doubt = False
        self._corrections = corrections
        self._held: dict[Place, float] = {}  # the latest last
        self._most: dict[Place, float] = {}
        self._exact: set[Place] = set()
        self._waiting = self._most_waiting = 0.0
        self._unconfirmed: tuple[float, Place] | None = None
        self._settled: Place | None = None  # the stack before that one
        self._spied: Place | None = None  # since the thread inside last answered
        self._glimpse: tuple[float, Place] | None = None  # py-spy's, until it is confirmed

    def move(self, mib: float, since: float, time: float) -> None:
        """Note a change between two times."""
        if self._glimpse and mib > 0 and 0 <= since - self._glimpse[0] <= SPY_LAG:
            self._spied, self._glimpse = self._glimpse[1], None
            self._unconfirmed, self.in_doubt = None, False
            self._exact.add(self._spied)
            self._credit(self._spied)
        if self._unconfirmed:
            seen, place = self._unconfirmed
            if mib > 0 and seen <= since <= seen + _CONFIRMATION_SECONDS and time - since < 0.01:
                self._settle(place, confirmed=True)
            elif time > seen + _CONFIRMATION_SECONDS:
                self._settle(place, confirmed=False)
        self._waiting += mib
        self._most_waiting = max(self._most_waiting, self._waiting)
        for place in reversed(self._held) if self._waiting < 0 else ():
            part = min(self._held[place], -self._waiting)
            self._held[place] -= part
            self._waiting += part
        self._waiting = max(self._waiting, 0.0)

    def seen(self, time: float, place: Place) -> None:
        """Note a stack from the thread inside, which may have had to wait for the GIL."""
        if self._unconfirmed:
            self._settle(self._unconfirmed[1], confirmed=False)
        self._unconfirmed = time, place

    def spied(self, time: float, place: Place) -> None:
        """Note a stack that was taken from outside. It counts if the rise goes on."""
        self._glimpse = time, place

    def lines(self, *, running: bool) -> list[Line]:
        """The heaviest lines. Of a task that is ``running``, by what they hold now."""
        sizes = dict(self._held if running else self._most)
        waiting = self._waiting if running else self._most_waiting
        _, seen = self._unconfirmed or self._glimpse or (0.0, self._nowhere)
        last = self._heir(seen if any(seen) else self._nowhere)
        latest = next(reversed(self._held), self._nowhere)
        guessed = latest if last == self._nowhere and latest.file else None  # no stack has come
        last = guessed or last
        sizes[last] = max(sizes.get(last, 0.0), self._held.get(last, 0.0) + waiting)
        for place in [place for place in sizes if self._is_corrected(place)]:
            right = self._corrections[place]
            sizes[right] = sizes.get(right, 0.0) + sizes.pop(place)
            self._exact.add(right)
        heaviest = sorted(sizes.items(), key=lambda entry: entry[1], reverse=True)[:_MOST_LINES]
        exact = (
            self._exact - {guessed} if guessed and waiting > self._held[guessed] else self._exact
        )
        return [
            Line(*place, source=None, exact=place in exact, mib=round(mib, 1))
            for place, mib in heaviest
            if mib >= _LEAST_MIB
        ]

    def _is_corrected(self, place: Place) -> bool:
        return place not in self._exact and place in self._corrections

    def _settle(self, place: Place, *, confirmed: bool) -> None:
        if confirmed:
            self._exact.add(place)
        elif not any(place):  # the user's function may have taken the memory, and then returned
            place = self._nowhere
        heir = place if confirmed and not self._spied else self._heir(place)
        self._credit(heir)
        if self._spied and place.function and not confirmed:
            self._learn(place, self._spied)
        self.in_doubt = heir not in self._exact and heir not in self._corrections
        self._settled, self._unconfirmed, self._spied = place, None, None
        if confirmed:
            self._credit(place)

    def _learn(self, seen_afterwards: Place, spied: Place) -> None:
        if self._most[spied] >= _LEAST_MIB_TO_CORRECT and len(self._corrections) < _MOST_PLACES:
            self._corrections[seen_afterwards] = spied

    def _heir(self, seen_afterwards: Place) -> Place:
        """The line that gets what is waiting, when no stack has shown one at work."""
        last = self._settled
        if last in self._exact and self._most_waiting < 12 + self._held.get(last, 0.0) / 4:
            return self._spied or last  # the tail of its climb
        return self._spied or seen_afterwards

    def _credit(self, place: Place) -> None:
        held = self._held.pop(place, 0.0)
        self._held[place] = held + self._waiting
        self._most[place] = max(self._most.get(place, 0.0), held + self._most_waiting)
        self._waiting = self._most_waiting = 0.0
