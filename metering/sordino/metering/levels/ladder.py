"""The levels, and what each tick of them costs the pool. docs/leakage.md has the proof."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from sordino.metering.budget import MICROBITS_PER_BIT


class Level(NamedTuple):
    first: float  # times the pace's first_ms
    gap: float  # times its gap between tokens
    refusal: float = 0  # the chance that a request is refused


# Close together at the bottom, where a pool spends its time, and far apart where bursts take it.
LEVELS = (
    Level(1, 1),
    Level(1.25, 1.15),
    Level(1.6, 1.32),
    Level(2.1, 1.55),
    Level(3, 1.85),
    Level(4.5, 2.25),
    Level(7, 2.8),
    Level(12, 3.6),
    Level(22, 5),
    Level(44, 8),
    Level(64, 10, 1 / 3),
    Level(90, 10, 2 / 3),
    Level(128, 10, 0.95),
)
SLOWEST_SERVING = max(n for n, level in enumerate(LEVELS) if not level.refusal)

TICK_S = 0.1
LEAD_TICKS = 2  # a level is set this long before it holds, so that every ingress can learn it
LEAST_ADAPT_BITS = 64  # pays for an hour of staying, and three changes

_TICKS_AN_HOUR = round(3600 / TICK_S)


def microbits_for(chance: float) -> int:
    """The price of an outcome that is allowed this part of Kraft's sum."""
    return math.ceil(-math.log2(chance) * MICROBITS_PER_BIT)


@dataclass(frozen=True)
class LevelPrices:
    """In micro-bits. Of a tick's outcomes, one stays and each of the others is a change."""

    size: int  # of the bucket
    refill: int  # each tick
    stay: int
    change: int

    @property
    def changes_an_hour(self) -> float:
        return (self.refill - self.stay) * _TICKS_AN_HOUR / self.change


def tick_prices(bits: int) -> tuple[int, int]:
    """Of staying, and of each change, when all the changes together are worth `bits`."""
    return microbits_for(1 - 2**-bits), microbits_for(2**-bits / (len(LEVELS) - 1))


@cache
def level_prices(adapt_bits: float) -> LevelPrices:
    """Those that buy the most changes."""
    size = int(adapt_bits * MICROBITS_PER_BIT)
    options = (LevelPrices(size, size // _TICKS_AN_HOUR, *tick_prices(n)) for n in range(1, 17))
    return max(options, key=lambda prices: prices.changes_an_hour)


def level_bits(adapt_bits: float) -> int:
    """The most that levels can tell at once: a full bucket, the lead, and the level at the start.

    Each hour adds `adapt_bits`.
    """
    if not adapt_bits:
        return 0
    return math.ceil(adapt_bits * (1 + (LEAD_TICKS + 1) / _TICKS_AN_HOUR) + math.log2(len(LEVELS)))
