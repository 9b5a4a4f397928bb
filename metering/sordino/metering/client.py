"""The client that calls the Meter's Ray Serve deployment."""

import asyncio
from typing import Any

from ray.exceptions import RayActorError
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

_CALL_TIMEOUT_S = 1.8  # a caller hears within 2 s that the ledger is down


class MeterClient:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle

    async def admit(self, claim: Claim) -> Admission | Refusal:
        answer: Admission | Refusal = await self._call("admit", claim)
        return answer

    async def extend(self, request_id: str, microbits: int) -> Extension | None:
        extension: Extension | None = await self._call("extend", request_id, microbits)
        return extension

    async def settle(self, settlement: Settlement) -> int | None:
        unspent: int | None = await self._call("settle", settlement)
        return unspent

    async def remaining(self, tenant: Account) -> Amounts:
        amounts: Amounts = await self._call("remaining", tenant)
        return amounts

    async def ping(self) -> None:
        await self._call("ping")

    async def _call(self, method: str, *args: object) -> Any:
        call = getattr(self._handle, method).remote
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                try:
                    return await call(*args)
                except RayActorError:  # every transition is safe to repeat on another Meter
                    return await call(*args)
        except Exception as error:
            # A dead Meter, a slow one and a dead Redis all leave the caller in the same doubt.
            raise LedgerUnavailableError(type(error).__name__) from error
