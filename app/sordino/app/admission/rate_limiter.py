"""Slows callers whose calls are never admitted.

The ledger limits only what it admits, and every other call takes time from the loop that runs the
gate. Such a call puts its caller in debt, and a caller deep in debt waits before its next is read.
Debts follow sizes and not measured times, which would magnify a neighbour's load.
"""

import asyncio
import contextlib
import math
from collections.abc import Hashable
from typing import Self
from weakref import WeakValueDictionary

from sordino.app.protocol.errors import ApiError, Kind
from sordino.app.protocol.limits import SMALL_BYTES

PLACES = 12  # for a caller's requests that are being read and checked
CALL_S, BYTE_S, DEAREST_BODY_S = 0.02, 2**-20, 1
CREDIT_S, SLOWED_FROM_S = 2, 0.1
PATIENCE_S = 5
_BURST_GAP_S = 0.01

# The time allowed for a body that is not small: to tokenise what can fit, and to parse it all.
_TOKENISE_BYTE_S, _PARSE_BYTE_S, _MOST_BYTES_A_TOKEN = 1e-6, 1e-7, 16


class _Limit:
    def __init__(self) -> None:
        self.places = asyncio.Semaphore(PLACES)
        self._queue, self._burst, self._came_s = asyncio.Lock(), asyncio.Lock(), -math.inf
        self._clear_at_s = self._slowed_until_s = self.read_until_s = -math.inf

    async def enter(self) -> None:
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
            self.owe(CALL_S)

    def owe(self, seconds: float) -> None:
        self._clear_at_s = max(self._clear_at_s, asyncio.get_running_loop().time()) + seconds
        self._slowed_until_s = min(self._slowed_until_s, self._clear_at_s - SLOWED_FROM_S)

    def count_refusal(self, size_bytes: int) -> None:
        self.owe(min(size_bytes * BYTE_S, DEAREST_BODY_S))
        self._slowed_until_s = self._clear_at_s - SLOWED_FROM_S
        # Limits are held weakly, and the timer holds this one until its debt has run off.
        asyncio.get_running_loop().call_at(self._clear_at_s, id, self)


class Permit:
    def __init__(self, limit: _Limit, has_place: bool = True, size_bytes: int = 0) -> None:
        self.size_bytes = size_bytes
        self._limit, self._has_place, self._is_excused = limit, has_place, False

    def companion(self) -> "Permit":
        """For another choice of the same request, which has already waited."""
        self._limit.owe(CALL_S)
        return Permit(self._limit, has_place=False, size_bytes=self.size_bytes)

    def read_by(self, arrival_s: float, context_tokens: int) -> float:
        """When its body counts as read. A caller's large ones take turns on a thread."""
        if self.size_bytes <= SMALL_BYTES:
            return arrival_s
        tokenised = min(self.size_bytes, _MOST_BYTES_A_TOKEN * context_tokens)
        takes_s = tokenised * _TOKENISE_BYTE_S + self.size_bytes * _PARSE_BYTE_S
        self._limit.read_until_s = max(arrival_s, self._limit.read_until_s) + takes_s
        return self._limit.read_until_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self.free_place()
        if isinstance(error, ApiError):
            error.is_counted = True
            if error.kind is Kind.UNAVAILABLE:
                self.excuse()
        if not self._is_excused:
            self._limit.count_refusal(self.size_bytes)

    def free_place(self) -> None:
        if self._has_place:
            self._has_place = False
            self._limit.places.release()

    def excuse(self) -> None:
        """It was admitted, or failed through no fault of its own."""
        self.free_place()
        if not self._is_excused:
            self._is_excused = True
            self._limit.owe(-CALL_S)

    def blame(self) -> None:
        """It was excused while it waited, and then it was never admitted."""
        if self._is_excused:
            self._is_excused = False
            self._limit.owe(CALL_S)


class RateLimiter:
    def __init__(self) -> None:
        self._limits: WeakValueDictionary[Hashable, _Limit] = WeakValueDictionary()

    async def acquire(self, caller: Hashable) -> Permit:
        limit = self._limits.get(caller) or self._limits.setdefault(caller, _Limit())
        try:
            async with asyncio.timeout(PATIENCE_S):
                await limit.enter()
        except TimeoutError:
            raise _crowded() from None
        return Permit(limit)

    async def hold_back(self, error: ApiError, credentials: Hashable) -> None:
        """For a refusal that had no permit. Only calls with the same credentials share its debt."""
        if credentials and not error.is_counted and error.kind is not Kind.UNAVAILABLE:
            with contextlib.suppress(ApiError), await self.acquire(("refused", credentials)):
                pass


def _crowded() -> ApiError:
    message = (
        "Too many of the tenant's calls were refused, or are still being read. "
        f"Retry in {PATIENCE_S} s."
    )
    error = ApiError(
        Kind.EXHAUSTED, "calls_exhausted", message, resource="calls", retry_after_s=PATIENCE_S
    )
    error.is_counted = True
    return error
