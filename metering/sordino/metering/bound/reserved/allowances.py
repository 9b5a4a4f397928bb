"""Keeps the purses of a model clock's looks filled, from a pool's bucket of `stall_bits`.

A purse's bits are charged to the bucket when they are bought. So no look waits for the ledger, and
a process that dies has already paid for whatever its death showed. They come back only from a purse
that can have no open event.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.look import MICROBITS_PER_BIT, RUNG_LOOK, Purse
from sordino.metering.bound.reserved.stalls import COVER_MICROBITS, STALL_LOOK

# A full purse is still covered after one short stall.
ALLOWANCE_MICROBITS = COVER_MICROBITS + STALL_LOOK.dearest + 3 * RUNG_LOOK.dearest

_LEAST_PURCHASE_MICROBITS = MICROBITS_PER_BIT
_TICK_S = 0.1
_AFTER_TICK_S = 0.005  # since a timer may fire a little early
_MOST_UNREAD = 4096  # steps' spending. Each includes the earlier ones, so the oldest can go

Kind = Literal["step", "report", "input", "job"]
# The part of the bucket that each kind must leave. So as it empties, unreserved jobs stop first,
# then unreserved requests, and the steps last.
_KEPT_PARTS: dict[Kind, float] = {"step": 0, "report": 0, "input": 0.2, "job": 0.4}
_KEPT_FROM_NEW_PURSES = 0.1  # or replicas that come and go could stop those that stay


class Purchase(NamedTuple):
    kind: Kind
    party: str  # a reserved one has a bucket of its own, or its traffic would move the others' bits
    microbits: int  # below zero, to give bits back
    kept_part: float


# It runs lua/stalls.lua, and returns the micro-bits that it got.
Buy = Callable[[Purchase], Awaitable[int]]


def all_allowances_microbits(ingresses: int) -> int:
    """Return the most that one replica's purses hold of a bucket, with those of its links."""
    return (2 + 2 * ingresses) * ALLOWANCE_MICROBITS


class Allowance(Purse):
    """A purse whose cover follows public times alone. All its times are on the ledger's clock.

    The real instant of a look is a secret. So the buyer learns of spending only at a public time by
    which the look has been taken, and the owner of a purchase only at one by which it has come.
    """

    def __init__(self, held_microbits: float = 0) -> None:
        super().__init__(held_microbits)
        self.most_shown_microbits = math.inf  # for an owner whose looks fall in no fixed step
        # These two cross between the threads. Each entry has the time from which it counts.
        self._spending: deque[tuple[float, float]] = deque(maxlen=_MOST_UNREAD)
        self._purchases: deque[tuple[float, int]] = deque()
        self._known_spent_microbits, self._bought_microbits = 0.0, 0

    # For its owner

    def show_spending(self, at_s: float) -> None:
        """Let what it has spent so far be replaced, from this time on."""
        self._spending.append((at_s, min(self.spent_microbits, self.most_shown_microbits)))

    def take_in(self, now_s: float) -> None:
        """Add the purchases that count by this time."""
        while self._purchases and self._purchases[0][0] <= now_s:
            self.held_microbits += self._purchases.popleft()[1]

    # For its buyer

    def wanted_microbits(self, now_s: float) -> int:
        while self._spending and self._spending[0][0] <= now_s:
            self._known_spent_microbits = self._spending.popleft()[1]
        return ALLOWANCE_MICROBITS + int(self._known_spent_microbits) - self._bought_microbits

    @property
    def is_new(self) -> bool:
        return self._bought_microbits < COVER_MICROBITS

    @property
    def unspent_microbits(self) -> int:
        return self._bought_microbits - self.spent_microbits

    def add(self, microbits: int, at_s: float) -> None:
        self._bought_microbits += microbits
        self._purchases.append((at_s, microbits))


class Allowances:
    """One process's purses. Another thread may make, use and forfeit them."""

    def __init__(self, buy: Buy) -> None:
        self._buy = buy
        self._purses: dict[Allowance, tuple[Kind, str]] = {}

    def new_purse(self, kind: Kind, party: str = "") -> Allowance:
        """Make an empty purse, which will soon be filled."""
        purse = Allowance()
        self._purses[purse] = kind, party
        return purse

    def forfeit(self, purse: Allowance) -> None:
        self._purses.pop(purse, None)

    def purses_of(self, *kinds: Kind) -> list[Allowance]:
        return [purse for purse, (kind, _) in self._purses.copy().items() if kind in kinds]

    async def give_back(self, purse: Allowance) -> None:
        """Return what is left in a purse. Nothing that it pays for may show from now on."""
        kind, party = self._purses.pop(purse)
        with suppress(LedgerUnavailableError):
            await self._buy(Purchase(kind, party, -purse.unspent_microbits, kept_part=0))

    def take_in(self, now_s: float) -> None:
        for purse in self._purses.copy():
            purse.take_in(now_s)

    def show_spending(self, at_s: float) -> None:
        for purse in self._purses.copy():
            purse.show_spending(at_s)

    async def keep_filled(self, now_s: Callable[[], float]) -> None:
        """Buy at each tick of the ledger's clock, which `now_s` reads."""
        tick = 0
        while True:
            tick = max(tick, math.floor(now_s() / _TICK_S)) + 1
            await asyncio.sleep(tick * _TICK_S + _AFTER_TICK_S - now_s())
            with suppress(LedgerUnavailableError):  # what may have been bought is lost
                await self.fill(tick * _TICK_S, now_s)

    async def fill(self, tick_s: float, now_s: Callable[[], float]) -> None:
        """Replace what was spent by a tick. A purchase counts from the tick after its answer."""
        # Reserved parties' purses come last, so that their purchases delay no other.
        purses = sorted(self._purses.copy().items(), key=lambda each: bool(each[1][1]))
        for purse, (kind, party) in purses:
            if (wanted := purse.wanted_microbits(tick_s)) >= _LEAST_PURCHASE_MICROBITS:
                kept_part = max(_KEPT_PARTS[kind], _KEPT_FROM_NEW_PURSES if purse.is_new else 0)
                bought = await self._buy(Purchase(kind, party, wanted, kept_part))
                if bought:
                    purse.add(bought, math.ceil(now_s() / _TICK_S) * _TICK_S)
