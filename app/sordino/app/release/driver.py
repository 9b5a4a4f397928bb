"""Runs a gate on the event loop's clock."""

import asyncio
from enum import Enum, auto
from typing import Protocol

from sordino.app.release.front_clock import FrontClock
from sordino.app.release.hold import Hold
from sordino.metering.gate import Gate, Verdict
from sordino.metering.levels.ladder import TICK_S

POLL_S = 0.005


class Ending(Enum):
    FINISHED = auto()
    GAVE_UP = auto()
    OUT_OF_BITS = auto()
    LEASE_ENDED = auto()


class Stream(Protocol):
    looked_s: float  # when its latest look was to be taken

    def tokens_here(self, wanted: int) -> int:
        """Those of its next frame, or 0 unless that is whole."""

    def end_at(self, max_tokens: int) -> None:
        """Lower the answer's limit, since its budget has no more tokens."""

    def let_through(self, tokens: int) -> bool:
        """True if they were the last."""


async def drive(
    gate: Gate, hold: Hold, stream: Stream, clock: FrontClock, is_unary: bool
) -> Ending:
    """A look is taken when its frame would be written, so that the two need one wake-up.

    It never waits for a replica. So a replica can move a look only through an earlier look, and
    a cancellation cannot fall between a look and its charge.
    """
    loop, shares_wake_ups = asyncio.get_running_loop(), is_unary and clock.front_s
    while True:
        due_s = gate.look_at_s
        if shares_wake_ups:
            await clock.sleep_until(at_s := clock.on_grid(due_s))
        else:
            await clock.wake_at(at_s := max(due_s + clock.dither(), stream.looked_s))
        stream.looked_s = at_s
        if (woke_s := loop.time()) > at_s + TICK_S:
            # The ingress has stalled, so this write is late anyway. Its levels have stalled too,
            # and without a moment to catch up every stream would slip.
            while not gate.knows_level and loop.time() < woke_s + TICK_S:  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
        if not hold.is_leased_at(loop.time()):
            return Ending.LEASE_ENDED
        limit = hold.limit_for(gate.released + gate.frame_tokens)
        if limit is not None and limit < hold.reserve.max_tokens:
            gate.end_at(limit)
            stream.end_at(limit)
        has_bits = gate.may_look(hold.microbits)
        if not has_bits and hold.refusal:
            return Ending.OUT_OF_BITS
        if not has_bits or limit is None:
            _want_more(gate, hold, at_s)
            if hold.is_overdue_at(at_s):
                clock.count_late("look")
            gate.put_off()  # the ledger has yet to answer, which is no reason to end the stream
            continue
        verdict = gate.look(tokens := stream.tokens_here(gate.frame_tokens))
        if verdict is Verdict.GIVE_UP:
            return Ending.GAVE_UP
        if verdict is Verdict.RELEASE and stream.let_through(tokens):
            return Ending.FINISHED
        _want_more(gate, hold, at_s)


def _want_more(gate: Gate, hold: Hold, at_s: float) -> None:
    answer_tokens = hold.reserve.wanted_tokens(gate.released)
    hold.want(answer_tokens, gate.wanted_microbits(answer_tokens), at_s)
