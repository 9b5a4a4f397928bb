"""Slows callers whose calls are never admitted.

The ledger limits only what it admits, and every other call takes time from the loop that runs the
gate. Such a call puts its caller in debt, and a caller deep in debt waits before its next is read.
Debts follow the caller's own sizes and not measured times, which would magnify a neighbour's load.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Hashable
from typing import Self
from weakref import WeakValueDictionary

from sordino.metering.bound.tasks import keep_alive

SMALL_BYTES = 4096  # of a request or a reply that takes no time to speak of
PLACES = 12  # for a caller's requests that are being read and checked
CALL_S, BYTE_S, DEAREST_BODY_S = 0.02, 2**-20, 1  # the debts for a call and for its body
CREDIT_S, SLOWED_FROM_S = 2, 0.1
PATIENCE_S = 5

_BURST_GAP_S = 0.01
# The time allowed for a body that is not small: to tokenise what can fit, and to parse it all.
_TOKENISE_BYTE_S, _PARSE_BYTE_S, _MOST_BYTES_A_TOKEN = 1e-6, 1e-7, 16


class CallError(Exception):
    """An error that a caller is told of."""

    is_counted = False  # against its caller

    @property
    def is_callers_fault(self) -> bool:
        return True


class _Debt:
    """One caller's debt, in seconds. It runs off as time passes."""

    def __init__(self) -> None:
        self.places = asyncio.Semaphore(PLACES)
        self._queue, self._burst, self._came_s = asyncio.Lock(), asyncio.Lock(), -math.inf
        self._clear_at_s = self._slowed_until_s = self.read_until_s = -math.inf

    async def enter(self) -> None:
        """Wait until the caller has credit and a place, and count one more call against it."""
        now = asyncio.get_running_loop().time
        # Calls that come together take turns as one, so that a chat need not wait for a batch.
        if now() > max(self._came_s + _BURST_GAP_S, self._slowed_until_s):
            self._burst = asyncio.Lock()
        self._came_s = now()
        async with self._burst, self._queue:
            while (wait_s := self._clear_at_s - CREDIT_S - now()) > CALL_S / 2:  # noqa: ASYNC110
                await asyncio.sleep(wait_s)
            if self._slowed_until_s > now():
                await asyncio.sleep(CALL_S / 2)  # others' new calls may be queued behind a burst
            elif self._clear_at_s > now():
                await asyncio.sleep(0)  # so that a burst takes turns with the gates
            await self.places.acquire()
            self.add(CALL_S)

    def add(self, seconds: float) -> None:
        self._clear_at_s = max(self._clear_at_s, asyncio.get_running_loop().time()) + seconds
        self._slowed_until_s = min(self._slowed_until_s, self._clear_at_s - SLOWED_FROM_S)

    def count_refusal(self, size_bytes: int) -> None:
        self.add(min(size_bytes * BYTE_S, DEAREST_BODY_S))
        self._slowed_until_s = self._clear_at_s - SLOWED_FROM_S
        keep_alive(self, self._clear_at_s - asyncio.get_running_loop().time())


class Permit:
    """One call's part of its caller's debt. It stands unless refunded before its block ends."""

    def __init__(self, debt: _Debt, has_place: bool = True, size_bytes: int = 0) -> None:
        self.size_bytes = size_bytes
        self._debt, self._has_place, self._is_refunded = debt, has_place, False

    def companion(self) -> "Permit":
        """Make a permit for another choice of the same request, which has already waited."""
        self._debt.add(CALL_S)
        return Permit(self._debt, has_place=False, size_bytes=self.size_bytes)

    def read_by(self, arrival_s: float, context_tokens: int) -> float:
        """Return when its body counts as read. A caller's large ones take turns on a thread."""
        if self.size_bytes <= SMALL_BYTES:
            return arrival_s
        tokenised = min(self.size_bytes, _MOST_BYTES_A_TOKEN * context_tokens)
        takes_s = tokenised * _TOKENISE_BYTE_S + self.size_bytes * _PARSE_BYTE_S
        self._debt.read_until_s = max(arrival_s, self._debt.read_until_s) + takes_s
        return self._debt.read_until_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self.free_place()
        if isinstance(error, CallError):
            error.is_counted = True
            if not error.is_callers_fault:
                self.refund()
        if not self._is_refunded:
            self._debt.count_refusal(self.size_bytes)

    def free_place(self) -> None:
        if self._has_place:
            self._has_place = False
            self._debt.places.release()

    def refund(self) -> None:
        """Take the call off the debt: it was admitted, or failed through no fault of its own."""
        self.free_place()
        if not self._is_refunded:
            self._is_refunded = True
            self._debt.add(-CALL_S)

    def charge(self) -> None:
        """Put the call back on the debt: it was refunded while it waited, and never admitted."""
        if self._is_refunded:
            self._is_refunded = False
            self._debt.add(CALL_S)


class RateLimiter:
    def __init__(self, crowded: Callable[[], CallError]) -> None:
        """Take `crowded`, which makes the error for a call that waits too long for its permit."""
        self._crowded = crowded
        self._debts: WeakValueDictionary[Hashable, _Debt] = WeakValueDictionary()

    async def acquire(self, caller: Hashable) -> Permit:
        debt = self._debts.get(caller) or self._debts.setdefault(caller, _Debt())
        try:
            async with asyncio.timeout(PATIENCE_S):
                await debt.enter()
        except TimeoutError:
            error = self._crowded()
            error.is_counted = True
            raise error from None
        return Permit(debt)

    async def hold_back(self, error: CallError, credentials: Hashable) -> None:
        """Count a refusal that had no permit. Calls with the same credentials share its debt."""
        if credentials and not error.is_counted and error.is_callers_fault:
            with contextlib.suppress(CallError), await self.acquire(("refused", credentials)):
                pass
