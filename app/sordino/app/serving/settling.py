"""Admits a request, and sees that it is settled and recorded whatever happens next."""

import asyncio
import contextlib
import json
from dataclasses import replace
from typing import Any

from sordino.app.admission.ledger_calls import Turn
from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.protocol import limits
from sordino.app.protocol.errors import exhausted, ledger_unavailable
from sordino.app.protocol.frames import Usage
from sordino.app.release.release import Release
from sordino.app.release.summary import ReleaseSummary
from sordino.app.serving.billing import Bill
from sordino.app.serving.context import RequestContext
from sordino.app.serving.offload import Offload
from sordino.app.serving.tasks import spawn
from sordino.app.telemetry.events import RequestEnded
from sordino.app.telemetry.recorder import Recorder
from sordino.metering.budget import (
    Admission,
    Amounts,
    Claim,
    LedgerUnavailableError,
    Refusal,
    Settlement,
)
from sordino.metering.usage import Counts
from sordino.replicas.protocol.request import Route

_HISTORY_TOKEN_S = 1e-6  # the time allowed for settling a long history
_SETTLE_WAIT_S = 2
_SETTLE_PAUSES_S = (0.25, 1, 2, 4, 8, 12, 0)


class Settling:
    def __init__(self, recorder: Recorder, offload: Offload) -> None:
        self._recorder, self._offload = recorder, offload
        self.tasks: set[asyncio.Task[Any]] = set()

    async def admit(self, turn: Turn, claim: Claim, prompt_tokens: int) -> Admission:
        """If this is cut short the hold may exist, or be about to, so it is settled."""
        try:
            answer = await turn.admit(claim)
        except LedgerUnavailableError:
            spawn(self.tasks, self._settle(turn.again(), Settlement(claim.request_id, Amounts())))
            raise ledger_unavailable() from None
        except asyncio.CancelledError:
            used = Amounts(1, prompt_tokens)
            spawn(self.tasks, self._settle(turn.again(), Settlement(claim.request_id, used)))
            raise
        if isinstance(answer, Refusal):
            raise exhausted(answer)
        return answer

    async def end(
        self,
        ctx: RequestContext,
        processed: ProcessedRequest,
        admission: Admission,
        release: Release,
        route: Route,
        bill: Bill,
    ) -> None:
        """Waiting for Settle lets the caller's next request find its slot free at any ingress."""

        def signed() -> Settlement:
            ctx.answered(summary.usage, [each.token for each in summary.outputs[:sent_tokens]])
            outcome, history = json.dumps(ctx.outcome), processed.history(summary)
            return replace(
                used, history=history, outcome=outcome, trace=ctx.traceparent, billed=billed
            )

        async def close() -> None:
            with turn:
                settlement = await self._offload.answer(ctx, tokens, signed)
                self.record(ctx, summary, await self._settle(turn, settlement))

        now_s = asyncio.get_running_loop().time()
        summary = release.summary(processed.arrival_s, route)
        used, tokens = processed.settlement(admission, release, now_s), summary.usage.total_tokens
        sent_tokens = release.outbox.sent_tokens
        if bill.is_unary and ctx.outcome["event"] != "served":
            sent_tokens = 0  # its one frame may have been on its way to the reply
        billed = _counts(bill.add(summary.usage, sent_tokens))
        more_s = tokens * _HISTORY_TOKEN_S if tokens > limits.SMALL_BYTES else 0
        ended_s = ctx.timer.restart(release.ended_s or now_s, more_s)
        processed.note_end(ended_s)
        turn = ctx.turn.again(ended_s)
        await asyncio.wait([spawn(self.tasks, close())], timeout=_SETTLE_WAIT_S)
        await ctx.timer.wait()

    def record(
        self, ctx: RequestContext, summary: ReleaseSummary | None = None, unspent: int | None = None
    ) -> None:
        record, tenant = ctx.facts | ctx.outcome, getattr(ctx, "tenant", None)
        self._recorder.record(ctx.span, RequestEnded(record, tenant, ctx.asked, summary, unspent))

    async def _settle(self, turn: Turn, settlement: Settlement) -> int | None:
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
            async with asyncio.timeout(_SETTLE_WAIT_S):
                while self.tasks:  # a request that is being cancelled has yet to start its Settle
                    await asyncio.wait(self.tasks)


def _counts(usage: Usage) -> Counts:
    return Counts(
        requests=1,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        completion_tokens=usage.completion_tokens,
        microbits=usage.microbits,
    )
