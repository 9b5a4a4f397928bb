"""How an ingress takes on a config, and follows its pools while that config is in force."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from sordino.app.hosting.encoders import EncoderLoader
from sordino.app.hosting.front import Front
from sordino.app.hosting.process import IngressProcess
from sordino.app.hosting.specs import ServiceSpec
from sordino.app.serving.tasks import repeating
from sordino.app.tenancy.policy import PoolPolicy
from sordino.app.tenancy.running import RunningConfig
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.tasks import spawn


class ConfigAdopter:
    """Puts each config in force once its models and pools are ready. The first opens the front."""

    def __init__(self, process: IngressProcess, on_listening: Callable[[Front], None]) -> None:
        self.front: Front | None = None  # while a config is in force
        self._process, self._on_listening = process, on_listening
        self._encoders = EncoderLoader()
        self._latest: ServiceSpec | None = None  # the last to arrive, in force or not
        self._published: RunningConfig | None = None  # what the commands are told is in force
        self._adopting: asyncio.Task[None] | None = None
        self._opening: asyncio.Task[Front] | None = None

    def begin(self, spec: ServiceSpec) -> asyncio.Task[None]:
        """Start to adopt a config, in place of any that is still on its way."""
        if self._adopting:
            self._adopting.cancel()
        self._latest = spec
        if self.front:
            removed = self.front.spec.deployment_names - spec.deployment_names
            self.front.path.pools.gone |= removed
            spawn(self._process.tasks, self._end_streams_left_in(removed))
        self._adopting = spawn(self._process.tasks, self._adopt(spec))
        return self._adopting

    def raise_if_failed(self) -> None:
        """Raise the error that ended the adoption of the latest config, if one did."""
        if self._adopting and self._adopting.done() and not self._adopting.cancelled():
            self._adopting.result()

    def withdraw_front(self) -> Front | None:
        """Return the front, so that it can be drained. From now on no config is in force."""
        front, self.front = self.front, None
        return front

    async def _adopt(self, spec: ServiceSpec) -> None:
        for model in spec.models.values():
            await self._encoders.load(model, is_serving=lambda: self.front is not None)
        pools = await self._process.pool_clients.policies(spec, self._arriving_deployments(spec))
        running = RunningConfig(spec.tenancy, spec.config.pools)
        await asyncio.to_thread(lambda: running.stored)  # cached, and slow for many tenants
        if self._opening is None:
            self._opening = spawn(self._process.tasks, self._open_front(spec, pools))
        front = await asyncio.shield(self._opening)
        with contextlib.suppress(LedgerUnavailableError):  # then it is done once Redis is back
            await front.registry.prepare(spec.tenancy)
        self._published = running
        await self._publish()
        self._switch_to(front, spec, pools)
        front.recorder.journal.add({"event": "configured", "deployment_id": spec.id})

    def _arriving_deployments(self, spec: ServiceSpec) -> set[str]:
        """Return the deployments that a config adds to those that are serving."""
        if self.front is None:
            return set()
        serving = self.front.spec.deployment_names - self.front.path.pools.gone
        return spec.deployment_names - serving

    async def _open_front(self, spec: ServiceSpec, pools: dict[str, PoolPolicy]) -> Front:
        front = await Front.build(self._process, spec)
        self._switch_to(front, spec, pools)
        await front.listeners.start()
        self._on_listening(front)
        self._process.tasks.update(
            [
                repeating(0.25, partial(self._follow_rollouts, front)),
                repeating(2, self._publish),
                repeating(2, self._hear_from_woken_pools),
            ]
        )
        return front

    def _switch_to(self, front: Front, spec: ServiceSpec, pools: dict[str, PoolPolicy]) -> None:
        front.switch_to(spec, pools, self._encoders.loaded)
        self.front = front

    async def _publish(self) -> None:
        if self._published:
            with contextlib.suppress(LedgerUnavailableError):
                await self._published.publish(self._process.redis)

    async def _end_streams_left_in(self, removed: set[str]) -> None:
        """End the streams of removed deployments once those have had their time to drain.

        Their replicas are gone by then, and paced tenants would pay for waiting.
        """
        await asyncio.sleep(self._process.drain_s)
        if self.front:
            self.front.path.streams.end_in_deployments(removed & self.front.path.pools.gone)

    async def _hear_from_woken_pools(self) -> None:
        """Take on what a pool promises once its first replica has started."""
        front, spec, clients = self.front, self._latest, self._process.pool_clients
        if front is None or spec is not front.spec or not clients.has_unchecked(spec):
            return
        pools = await clients.policies(spec)
        is_still_in_force = self.front is front and spec is self._latest and spec is front.spec
        if is_still_in_force and pools != front.path.pools.policies:
            self._switch_to(front, spec, pools)

    async def _follow_rollouts(self, front: Front) -> None:
        """Take on the policy of each pool's newest replicas.

        They serve long before the last old one has gone and their config is in force.
        """
        served = front.path.pools
        for name, old in list(served.policies.items()):
            spec = self._latest
            if spec is None:
                return
            new = await self._process.pool_clients.rolled(spec, name, old)
            if new is not old and spec is self._latest and served.policies[name] is old:
                served.policies = {**served.policies, name: new}
