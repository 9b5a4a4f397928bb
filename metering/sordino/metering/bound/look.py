"""Looks and their prices. Under the assumptions, only a look tells a tenant of other tenants.

The prices p of a look's outcomes satisfy Kraft's inequality, sum(2 ** -p) <= 1. So of all the ways
in which a run can go, at most 2 ** B cost B bits or less.

All seven kinds are made here. A `Purse` pays for due, rung, early, scout and lag looks. Group and
level looks must be atomic, so lua/looks.lua takes them, at the prices sent to it.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import MappingProxyType
from typing import Generic, TypeVar

MICROBITS_PER_BIT = 1_000_000

Outcome = TypeVar("Outcome", bound=Hashable)


class UncoveredError(Exception):
    """A purse was asked for more than its hold has. Its owner should have checked first."""


def microbits_for(chance: float) -> int:
    """Return the price of an outcome that is allowed this part of Kraft's sum, rounded up."""
    return math.ceil(-math.log2(chance) * MICROBITS_PER_BIT)


def check_krafts_inequality(prices_microbits: Iterable[int]) -> None:
    total = math.fsum(2 ** (-price / MICROBITS_PER_BIT) for price in prices_microbits)
    if total > 1:
        raise ValueError(f"these prices are too low for a look: Kraft's sum is {total}")


@dataclass(frozen=True)
class Look(Generic[Outcome]):
    """The price of each outcome, in whole micro-bits. They are fixed before the look is taken."""

    prices: Mapping[Outcome, int]
    dearest: int = field(init=False)

    def __post_init__(self) -> None:
        check_krafts_inequality(self.prices.values())
        object.__setattr__(self, "prices", MappingProxyType(dict(self.prices)))
        object.__setattr__(self, "dearest", max(self.prices.values()))


class Purse:
    """One stream's bits: what the ledger holds for it, and what it has spent of that."""

    def __init__(self, held_microbits: float) -> None:
        self.held_microbits = held_microbits
        self._spent_microbits = 0

    @property
    def spent_microbits(self) -> int:
        return self._spent_microbits

    def covers(self, microbits: int) -> bool:
        return self._spent_microbits + microbits <= self.held_microbits

    def take(self, look: Look[Outcome], observe: Callable[[], Outcome]) -> Outcome:
        """Check the cover, only then read the secret, and charge for what was found.

        It does not wait, so no cancellation can fall between a look and its charge.
        """
        if not self.covers(look.dearest):
            raise UncoveredError
        outcome = observe()
        self._spent_microbits += look.prices[outcome]
        return outcome

    def pay_extra(self, microbits: int) -> None:
        """Charge more than the bound needs. That can only lower Kraft's sum."""
        if microbits < 0 or not self.covers(microbits):
            raise UncoveredError
        self._spent_microbits += microbits


@cache
def due_look(late_bits: int) -> Look[bool]:
    """Return the look at a frame's due time. It asks whether the frame is here.

    A punctual frame is never free, or the position of a slip would carry bits that nobody paid for.
    """
    punctual_bits = -math.log1p(-(2.0**-late_bits)) / math.log(2)
    punctual = math.ceil(punctual_bits * MICROBITS_PER_BIT)
    return Look({True: punctual, False: late_bits * MICROBITS_PER_BIT})


# After a slip, each further look for the same frame.
RUNG_LOOK = Look({True: MICROBITS_PER_BIT, False: MICROBITS_PER_BIT})

# lua/admit.lua and `FlexWindow` keep the chance of a miss so far from 0 and 1 that none costs more.
EARLY_MICROBITS = 8 * MICROBITS_PER_BIT


def early_look(miss_chance: float) -> Look[bool]:
    """Return a look before a first token is due: for a cached prefix, or by a flex scout."""
    return Look({True: microbits_for(1 - miss_chance), False: microbits_for(miss_chance)})


# A budget group has room for a member's request, or it lacks one of four things.
GROUP_LOOK = Look(
    {"room": microbits_for(1 - 2**-10)}
    | dict.fromkeys(("queries", "tokens", "microbits", "slots"), 12 * MICROBITS_PER_BIT)
)


# By how many ticks an ingress follows a change of level late. Each change pays the price of 0 in
# advance for this many ingresses, so an ingress pays only when it is late.
MOST_INGRESSES, LAGS = 1024, tuple(2**n for n in range(8))
LAG_LOOK = Look(
    {0: microbits_for(1 - len(LAGS) * 2**-17)} | dict.fromkeys(LAGS, 17 * MICROBITS_PER_BIT)
)


def level_look(change_bits: float, weights: Mapping[str, float]) -> Look[str]:
    """Return one tick's look, in which all the changes together are worth `change_bits`.

    They share that by their weights. The outcome "" is no change, so the level follows its rule.
    """
    chance, total = 2.0**-change_bits, math.fsum(weights.values())
    punctual = MOST_INGRESSES * LAG_LOOK.prices[0]
    prices = {name: microbits_for(chance * w / total) + punctual for name, w in weights.items()}
    return Look({"": microbits_for(1 - chance)} | prices)
