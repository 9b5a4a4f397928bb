"""Both ends of a request's way to a pool: choosing its replica, and sending its tokens back."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Protocol

from sordino.replicas.pool.failover import resuming
from sordino.replicas.pool.routing import Spillway, preferences
from sordino.replicas.protocol.outputs import EngineOutput, Outputs, Step
from sordino.replicas.protocol.request import EngineRequest, Route
from sordino.replicas.protocol.tokens import Token

# Outputs as plain tuples, which cross five times quicker than named ones.
Packed = tuple[tuple[Any, ...], int, tuple[Any, ...] | None]
Frames = AsyncGenerator[list[Packed], None]

_STRANDED_S = 0.5
_FAR_AHEAD_S = 0.8
_LONGEST_HELD_S = 1  # so that a slow replica is not taken for a silent one

_new: Any = tuple.__new__
_output, _token, _step = (partial(_new, each) for each in (EngineOutput, Token, Step))


class Replicas(Protocol):
    async def running(self) -> Collection[str]:
        """Waits until there is one."""

    def call(self, replica: str, request: EngineRequest) -> Frames:
        """Raises ConnectionRefusedError if the request was never sent."""


class PoolClient:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self.spillway = Spillway()
        self._routes: defaultdict[str, set[Route]] = defaultdict(set)

    async def generate(self, request: EngineRequest) -> Outputs:
        alike = request.route.alike = self._routes[request.route.conversation]
        alike.add(request.route)
        if spill := request.route.spill:
            request.route.choose = partial(self.spillway.choose, request.route.conversation, spill)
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
                    for token, cached_tokens, step in frame:
                        yield _output((_token(token), cached_tokens, step and _step(step)))


async def in_frames(
    outputs: Outputs, request: EngineRequest
) -> AsyncGenerator[tuple[list[Packed], bool], None]:
    """A replica's end. The front can use no token until its frame is whole.

    Each frame comes with whether it is so far ahead of its gate that it can wait for others.
    """
    now, due = asyncio.get_running_loop().time, request.deadlines if request.is_gated else None
    held, count, sent_s = list[Packed](), len(request.produced), now()
    due_s = now() + due.first_due_s - (due.early.sooner_s if due.early else 0) if due else -math.inf
    async with aclosing(outputs):
        async for output in outputs:
            held.append((output.token[:], output.cached_tokens, output.step and output.step[:]))
            count += 1
            is_whole = output.token.finish_reason or request.framing.ends_after(count)
            if is_whole or now() - sent_s > _LONGEST_HELD_S:
                yield held, due_s - now() > _FAR_AHEAD_S
                due_s += len(held) * due.token_s if due else 0  # at the quickest level
                held, sent_s = [], now()
