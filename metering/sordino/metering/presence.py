"""Short-lived notices in Redis: which processes run, each replica's state, and tenants' flags."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from typing import Any

from redis.asyncio import Redis

from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.store import KEY_PREFIX, redis_key, unavailable_on_error

EVERY_S = 1.5
COMPONENTS = ("ingress", "meter", "replica", "controller", "ledger")


class Board:
    """Notices that lapse unless they are posted again."""

    def __init__(self, redis: Redis, name: str, lifetime_s: float) -> None:
        self._redis = redis
        self._key = f"{KEY_PREFIX}{name}"
        self._lifetime_s = lifetime_s

    async def post(self, name: str, notice: dict[str, Any]) -> None:
        with unavailable_on_error():
            now_s, _ = await self._redis.time()
            async with self._redis.pipeline() as together:
                together.set(self._notice_key(name), json.dumps(notice), ex=round(self._lifetime_s))
                together.zadd(self._key, {name: now_s})
                together.zremrangebyscore(self._key, "-inf", now_s - self._lifetime_s)
                await together.execute()

    async def read(self) -> dict[str, dict[str, Any]]:
        """Return the notices in order of name, since Redis's order changes with each heartbeat."""
        with unavailable_on_error():
            names = sorted(map(str, await self._redis.zrange(self._key, 0, -1)))
            notices = await self._redis.mget(map(self._notice_key, names)) if names else []
        return {name: json.loads(n) for name, n in zip(names, notices, strict=True) if n}

    async def keep_posting(self, name: str, notice: Callable[[], dict[str, Any]]) -> None:
        while True:
            with contextlib.suppress(LedgerUnavailableError):
                await self.post(name, notice())
            await asyncio.sleep(EVERY_S)

    def _notice_key(self, name: str) -> str:
        return redis_key(self._key.removeprefix(KEY_PREFIX), name)


class Heartbeats:
    """When each process was last heard.

    One that stops in good order withdraws its heartbeat, so a stale one was killed or hangs.
    """

    SILENT_S, _KEPT_S, _KEY = 10, 600, f"{KEY_PREFIX}heartbeats"

    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    async def beat(self, component: str, process: str) -> None:
        with unavailable_on_error():
            now_s, _ = await self._redis.time()
            async with self._redis.pipeline(transaction=False) as together:
                together.zadd(self._KEY, {f"{component} {process}": now_s})
                together.zremrangebyscore(self._KEY, "-inf", now_s - self._KEPT_S)
                await together.execute()

    async def withdraw(self, component: str, process: str) -> None:
        with unavailable_on_error():
            await self._redis.zrem(self._KEY, f"{component} {process}")

    async def silences_s(self, component: str) -> list[float]:
        """Return how long ago each of a component's processes was last heard."""
        with unavailable_on_error():
            now_s, _ = await self._redis.time()
            beats: Any = await self._redis.zrange(self._KEY, 0, -1, withscores=True)
        return [now_s - at_s for name, at_s in beats if name.startswith(f"{component} ")]


def live_board(redis: Redis) -> Board:
    return Board(redis, "live", lifetime_s=5)


def serving_board(redis: Redis) -> Board:
    """Return the board with the ids of the pools that have a running replica."""
    return Board(redis, "serving", lifetime_s=5)


def flag_board(redis: Redis) -> Board:
    return Board(redis, "flag", lifetime_s=3600)
