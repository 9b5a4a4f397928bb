"""The ledger in Redis: the kernel's budgets, with what was recorded beside their charges."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from redis.asyncio import Redis

from sordino.metering.bound.budget import Account, Amounts
from sordino.metering.bound.ledger import Budgets, account_args, as_of_args
from sordino.metering.names import split_former
from sordino.metering.store import REDIS_CLOCK_US, OrderedScripts, redis_key, unavailable_on_error
from sordino.metering.usage import Reserved, UsagePage, UsageQuery

Kind = Literal["tenant", "group"]

_USAGE_PAGE, _USAGE_PAGE_BYTES = 100, 2**19  # tenants


@dataclass(frozen=True)
class Statement:
    """An account, as its operator sees it."""

    remaining: Amounts
    microbits_unspent: int  # before holds
    running: int
    load: int
    prompt_delay_s: float


class Ledger(Budgets):
    """The ledger in one Redis. `clock` is the Lua that defines `now`, in microseconds."""

    def __init__(self, redis: Redis, clock: str = REDIS_CLOCK_US) -> None:
        super().__init__(OrderedScripts(redis, clock).run, redis_key)
        self._redis = redis

    async def statement(
        self, account: Account, kind: Kind = "tenant", as_of_s: float | None = None
    ) -> Statement:
        """Return an account's balances and its load, for the operator."""
        return await self.statement_at(redis_key(kind, account.name), account, as_of_s)

    async def statement_at(
        self, key: str, account: Account, as_of_s: float | None = None
    ) -> Statement:
        """Return the statement of the account that is stored under this key."""
        args = account_args(key, account) | as_of_args(as_of_s)
        queries, tokens, microbits, unspent, running, load, delay_us = await self._run(
            "statement", args
        )
        return Statement(
            remaining=Amounts(queries, tokens, microbits),
            microbits_unspent=unspent,
            running=running,
            load=load,
            prompt_delay_s=delay_us / 1e6,
        )

    async def causes(self, tenant: str) -> Counter[str]:
        """Return the micro-bits charged in this hour and the 23 before it, by cause."""
        totals: Counter[str] = Counter()
        for flat in await self._run("causes", {"key": redis_key("tenant", tenant)}):
            totals.update(dict(zip(flat[::2], map(int, flat[1::2]), strict=True)))
        return totals

    async def usage(self, query: UsageQuery, as_of_s: float | None = None) -> UsagePage:
        last = (query.hours.stop - 1) // 24
        terms, packed = {"last": last, "generation": query.generation} | as_of_args(as_of_s), []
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

    async def bill_reservations(self, reservations: Sequence[Reserved]) -> None:
        """Bill the present minute of each reservation. It counts once, however many ask."""
        billed = [
            {
                "tenant": redis_key("tenant", each.key.tenant),
                "whose": each.key,
                "pool": each.pool,
                "microshares": each.microshares,
            }
            for each in reservations
        ]
        await self._run("reserved", {"reservations": billed})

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
