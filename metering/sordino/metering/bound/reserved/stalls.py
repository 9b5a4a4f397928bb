"""The only places where a real time can move anything on a model clock. Each is a priced look.

A step's end, an input's arrival and a report's arrival each have a public time. One that is in time
counts from that time, however early it was. One that is not is a stall, and counts from a rung.
Nothing here reads a clock, and nothing keeps a real time.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from sordino.metering.bound.look import (
    MICROBITS_PER_BIT,
    RUNG_LOOK,
    Look,
    Purse,
    due_look,
    microbits_for,
)

_STALL_BITS, _LATE_JOB_BITS = 16, 20
Outcome = Literal["in time", "late", "ended"]
_PRICES: dict[Outcome, int] = {
    "in time": microbits_for(1 - 2 * 2**-_STALL_BITS),
    "late": _STALL_BITS * MICROBITS_PER_BIT,
    "ended": _STALL_BITS * MICROBITS_PER_BIT,
}
STALL_LOOK = Look(_PRICES)
JOB_LOOK = due_look(_LATE_JOB_BITS)

# How long after its due time a late event may count. Past the last, its source counts as dead.
RUNGS_S: tuple[float, ...] = tuple(0.025 * 2**n for n in range(11))
COVER_MICROBITS = STALL_LOOK.dearest + len(RUNGS_S) * RUNG_LOOK.dearest

# Caution comes down by one after a calm. That doubles with every two recent stalls, so that a
# passing disturbance is soon forgotten, and a lasting one costs few bits.
_LEAST_CALM_S, _MOST_CALM_S = 10, 4800
_RECENT_S = 3600  # the time constant with which a stall stops counting as recent


class Room(NamedTuple):
    """What one degree of caution allows."""

    extra_s: float  # added to every due time
    margin_factor: float  # times a step's length


ROOMS = (
    Room(0, 1),
    Room(0.03, 1.05),
    Room(0.08, 1.12),
    Room(0.2, 1.25),
    Room(0.5, 1.5),
    Room(1.2, 2),
    Room(3, 3),
)
_JOB_TERMS_S = (0, 0.01, 0.08, 0.64, 5)
_LATE_JOBS_A_TERM = 3  # of any parties, after which a newcomer's term grows
_MOST_KNOWN_PARTIES = 4096


class Caution:
    """A count that rises with each stall, and comes down after a calm. It is given public times."""

    def __init__(self, most: int) -> None:
        self.calm_s = float(_LEAST_CALM_S)
        self._most, self._degree, self._since_s, self._recent = most, 0, 0.0, 0.0

    def at(self, time_s: float) -> int:
        return max(0, self._degree - math.floor(max(0, time_s - self._since_s) / self.calm_s))

    def rise(self, time_s: float) -> None:
        self._degree = min(self.at(time_s) + 1, self._most)
        self._recent = 1 + self._recent * math.exp(-max(0, time_s - self._since_s) / _RECENT_S)
        doublings = min(self._recent / 2, math.log2(_MOST_CALM_S / _LEAST_CALM_S))
        self.calm_s, self._since_s = _LEAST_CALM_S * 2**doublings, time_s

    def is_forgotten_by(self, time_s: float) -> bool:
        return time_s > self._since_s + _RECENT_S and not self.at(time_s)


class Series:
    """Events that come in order: one replica's steps, or one direction of one link.

    An event that has not come cannot be charged for yet, though its absence shows. But only the
    first such event matters, since all the later ones wait for it. So a series counts nothing
    unless its purse, which is paid for in advance, covers the dearest outcome of one more event.
    """

    def __init__(self, purse: Purse) -> None:
        self.purse, self.stalls = purse, 0
        self._caution = Caution(len(ROOMS) - 1)
        self._not_before_s = -math.inf  # the rung of the latest stall

    @property
    def is_covered(self) -> bool:
        return self.purse.covers(COVER_MICROBITS)

    def caution_at(self, public_s: float) -> int:
        return self._caution.at(public_s)

    def due_s(self, public_s: float) -> float:
        """Return the time from which an event counts if it is in time."""
        return max(public_s + ROOMS[self.caution_at(public_s)].extra_s, self._not_before_s)

    def count_from(self, public_s: float, came_s: float, *, is_end: bool = False) -> float | None:
        """Take an event's looks. Return the time from which it counts, or None past the last rung.

        `came_s` and `is_end`, which says that the link closed instead, are the secret.
        """
        due_s = self.due_s(public_s)

        def outcome() -> Outcome:
            if is_end:
                return "ended"
            return "in time" if came_s <= due_s else "late"

        if not self.is_covered:
            raise RuntimeError("a series must be covered before it counts an event")
        if self.purse.take(STALL_LOOK, outcome) == "in time":
            return due_s
        self.stalls += 1
        self._caution.rise(due_s)
        for late_s in RUNGS_S:
            self._not_before_s = due_s + late_s
            if self.purse.take(RUNG_LOOK, lambda: came_s <= self._not_before_s):
                return self._not_before_s
        return None


class Jobs:
    """The looks at work that is done beside the steps: a grammar's masks, and loading adapters.

    No step waits for a job. A late one sits out, and its party's term grows, so that no party can
    be late often. So that many new accounts cannot either, the term grows slowly for every party
    that was not already known to be punctual.
    """

    def __init__(self, purse: Purse) -> None:
        self.purse, self.stalls = purse, 0
        self._own: dict[str, Caution] = {}
        self._punctual: dict[str, None] = {}  # the latest last
        self._shared = Caution(_LATE_JOBS_A_TERM * len(_JOB_TERMS_S) - 1)

    def term_s(self, party: str, now_s: float) -> float:
        """Return the time that a party's job is given, beyond what its size needs."""
        own = self._own[party].at(now_s) if party in self._own else 0
        return _JOB_TERMS_S[max(own, 0 if party in self._punctual else self._alarm(now_s))]

    def are_done(self, party: str, now_s: float, observe: Callable[[], bool]) -> bool:
        """Look at a party's jobs that are due. With no cover, they count as not done."""
        if not self.purse.covers(JOB_LOOK.dearest):
            return False
        if self.purse.take(JOB_LOOK, observe):
            if not self._alarm(now_s):
                self._note_punctual(party)
            return True
        self._punctual.pop(party, None)
        self.stalls += 1
        self._own = {name: own for name, own in self._own.items() if not own.is_forgotten_by(now_s)}
        self._own.setdefault(party, Caution(len(_JOB_TERMS_S) - 1)).rise(now_s)
        self._shared.rise(now_s)
        return False

    def _alarm(self, now_s: float) -> int:
        return self._shared.at(now_s) // _LATE_JOBS_A_TERM

    def _note_punctual(self, party: str) -> None:
        self._punctual.pop(party, None)
        self._punctual[party] = None
        if len(self._punctual) > _MOST_KNOWN_PARTIES:
            del self._punctual[next(iter(self._punctual))]
