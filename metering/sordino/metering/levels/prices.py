"""Chooses the prices of a tick's look. Any that make a `Look` would keep the bound."""

from functools import cache

from sordino.metering.bound.descent import HELD
from sordino.metering.bound.levels import TICKS_AN_HOUR, LevelPrices, outcome_name
from sordino.metering.bound.look import level_look
from sordino.metering.bound.schedule import LEVELS

LEAST_ADAPT_BITS = 64  # pays for an hour of ticks, and about three changes

# How often a change goes this far above the rule's level, and moves the thrift by this much.
_LEVEL_WEIGHTS, _RARE_LEVEL_WEIGHT = {1: 5, 2: 60, 3: 18, 4: 6, 5: 3}, 1.5
_THRIFT_WEIGHTS, _RARE_THRIFT_WEIGHT = {0: 80, 1: 6, HELD: 6}, 2
_SMALL_BUCKET_BITS = 128
USUAL_CHANGE = outcome_name(2, 0)


def changes_an_hour(prices: LevelPrices) -> float:
    """Return how many changes of a usual size the refill pays for."""
    return prices.saving * TICKS_AN_HOUR / prices.look.prices[USUAL_CHANGE]


@cache
def level_prices(adapt_bits: float) -> LevelPrices:
    """Return the prices at which a bucket of this size buys the most changes.

    A look needs cover for its dearest outcome, so a small bucket prices all changes alike.
    """
    weights = {
        name: _LEVEL_WEIGHTS.get(levels, _RARE_LEVEL_WEIGHT)
        * _THRIFT_WEIGHTS.get(thrifts, _RARE_THRIFT_WEIGHT)
        for levels in range(len(LEVELS))
        for thrifts in range(HELD + 1)
        if (name := outcome_name(levels, thrifts))
    }
    if adapt_bits < _SMALL_BUCKET_BITS:
        weights = dict.fromkeys(weights, 1)
    looks = (level_look(change_bits, weights) for change_bits in range(1, 18))
    return max((LevelPrices.of(adapt_bits, look) for look in looks), key=changes_an_hour)
