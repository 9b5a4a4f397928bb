"""The pools that an ingress calls, and what their replicas were found to do."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ray.serve.handle import DeploymentHandle
from redis.asyncio import Redis

from sordino.app.config.placement import exposed_neighbours, may_meet, meets_unpaced_tenants
from sordino.app.config.schema import PaceConfig, Pool
from sordino.app.config.unpaced import paced_share
from sordino.app.hosting.feeds import PoolLinks
from sordino.app.hosting.peers import Peers, ask_all
from sordino.app.hosting.ray_internals import unchecked_handle
from sordino.app.hosting.specs import ServiceSpec
from sordino.app.hosting.startup_checks import Promise, promise_key
from sordino.app.tenancy.policy import PoolPolicy
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.schedule import Pace
from sordino.metering.presence import serving_board
from sordino.metering.store import unavailable_on_error
from sordino.replicas.backends.base import Capabilities
from sordino.replicas.scheduler.paced_share import pace_within


class PoolClients:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self.by_deployment: dict[str, PoolLinks] = {}
        self._handles: dict[str, DeploymentHandle[Any]] = {}
        self._unchecked: set[str] = set()  # ids of pools that have never had a replica
        self._ids: dict[str, dict[str, None]] = {}  # that each deployment has had here

    def has_unchecked(self, spec: ServiceSpec) -> bool:
        return any(pool_id in self._unchecked for _, pool_id in spec.deployments.values())

    async def policies(
        self, spec: ServiceSpec, arriving: Collection[str] = ()
    ) -> dict[str, PoolPolicy]:
        """Return each pool's policy, once it has reached its minimum of replicas.

        An `arriving` deployment must have its minimum now. For any other, once was enough.
        """
        config, policies, adapter_terms = spec.config, {}, spec.config.adapter_terms
        for name, (deployment, pool_id) in spec.deployments.items():
            if deployment not in self._handles:
                handle = unchecked_handle(deployment)
                self._handles[deployment] = handle
                self.by_deployment[deployment] = PoolLinks(Peers(handle), self._redis, name)
            pool = config.pools[name]
            if pool.replicas.min:
                promise = await self._promise(
                    deployment, pool_id, pool.size.min, deployment in arriving
                )
                self._unchecked.discard(pool_id)
            else:
                promise = await self._promise_so_far(pool_id)
            share = paced_share(config, name)
            policies[name] = PoolPolicy(
                config=pool,
                pace=_pace(pool, promise, share),
                capabilities=promise.capabilities,
                context_tokens=promise.capabilities.context_within(spec.context_tokens(name)),
                shares_machine_with=exposed_neighbours(config, spec.hosts, name),
                shares_machine_with_front=may_meet(pool.nodes, config.front_nodes, spec.hosts),
                id=pool_id,
                public_prefixes=spec.public_prefixes[name],
                lease_s=config.lease_s,
                promise="" if pool_id in self._unchecked else promise.id,
                has_neighbours=len(spec.tenancy.meeting[name]) > 1,
                model=config.model_name(name),
                deployment=deployment,
                adapters=adapter_terms.get(name),
                sampling_defaults=spec.models[name].defaults,
                clock=promise.clock,
                has_unpaced_tenants=meets_unpaced_tenants(config, spec.hosts, name),
                paced_share=share,
            )
        return policies

    async def rolled(self, spec: ServiceSpec, name: str, old: PoolPolicy) -> PoolPolicy:
        """Return the policy of the newest running replicas. A rollout can stall, or be undone."""
        deployment, newest = spec.deployments.get(name, (old.deployment, old.id))
        (known := self._ids.setdefault(old.deployment, {}))[old.id] = None
        if known.keys() == {newest} or deployment != old.deployment:
            return old
        running = await serving_board(self._redis).read()
        pool_id = next((each for each in (newest, old.id, *known) if each in running), old.id)
        with unavailable_on_error():
            if pool_id == old.id or not (stored := await self._redis.get(promise_key(pool_id))):
                return old
        pool = spec.config.pools.get(name, old.config)
        promise, context_tokens = Promise.parse(stored), old.context_tokens
        if name in spec.config.pools:
            context_tokens = min(context_tokens, spec.context_tokens(name))
        # Levels come on or off only with the whole config, and so must the pace that suits that.
        pace = pool.adapts == old.config.adapts and _pace(pool, promise, old.paced_share)
        return replace(
            old,
            pace=old.pace and (pace or old.pace),
            capabilities=promise.capabilities,
            context_tokens=promise.capabilities.context_within(context_tokens),
            id=pool_id,
            promise=promise.id,
            clock=promise.clock,
        )

    async def purge(self, deployment: str, owner: str) -> None:
        await ask_all(self._handles[deployment], "purge", owner)

    async def _promise_so_far(self, pool_id: str) -> Promise:
        """Return what a pool that may be at zero has promised, if anything, without waking it."""
        with suppress(LedgerUnavailableError), unavailable_on_error():
            if stored := await self._redis.get(promise_key(pool_id)):
                self._unchecked.discard(pool_id)
                return Promise.parse(stored)
        self._unchecked.add(pool_id)
        return Promise(Capabilities(invariant=False))

    async def _promise(self, deployment: str, pool_id: str, least: int, is_new: bool) -> Promise:
        """Wait until a pool has had `least` replicas, and return their promise.

        It is then stored, so that a later ingress can start whatever state the replicas are in.
        """
        key = f"{promise_key(pool_id)}:ready"
        while True:
            with suppress(LedgerUnavailableError), unavailable_on_error():
                if not is_new and (stored := await self._redis.get(key)):
                    return Promise.parse(stored)
                answers = await ask_all(self._handles[deployment], "promise")
                own = [promise for each, promise in answers if each == pool_id]
                # An old replica is not on the model clock, so nobody is hidden while one serves.
                has_old_beside_clock = len(own) < len(answers) and own and own[0].clock
                if len(own) >= least and not has_old_beside_clock:
                    await self._redis.set(key, own[0].dumps())
                    is_new = False
                    continue
            await asyncio.sleep(0.2)


def _pace(pool: Pool, promise: Promise, share: float) -> Pace | None:
    """Return the pool's stated pace, or else the calibrated one for paced work's share."""
    if isinstance(pool.pace, PaceConfig):
        return Pace(**pool.pace.model_dump())
    return promise.pace and pace_within(promise.pace, share, adapts=pool.adapts)
