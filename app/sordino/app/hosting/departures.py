"""Ends a tenant's streams and purges its cache when it leaves, moves or is suspended."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from sordino.app.serving.path import RequestPath
from sordino.app.tenancy.policy import TenancySpec, TenantPolicy
from sordino.app.tenancy.registry import Registry
from sordino.metering.bound.tasks import spawn
from sordino.metering.directory.entries import TenantEntry
from sordino.replicas.protocol.request import cache_owner

_STREAMS_END_S = 3


class Departures:
    def __init__(
        self,
        *,
        registry: Registry,
        path: RequestPath,
        purge: Callable[[str, str], Awaitable[None]],  # takes a deployment and a cache's owner
        is_configured: Callable[[str], bool],  # whether the config in force has a pool
        tasks: set[asyncio.Task[Any]],
    ) -> None:
        self._registry, self._path, self._tasks = registry, path, tasks
        self._purge, self._is_configured = purge, is_configured

    def on_tenant_change(self, name: str, old: TenantEntry, new: TenantEntry) -> None:
        """End the streams of a tenant that was removed, moved or suspended."""
        is_gone = old.generation != new.generation and old.template is not None
        has_moved = old.template not in (None, new.template)
        if is_gone or has_moved or new.state == "suspended":
            self._path.streams.end_for_tenant(name)

    def on_leaving_template(self, name: str, template: str) -> None:
        """Purge the cache that a tenant had under a template."""
        if tenant := self._registry.policy(name, TenantEntry(template)):
            self._purge_cache_of(tenant)

    def on_new_config(self, new: TenancySpec) -> None:
        """Purge the cache of each tenant that leaves the config, or leaves its cache group.

        Call this while the registry still has the old config.
        """
        for name, old in self._registry.spec.tenants.items():
            if name not in new.tenants or new.tenants[name].cache_group != old.cache_group:
                self._purge_cache_of(self._registry.policy(name, TenantEntry()) or old)

    def _purge_cache_of(self, tenant: TenantPolicy) -> None:
        owner = cache_owner(tenant.name, tenant.cache_group)
        for pool in tenant.pools:
            spawn(self._tasks, self._purge_twice(pool, owner))

    async def _purge_twice(self, pool: str, owner: str) -> None:
        """Purge now and again soon: a stream's blocks are free only once its ingress ends it."""
        for wait_s in (0, _STREAMS_END_S):
            await asyncio.sleep(wait_s)
            if self._is_configured(pool):  # else it has gone, with its cache
                await self._purge(self._path.pools.policies[pool].deployment, owner)
