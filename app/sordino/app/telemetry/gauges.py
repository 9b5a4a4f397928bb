"""Sets the metrics that are read from Redis and not counted."""

import heapq
from collections.abc import Mapping

from prometheus_client import Gauge
from redis.asyncio import Redis

from sordino.app.config.schema import Pool
from sordino.app.telemetry.metrics import Metrics
from sordino.app.telemetry.reservations import Notice, clocks_of, stall_bits_left
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.usage import reserved_shares
from sordino.metering.bound.budget import NO_LIMIT, Account
from sordino.metering.ledger import Kind, Ledger
from sordino.metering.levels.board import LevelBoard
from sordino.metering.levels.prices import level_prices
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import COMPONENTS, Heartbeats, live_board

_NEEDIEST = 20

_Series = tuple[Gauge, tuple[str, ...]]  # with its labels


class Neediest:
    """The few tenants that were last seen with fewest bits, of those that metrics do not name."""

    def __init__(self) -> None:
        self.left: dict[str, float] = {}

    def note(self, tenant: str, part_left: float) -> None:
        self.left[tenant] = part_left
        if len(self.left) > _NEEDIEST:
            self.left = dict(heapq.nsmallest(_NEEDIEST, self.left.items(), key=lambda x: x[1]))


class Gauges:
    def __init__(self, metrics: Metrics, needy: Neediest, registry: Registry, redis: Redis) -> None:
        self._metrics, self._neediest, self._registry = metrics, needy, registry
        self._ledger, self._log, self._live = Ledger(redis), Log(redis), live_board(redis)
        self._levels, self._heartbeats = LevelBoard(redis), Heartbeats(redis)
        self._shown: set[_Series] = set()

    async def update(self, pools: Mapping[str, Pool]) -> None:
        values = await self._read(pools)
        for (gauge, labels), value in values.items():
            gauge.labels(*labels).set(value)
        for gauge, labels in self._shown - values.keys():
            gauge.remove(*labels)
        self._shown = set(values)
        self._metrics.unsealed.set(await self._log.unsealed())
        self._metrics.records.set(await self._log.records())
        for component in COMPONENTS:
            silences_s = await self._heartbeats.silences_s(component)
            self._metrics.lost.labels(component).set(
                sum(s > Heartbeats.SILENT_S for s in silences_s)
            )

    async def _read(self, pools: Mapping[str, Pool]) -> dict[_Series, float]:
        metrics, tenancy = self._metrics, self._registry.spec
        values: dict[_Series, float] = {}
        entries = await self._registry.entries(names := {*metrics.named, *self._neediest.left})
        for name in names:
            tenant = self._registry.policy(name, entries[name]) if name in entries else None
            if tenant and (left := await self._part_left(tenant.account, "tenant")) is not None:
                values[metrics.bits_left, (tenant.pool, name)] = left
                if name in self._neediest.left:
                    self._neediest.left[name] = left
            else:
                self._neediest.left.pop(name, None)
        members = [
            *tenancy.tenants.values(),
            *(each.tenant("") for each in tenancy.templates.values()),
        ]
        for group in {member.group for member in members if member.group}:
            if (left := await self._part_left(group, "group")) is not None:
                values[metrics.group_bits_left, (group.name,)] = left
        notices, shares = await self._live.read(), reserved_shares(tenancy)
        for pool, config in pools.items():
            if pool in shares:
                values |= await self._read_reservations(pool, config, shares[pool], notices)
            if config.adapts:
                state = await self._levels.read(pool, prices := level_prices(config.adapt_bits))
                values[metrics.level, (pool,)] = state.level
                left = state.balance / prices.size
                values[metrics.pool_bits_left, (pool,)] = left
            replicas = [notice for notice in notices.values() if notice.get("pool") == pool]
            values[metrics.replicas, (pool,)] = len(replicas)
            values[metrics.replicas_min, (pool,)] = config.size.min
            values[metrics.replicas_down, (pool,)] = sum(map(_is_down, replicas))
            values[metrics.streams, (pool,)] = sum(notice["streams"] for notice in replicas)
        return values

    async def _read_reservations(
        self, pool: str, config: Pool, shares: Mapping[str, float], notices: Mapping[str, Notice]
    ) -> dict[_Series, float]:
        metrics, clocks = self._metrics, clocks_of(pool, notices)
        values: dict[_Series, float] = {
            (metrics.caution, (pool,)): max((c["caution"] for c in clocks.values()), default=0),
            (metrics.clocks_paused, (pool,)): sum(each["is_paused"] for each in clocks.values()),
        }
        for party, share in shares.items():
            values[metrics.reserved_share, (pool, party)] = share
        for party, bits in (await stall_bits_left(self._ledger, pool, config, shares)).items():
            values[metrics.stall_bits_left, (pool, party)] = bits / config.all_stall_bits
        for replica, clock in clocks.items():
            for kind, count in clock["stalls"].items():
                values[metrics.stalls, (pool, replica, kind)] = count
            own_stalls = sum(each["stalls"] for each in clock["slices"].values())
            values[metrics.stalls, (pool, replica, "reserved")] = own_stalls
            for party, own in clock["slices"].items():
                values[metrics.slice_given, (pool, replica, party)] = own["given_s"]
                values[metrics.slice_used, (pool, replica, party)] = own["used_s"]
        return values

    async def _part_left(self, account: Account, kind: Kind) -> float | None:
        if account.limits.microbits in (0, NO_LIMIT):
            return None
        statement = await self._ledger.statement(account, kind)
        return statement.microbits_unspent / account.limits.microbits


def _is_down(replica: Notice) -> bool:
    """Say whether a replica's engine has a fault. A paused clock has an alert of its own."""
    return bool(replica.get("fault")) and not replica.get("clock", {}).get("is_paused")
