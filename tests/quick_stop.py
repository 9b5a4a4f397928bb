"""Spares each test that listens the fifth of a second that uvicorn takes to stop."""

import asyncio
import contextlib
from types import SimpleNamespace

import uvicorn.server

_PAUSE_S = 0.002


def stop_uvicorn_at_once(patch):
    """Have a server wait for the order to stop instead of polling, and shorten its other pauses."""

    def order_to_stop(server):
        return vars(server).setdefault("order_to_stop", asyncio.Event())

    def set_should_exit(server, should_exit):
        if should_exit:
            order_to_stop(server).set()

    async def main_loop(server):
        while not await server.on_tick(0):  # which also keeps the date in its headers
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await order_to_stop(server).wait()

    should_exit = property(lambda server: order_to_stop(server).is_set(), set_should_exit)
    patch.setattr(uvicorn.Server, "should_exit", should_exit, raising=False)
    patch.setattr(uvicorn.Server, "main_loop", main_loop)
    hurried = vars(asyncio) | {"sleep": lambda _: asyncio.sleep(_PAUSE_S)}
    patch.setattr(uvicorn.server, "asyncio", SimpleNamespace(**hurried))
