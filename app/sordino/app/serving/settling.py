"""Admits a request to the ledger, and sees that its hold is settled whatever happens next."""

import asyncio
import contextlib
from typing import Any

from sordino.app.admission.ledger_calls import Turn
from sordino.app.protocol.errors import exhausted, ledger_unavailable
from sordino.app.serving.tasks import spawn
from sordino.metering.budget import (
    Admission,
    Amounts,
    Claim,
    LedgerUnavailableError,
    Refusal,
    Settlement,
)

SETTLE_WAIT_S = 2

_SETTLE_PAUSES_S = (0.25, 1, 2, 4, 8, 12, 0)


class Settling:
    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()

    async def admit(self, turn: Turn, claim: Claim, prompt_tokens: int) -> Admission:
        """If this is cut short the hold may exist, or be about to, so it is settled."""
        try:
            answer = await turn.admit(claim)
        except LedgerUnavailableError:
            spawn(self.tasks, self.settle(turn.again(), Settlement(claim.request_id, Amounts())))
            raise ledger_unavailable() from None
        except asyncio.CancelledError:
            used = Amounts(1, prompt_tokens)
            spawn(self.tasks, self.settle(turn.again(), Settlement(claim.request_id, used)))
            raise
        if isinstance(answer, Refusal):
            raise exhausted(answer)
        return answer

    async def settle(self, turn: Turn, settlement: Settlement) -> int | None:
        """Tries for about as long as a lease lasts. After that, the hold is charged in full."""
        for pause_s in _SETTLE_PAUSES_S:
            try:
                with turn:
                    return await turn.settle(settlement)
            except LedgerUnavailableError:
                await asyncio.sleep(pause_s)
        return None

    async def finish(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_WAIT_S):
                while self.tasks:  # a request that is being cancelled has yet to start its Settle
                    await asyncio.wait(self.tasks)
