"""Budgets in Redis. Every transition is one script in `lua/`."""

import json
from collections import Counter
from typing import Any, Literal, cast

from redis.asyncio import Redis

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
    Statement,
)
from sordino.metering.names import split_former
from sordino.metering.pace import EARLY_MICROBITS, GROUP_REFUSAL_MICROBITS, GROUP_ROOM_MICROBITS
from sordino.metering.store import REDIS_CLOCK_US, OrderedScripts, redis_key, unavailable_on_error
from sordino.metering.usage import UsagePage, UsageQuery

Kind = Literal["tenant", "group"]

_EXPIRE_BATCH = 100
_GROUP_RETRY_S = 60
_USAGE_PAGE, _USAGE_PAGE_BYTES = 100, 2**19  # tenants


class Ledger:
    """`clock` is the Lua that defines `now`, in microseconds."""

    def __init__(self, redis: Redis, clock: str = REDIS_CLOCK_US) -> None:
        self._redis = redis
        self._run = OrderedScripts(redis, clock).run

    async def admit(self, claim: Claim) -> Admission | Refusal:
        accounts = [account_policy("tenant", claim.tenant)]
        if claim.group:
            accounts.append(account_policy("group", claim.group))
        args = {
            "id": claim.request_id,
            "accounts": accounts,
            "hold": vars(claim.hold),
            "lease_us": _us(claim.lease_s),
            "facts": claim.facts,
        } | _as_of(claim.as_of_s)
        if claim.tier != "default":
            args |= {"tier": claim.tier, "spared": claim.spared_microbits}
        if claim.usage_key:
            args["usage_key"] = json.dumps(claim.usage_key)
        if claim.pool:
            args["pool"] = f"@{claim.pool}"
        if claim.group and claim.prices_group:
            prices = {"room": GROUP_ROOM_MICROBITS, "refusal": GROUP_REFUSAL_MICROBITS}
            args["group_look"] = prices | {"remembered_us": _us(_GROUP_RETRY_S)}
        if claim.prompt:
            args["prompt"] = vars(claim.prompt) | {
                "max_wait_us": _us(claim.prompt.max_wait_s),
                "burst_us": _us(claim.prompt.burst_s),
                "early_saving_us": _us(claim.prompt.early_saving_s),
                "early_microbits": EARLY_MICROBITS,
            }
        match await self._run("admit", args):
            case ["admitted", delay_us, cached, hoped, miss_ppm, miss_us, load, *left]:
                early = hoped, miss_ppm / 1e6, miss_us / 1e6
                return Admission(delay_us / 1e6, cached, *early, load, Amounts(*left))
            case ["refused", *reason]:
                return _refusal(*reason)
        raise LedgerUnavailableError("the request was closed before its admission arrived")

    async def extend(
        self, request_id: str, wanted: Amounts, as_of_s: float | None = None
    ) -> Extension | None:
        args = {"id": request_id} | vars(wanted) | _as_of(as_of_s)
        match await self._run("extend", args):
            case ["extended", tokens, microbits]:
                return Extension(Amounts(1, tokens, microbits))
            case ["refused", tokens, microbits, *reason]:
                return Extension(Amounts(1, tokens, microbits), _refusal(*reason))
        return None

    async def settle(self, settlement: Settlement) -> int | None:
        args = {
            "id": settlement.request_id,
            "used": vars(settlement.used),
            "outcome": settlement.outcome,
            "causes": settlement.causes,
            "was_early": settlement.was_early,
            "billed": settlement.billed,
        } | _as_of(settlement.as_of_s)
        if history := settlement.history:
            args["history"] = vars(history) | {"lifetime_us": _us(history.lifetime_s)}
        if tally := settlement.tally:
            args["tally"] = {"key": redis_key("tally", tally.name), "counts": tally.counts}
        return cast(int | None, await self._run("settle", args))

    async def expire(self) -> None:
        while await self._run("expire", {"batch": _EXPIRE_BATCH}) == _EXPIRE_BATCH:
            pass

    async def remaining(self, tenant: Account, as_of_s: float | None = None) -> Amounts:
        return (await self.statement(tenant, "tenant", as_of_s)).remaining

    async def statement(
        self, account: Account, kind: Kind = "tenant", as_of_s: float | None = None
    ) -> Statement:
        *balances, unspent, running, load, delay_us = await self._run(
            "statement", account_policy(kind, account) | _as_of(as_of_s)
        )
        return Statement(Amounts(*balances), unspent, running, load, delay_us / 1e6)

    async def causes(self, tenant: str) -> Counter[str]:
        """The micro-bits charged in this hour and the 23 before it, by cause."""
        totals: Counter[str] = Counter()
        for flat in await self._run("causes", {"key": redis_key("tenant", tenant)}):
            totals.update(dict(zip(flat[::2], map(int, flat[1::2]), strict=True)))
        return totals

    async def usage(self, query: UsageQuery, as_of_s: float | None = None) -> UsagePage:
        last = (query.hours.stop - 1) // 24
        terms, packed = {"last": last, "generation": query.generation} | _as_of(as_of_s), []
        if query.tenant is None:
            names, terms["has_every_holder"] = await self._billed_tenants(query), True
        elif query.generation is None:
            name, terms["holder"] = split_former(query.tenant)
            names = [name]
        else:
            names = [query.tenant]
        for name in names:  # one by one, so that no Admit waits behind a whole page
            rest = [query.hours.start // 24]
            while rest:
                args = terms | {"key": redis_key("tenant", name), "name": name, "first": rest[0]}
                text, *rest = await self._run("usage", args)
                packed.append((name, text))
                if query.generation is not None:
                    return UsagePage(packed, is_cut=bool(rest))
            if query.tenant is None and UsagePage(packed).size_bytes > _USAGE_PAGE_BYTES:
                return UsagePage(packed, name)
        return UsagePage(packed, names[-1] if len(names) == _USAGE_PAGE else None)

    async def _billed_tenants(self, query: UsageQuery) -> list[str]:
        names: set[Any] = set()
        with unavailable_on_error():
            for key in (redis_key("usage", str(block)) for block in query.blocks):
                names.update(
                    await self._redis.zrangebylex(key, f"({query.after}", "+", 0, _USAGE_PAGE)
                )
        return sorted(names)[:_USAGE_PAGE]

    async def ping(self) -> float:
        # A server may answer PING and still refuse scripts, or writes.
        return int(await self._run("ping", {})) / 1e6

    async def tally(self, name: str) -> dict[str, int]:
        with unavailable_on_error():
            counts = await self._redis.hgetall(redis_key("tally", name))
        return {str(counter): int(count) for counter, count in counts.items()}


def _us(seconds: float) -> int:
    return round(seconds * 1e6)


def _as_of(as_of_s: float | None) -> dict[str, Any]:
    return {} if as_of_s is None else {"as_of_us": _us(as_of_s)}


def account_policy(kind: Kind, account: Account) -> dict[str, Any]:
    return {
        "key": redis_key(kind, account.name),
        "limits": vars(account.limits),
        "per_us": _us(account.per_s),
        "slots": account.slots,
    }


def _refusal(bucket: str, by_group: int, wait_us: int) -> Refusal:
    resource = cast(Resource, "bits" if bucket == "microbits" else bucket)
    if wait_us < 0:
        return Refusal(resource, bool(by_group), None)
    # Any time that followed the shortfall would tell a member how much the others have spent.
    return Refusal(resource, bool(by_group), _GROUP_RETRY_S if by_group else wait_us / 1e6)
