"""The part of a config that a running ingress can take on, and the pools that it then calls."""

import asyncio
import base64
import json
import pickle
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

from ray import serve
from redis.asyncio import Redis

from sordino.app.config import PaceConfig
from sordino.app.policy import PoolPolicy
from sordino.app.preflight import Prepared
from sordino.app.vetting import Findings, findings_key
from sordino.metering.budget import LedgerUnavailableError
from sordino.metering.pace import Pace
from sordino.metering.store import unavailable_on_error
from sordino.replicas.client import PoolClient


@dataclass(frozen=True)
class Blueprint:
    id: str
    prepared: Prepared
    pools: dict[str, tuple[str, str]]  # each one's deployment and id

    def pack(self) -> str:
        """Serve takes only JSON here. Whoever can set it can already run code on the cluster."""
        return base64.b64encode(pickle.dumps(self)).decode()

    @classmethod
    def unpack(cls, packed: str) -> Self:
        blueprint: Self = pickle.loads(base64.b64decode(packed))
        return blueprint


class PoolClients:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._clients: dict[str, PoolClient] = {}
        self.unvetted: set[str] = set()  # pools that have never had a replica

    def by_name(self) -> dict[str, PoolClient]:
        return self._clients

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
            else:
                findings = await self._findings_so_far(name, pool_id)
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

    async def _findings_so_far(self, name: str, pool_id: str) -> Findings:
        """A pool at zero is not woken, and promises nothing until it has been."""
        with suppress(LedgerUnavailableError), unavailable_on_error():
            if stored := await self._redis.get(findings_key(pool_id)):
                self.unvetted.discard(name)
                return Findings.parse(stored)
        self.unvetted.add(name)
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
