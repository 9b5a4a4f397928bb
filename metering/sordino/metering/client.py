"""The client that calls the Meters."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from typing import Any, Protocol

from sordino.metering.bound.budget import (
    Account,
    Admission,
    Amounts,
    Claim,
    Extension,
    LedgerUnavailableError,
    Refusal,
    Settlement,
    Transitions,
)
from sordino.metering.usage import UsagePage, UsageQuery

_CALL_TIMEOUT_S = 1.8  # a caller hears within 2 s that the ledger is down


class Meter(Transitions, Protocol):
    """All that an ingress may ask of the ledger."""

    async def usage(self, query: UsageQuery, as_of_s: float | None = None) -> UsagePage: ...


class Meters(Protocol):
    async def running(self) -> Collection[str]:
        """Return the ids of the running Meters, waiting until there is one."""

    def call(self, meter: str, request: tuple[object, ...]) -> AsyncGenerator[Any, None]:
        """Send a method's name and its arguments, and yield the one answer."""


class MeterClient:
    """Calls one Meter until that fails, since two would take the calls out of order."""

    def __init__(self, meters: Meters) -> None:
        self._meters = meters
        self._current = ""

    async def admit(self, claim: Claim) -> Admission | Refusal:
        answer: Admission | Refusal = await self._call("admit", claim)
        return answer

    async def extend(
        self, request_id: str, wanted: Amounts, as_of_s: float | None = None
    ) -> Extension | None:
        extension: Extension | None = await self._call("extend", request_id, wanted, as_of_s)
        return extension

    async def settle(self, settlement: Settlement) -> int | None:
        unspent: int | None = await self._call("settle", settlement)
        return unspent

    async def remaining(self, tenant: Account, as_of_s: float | None = None) -> Amounts:
        amounts: Amounts = await self._call("remaining", tenant, as_of_s)
        return amounts

    async def usage(self, query: UsageQuery, as_of_s: float | None = None) -> UsagePage:
        page: UsagePage = await self._call("usage", query, as_of_s)
        return page

    async def ping(self) -> float:
        now_s: float = await self._call("ping")
        return now_s

    async def _call(self, *request: object) -> Any:
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S) as patience:
                try:
                    return await self._ask(request, patience)
                except ConnectionError:  # every transition is safe to repeat on another Meter
                    return await self._ask(request, patience)
        except Exception as error:
            # A dead Meter, a slow one and a dead Redis all leave the caller in the same doubt.
            raise LedgerUnavailableError(type(error).__name__) from error

    async def _ask(self, request: tuple[object, ...], patience: asyncio.Timeout) -> Any:
        running = sorted(await self._meters.running())
        if self._current not in running:
            self._current = secrets.choice(running)
        meter = self._current
        try:
            async with aclosing(self._meters.call(meter, request)) as answers:
                return await anext(answers)
        except BaseException as error:
            if self._current == meter and (isinstance(error, Exception) or patience.expired()):
                self._current = running[running.index(meter) - 1]
            raise
