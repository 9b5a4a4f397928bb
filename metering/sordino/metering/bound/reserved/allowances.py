"""Keeps the purses of a model clock's looks filled, from a pool's bucket of `stall_bits`.

A purse's bits are charged to the bucket when they are bought, and never come back. So no look waits
for the ledger, and a process that dies has already paid for whatever its death showed.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.look import MICROBITS_PER_BIT, RUNG_LOOK, Purse
from sordino.metering.bound.reserved.stalls import COVER_MICROBITS, STALL_LOOK

# A full purse is still covered after one short stall.
ALLOWANCE_MICROBITS = COVER_MICROBITS + STALL_LOOK.dearest + 3 * RUNG_LOOK.dearest

_LEAST_PURCHASE_MICROBITS = MICROBITS_PER_BIT
_POLL_S = 0.1

Kind = Literal["step", "report", "input", "job"]
# The part of the bucket that each kind must leave. Tenants can make the last two late, and must not
# be able to stop the steps that way.
_KEPT_PARTS: dict[Kind, float] = {"step": 0, "report": 0, "input": 0.2, "job": 0.4}


class Purchase(NamedTuple):
    kind: Kind
    party: str  # a reserved one has a bucket of its own, or its traffic would move the others' bits
    microbits: int
    kept_part: float


# It runs lua/stalls.lua, and returns the micro-bits that it got.
Buy = Callable[[Purchase], Awaitable[int]]


def all_allowances_microbits(ingresses: int) -> int:
    """Return the most that one replica's purses hold of a bucket, with those of its links."""
    return (2 + 2 * ingresses) * ALLOWANCE_MICROBITS


class Allowances:
    """One process's purses. Another thread may make, use and forfeit them."""

    def __init__(self, buy: Buy) -> None:
        self._buy = buy
        self._purses: dict[Purse, tuple[Kind, str]] = {}

    def new_purse(self, kind: Kind, party: str = "") -> Purse:
        """Make an empty purse, which will soon be filled."""
        purse = Purse(0)
        self._purses[purse] = kind, party
        return purse

    def forfeit(self, purse: Purse) -> None:
        del self._purses[purse]

    async def keep_filled(self) -> None:
        while True:
            with suppress(LedgerUnavailableError):  # what may have been bought is lost
                await self.fill()
            await asyncio.sleep(_POLL_S)

    async def fill(self) -> None:
        for purse, (kind, party) in list(self._purses.items()):
            wanted = ALLOWANCE_MICROBITS - int(purse.held_microbits - purse.spent_microbits)
            if wanted >= _LEAST_PURCHASE_MICROBITS:
                bought = await self._buy(Purchase(kind, party, wanted, _KEPT_PARTS[kind]))
                purse.held_microbits += bought
