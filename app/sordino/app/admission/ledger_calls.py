"""Sends each tenant's calls to the ledger in the order of their public times, and as of those.

Else the order in which they happened to be ready would show the front's load: eight racing Admits
can take the prompt clock in 8! orders, which is 15 bits.
"""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Self
from weakref import WeakValueDictionary

from sordino.app.tenancy.policy import TenantPolicy
from sordino.metering.budget import Admission, Amounts, Claim, Extension, Meter, Refusal, Settlement
from sordino.metering.clock import TOLERANCE_S, followed_offset
from sordino.metering.usage import UsagePage, UsageQuery

_LOOPS_TICK_S = 0.001  # its clock has whole milliseconds
_REMEMBERED_S = 5  # at most, since a request that ends at another ingress may make room


@dataclass
class _LastAdmit:
    asked: object  # all that the ledger's refusal follows
    refusal: Refusal | None = None
    at_s: float = 0

    def refusal_at(self, at_s: float) -> Refusal | None:
        if not (self.refusal and (wait_s := self.refusal.retry_after_s)):
            return None
        if (age_s := at_s - self.at_s) >= min(wait_s, _REMEMBERED_S):
            return None
        return replace(self.refusal, retry_after_s=wait_s - age_s)


class _Queue:
    def __init__(self) -> None:
        self.turns: deque[Turn] = deque()
        self.ahead: dict[Turn, float] = {}  # whose times are still to come
        self.last_admit: _LastAdmit | None = None  # if no other call has come since

    def let_in(self, until_s: float) -> None:
        """By their times, since timers that are close together fire in no fixed order."""
        for turn, at_s in sorted(self.ahead.items(), key=itemgetter(1)):
            if at_s <= until_s:
                del self.ahead[turn]
                self.turns.append(turn)
        if self.turns:
            self.turns[0].is_first.set()


class LedgerCalls:
    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.offset_s: float | None = None  # of the ledger's clock from the loop's
        self._queues: WeakValueDictionary[str, _Queue] = WeakValueDictionary()

    async def ping(self) -> None:
        now = asyncio.get_running_loop().time
        asked_s, ledger_s = now(), await self.meter.ping()
        self.offset_s = followed_offset(self.offset_s, ledger_s, asked_s, now())

    def time_at(self, at_s: float) -> float:
        """On the ledger's clock, for a time on the loop's."""
        if self.offset_s is None:
            return at_s + time.time() - asyncio.get_running_loop().time()
        return at_s + self.offset_s - TOLERANCE_S

    def turn(self, tenant: TenantPolicy, at_s: float | None) -> "Turn":
        """For one call, taken at `at_s` or now. With None, the call waits for no other."""
        if at_s is None:
            return Turn(self, _Queue(), tenant, None)
        return Turn(self, self._queues.setdefault(tenant.name, _Queue()), tenant, at_s)


class Turn:
    """Leaving the block gives it up, if its call was never sent."""

    def __init__(
        self, calls: LedgerCalls, queue: _Queue, tenant: TenantPolicy, at_s: float | None
    ) -> None:
        self._calls, self._meter = calls, calls.meter
        self._queue, self._tenant, self._at_s = queue, tenant, at_s
        self._as_of_s = None
        if at_s is not None and calls.offset_s is not None:
            # The ledger takes no time that is ahead of its own, so this errs early.
            self._as_of_s = calls.time_at(at_s)
        self.is_first, loop = asyncio.Event(), asyncio.get_running_loop()
        now_s = loop.time() + _LOOPS_TICK_S
        queue.ahead[self] = turn_s = max(at_s or 0, now_s)
        queue.let_in(now_s)
        if turn_s > now_s:
            loop.call_at(turn_s, queue.let_in, turn_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def again(self, at_s: float | None = None) -> "Turn":
        """A new one of the same kind, for then or for now."""
        at_s = asyncio.get_running_loop().time() if at_s is None else at_s
        return self._calls.turn(self._tenant, None if self._at_s is None else at_s)

    async def wait(self) -> None:
        await self.is_first.wait()

    async def admit(self, claim: Claim) -> Admission | Refusal:
        """A refusal that the ledger would repeat is repeated from memory."""
        await self._take()
        asked, at_s = (self._tenant, claim.pool, claim.tier, claim.hold), self._at_s or 0
        if not ((last := self._queue.last_admit) and last.asked == asked):
            last = self._queue.last_admit = _LastAdmit(asked)
        if refusal := last.refusal_at(at_s):
            return refusal
        answer = await self._meter.admit(replace(claim, as_of_s=self._as_of_s))
        if isinstance(answer, Refusal) and not answer.by_group and self._at_s is not None:
            if refusal := last.refusal_at(at_s):  # as if the one before had been answered in time
                return refusal
            last.refusal, last.at_s = answer, at_s
            # Queues are held weakly, and the timer holds this one.
            asyncio.get_running_loop().call_later(_REMEMBERED_S, id, self._queue)
        return answer

    async def extend(self, request_id: str, wanted: Amounts) -> Extension | None:
        await self._take()
        self._queue.last_admit = None
        return await self._meter.extend(request_id, wanted, self._as_of_s)

    async def settle(self, settlement: Settlement) -> int | None:
        await self._take()
        self._queue.last_admit = None
        return await self._meter.settle(replace(settlement, as_of_s=self._as_of_s))

    async def remaining(self) -> Amounts:
        await self._take()
        return await self._meter.remaining(self._tenant.account, self._as_of_s)

    async def usage(self, query: UsageQuery) -> UsagePage:
        await self._take()
        return await self._meter.usage(query, self._as_of_s)

    async def _take(self) -> None:
        """The next turn wakes only once this task waits again, and by then its call has begun."""
        await self.wait()
        self.leave()

    def leave(self) -> None:
        self._queue.ahead.pop(self, None)
        if self in self._queue.turns:
            self._queue.turns.remove(self)
            self._queue.let_in(-math.inf)
