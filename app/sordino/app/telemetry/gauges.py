"""Sets the metrics that are read from Redis and not counted."""

import heapq
from collections.abc import Iterable

from redis.asyncio import Redis

from sordino.app.policy import TenantPolicy
from sordino.app.telemetry.metrics import Metrics
from sordino.app.tenancy.roster import Roster
from sordino.metering.budget import NO_LIMIT, Account
from sordino.metering.ledger import Kind, Ledger
from sordino.metering.log import Log
from sordino.metering.presence import live_board

_NEEDIEST = 20


class Neediest:
    """Of the tenants that metrics do not name, the few that were last seen with least left."""

    def __init__(self) -> None:
        self.left: dict[str, float] = {}

    def note(self, tenant: str, part_left: float) -> None:
        self.left[tenant] = part_left
        if len(self.left) > _NEEDIEST:
            self.left = dict(heapq.nsmallest(_NEEDIEST, self.left.items(), key=lambda x: x[1]))


class Gauges:
    def __init__(self, metrics: Metrics, neediest: Neediest, roster: Roster, redis: Redis) -> None:
        self._metrics, self._neediest, self._roster = metrics, neediest, roster
        self._ledger, self._log, self._live = Ledger(redis), Log(redis), live_board(redis)
        self._shown: set[tuple[str, str]] = set()

    async def update(self, pools: Iterable[str]) -> None:
        metrics, rules, shown = self._metrics, self._roster.rules, set()
        for name in {*metrics.named, *self._neediest.left}:
            tenant = self._policy(name)
            if tenant and (left := await self._part_left(tenant.account, "tenant")) is not None:
                metrics.bits_left.labels(tenant.pool, name).set(left)
                shown.add((tenant.pool, name))
                if name in self._neediest.left:
                    self._neediest.left[name] = left
            else:
                self._neediest.left.pop(name, None)
        for labels in self._shown - shown:
            metrics.bits_left.remove(*labels)
        self._shown = shown
        members = [*rules.tenants.values(), *(each.tenant("") for each in rules.templates.values())]
        for group in {member.group for member in members if member.group}:
            if (left := await self._part_left(group, "group")) is not None:
                metrics.group_bits_left.labels(group.name).set(left)
        notices = (await self._live.read()).values()
        for pool in pools:
            replicas = [notice for notice in notices if notice.get("pool") == pool]
            metrics.replicas.labels(pool).set(len(replicas))
            metrics.streams.labels(pool).set(sum(notice["streams"] for notice in replicas))
        metrics.unsealed.set(await self._log.unsealed())

    def _policy(self, name: str) -> TenantPolicy | None:
        entry = self._roster.entry(name)
        return self._roster.policy(name, entry) if entry else None

    async def _part_left(self, account: Account, kind: Kind) -> float | None:
        if account.limits.microbits in (0, NO_LIMIT):
            return None
        statement = await self._ledger.statement(account, kind)
        return statement.microbits_unspent / account.limits.microbits
