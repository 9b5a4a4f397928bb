"""The client that calls a pool's Ray Serve deployment."""

import asyncio
import contextlib
from collections import defaultdict
from contextlib import aclosing
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator

from sordino.replicas.pool.failover import resuming
from sordino.replicas.pool.routing import Spillway
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest, Route

_STRANDED_S = 0.5
_SILENT_S = 3
_BROADCAST_S = 10


class PoolClient:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle
        self._generate = handle.options(method_name="generate", stream=True)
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

    async def ask_all(self, method: str, *args: object) -> list[Any]:
        """The answers of the replicas that gave one."""
        with contextlib.suppress(Exception):  # Serve raises when there are none
            asked = self._handle.broadcast(method, *args)
            answers = await asked.results_async(timeout_s=_BROADCAST_S, return_exceptions=True)
            return [answer for answer in answers if not isinstance(answer, BaseException)]
        return []

    async def _attempt(self, request: EngineRequest) -> Outputs:
        loop, route = asyncio.get_running_loop(), request.route
        route.was_replaced, heard_s = None, loop.time()
        response: DeploymentResponseGenerator[Any] = self._generate.remote(request)  # type: ignore[assignment]

        watching: asyncio.TimerHandle

        def watch() -> None:
            """A node that vanishes closes no connection. A draining replica goes on sending."""
            nonlocal watching
            watching = loop.call_later(1, watch)
            if route.was_replaced is None:
                route.disrupted = True
            elif loop.time() - heard_s > _SILENT_S and route.was_replaced():
                _cancel(response)

        watching = loop.call_later(_STRANDED_S, watch)
        try:
            # Shielded, since gRPC never frees a message whose reader was cancelled.
            while output := await asyncio.shield(anext(response, None)):
                heard_s = loop.time()
                yield output
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ConnectionError("the call was cancelled under us") from None
        finally:
            watching.cancel()
            _cancel(response)


def _cancel(response: DeploymentResponseGenerator[Any]) -> None:
    """Serve's own `cancel` misses a call that has been routed but not yet read from."""
    routed = response._replica_result_future
    if routed.done() and not routed.cancelled() and routed.exception() is None:
        response._replica_result = routed.result()
    response.cancel()
