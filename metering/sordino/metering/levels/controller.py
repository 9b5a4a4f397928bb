"""Chooses a pool's next level. It may read anything, since the pool pays for what it chooses."""

import math

from sordino.metering.bound.levels import LevelPrices
from sordino.metering.bound.schedule import LEVELS, SLOWEST_SERVING

_RESERVED_CHANGES = 8  # that coming down must leave in the bucket, for the next burst
_RISING_S = 1.5  # a need that outgrows a level this soon is still growing
_STOP_REFUSING_S = 2
# Coming down n levels takes a calm of this long over n, with a full bucket that buys this many
# changes an hour. An emptier bucket waits longer, so spending settles at the rate of refill.
_CALM_S, _USUAL_CHANGES, _THRIFT = 3.0, 160, 4.5


class Controller:
    """The policy for one pool's level. It reads no clock, since times are arguments."""

    def __init__(self, prices: LevelPrices) -> None:
        self.prices = prices
        self._level = 0
        self._rose_at_s = -math.inf
        self._needed_at_s = [-math.inf] * len(LEVELS)

    def choose(self, level: int, need: int, balance: int, now_s: float) -> int:
        """Return the level for the next tick.

        `level` is the latest that is set, and `need` the lowest at which nothing would slip.
        `balance` is what the pool's bucket holds, in micro-bits.
        """
        reached = need
        if level > self._level:  # whichever ingress raised it
            self._rose_at_s, reached = now_s, max(need, level)
        self._level = level
        self._needed_at_s[: reached + 1] = [now_s] * (reached + 1)
        if not (changes := balance // self.prices.change):
            return level
        if need > level:
            return max(level, self._higher(need, changes, now_s))
        return self._lower(level, changes, balance / self.prices.size, now_s)

    def _higher(self, need: int, changes: int, now_s: float) -> int:
        """Return the level to rise to, given how many changes the bucket can pay for."""
        if changes == 1:
            return SLOWEST_SERVING
        if need > SLOWEST_SERVING:
            return need
        # Each step of a climb costs as much as a leap.
        ahead = 0
        if now_s - self._rose_at_s < _RISING_S:
            ahead += 1
        if changes < _RESERVED_CHANGES:
            ahead += 2
        return min(need + ahead, SLOWEST_SERVING)

    def _lower(self, level: int, changes: int, fullness: float, now_s: float) -> int:
        """Return the level to come down to, or `level` if the calm has been too short."""
        calm_s = [now_s - needed_at_s for needed_at_s in self._needed_at_s[1 : level + 1]]
        reserve = min(_RESERVED_CHANGES, self.prices.size // self.prices.change // 2)
        if level > SLOWEST_SERVING:
            lowest = next((n for n, s in enumerate(calm_s) if s >= _STOP_REFUSING_S), level)
            if changes > reserve + 1:
                return lowest
            return SLOWEST_SERVING if lowest <= SLOWEST_SERVING else level
        if not level or changes <= reserve + 1:
            return level
        gain, best = max(((level - n) * s, n) for n, s in enumerate(calm_s))
        price = _CALM_S * _USUAL_CHANGES / self.prices.changes_an_hour
        return best if gain >= price * math.exp(_THRIFT * (1 - fullness)) else level
