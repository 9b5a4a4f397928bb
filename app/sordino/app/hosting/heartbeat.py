"""Keeps a process's heartbeat in Redis, from which its loss is told."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ray import serve
from ray.exceptions import RayError
from redis.asyncio import Redis

from sordino.app.hosting.ray_internals import ask_controller_for_pid
from sordino.app.serving.tasks import repeating
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.presence import EVERY_S, Heartbeats
from sordino.metering.store import unavailable_on_error


async def _own_id() -> str:
    return serve.get_replica_context().replica_id.unique_id


async def controller_pid() -> str:
    """Return the process id of Serve's controller, waiting for as long as it does not answer."""
    while True:
        with suppress(RayError):
            return str(await ask_controller_for_pid())
        await asyncio.sleep(EVERY_S)


async def ledger_run_id(redis: Redis) -> str:
    with unavailable_on_error():
        return str((await redis.info("server")).get("run_id"))


class Heartbeat:
    """The heartbeat of one process, which by default is this one.

    For a process that cannot keep its own, `identify` asks it for its id before each beat.
    """

    def __init__(
        self, redis: Redis, component: str, identify: Callable[[], Awaitable[str]] = _own_id
    ) -> None:
        self._beats, self._component, self._identify = Heartbeats(redis), component, identify
        self._process = ""
        self._beating = repeating(EVERY_S, self._beat)

    async def stop(self) -> None:
        self._beating.cancel()
        await asyncio.wait([self._beating])
        with suppress(LedgerUnavailableError):
            await self._beats.withdraw(self._component, self._process)

    async def _beat(self) -> None:
        self._process = await self._identify()
        await self._beats.beat(self._component, self._process)
