"""The only way from a replica to a paced client: into an inbox, and out through the gate's looks.

Nothing here waits for a replica, and a replica's error ends nothing. So a replica that is full,
slow, dead or failing is only "not here", which is assumptions 2 and 3.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Generic, TypeVar

from sordino.metering.bound.call import Call
from sordino.metering.bound.gate import Ending, Gate
from sordino.metering.bound.hold import Hold

Output = TypeVar("Output")  # a token, as a replica sends it

POLL_S, _CATCH_UP_S = 0.005, 0.1


class Inbox(Generic[Output]):
    """What a replica has sent of one answer, and how much of that has been released."""

    def __init__(self, max_tokens: int, is_last: Callable[[Output], bool]) -> None:
        self.max_tokens = max_tokens
        self.released_tokens = 0
        self.is_finished = False  # its last frame has been released
        self.ready_s: list[float] = []  # when each token came. This is for the operator alone
        self._outputs: list[Output] = []
        self._is_last = is_last

    def put(self, output: Output, now_s: float) -> None:
        self._outputs.append(output)
        self.ready_s.append(now_s)

    def tokens_here(self, wanted: int) -> int:
        """Return the size of the next frame if all of it is here, and else 0.

        The size follows from `wanted` and the answer's length, and never from what was ready.
        """
        waiting = len(self._outputs) - self.released_tokens
        if waiting >= wanted:
            return wanted
        return waiting if waiting and self._is_last(self._outputs[-1]) else 0

    def release(self, tokens: int) -> list[Output]:
        """Count the next frame as released, and return it."""
        start, self.released_tokens = self.released_tokens, self.released_tokens + tokens
        frame = self._outputs[start : self.released_tokens]
        # No more than `max_tokens` are held, whatever the replica says.
        self.is_finished = self._is_last(frame[-1]) or self.released_tokens == self.max_tokens
        return frame


class GatedStream(Generic[Output]):
    """Runs one gate on its call's clock, for as long as its hold pays."""

    def __init__(
        self,
        *,
        call: Call,
        gate: Gate,
        hold: Hold,
        inbox: Inbox[Output],
        is_unary: bool,
        deliver: Callable[[list[Output]], None],
    ) -> None:
        """Give each released frame to `deliver`, which must not wait for the client."""
        if gate.purse is not hold.purse:
            raise ValueError("a gate must pay from its hold's purse")
        self.last_look_s = 0.0  # when its latest look was to be taken
        self._call, self._gate, self._hold = call, gate, hold
        self._inbox, self._writes, self._deliver = inbox, not is_unary, deliver
        self.tokens_here = inbox.tokens_here  # with `let_through`, it is the gate's `Answer`
        self._may_need_bits = False  # its latest look was paid for, and released nothing
        self._now = asyncio.get_running_loop().time

    async def run(
        self, outputs: AsyncGenerator[Output, None], log_failure: Callable[[Exception], None]
    ) -> Ending:
        """Take in a replica's outputs and take every look. Return why the stream ended."""
        receiving = asyncio.create_task(self._receive(outputs, log_failure))
        try:
            for _ in self._gate.looks(self):
                if ending := await self._wait_for_look():
                    return ending
        finally:
            receiving.cancel()  # and not awaited: that would wait on a replica
        return self._gate.ending or Ending.FINISHED

    def let_through(self, tokens: int) -> bool:
        self._may_need_bits = False
        self._deliver(self._inbox.release(tokens))
        return self._inbox.is_finished

    async def _receive(
        self, outputs: AsyncGenerator[Output, None], log_failure: Callable[[Exception], None]
    ) -> None:
        put, now = self._inbox.put, self._now
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    put(output, now())
        except Exception as error:
            log_failure(error)

    async def _wait_for_look(self) -> Ending | None:
        """Wait until the next look is due and paid for. Return the reason, if it never will be."""
        gate, hold = self._gate, self._hold
        if self._may_need_bits or (hold.must_grow(gate.released_tokens) and self.last_look_s):
            self._want_more()
        self._may_need_bits = True  # unless the coming look releases a frame
        while True:
            at_s = self.last_look_s = await self._call.wait_for_look(
                gate.look_at_s, self.last_look_s, writes=self._writes
            )
            if (now_s := self._now()) > at_s + _CATCH_UP_S:
                await self._let_levels_catch_up(now_s + _CATCH_UP_S)
                now_s = self._now()
            if not hold.is_leased_at(now_s):
                return Ending.LEASE_ENDED
            limit = hold.limit_for(gate.released_tokens + gate.frame_tokens)
            if limit is not None and limit < self._inbox.max_tokens:
                self._count_if_overdue(at_s)  # a punctual ledger might have given more
                self._inbox.max_tokens = limit
                gate.end_at(limit)
            if gate.is_covered:
                if limit is not None:
                    return None
            elif hold.refusal:
                self._count_if_overdue(at_s)
                return Ending.OUT_OF_BITS
            # The ledger has yet to answer, which is no reason to end the stream.
            self._want_more()
            self._count_if_overdue(at_s)
            gate.put_off()

    def _count_if_overdue(self, at_s: float) -> None:
        """Tell the operator that the ledger's slowness has shown, which is assumption 1."""
        if self._hold.is_overdue_at(at_s):
            self._call.clock.count_late("look")

    def _want_more(self) -> None:
        tokens = self._hold.reserve.wanted_tokens(self._gate.released_tokens)
        self._hold.want(tokens, self._gate.wanted_microbits(tokens), self.last_look_s)

    async def _let_levels_catch_up(self, until_s: float) -> None:
        """Wait a moment for the level, when a stall of the ingress has made this write late.

        Its levels have stalled too, and without that moment every stream would slip.
        """
        while not self._gate.knows_level and self._now() < until_s:  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
