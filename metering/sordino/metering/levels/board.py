"""A pool's level and its replicas' loads, in Redis."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from redis.asyncio import Redis

from sordino.metering.bound.ledger import look_for_lua
from sordino.metering.bound.levels import LEAD_TICKS, TICK_S, LevelPrices
from sordino.metering.store import REDIS_CLOCK_US, Scripts, redis_key

_LOAD_LIFETIME_S = 1


class Posted(NamedTuple):
    need: int
    busy_s: float


@dataclass(frozen=True)
class LevelState:
    """A pool's levels and loads. A tenant may learn only the level of a named tick."""

    now_s: float  # on the ledger's clock
    sealed: int  # the last tick whose level is set
    balance: int
    changes: list[list[int]]  # the latest (tick, level)
    loads: dict[str, Posted]

    @property
    def level(self) -> int:
        return self.changes[-1][1]


class LevelBoard:
    def __init__(self, redis: Redis, clock: str = REDIS_CLOCK_US) -> None:
        self._run = Scripts(redis, clock).run

    async def read(self, pool: str) -> LevelState:
        """Read a pool's state. Its balance is as of the sealed tick."""
        return await self._call(pool)

    async def post(self, pool: str, replica: str, load: Posted) -> LevelState:
        return await self._call(pool, replica=replica, load=load)

    async def seal(self, pool: str, prices: LevelPrices, old: int, new: int) -> LevelState:
        """Set every level up to the lead. The last is `new`, if it is still open and paid for."""
        return await self._call(
            pool,
            bucket={"size": prices.size, "refill": prices.refill},
            look=look_for_lua(prices.look),
            levels=len(prices.look.prices),
            old=old,
            new=new,
        )

    async def _call(self, pool: str, **args: object) -> LevelState:
        times = {"tick_us": round(TICK_S * 1e6), "load_us": _LOAD_LIFETIME_S * 10**6}
        args |= times | {"key": redis_key("level", pool), "loads": redis_key("loads", pool)}
        now_us, sealed, balance, changes, *loads = await self._run(
            "level", args | {"lead": LEAD_TICKS}
        )
        posted = {
            replica: Posted._make(json.loads(load))
            for replica, load in zip(loads[::2], loads[1::2], strict=True)
        }
        return LevelState(
            now_s=now_us / 1e6,
            sealed=sealed,
            balance=balance,
            changes=json.loads(changes),
            loads=posted,
        )
