"""The Meter as a Ray Serve deployment, and the client that calls it."""

import asyncio
import contextlib
from typing import Any

from ray.serve.handle import DeploymentHandle

from sordino.metering.budget import (
    Account,
    Admission,
    Amounts,
    Claim,
    Extension,
    LedgerUnavailableError,
    Refusal,
    Settlement,
)
from sordino.metering.ledger import Ledger, connect

_SWEEP_EVERY_S = 1.0
_CALL_TIMEOUT_S = 1.8  # a caller hears within 2 s that the ledger is down


class MeterReplica(Ledger):
    """Keeps no state outside Redis, so any number may run."""

    def __init__(self, redis_url: str) -> None:
        super().__init__(connect(redis_url))
        self._sweeper = asyncio.create_task(self._sweep())

    async def _sweep(self) -> None:
        while True:
            with contextlib.suppress(LedgerUnavailableError):
                await self.expire()
            await asyncio.sleep(_SWEEP_EVERY_S)


class MeterClient:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle

    async def admit(self, claim: Claim) -> Admission | Refusal:
        answer: Admission | Refusal = await self._call("admit", claim)
        return answer

    async def extend(self, request_id: str, microbits: int) -> Extension | None:
        extension: Extension | None = await self._call("extend", request_id, microbits)
        return extension

    async def settle(self, settlement: Settlement) -> None:
        await self._call("settle", settlement)

    async def remaining(self, tenant: Account) -> Amounts:
        amounts: Amounts = await self._call("remaining", tenant)
        return amounts

    async def ping(self) -> None:
        await self._call("ping")

    async def _call(self, method: str, *args: object) -> Any:
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                return await getattr(self._handle, method).remote(*args)
        except Exception as error:
            # A dead Meter, a slow one and a dead Redis all leave the caller in the same doubt.
            raise LedgerUnavailableError(type(error).__name__) from error
