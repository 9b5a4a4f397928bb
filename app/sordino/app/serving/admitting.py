"""Takes a request from its arrival to its hold: at once, or for flex when its turn comes."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from sordino.app.admission.flex_queue import FlexQueues, Place
from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.protocol.errors import ApiError, flex_refusal
from sordino.app.release.hold import Hold
from sordino.app.release.timer import sleep_until
from sordino.app.serving.context import RequestContext
from sordino.app.serving.settling import Settling
from sordino.app.serving.tasks import uninterrupted
from sordino.metering.budget import Admission, Amounts, Claim, Extension

_T = TypeVar("_T")

Processed = tuple[ProcessedRequest, Claim]
# Given what it made earlier, it returns that unless the tenant's terms have changed since.
Process = Callable[[Processed | None], Awaitable[Processed]]

_WAITED_FOR = ("slots", "prompt_clock", "bits")  # a quota is for the tenant to divide
_RETRY_S = 0.25


class Admitted(NamedTuple):
    processed: ProcessedRequest
    admission: Admission
    hold: Hold


async def opening(ctx: RequestContext, work: Coroutine[Any, Any, _T]) -> _T:
    """On the clock, a cancellation waits until the first answer is due, and so does a refusal.

    Else a caller that left at a chosen instant would learn, from its balance, how far the
    front had got. A refusal cancels the request's other choices.
    """

    async def refusing_on_time() -> _T:
        try:
            return await work
        except ApiError:
            ctx.turn.leave()
            await ctx.timer.wait()
            raise

    return await (uninterrupted(refusing_on_time()) if ctx.timer.clock.front_s else work)


class Admitter:
    def __init__(self, settling: Settling) -> None:
        self._settling, self._queues = settling, FlexQueues()

    async def at_once(self, ctx: RequestContext, process: Process) -> Admitted:
        async def admit() -> Admitted:
            with ctx.turn:
                return await self._admit(ctx, *await process(None))

        return await opening(ctx, admit())

    async def in_turn(self, ctx: RequestContext, process: Process) -> Admitted:
        """Until then it holds nothing, and nothing about it follows a replica."""

        async def join() -> tuple[Processed, Place]:
            with ctx.turn:
                made = await process(None)
                await ctx.turn.wait()
                times_s = made[0].arrival_s, ctx.timer.clock.front_s
                place = self._queues.place(ctx.tenant, ctx.permit.size_bytes, *times_s)
                joined = made, stack.enter_context(place)
            await ctx.timer.wait()
            return joined

        with contextlib.ExitStack() as stack:
            made, place = await opening(ctx, join())
            ctx.permit.excuse()
            stack.enter_context(ctx.kept_waiting(most_s := made[0].pool.config.flex_wait_s))
            try:
                if admitted := await _FlexWait(ctx, process, made, place, self._admit).admitted():
                    return admitted
            except BaseException:
                ctx.turn.leave()  # at once: another choice may be behind it
                ctx.permit.blame()
                raise
        raise flex_refusal(f"This flex request's turn did not come within {most_s:g} s")

    async def _admit(
        self, ctx: RequestContext, processed: ProcessedRequest, claim: Claim
    ) -> Admitted:
        async def extend(wanted: Amounts, at_s: float) -> Extension | None:
            with turn.again(at_s) as later:
                return await later.extend(ctx.request_id, wanted)

        await (turn := ctx.turn).wait()
        if not ctx.timer.clock.front_s:  # else when its headers are due, which is public
            ctx.permit.free_place()
        hold = Hold(extend, claim, processed.reserve, processed.arrival_s, ctx.timer.clock.front_s)
        admission = await self._settling.admit(turn, claim, len(processed.prompt))
        hold.admitted(admission)
        return Admitted(processed, admission, hold)


class _FlexWait:
    """It tries at times that follow only from its arrival and its tenant's earlier answers."""

    def __init__(
        self,
        ctx: RequestContext,
        process: Process,
        made: Processed,
        place: Place,
        admit: Callable[[RequestContext, ProcessedRequest, Claim], Awaitable[Admitted]],
    ) -> None:
        self._ctx, self._process, self._made = ctx, process, made
        self._place, self._admit = place, admit
        self._came_s, self._clock = ctx.came_s, ctx.timer.clock

    async def admitted(self) -> Admitted | None:
        """None if its turn did not come in time."""
        ctx, place = self._ctx, self._place
        at_s = max(ctx.timer.due_s, ctx.timer.from_s)
        until_s = at_s + self._made[0].pool.config.flex_wait_s
        while True:
            try:
                async with asyncio.timeout_at(until_s):
                    ctx.turn = ctx.turn.again(at_s := max(at_s, await place.turn_s()))
                    await sleep_until(at_s)
            except TimeoutError:
                ctx.turn.leave()
                ctx.timer.restart(until_s, 0)
                ctx.waited(until_s - self._came_s, None)
                return None
            with ctx.turn:
                ctx.timer.restart(at_s, 0)
                ctx.came_s = place.tried_s = at_s
                if isinstance(outcome := await opening(ctx, self._attempt(at_s)), Admitted):
                    return outcome
            at_s = max(ctx.timer.due_s, ctx.timer.from_s) + outcome

    async def _attempt(self, at_s: float) -> Admitted | float:
        """If it must wait on, for how long."""
        ctx, window, clock = self._ctx, self._place.window, self._clock
        processed, claim = self._made = await self._process(self._made)
        is_gated = processed.pool.config.is_gated
        if is_gated and not window.has_room(ctx.tenant.account.slots, at_s):
            ctx.turn.leave()
            await ctx.timer.wait()
            return _RETRY_S
        level = await processed.levels.at(at_s) if processed.levels else None
        ctx.waited(at_s - self._came_s, level if is_gated else None)
        claim = replace(claim, facts=json.dumps(ctx.facts))
        try:
            admitted = await self._admit(ctx, *processed.at_turn(claim, at_s, level, window))
        except ApiError as error:
            if error.resource not in _WAITED_FOR or not error.retry_after_s:
                raise
            pause_s = error.retry_after_s if error.by_group else _RETRY_S
        else:
            if clock.front_s and asyncio.get_running_loop().time() > at_s + clock.front_s:
                clock.count_late("answer")  # the next turn shows it, if the headers do not
            return admitted
        await ctx.timer.wait()
        return pause_s
