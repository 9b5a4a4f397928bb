"""Both ends of a request's way to a pool: choosing its replica, and sending its tokens back."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from typing import Protocol

from sordino.replicas.pool.failover import resuming
from sordino.replicas.pool.routing import Spillway, preferences
from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.refusal import RequestRefusedError
from sordino.replicas.protocol.request import EngineRequest, Route

# A replica's answer is some tokens, or the field for which its server refused the request.
Answer = list[EngineOutput] | str
Frames = AsyncGenerator[Answer, None]

_STRANDED_S = 0.5
_FAR_AHEAD_S = 0.8
_LONGEST_HELD_S = 1  # so that a slow replica is not taken for a silent one


class Replicas(Protocol):
    """The replicas of one pool, however they are reached."""

    async def running(self) -> Collection[str]:
        """Return the names of the running replicas, waiting until there is one."""

    def call(self, replica: str, request: EngineRequest) -> Frames:
        """Send a request and yield its frames. Raise ConnectionRefusedError if it was not sent."""


class PoolClient:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self.spillway = Spillway()
        self._routes: defaultdict[str, set[Route]] = defaultdict(set)

    async def generate(self, request: EngineRequest) -> Outputs:
        """Yield a request's tokens from the replica that suits it, failing over as needed."""
        alike = request.route.alike = self._routes[request.route.conversation]
        alike.add(request.route)
        self.spillway.guide(request.route)
        try:
            async with aclosing(resuming(self._attempt, request)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            alike.remove(request.route)
            if not alike:
                del self._routes[request.route.conversation]

    async def _attempt(self, request: EngineRequest) -> Outputs:
        now, route = asyncio.get_running_loop().time, request.route
        started_s = now()
        route.disrupted, was_disrupted = True, route.disrupted  # for as long as there is none
        running = await self._replicas.running()
        route.disrupted = was_disrupted or now() - started_s > _STRANDED_S
        route.replica = preferences(request.owner, route, running)[0]
        # One that is dead but still listed counts as having declined.
        with suppress(ConnectionRefusedError):
            async with aclosing(self._replicas.call(route.replica, request)) as frames:
                async for frame in frames:
                    if isinstance(frame, str):
                        raise RequestRefusedError(frame)
                    for output in frame:
                        yield output


async def in_frames(
    outputs: Outputs, request: EngineRequest
) -> AsyncGenerator[tuple[Answer, bool], None]:
    """Group a replica's tokens into frames, since the front can use none until its frame is whole.

    Each frame comes with whether it is so far ahead of its gate that it can wait for others.
    """
    now = asyncio.get_running_loop().time
    held, count, sent_s = list[EngineOutput](), len(request.produced), now()
    due_s, gap_s = -math.inf, 0.0
    if request.is_gated and (deadlines := request.deadlines):
        due_s = now() + deadlines.first_due_s - (deadlines.early.sooner_s if deadlines.early else 0)
        gap_s = deadlines.schedule.gap_s()  # at the quickest level
    try:
        async with aclosing(outputs):
            async for output in outputs:
                held.append(output)
                count += 1
                is_whole = output.token.finish_reason or request.framing.ends_after(count)
                if is_whole or now() - sent_s > _LONGEST_HELD_S:
                    yield held, due_s - now() > _FAR_AHEAD_S
                    due_s += len(held) * gap_s
                    held, sent_s = [], now()
    except RequestRefusedError as refusal:
        yield refusal.field, False  # as an error, it would cross the link as the replica's failure
