"""A pool's levels: what each tick costs the pool, and what an ingress knows of them.

Each tick is one look, which lua/levels.lua takes from the pool's own bucket. So whatever chooses a
change may read anything.
"""

import hmac
import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sordino.metering.bound.descent import HELD, TICK_S, Change, state_bits
from sordino.metering.bound.look import LAG_LOOK, LAGS, MICROBITS_PER_BIT, Look, Purse
from sordino.metering.bound.schedule import LEVELS, Tier

LEAD_TICKS = 2  # a change is paid for this long before it holds, so that ingresses can learn it
TICKS_AN_HOUR = round(3600 / TICK_S)


def level_bits(adapt_bits: float) -> int:
    """Return the most that levels can tell at once. Each hour adds `adapt_bits` to that."""
    return math.ceil(adapt_bits) + 4 if adapt_bits else 0


def outcome_name(levels_up: int, thrifts_up: int) -> str:
    """Name a change by how far it departs from the rule, counted round from the top."""
    steps = levels_up % len(LEVELS), thrifts_up % (HELD + 1)
    return "{} {}".format(*steps) if any(steps) else ""


def outcome_of(latest: Change, change: Change) -> str:
    """Return the outcome of its tick's look that a change is."""
    levels_up = change.level - latest.step_at(change.tick).level
    return outcome_name(levels_up, change.thrift - latest.thrift)


@dataclass(frozen=True)
class LevelPrices:
    """A pool's bucket, and the look that it pays for at each tick. All are in micro-bits."""

    size: int
    refill: int  # at each tick
    look: Look[str]

    @classmethod
    def of(cls, adapt_bits: float, look: Look[str]) -> "LevelPrices":
        """Leave room in `level_bits` for a newcomer's first sight, the lead and the longest lag."""
        refill = int(adapt_bits * MICROBITS_PER_BIT) // TICKS_AN_HOUR
        size = int((level_bits(adapt_bits) - state_bits()) * MICROBITS_PER_BIT)
        return cls(size - (LEAD_TICKS + 1 + max(LAGS)) * refill, refill, look)

    @property
    def saving(self) -> int:
        """What is left of a tick's refill, once it has paid for no change."""
        return self.refill - self.look.prices[""]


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

    It answers only for whole ticks, since the instant of a change would carry unpaid bits. While it
    holds a cover, it does not wait for the ledger: it takes a tick to have no change. If that was
    wrong, the cover pays, and the change counts from one of `LAGS` after its own tick.
    """

    def __init__(self, most_steps: int = 4096) -> None:
        self.offset_s = 0.0  # of the ledger's clock from the reader's
        self.known_until = -1  # a tick
        self.has_ended = False  # levels were turned off, so no change will come
        self.covered_until = -1  # a tick. Set it only when the ledger has leased a cover
        self._latest_change = self._answered_until = self._not_before = -1  # ticks
        self._most_steps = most_steps
        self._ticks: list[float] = [-math.inf]
        self._levels: list[int | None] = [None]

    def learn(self, changes: Sequence[Change], known_until: int) -> None:
        """Take in the latest changes, which are all that there can be up to `known_until`."""
        self.has_ended = False
        if changes[0].tick > self._latest_change:  # it may have missed some, and shown that
            self._write([(self.known_until + 1, None)])
            if self.covered_until >= 0:  # past all that it could have assumed, whoever asked
                self._not_before = self.known_until + max(LAGS) + 1
            self.covered_until = -1
        for change in changes:
            if change.tick > self._latest_change:
                start, self._latest_change = self._start_of(change), change.tick
                later = [step for step in change.steps() if step.tick > start]
                self._write([(start, change.step_at(start).level), *later])
        self.known_until = max(self.known_until, known_until)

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
        """Say whether it may answer for this tick. If so, that answer stands from now on."""
        may_assume_until = min(self.covered_until, self.known_until + max(LAGS))
        if knows := self.has_ended or tick <= max(self.known_until, may_assume_until):
            self._answered_until = max(self._answered_until, tick)
        return knows

    def _start_of(self, change: Change) -> int:
        """Return the tick from which a change counts here. A late one spends the cover."""
        start = max(change.tick, self._not_before)
        if start <= self._answered_until:
            lags = [lag for lag in LAGS if change.tick + lag > self._answered_until]
            start = self._answered_until + 1  # only if levels were off, or a clock went back
            if lags and self.known_until < change.tick <= self.covered_until:
                purse = Purse(LAG_LOOK.dearest)  # the cover
                start = change.tick + purse.take(LAG_LOOK, lambda: lags[0])
            self.covered_until, self._not_before = -1, start
        return start

    def _write(self, steps: Sequence[tuple[int, int | None]]) -> None:
        """Replace all that follows the first of these steps."""
        kept = bisect_left(self._ticks, steps[0][0])
        self._ticks[kept:], self._levels[kept:] = zip(*steps, strict=True)
        del self._ticks[1 : -self._most_steps], self._levels[1 : -self._most_steps]
