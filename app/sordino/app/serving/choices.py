"""`n` answers to each prompt. Each is admitted, gated, charged and logged as a request."""

import asyncio
from dataclasses import replace

from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.frames import Collector, Frame, Usage, Writer
from sordino.app.protocol.request import Request
from sordino.app.serving.billing import Bill
from sordino.app.serving.context import RequestContext
from sordino.app.serving.path import RequestPath
from sordino.metering.bound.call import Call


async def generate_choices(
    path: RequestPath, ctx: RequestContext, request: Request, writer: Writer
) -> None:
    """Run a call's choices. If one fails, the rest are cancelled, and the error has the bill."""
    bill = Bill(request.choices, is_unary=isinstance(writer, Collector))
    counter = _ReasoningCounter(writer)
    try:
        if request.choices == 1:
            await path.generate(ctx, request, counter, bill)
        else:
            await _generate_several(path, ctx, request, counter, bill)
    except ApiError as error:
        error.usage = counter.added_to(bill.total) if bill.total else None
        raise


class _ReasoningCounter:
    """A writer that adds the reasoning tokens of all of a call's choices to its usage."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._tokens = 0

    async def begin(self) -> None:
        await self._writer.begin()

    async def write(self, frame: Frame) -> None:
        self._tokens += frame.reasoning_tokens
        if frame.usage and self._tokens:
            frame = replace(frame, usage=self.added_to(frame.usage))
        await self._writer.write(frame)

    def added_to(self, usage: Usage) -> Usage:
        # A call that failed may be billed for fewer tokens than were counted here.
        return replace(usage, reasoning_tokens=min(self._tokens, usage.completion_tokens))


async def _generate_several(
    path: RequestPath, ctx: RequestContext, request: Request, writer: Writer, bill: Bill
) -> None:
    async def generate(index: int, call: Call) -> None:
        own, branch = request.for_choice(index), _Branch(merge, index)
        if index == 0:
            await path.generate(ctx, own, branch, bill)
            return
        async with path.intake.open(ctx.headers, call, first_choice=ctx) as other:
            path.intake.arrive(other)
            path.intake.choose_pool(other, own)
            merge.contexts.append(other)
            await path.generate(other, own, branch, bill)

    async def choice(index: int, call: Call) -> None:
        try:
            await generate(index, call)
        except ApiError:
            bill.has_failed = True  # for a refusal too, before it cancels the others
            raise

    merge = _Merge(writer, request, ctx)
    try:
        async with asyncio.TaskGroup() as choices:
            choices.create_task(choice(0, ctx.call))
            for index, call in enumerate(await ctx.call.further_choices(request.choices - 1), 1):
                choices.create_task(choice(index, call))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class _Merge:
    """The one writer that a call's choices share, and what they wait for together."""

    def __init__(self, writer: Writer, request: Request, first: RequestContext) -> None:
        self.writer, self.contexts, self.unfinished = writer, [first], request.choices
        # Flex choices take their turns apart: waiting for each other, they could fill every slot.
        self.admitted = asyncio.Barrier(1 if request.tier == "flex" else request.choices)
        self.has_begun = False
        self.writing = asyncio.Lock()

    def usage(self) -> Usage | None:
        usages = [ctx.usage() for ctx in self.contexts if ctx.usage]
        return sum(usages[1:], usages[0]) if usages else None


class _Branch:
    """One choice's writer. It numbers its frames, and the last of all gets the whole usage."""

    def __init__(self, merge: _Merge, index: int) -> None:
        self._merge, self._index = merge, index

    async def begin(self) -> None:
        """Send the headers once every choice is admitted, so that a refusal is a plain one."""
        await self._merge.admitted.wait()
        async with self._merge.writing:
            if not self._merge.has_begun:
                self._merge.has_begun = True
                await self._merge.writer.begin()

    async def write(self, frame: Frame) -> None:
        async with self._merge.writing:
            self._merge.unfinished -= frame.finish_reason is not None
            usage = None if self._merge.unfinished else self._merge.usage()
            await self._merge.writer.write(replace(frame, index=self._index, usage=usage))
