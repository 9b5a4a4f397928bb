"""Waits until a write is on every replica of Redis that a failover could promote."""

import asyncio

from redis.asyncio import Redis
from redis.asyncio.sentinel import SentinelConnectionPool

from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.store import redis_key, unavailable_on_error

_WAIT_MS = 1000  # less than a connection's time limit
_MARKER_S = 600


class NotReplicatedError(LedgerUnavailableError):
    """The master may have the change, but a failover could undo it."""


async def wait_for_replicas(redis: Redis, change_id: str | None = None) -> None:
    """Return once every replica has all that the master has now, and that change among it."""
    with unavailable_on_error():
        if not (needed := await _replicas(redis)):
            return
        # WAIT covers only what came before its own connection's last write.
        async with redis.pipeline(transaction=False) as together:
            together.exists(redis_key("done", change_id or ""))
            together.set(redis_key("done", "wait"), 1, ex=_MARKER_S)
            together.execute_command("WAIT", needed, _WAIT_MS)
            is_there, _, confirmed = await together.execute()
    if change_id and not is_there:
        raise NotReplicatedError("a failover of Redis has undone the change. Make it again.")
    if confirmed < needed:
        raise NotReplicatedError(
            f"the change is in force, but only {confirmed} of Redis's {needed} replicas have it, "
            "so a failover could undo it. Bring the others back, or have Sentinel forget them "
            "with SENTINEL RESET, and then make the change again."
        )


async def _replicas(redis: Redis) -> int:
    """Count the connected replicas, and those that a Sentinel could promote if they returned."""
    connected = int((await redis.info("replication"))["connected_slaves"])
    pool = redis.connection_pool
    if not isinstance(pool, SentinelConnectionPool):
        return connected
    asked = (each.sentinel_slaves(pool.service_name) for each in pool.sentinel_manager.sentinels)
    answers = await asyncio.gather(*asked, return_exceptions=True)
    if not (views := [each for each in answers if not isinstance(each, BaseException)]):
        raise NotReplicatedError(
            "the change is in force, but no Sentinel says which replicas must have it. "
            "Make it again once one answers."
        )
    counts = [connected]
    for view in views:
        down = [each for each in view if each["is_sdown"]]
        promotable = sum(each["slave-priority"] != 0 for each in down)
        counts.append(max(connected, len(view) - len(down)) + promotable)
    return max(counts)
