"""Runs a gate on the event loop's clock."""

import asyncio
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar

from sordino.app.release.hold import Hold
from sordino.metering.gate import Gate, Verdict
from sordino.metering.levels.ladder import TICK_S

Token = TypeVar("Token")

_POLL_S = 0.005


class Ending(Enum):
    FINISHED = auto()
    GAVE_UP = auto()
    OUT_OF_BITS = auto()
    LEASE_ENDED = auto()


async def sleep_until(when_s: float) -> None:
    await asyncio.sleep(when_s - asyncio.get_running_loop().time())


async def drive(
    gate: Gate, hold: Hold, inbox: deque[Token], release: Callable[[Token, float], bool]
) -> Ending:
    """Hands each token, and its look's scheduled time, to `release` until that says it was last.

    It never waits for a replica. So a replica can move a look only through an earlier look, and
    a cancellation cannot fall between a look and its charge.
    """
    loop = asyncio.get_running_loop()
    while True:
        look_at_s = gate.look_at_s
        await sleep_until(look_at_s)
        if (woke_s := loop.time()) > look_at_s + TICK_S:
            # The ingress has stalled, so this write is late anyway. Its levels have stalled too,
            # and without a moment to catch up every stream would slip.
            while not gate.knows_level and loop.time() < woke_s + TICK_S:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
        if not hold.is_leased_at(loop.time()):
            return Ending.LEASE_ENDED
        if not gate.may_look(hold.microbits):
            if hold.refusal:
                return Ending.OUT_OF_BITS
            gate.put_off()  # the ledger has yet to answer, which is no reason to end the stream
            continue
        verdict = gate.look(token_is_here=bool(inbox))
        if verdict is Verdict.GIVE_UP:
            return Ending.GAVE_UP
        if verdict is Verdict.RELEASE and release(inbox.popleft(), look_at_s):
            return Ending.FINISHED
        hold.want(gate.wanted_microbits)
