"""A pool's level and its replicas' loads, in Redis."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from redis.asyncio import Redis

from sordino.metering.bound.budget import NO_LIMIT
from sordino.metering.bound.descent import TICK_S, Change
from sordino.metering.bound.ledger import look_for_lua
from sordino.metering.bound.levels import LEAD_TICKS, LevelPrices, outcome_of
from sordino.metering.bound.look import LAG_LOOK
from sordino.metering.store import REDIS_CLOCK_US, Scripts, redis_key

LEASE_TICKS = round(60 / TICK_S)  # of a cover

# Covers must leave the bucket this part of its size, and enough changes to rise and to come down.
_SPARED_PART, _SPARED_CHANGES = 1 / 8, 2
_LOAD_LIFETIME_S = 1


class Posted(NamedTuple):
    need: int
    busy_s: float
    need_now: int


@dataclass(frozen=True)
class LevelState:
    """A pool's levels and loads. A tenant may learn only the level of a named tick."""

    now_s: float  # on the ledger's clock
    open_tick: int  # the first that can still get a change
    balance: int
    covered_until: int  # the last tick of the cover that was asked for, or -1
    changes: list[Change]  # the latest
    loads: dict[str, Posted]

    @property
    def level(self) -> int:
        return self.changes[-1].step_at(self.open_tick).level


class LevelBoard:
    def __init__(self, redis: Redis, clock: str = REDIS_CLOCK_US) -> None:
        self._run = Scripts(redis, clock).run

    async def read(self, pool: str, prices: LevelPrices | None = None) -> LevelState:
        """Read a pool's state. Without its prices, the balance is 0."""
        return await self._call(pool, prices)

    async def post(self, pool: str, replica: str, load: Posted) -> LevelState:
        return await self._call(pool, None, replica=replica, load=load)

    async def lease_cover(self, pool: str, prices: LevelPrices, cover_id: str) -> LevelState:
        """Buy the price of one late change, or renew the cover that has this id."""
        return await self._call(pool, prices, cover_id=cover_id, lease_ticks=LEASE_TICKS)

    async def change(
        self, pool: str, prices: LevelPrices, latest: Change, change: Change
    ) -> LevelState:
        """Make a change, if it can be paid for and none has come since `latest`.

        If its tick has closed meanwhile, it takes the open one, unless a descent lies between.
        """
        descents = (step.tick for step in latest.steps() if step.tick > change.tick)
        terms = {
            "level": change.level,
            "thrift": change.thrift,
            "outcome": outcome_of(latest, change),
            "after": latest.tick,
            "from": change.tick,
            "before": min(descents, default=NO_LIMIT),
        }
        return await self._call(pool, prices, look=look_for_lua(prices.look), change=terms)

    async def _call(self, pool: str, prices: LevelPrices | None, **args: object) -> LevelState:
        bucket = {"size": 0, "saving": 0, "cover": 0}
        if prices:
            bucket = {"size": prices.size, "saving": prices.saving, "cover": LAG_LOOK.dearest}
            bucket["spared"] = max(
                int(_SPARED_PART * prices.size), _SPARED_CHANGES * prices.look.dearest
            )
        args |= {"tick_us": round(TICK_S * 1e6), "load_us": _LOAD_LIFETIME_S * 10**6}
        args |= {"key": redis_key("level", pool), "loads": redis_key("loads", pool)}
        args |= {"covers": redis_key("covers", pool), "lead": LEAD_TICKS, "bucket": bucket}
        args["closed"] = redis_key("tick", pool)
        now_us, tick, balance, covered_until, changes, *loads = await self._run("level", args)
        posted = {
            replica: Posted._make(json.loads(load))
            for replica, load in zip(loads[::2], loads[1::2], strict=True)
        }
        return LevelState(
            now_s=now_us / 1e6,
            open_tick=tick + LEAD_TICKS,
            balance=max(0, balance),
            covered_until=covered_until,
            changes=[Change(*each) for each in json.loads(changes)],
            loads=posted,
        )
