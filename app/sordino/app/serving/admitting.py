"""Takes a request from its arrival to its hold: at once, or for flex when its turn comes."""

import contextlib
import json
from dataclasses import replace

from sordino.app.admission.modes import FLEX_RETRY_S, Admitted, FlexTurn
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError, exhausted, flex_refusal, ledger_errors
from sordino.app.protocol.request import Request
from sordino.app.serving.context import RequestContext
from sordino.app.serving.processing import Claimed, Processor
from sordino.metering.bound.budget import Refusal
from sordino.metering.bound.call import Retry
from sordino.metering.bound.flex import FlexQueues, Place, QueueFullError
from sordino.metering.bound.hold import take_hold

_WAITED_FOR = ("slots", "prompt_clock", "bits")  # a quota is for the tenant to divide


class Admitter:
    def __init__(self, processor: Processor) -> None:
        self._processor, self._queues = processor, FlexQueues()

    async def admit(self, ctx: RequestContext, request: Request, is_unary: bool) -> Admitted:
        async def at_once() -> Admitted:
            return await _admit(ctx, await self._processor.process(ctx, request, is_unary))

        if request.tier == "flex":
            return await self._admit_flex(ctx, request, is_unary)
        return await ctx.call.use_turn(at_once)

    async def _admit_flex(self, ctx: RequestContext, request: Request, is_unary: bool) -> Admitted:
        """Have a flex request wait with no hold. Nothing about that wait follows a replica."""
        claimed: Claimed

        async def join() -> tuple[Claimed, Place]:
            claimed = await self._processor.process(ctx, request, is_unary)
            await ctx.call.wait_for_turn()
            return claimed, self._take_place(stack, ctx, claimed.processed.arrival_s)

        async def attempt(at_s: float) -> Admitted | Retry:
            nonlocal claimed
            claimed = await self._processor.process(ctx, request, is_unary, earlier=claimed)
            return await _try_flex(ctx, claimed, place, at_s, waited_s=at_s - came_s)

        with contextlib.ExitStack() as stack:
            (claimed, place), from_s = await ctx.call.join_queue(join)
            came_s, most_s = ctx.call.came_s, claimed.processed.pool.config.flex_wait_s
            stack.enter_context(ctx.kept_waiting(most_s))
            if admitted := await ctx.call.try_until(from_s + most_s, place, attempt):
                return admitted
        ctx.waited(from_s + most_s - came_s, level=None)
        raise flex_refusal(f"This flex request's turn did not come within {most_s:g} s")

    def _take_place(
        self, stack: contextlib.ExitStack, ctx: RequestContext, arrival_s: float
    ) -> Place:
        """Join the tenant's queue until `stack` closes. A large request takes several places."""
        most = ctx.tenant.flex_places
        place = self._queues.place(
            (ctx.tenant.name, ctx.tenant.pool),
            places=max(1, -(-ctx.call.size_bytes // limits.FLEX_PLACE_BYTES)),
            most_places=most,
            arrival_s=arrival_s,
            front_s=ctx.call.clock.front_s,
        )
        try:
            return stack.enter_context(place)
        except QueueFullError:
            cause = f"The tenant's {most} places for flex requests to wait are taken"
            raise flex_refusal(cause) from None


async def _admit(ctx: RequestContext, claimed: Claimed, flex: FlexTurn | None = None) -> Admitted:
    processed, claim = claimed.processed, flex.claim if flex else claimed.claim
    with ledger_errors():
        hold = await take_hold(ctx.call, claim, processed.reserve, processed.arrival_s)
    if isinstance(hold, Refusal):
        raise exhausted(hold)
    return Admitted(processed, claimed.mode, hold, flex)


async def _try_flex(
    ctx: RequestContext, claimed: Claimed, place: Place, at_s: float, waited_s: float
) -> Admitted | Retry:
    """Try to admit a flex request as if it came at `at_s`. Return that, or when to try again."""
    mode = claimed.mode
    if not mode.has_room_for_flex(ctx.tenant, place.window, at_s):
        return Retry(FLEX_RETRY_S)
    level = await mode.level_at(at_s)
    ctx.waited(waited_s, mode.published(level))
    processed = replace(claimed.processed, arrival_s=at_s, level=level)
    claim = replace(claimed.claim, facts=json.dumps(ctx.facts))
    turn = mode.flex_turn(processed, claim, place.window)
    try:
        return await _admit(ctx, claimed._replace(processed=processed), turn)
    except ApiError as error:
        if error.resource not in _WAITED_FOR or not error.retry_after_s:
            raise
        return Retry(error.retry_after_s if error.by_group else FLEX_RETRY_S)
