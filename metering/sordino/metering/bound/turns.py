"""Sends each tenant's calls to the ledger in the order of their public times, and as of those.

Else the order in which they happened to be ready would show the front's load: eight racing Admits
can take the prompt clock in 8! orders, which is 15 bits.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Protocol, Self, TypeVar
from weakref import WeakValueDictionary

from sordino.metering.bound.budget import (
    Admission,
    Amounts,
    Claim,
    Extension,
    LedgerUnavailableError,
    Refusal,
    Settlement,
    Transitions,
)
from sordino.metering.bound.clock import TOLERANCE_S, followed_offset
from sordino.metering.bound.tasks import keep_alive

_T = TypeVar("_T")

SETTLE_WAIT_S = 2

_LOOPS_TICK_S = 0.001  # its clock has whole milliseconds
_REFUSAL_REMEMBERED_S = 5  # at most, since a request that ends at another ingress may make room
_SETTLE_PAUSES_S = (0.25, 1, 2, 4, 8, 12, 0)


class Tenant(Protocol):
    """A tenant's terms. Two are equal only if the ledger would answer both alike."""

    @property
    def name(self) -> str: ...


@dataclass
class _LastAdmit:
    asked: object  # all that the ledger's refusal follows
    refusal: Refusal | None = None
    at_s: float = 0

    def refusal_at(self, at_s: float) -> Refusal | None:
        if not (self.refusal and (wait_s := self.refusal.retry_after_s)):
            return None
        if (age_s := at_s - self.at_s) >= min(wait_s, _REFUSAL_REMEMBERED_S):
            return None
        return replace(self.refusal, retry_after_s=wait_s - age_s)


class _Queue:
    def __init__(self) -> None:
        self.turns: deque[Turn] = deque()
        self.ahead: dict[Turn, float] = {}  # whose times are still to come
        self.last_admit: _LastAdmit | None = None  # if no other call has come since

    def let_in(self, until_s: float) -> None:
        """Queue the turns that are due, by their times. Close timers fire in no fixed order."""
        for turn, at_s in sorted(self.ahead.items(), key=itemgetter(1)):
            if at_s <= until_s:
                del self.ahead[turn]
                self.turns.append(turn)
        if self.turns:
            self.turns[0].is_first.set()


class LedgerCalls:
    """One ingress's calls to the ledger, with a queue for each tenant."""

    def __init__(self, ledger: Transitions) -> None:
        self.ledger = ledger
        self.offset_s: float | None = None  # of the ledger's clock from the loop's
        self.settling: set[asyncio.Task[Any]] = set()  # these go on when their calls have ended
        self._queues: WeakValueDictionary[str, _Queue] = WeakValueDictionary()

    async def ping(self) -> None:
        """Check that the ledger answers, and follow its clock."""
        now = asyncio.get_running_loop().time
        asked_s = now()
        ledger_s = await self.ledger.ping()
        self.offset_s = followed_offset(self.offset_s, ledger_s, asked_s, now())

    def time_at(self, at_s: float) -> float:
        """Turn a time on the loop's clock into the ledger's. It errs early, as the ledger needs."""
        if self.offset_s is None:
            return at_s + time.time() - asyncio.get_running_loop().time()
        return at_s + self.offset_s - TOLERANCE_S

    def turn(self, tenant: Tenant, at_s: float | None) -> "Turn":
        """Give a turn for one call at `at_s`. With None, the call waits for no other."""
        if at_s is None:
            return Turn(self, _Queue(), tenant, None)
        return Turn(self, self._queues.setdefault(tenant.name, _Queue()), tenant, at_s)

    async def finish(self) -> None:
        """Give the last Settles a moment, before the ingress stops."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_WAIT_S):
                while self.settling:  # a request that is being cancelled has yet to start its own
                    await asyncio.wait(self.settling)


class Turn:
    """A place in a tenant's queue, for one call. Leaving its `with` block gives it up."""

    def __init__(
        self, calls: LedgerCalls, queue: _Queue, tenant: Tenant, at_s: float | None
    ) -> None:
        self.is_first, self.is_ordered = asyncio.Event(), at_s is not None
        self._calls, self._ledger = calls, calls.ledger
        self._queue, self._tenant, self._at_s = queue, tenant, at_s or 0
        self._as_of_s = None
        if at_s is not None and calls.offset_s is not None:
            self._as_of_s = calls.time_at(at_s)
        loop = asyncio.get_running_loop()
        now_s = loop.time() + _LOOPS_TICK_S
        queue.ahead[self] = turn_s = max(self._at_s, now_s)
        queue.let_in(now_s)
        if turn_s > now_s:
            loop.call_at(turn_s, queue.let_in, turn_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def again(self, at_s: float) -> "Turn":
        """Give the same tenant another turn of the same kind."""
        return self._calls.turn(self._tenant, at_s if self.is_ordered else None)

    async def wait(self) -> None:
        await self.is_first.wait()

    async def admit(self, claim: Claim) -> Admission | Refusal:
        """Send an Admit. A refusal that the ledger would repeat is repeated from memory."""
        await self._take()
        asked = self._tenant, claim.pool, claim.tier, claim.hold
        if not ((last := self._queue.last_admit) and last.asked == asked):
            last = self._queue.last_admit = _LastAdmit(asked)
        if refusal := last.refusal_at(self._at_s):
            return refusal
        answer = await self._ledger.admit(replace(claim, as_of_s=self._as_of_s))
        if isinstance(answer, Refusal) and not answer.by_group and self.is_ordered:
            if refusal := last.refusal_at(self._at_s):  # as if the one before had come in time
                return refusal
            last.refusal, last.at_s = answer, self._at_s
            keep_alive(self._queue, _REFUSAL_REMEMBERED_S)
        return answer

    async def extend(self, request_id: str, wanted: Amounts) -> Extension | None:
        await self._take()
        self._queue.last_admit = None
        return await self._ledger.extend(request_id, wanted, self._as_of_s)

    async def settle(self, settlement: Settlement) -> int | None:
        """Send a Settle, and return the tenant's unspent micro-bits if the ledger gave them.

        It tries for about as long as a lease lasts. After that, the hold is charged in full.
        """
        for pause_s in _SETTLE_PAUSES_S:
            try:
                await self._take()
                self._queue.last_admit = None
                return await self._ledger.settle(replace(settlement, as_of_s=self._as_of_s))
            except LedgerUnavailableError:
                await asyncio.sleep(pause_s)
        return None

    async def read(self, fetch: Callable[[float | None], Awaitable[_T]]) -> _T:
        """Read from the ledger. `fetch` is given the time as of which it must ask."""
        await self._take()
        return await fetch(self._as_of_s)

    def leave(self) -> None:
        self._queue.ahead.pop(self, None)
        if self in self._queue.turns:
            self._queue.turns.remove(self)
            self._queue.let_in(-math.inf)

    async def _take(self) -> None:
        """Wait for the turn, and pass it on. The next wakes only once this call has begun."""
        await self.wait()
        self.leave()
