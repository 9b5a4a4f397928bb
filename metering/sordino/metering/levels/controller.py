"""Chooses a pool's changes of level. It may read anything, since the pool pays for each."""

import math
from collections.abc import Collection
from typing import NamedTuple, Protocol, Self

from sordino.metering.bound.descent import HELD, TICK_S, Change, dwell_ticks
from sordino.metering.bound.levels import LevelPrices, outcome_of
from sordino.metering.bound.schedule import LEVELS, SLOWEST_SERVING
from sordino.metering.levels.prices import USUAL_CHANGE, changes_an_hour

FIRST_THRIFT = 3  # of a pool with no past

_CHANGES_A_THRIFT = 2.5  # the thrift grows by one for each so many changes that were overspent
_MOST_DEBT = 11.5  # in thrifts. Past the highest, it keeps that one until the rest is saved
_KEPT_PART = 0.1  # of the refill, which it saves until the bucket is full
_THRIFT_TOLERANCE = 0.75  # since a change that keeps the thrift is cheaper
_RESERVED_CHANGES = 5  # that coming down must leave in the bucket, for the next burst
_SOON_CHANGES_AN_HOUR = 60  # with fewer, a bucket's last change must suit any load
_STEEP_LEVEL = 7  # from which one level more delays first tokens several times as long
_BACKLOG_MEMORY_S = 300  # traffic that needed the slowest level this lately may soon do so again
_LEAPING_THRIFT = 9
_STOP_REFUSING_PART = 0.5  # of a refusing level's time, after which a calm ends it
_CALM_S = 30  # paying to come down n levels takes a calm of this long over n, at a thrift of 0
_HELD_CALM_S = 60  # the same, from a level that is held


class _Load(Protocol):
    @property
    def need(self) -> int: ...

    @property
    def need_now(self) -> int: ...


class Need(NamedTuple):
    """The lowest levels at which none of a pool's tokens would slip."""

    lasting: int = 0  # had that level held all along
    now: int = 0  # given the time that higher levels have granted its requests

    @classmethod
    def of(cls, loads: Collection[_Load]) -> Self:
        lasting = max((load.need for load in loads), default=0)
        return cls(lasting, max((load.need_now for load in loads), default=0))


class Controller:
    """The policy for one pool's level. It reads no clock, since times are arguments.

    It spends a little less than the refill, however full the bucket is. That keeps the bucket for
    overload, and makes a pool as quick in its tenth busy hour as in its first.
    """

    def __init__(self, prices: LevelPrices) -> None:
        self.prices = prices
        usual_microbits = prices.look.prices[USUAL_CHANGE]
        self._thrift_microbits = min(_CHANGES_A_THRIFT * usual_microbits, prices.size / HELD / 2)
        self._reserve = min(_RESERVED_CHANGES, (prices.size // prices.look.dearest - 1) // 2)
        self._refills_soon = changes_an_hour(prices) >= _SOON_CHANGES_AN_HOUR
        self._seen: tuple[Change, int] | None = None  # the latest change, as of a tick
        self._overspent_microbits = 0.0
        self._needed_at = [-math.inf] * len(LEVELS)  # the latest tick at which each was needed

    def choose(self, latest: Change, tick: int, need: Need, balance: int) -> Change | None:
        """Return the change to make at this tick, or None to let the level follow its rule.

        `balance` is what the pool's bucket holds, in micro-bits.
        """
        self._needed_at[: need.lasting + 1] = [tick] * (need.lasting + 1)
        level, changes = latest.step_at(tick).level, balance // self.prices.look.dearest
        thrift = self._thrift(latest, tick, balance)
        if not changes or tick <= latest.tick:
            return None
        # Time that was granted earlier would only put off the refusals that an overload needs.
        wanted = need.lasting if need.lasting > SLOWEST_SERVING else need.now
        if wanted <= level:
            lower = self._lower(latest, level, tick, thrift)
            reserve = 0 if latest.thrift == HELD and self._refills_soon else self._reserve
            is_due = lower < level and changes > reserve + 1
            return Change(tick, lower, thrift) if is_due else None
        had_backlog = (tick - self._needed_at[SLOWEST_SERVING]) * TICK_S < _BACKLOG_MEMORY_S
        if changes == 1:  # then nothing could undo a descent, or end refusals
            may_stop_short = self._refills_soon and not had_backlog
            last = min(wanted + 1, SLOWEST_SERVING) if may_stop_short else SLOWEST_SERVING
            return Change(tick, last, HELD) if last > level else None
        if wanted > SLOWEST_SERVING:
            return Change(tick, wanted, thrift if changes > 2 else HELD)
        if had_backlog and thrift >= _LEAPING_THRIFT:  # it cannot afford the same climb again
            return Change(tick, max(wanted, _STEEP_LEVEL + 1), thrift)
        # Each step of a climb costs nearly as much as a leap, and the way down is free.
        return Change(tick, wanted + (wanted < _STEEP_LEVEL), thrift)

    def _thrift(self, latest: Change, tick: int, balance: int) -> int:
        """Return a thrift that follows what was overspent lately, or a nearly dry bucket."""
        self._count_spending(latest, tick)
        most, unit = HELD - 1, self._thrift_microbits
        wanted = max(min(most, self._overspent_microbits / unit), most - balance / unit)
        return latest.thrift if abs(wanted - latest.thrift) < _THRIFT_TOLERANCE else round(wanted)

    def _count_spending(self, latest: Change, tick: int) -> None:
        """Count any new change, whichever ingress made it, against the refill since last time."""
        prices, unit = self.prices, self._thrift_microbits
        if self._seen:
            before, seen_at = self._seen
            allowed = (tick - seen_at) * prices.saving * (1 - _KEPT_PART)
            overspent = max(0, self._overspent_microbits - allowed)
            if latest != before:
                overspent += prices.look.prices[outcome_of(before, latest)]
        else:
            overspent = unit * (FIRST_THRIFT if latest.thrift == HELD else latest.thrift)
        self._seen, self._overspent_microbits = (latest, tick), min(overspent, _MOST_DEBT * unit)

    def _lower(self, latest: Change, level: int, tick: int, thrift: int) -> int:
        """Return the level that a calm has made it worth paying to come down to."""
        if not level:
            return level
        # Whichever ingress made the latest change, it had a reason.
        calm_s = [(tick - max(at, latest.tick)) * TICK_S for at in self._needed_at[1 : level + 1]]
        if level > SLOWEST_SERVING:  # the rule alone would go on refusing for a while
            enough_s = _STOP_REFUSING_PART * (dwell_ticks(level, thrift) or 0) * TICK_S
            return next((n for n, s in enumerate(calm_s) if s >= enough_s), level)
        gain, best = max(((level - n) * s, n) for n, s in enumerate(calm_s))
        if latest.thrift == HELD and self._refills_soon:  # no rule will bring it down
            return min(best + 1, level - 1) if gain >= _HELD_CALM_S else level
        return best if gain >= _CALM_S * 1.4**thrift else level
