"""Sees that an admitted request is charged, billed and recorded, however it ended."""

import json
from dataclasses import replace
from functools import partial

from sordino.app.admission.modes import Admitted
from sordino.app.protocol.errors import reason_of
from sordino.app.protocol.frames import Usage
from sordino.app.release.release import Release
from sordino.app.release.summary import ReleaseSummary
from sordino.app.serving.billing import Bill
from sordino.app.serving.context import RequestContext
from sordino.app.serving.offload import Offload
from sordino.app.telemetry.events import RequestEnded
from sordino.metering.bound.budget import Amounts, Settlement
from sordino.metering.usage import Counts
from sordino.replicas.protocol.request import Route


async def settle(
    ctx: RequestContext,
    admitted: Admitted,
    release: Release,
    *,
    route: Route,
    bill: Bill,
    offload: Offload,
) -> None:
    """Charge a request for what was released, and wait until its end is due."""

    def completed() -> Settlement:
        """Add the digests for its record and its prefix history, which are slow to make."""
        tokens = [each.token for each in summary.outputs]
        ctx.answered(summary.usage, tokens[:sent_tokens])
        return replace(
            charge,
            history=admitted.mode.history(admitted.processed, [token.id for token in tokens]),
            outcome=json.dumps(ctx.outcome),
            trace=ctx.traceparent,
            billed=billed,
        )

    summary, charge = release.summary(admitted.processed.arrival_s, route), release.settlement()
    sent_tokens, total_tokens = release.outbox.sent_tokens, summary.usage.total_tokens
    if bill.is_unary and ctx.outcome["event"] != "served":
        sent_tokens = 0  # its one frame may have been on its way to the reply
    billed = _counts(bill.add(summary.usage, sent_tokens))
    release.note_end(ctx.call.end(release.last_look_s, total_tokens))
    await admitted.hold.settle(
        build=partial(offload.answer, ctx, total_tokens, completed),
        then=partial(record, ctx, summary),
    )


async def settle_unstarted(ctx: RequestContext, admitted: Admitted, error: Exception) -> None:
    """Return the whole hold of a request that failed before it could be sent to a replica."""

    async def deliver_nothing() -> None:
        ctx.outcome = {"event": "failed", "reason": reason_of(error)}

    async def no_charge() -> Settlement:
        outcome = json.dumps(ctx.outcome)
        return Settlement(ctx.request_id, Amounts(), outcome=outcome, trace=ctx.traceparent)

    try:
        await ctx.call.stream(deliver_nothing)  # or its end would show when the ledger answered
    finally:
        ctx.call.end(last_look_s=None, tokens=0)
        await admitted.hold.settle(build=no_charge, then=partial(record, ctx, None))


def record(
    ctx: RequestContext, summary: ReleaseSummary | None = None, unspent_microbits: int | None = None
) -> None:
    """Tell telemetry that a request has ended. One that was never admitted has no summary."""
    facts = ctx.facts | ctx.outcome
    ended = RequestEnded(facts, ctx.known_tenant, ctx.asked, summary, unspent_microbits)
    ctx.recorder.record(ctx.span, ended)


def _counts(usage: Usage) -> Counts:
    return Counts(
        requests=1,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        completion_tokens=usage.completion_tokens,
        microbits=usage.microbits,
    )
