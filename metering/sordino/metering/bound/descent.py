"""The public rule by which a pool's level comes down. It reads nothing but the latest change."""

import math
from functools import cache
from typing import NamedTuple

from sordino.metering.bound.schedule import LEVELS, SLOWEST_SERVING

TICK_S = 0.04
HELD = 11  # the highest thrift, at which only the levels that refuse requests come down

_DWELL_S = 8  # of the level that equals the thrift. Each level above lasts a quarter as long
_SERVING_DWELLS_S, _REFUSING_DWELLS_S = (1.2, 128), (4, 32)  # the least and the most


@cache
def dwell_ticks(level: int, thrift: int) -> int | None:
    """Return how long a level lasts before it comes down by one, or None if it never does."""
    refuses = level > SLOWEST_SERVING
    if level == 0 or (thrift == HELD and not refuses):
        return None
    least_s, most_s = _REFUSING_DWELLS_S if refuses else _SERVING_DWELLS_S
    dwell_s = _DWELL_S * 4.0 ** (thrift - min(level, SLOWEST_SERVING))
    return round(min(max(dwell_s, least_s), most_s) / TICK_S)


def state_bits() -> float:
    """Return the most that a newcomer learns from the level, the thrift and the next descent."""
    states = (dwell_ticks(n, thrift) or 1 for n in range(len(LEVELS)) for thrift in range(HELD + 1))
    return math.log2(sum(states))


class Step(NamedTuple):
    tick: int
    level: int


class Change(NamedTuple):
    """What a pool pays for: a level from this tick on, and how slowly it then comes down."""

    tick: int
    level: int
    thrift: int = HELD

    def steps(self) -> list[Step]:
        """Return every level that follows, if no other change comes."""
        steps = [Step(self.tick, self.level)]
        while ticks := dwell_ticks(steps[-1].level, self.thrift):
            steps.append(Step(steps[-1].tick + ticks, steps[-1].level - 1))
        return steps

    def step_at(self, tick: int) -> Step:
        first, *later = self.steps()
        return max((step for step in later if step.tick <= tick), default=first)
