"""Both ends of a request's way to a pool: choosing its replica, and sending its tokens back."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from functools import partial
from typing import Protocol

from sordino.replicas.pool.failover import resuming
from sordino.replicas.pool.routing import Spillway, preferences
from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.request import EngineRequest, Route

Frames = AsyncGenerator[list[EngineOutput], None]

_STRANDED_S = 0.5
_LONGEST_HELD_S = 1  # so that a slow replica is not taken for a silent one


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
        route = request.route
        stranded = asyncio.get_running_loop().call_later(_STRANDED_S, route.strand)
        try:
            running = await self._replicas.running()
        finally:
            stranded.cancel()
        route.replica = preferences(request.owner, route, running)[0]
        # One that is dead but still listed counts as having declined.
        with suppress(ConnectionRefusedError):
            async with aclosing(self._replicas.call(route.replica, request)) as frames:
                async for frame in frames:
                    for output in frame:
                        yield output


async def in_frames(outputs: Outputs, request: EngineRequest) -> Frames:
    """A replica's end. The front can use no token until its frame is whole."""
    now = asyncio.get_running_loop().time
    held, count, sent_s = list[EngineOutput](), len(request.produced), now()
    async with aclosing(outputs):
        async for output in outputs:
            held.append(output)
            count += 1
            is_whole = output.token.finish_reason or request.framing.ends_after(count)
            if is_whole or now() - sent_s > _LONGEST_HELD_S:
                yield held
                held, sent_s = [], now()
