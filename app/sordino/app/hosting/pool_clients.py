"""The pools that an ingress calls, and what their replicas were found to do."""

import asyncio
import json
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ray import serve
from redis.asyncio import Redis

from sordino.app.config import PaceConfig
from sordino.app.hosting.blueprint import Blueprint
from sordino.app.policy import PoolPolicy
from sordino.app.vetting import Findings, findings_key
from sordino.metering.budget import LedgerUnavailableError
from sordino.metering.pace import Pace
from sordino.metering.store import unavailable_on_error
from sordino.replicas.client import PoolClient


class PoolClients:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._clients: dict[str, PoolClient] = {}
        self._unvetted: set[str] = set()  # ids of pools that have never had a replica

    def by_name(self) -> dict[str, PoolClient]:
        return self._clients

    def has_unvetted(self, blueprint: Blueprint) -> bool:
        return any(pool_id in self._unvetted for _, pool_id in blueprint.pools.values())

    async def policies(self, blueprint: Blueprint) -> dict[str, PoolPolicy]:
        """Waits until each pool has first reached its minimum."""
        prepared, policies = blueprint.prepared, {}
        for name, (deployment, pool_id) in blueprint.pools.items():
            if name not in self._clients:
                handle = serve.get_deployment_handle(deployment, _check_exists=False)
                self._clients[name] = PoolClient(handle)
            pool = prepared.config.pools[name]
            if pool.replicas.min:
                findings = await self._findings(self._clients[name], pool_id, pool.size.min)
                self._unvetted.discard(pool_id)
            else:
                findings = await self._findings_so_far(pool_id)
            stated = Pace(**pool.pace.model_dump()) if isinstance(pool.pace, PaceConfig) else None
            policies[name] = PoolPolicy(
                pool,
                stated or findings.pace,
                findings.invariant,
                prepared.context_tokens(name),
                prepared.layout.exposed_neighbours(name),
                prepared.layout.is_beside_the_front(name),
                pool_id,
                prepared.public_prefixes[name],
                findings.upstream_cache,
                findings.follows_schemas,
            )
        return policies

    async def _findings_so_far(self, pool_id: str) -> Findings:
        """A pool at zero is not woken, and promises nothing until it has been."""
        with suppress(LedgerUnavailableError), unavailable_on_error():
            if stored := await self._redis.get(findings_key(pool_id)):
                self._unvetted.discard(pool_id)
                return Findings.parse(stored)
        self._unvetted.add(pool_id)
        return Findings(invariant=False, pace=None)

    async def _findings(self, client: PoolClient, pool_id: str, least: int) -> Findings:
        """Once they are stored, an ingress can start whatever state the replicas are in."""
        key = f"{findings_key(pool_id)}:ready"
        while True:
            with suppress(LedgerUnavailableError), unavailable_on_error():
                if stored := await self._redis.get(key):
                    return Findings.parse(stored)
                answers: list[Any] = await client.ask_all("findings")
                own = [findings for each, findings in answers if each == pool_id]
                if len(own) >= least:
                    await self._redis.set(key, json.dumps(asdict(own[0])))
                    continue
            await asyncio.sleep(0.2)
