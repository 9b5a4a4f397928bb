"""What one ingress knows of a pool's levels. It answers only for whole ticks."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from copy import copy
from typing import Protocol

from sordino.metering.levels.ladder import TICK_S

_MOST_CHANGES = 1024


class Levels(Protocol):
    """None: not known here yet."""

    def at(self, time_s: float) -> int | None: ...

    def peak(self, from_s: float, to_s: float) -> int | None: ...


class FixedLevel:
    def at(self, time_s: float) -> int:
        return 0

    def peak(self, from_s: float, to_s: float) -> int:
        return 0


FIXED = FixedLevel()


class LevelHistory:
    def __init__(self) -> None:
        self.offset_s = 0.0  # of the ledger's clock from the reader's
        self.known_until = -1  # a tick
        self.has_ended = False  # levels were turned off, and the last one holds for what runs
        self._ticks: list[float] = [-math.inf]
        self._levels: list[int | None] = [None]

    def learn(self, changes: Sequence[Sequence[int]], sealed: int) -> None:
        """`changes` are the latest (tick, level). Nothing that is known is ever rewritten."""
        self.has_ended = False
        if sealed <= self.known_until:
            return
        start = self.known_until + 1
        in_force = [level for tick, level in changes if tick <= start]
        later = [(tick, level) for tick, level in changes if tick > start]
        for tick, level in [(start, in_force[-1] if in_force else None), *later]:
            if level != self._levels[-1]:
                self._ticks.append(tick)
                self._levels.append(level)
        self.known_until = sealed
        del self._ticks[1:-_MOST_CHANGES], self._levels[1:-_MOST_CHANGES]

    def going_on(self) -> "LevelHistory":
        """As if the latest level lasted for ever. That is for estimates, and never for a gate."""
        (history := copy(self)).has_ended = True
        return history

    def tick(self, time_s: float) -> int:
        return math.floor((time_s + self.offset_s) / TICK_S)

    def at(self, time_s: float) -> int | None:
        if not self._knows(tick := self.tick(time_s)):
            return None
        return self._levels[bisect_right(self._ticks, tick) - 1]

    def peak(self, from_s: float, to_s: float) -> int | None:
        first, last = self.tick(from_s), self.tick(to_s)
        levels = self._levels[
            bisect_right(self._ticks, first) - 1 : bisect_right(self._ticks, last)
        ]
        known = [level for level in levels if level is not None]
        return max(known, default=0) if self._knows(last) and known == levels else None

    def _knows(self, tick: int) -> bool:
        return self.has_ended or tick <= self.known_until
