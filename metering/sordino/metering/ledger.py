"""Budgets in Redis. Every transition is one script in `lua/`."""

import json
from dataclasses import asdict
from importlib.resources import files
from typing import Any, Self, cast
from urllib.parse import quote

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from sordino.metering.budget import (
    Account,
    Admission,
    Amounts,
    Claim,
    Extension,
    LedgerUnavailableError,
    Refusal,
    Resource,
    Settlement,
)

KEY_PREFIX = "sordino:1:"  # the number is the format of everything under it
REDIS_CLOCK_US = "local time = redis.call('TIME'); local now = time[1] * 1000000 + time[2]"

_TIMEOUT_S = 1.5
_EXPIRE_BATCH = 100
_GROUP_RETRY_S = 60


def connect(url: str) -> Redis:
    # One immediate retry gets past a connection that went stale; scripts are safe to repeat.
    pool = BlockingConnectionPool.from_url(
        url,
        max_connections=64,
        timeout=_TIMEOUT_S,
        socket_timeout=_TIMEOUT_S,
        socket_connect_timeout=_TIMEOUT_S,
        retry=Retry(NoBackoff(), 1),
        decode_responses=True,
    )
    return Redis.from_pool(pool)


class Ledger:
    """`clock` is the Lua that defines `now`, in microseconds."""

    def __init__(self, redis: Redis, clock: str = REDIS_CLOCK_US) -> None:
        self._redis = redis
        lua = files(__package__) / "lua"
        prelude = "\n".join(
            [
                clock,
                f"local PREFIX, args = '{KEY_PREFIX}', cjson.decode(ARGV[1])",
                (lua / "common.lua").read_text(),
            ]
        )
        self._scripts = {
            name: redis.register_script(prelude + (lua / f"{name}.lua").read_text())
            for name in ("admit", "extend", "settle", "expire", "remaining")
        }

    @classmethod
    def from_url(cls, url: str) -> Self:
        return cls(connect(url))

    async def close(self) -> None:
        await self._redis.aclose()

    async def admit(self, claim: Claim) -> Admission | Refusal:
        accounts = [_policy("tenant", claim.tenant)]
        if claim.group:
            accounts.append(_policy("group", claim.group))
        args = {
            "id": claim.request_id,
            "accounts": accounts,
            "hold": asdict(claim.hold),
            "lease_us": _us(claim.lease_s),
        }
        if claim.prompt:
            args["prompt"] = asdict(claim.prompt) | {"max_wait_us": _us(claim.prompt.max_wait_s)}
        match await self._run("admit", args):
            case ["admitted", delay_us, cached_tokens]:
                return Admission(delay_us / 1e6, cached_tokens)
            case ["refused", *reason]:
                return _refusal(*reason)
        raise LedgerUnavailableError("the request was closed before its admission arrived")

    async def extend(self, request_id: str, microbits: int) -> Extension | None:
        match await self._run("extend", {"id": request_id, "microbits": microbits}):
            case ["extended", total]:
                return Extension(total)
            case ["refused", total, *reason]:
                return Extension(total, _refusal(*reason))
        return None

    async def settle(self, settlement: Settlement) -> None:
        args = {"id": settlement.request_id, "used": asdict(settlement.used)}
        if history := settlement.history:
            args["history"] = asdict(history) | {"lifetime_us": _us(history.lifetime_s)}
        if tally := settlement.tally:
            args["tally"] = {"key": _key("tally", tally.name), "counts": tally.counts}
        await self._run("settle", args)

    async def expire(self) -> None:
        while await self._run("expire", {"batch": _EXPIRE_BATCH}) == _EXPIRE_BATCH:
            pass

    async def remaining(self, tenant: Account) -> Amounts:
        return Amounts(*await self._run("remaining", _policy("tenant", tenant)))

    async def ping(self) -> None:
        # A script, since a server may answer PING and still refuse those.
        await self._run("expire", {"batch": 0})

    async def tally(self, name: str) -> dict[str, int]:
        try:
            counts = await self._redis.hgetall(_key("tally", name))
        except RedisError as error:
            raise LedgerUnavailableError(str(error)) from None
        return {str(counter): int(count) for counter, count in counts.items()}

    async def _run(self, script: str, args: dict[str, Any]) -> Any:
        try:
            return await self._scripts[script](args=[json.dumps(args)])
        except RedisError as error:
            raise LedgerUnavailableError(str(error)) from None


def _us(seconds: float) -> int:
    return round(seconds * 1e6)


def _key(kind: str, name: str) -> str:
    return f"{KEY_PREFIX}{kind}:{quote(name, safe='')}"


def _policy(kind: str, account: Account) -> dict[str, Any]:
    return {
        "key": _key(kind, account.name),
        "limits": asdict(account.limits),
        "per_us": _us(account.per_s),
        "slots": account.slots,
    }


def _refusal(bucket: str, by_group: int, wait_us: int) -> Refusal:
    resource = cast(Resource, "bits" if bucket == "microbits" else bucket)
    if wait_us < 0:
        return Refusal(resource, bool(by_group), None)
    # Any time that followed the shortfall would tell a member how much the others have spent.
    return Refusal(resource, bool(by_group), _GROUP_RETRY_S if by_group else wait_us / 1e6)
