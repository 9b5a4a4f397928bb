"""A pool's levels: what each tick costs the pool, and what an ingress knows of them.

Each tick's level is one look, which lua/levels.lua takes from the pool's own bucket. So whatever
chooses the level may read anything.
"""

import hmac
import json
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from sordino.metering.bound.look import MICROBITS_PER_BIT, Look, level_look
from sordino.metering.bound.schedule import LEVELS, Tier

TICK_S = 0.1
LEAD_TICKS = 2  # a level is set this long before it holds, so that every ingress can learn it
LEAST_ADAPT_BITS = 64  # pays for an hour of staying, and three changes

_TICKS_AN_HOUR = round(3600 / TICK_S)
_MOST_CHANGES = 1024  # that an ingress remembers


@dataclass(frozen=True)
class LevelPrices:
    """A pool's bucket, and the look that it pays for at each tick. All are in micro-bits."""

    size: int
    refill: int  # at each tick
    look: Look[int]

    @property
    def stay(self) -> int:
        return self.look.prices[0]

    @property
    def change(self) -> int:
        return self.look.prices[1]

    @property
    def changes_an_hour(self) -> float:
        return (self.refill - self.stay) * _TICKS_AN_HOUR / self.change


@cache
def level_prices(adapt_bits: float) -> LevelPrices:
    """Return the prices at which a bucket of this size buys the most changes."""
    size = int(adapt_bits * MICROBITS_PER_BIT)
    looks = (level_look(change_bits, len(LEVELS)) for change_bits in range(1, 17))
    options = (LevelPrices(size, size // _TICKS_AN_HOUR, look) for look in looks)
    return max(options, key=lambda prices: prices.changes_an_hour)


def level_bits(adapt_bits: float) -> int:
    """Return the most that levels can tell at once. Each hour adds `adapt_bits` to that.

    It is a full bucket, the refill during the lead, and the level at the start.
    """
    if not adapt_bits:
        return 0
    return math.ceil(adapt_bits * (1 + (LEAD_TICKS + 1) / _TICKS_AN_HOUR) + math.log2(len(LEVELS)))


class Levels(Protocol):
    """A pool's levels over time. None means that one is not known here yet."""

    def at(self, time_s: float) -> int | None: ...

    def peak(self, from_s: float, to_s: float) -> int | None: ...


class FixedLevel:
    def at(self, time_s: float) -> int:
        return 0

    def peak(self, from_s: float, to_s: float) -> int:
        return 0


FIXED = FixedLevel()


class LevelHistory:
    """What one ingress knows of a pool's levels.

    It answers only for whole ticks, since the instant of a change would carry unpaid bits.
    """

    def __init__(self) -> None:
        self.offset_s = 0.0  # of the ledger's clock from the reader's
        self.known_until = -1  # a tick
        self.has_ended = False  # levels were turned off, and the last one holds for what runs
        self._ticks: list[float] = [-math.inf]
        self._levels: list[int | None] = [None]

    def learn(self, changes: Sequence[Sequence[int]], sealed: int) -> None:
        """Take in the latest (tick, level) pairs, up to the tick `sealed`. None is rewritten."""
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

    def tick(self, time_s: float) -> int:
        return math.floor((time_s + self.offset_s) / TICK_S)

    def at(self, time_s: float) -> int | None:
        if not self._knows(tick := self.tick(time_s)):
            return None
        return self._levels[bisect_right(self._ticks, tick) - 1]

    def peak(self, from_s: float, to_s: float) -> int | None:
        first, last = self.tick(from_s), self.tick(to_s)
        start, end = bisect_right(self._ticks, first) - 1, bisect_right(self._ticks, last)
        levels = self._levels[start:end]
        known = [level for level in levels if level is not None]
        return max(known, default=0) if self._knows(last) and known == levels else None

    def sheds(self, chance: float, key: bytes, tenant: str, tier: Tier, arrival_s: float) -> bool:
        """Say whether to refuse a request whose level has this chance of refusal.

        The draw reads nothing of other tenants', so a refusal is free. It stays the same throughout
        a second, so quick retries gain nothing.
        """
        second = math.floor(arrival_s + self.offset_s)
        coin = hmac.digest(key, json.dumps(["shed", tenant, tier, second]).encode(), "sha256")
        return int.from_bytes(coin[:8]) / 2**64 < chance

    def _knows(self, tick: int) -> bool:
        return self.has_ended or tick <= self.known_until
