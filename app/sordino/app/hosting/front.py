"""What serves calls in an ingress process: the request path, its listeners and its tenants."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Self

import ray

from sordino.app.api.grpc.admin import admin_methods
from sordino.app.api.listeners import Listeners
from sordino.app.api.ports import Addresses
from sordino.app.hosting.departures import Departures
from sordino.app.hosting.interpreter import shorten_interpreter_pauses
from sordino.app.hosting.levels import LevelFeed
from sordino.app.hosting.process import IngressProcess
from sordino.app.hosting.specs import ServiceSpec
from sordino.app.inputs.model_files import Model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.release.timer import ExactTimer
from sordino.app.serving.path import RequestPath
from sordino.app.serving.tasks import repeating
from sordino.app.telemetry.recorder import Recorder
from sordino.app.telemetry.tracing import Tracing, configured_exporter
from sordino.app.tenancy.access import Access
from sordino.app.tenancy.policy import PoolPolicy
from sordino.app.tenancy.registry import Registry
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.clock import sleep_until
from sordino.metering.directory.directory import Directory
from sordino.metering.ledger import Ledger
from sordino.metering.levels.board import LevelBoard
from sordino.metering.store import OrderedScripts


class Front:
    """The parts that serve calls. They are built for the first config, and outlive later ones."""

    def __init__(
        self, process: IngressProcess, spec: ServiceSpec, directory: Directory, registry: Registry
    ) -> None:
        self.spec, self.registry, self._process = spec, registry, process
        self.recorder = Recorder(process.keyring.current, Tracing("ingress", configured_exporter()))
        access = Access(registry)
        self.path = RequestPath(
            access=access,
            meter=process.meter,
            recorder=self.recorder,
            scope_secret=process.keyring.cache,
            sleep_until=ExactTimer().sleep_until if sys.platform == "linux" else sleep_until,
        )
        self._departures = Departures(
            registry=registry,
            path=self.path,
            purge=process.pool_clients.purge,
            is_configured=lambda pool: pool in self.spec.config.pools,
            tasks=process.tasks,
        )
        directory.followed.on_tenant_change = self._departures.on_tenant_change
        directory.on_departure = self._departures.on_leaving_template
        admin = admin_methods(access, Ledger(process.redis))
        listen = process.listen.model_copy(update={"tls": spec.config.listen.tls})
        self.listeners = Listeners(self.path, admin, self._scraper(), listen, process.drain_s)
        self.addresses = Addresses.of(listen)
        self._level_board = LevelBoard(process.redis)
        self._pools_with_feeds: set[str] = set()

    @classmethod
    async def build(cls, process: IngressProcess, spec: ServiceSpec) -> Self:
        """Build the front, and wait until the ledger answers. It does not listen yet."""
        # On one connection, so that a flood of unknown keys leaves the others free.
        directory = Directory(OrderedScripts(process.redis))
        cluster = ray.get_runtime_context().get_session_name()
        registry = Registry(spec.tenancy, directory, cluster)
        await registry.refresh()
        front = cls(process, spec, directory, registry)
        while not await front.ledger_answers():  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        shorten_interpreter_pauses()
        return front

    async def ledger_answers(self) -> bool:
        try:
            await self.path.ledger.ping()
        except LedgerUnavailableError:
            return False
        return True

    def switch_to(
        self,
        spec: ServiceSpec,
        pools: Mapping[str, PoolPolicy],
        encoders: Mapping[Model, PromptEncoder],
    ) -> None:
        """Put a config in force. Nothing here waits, so no call sees half of it."""
        tenancy, served = spec.tenancy, self.path.pools
        # A call that has found its tenant may still need a pool that the new config lacks.
        served.policies = {**served.policies, **pools}
        served.gone -= spec.deployment_names
        for name, pool in pools.items():
            links = self._process.pool_clients.by_deployment[pool.deployment]
            self._process.tasks.add(links.follow(pool.config, served.clocks[name]))
            served.replicas[pool.deployment] = links.client
            served.encoders[pool.deployment] = encoders[spec.models[name]]
        self.path.streams.end_without_slices(pools)
        self._departures.on_new_config(tenancy)
        self.registry.spec, self.spec = tenancy, spec
        self.path.streams.end_newly_paced()
        self.recorder.journal.retain_s = spec.config.log.retain
        from_templates = [
            replace(template.tenant(""), template=name)
            for name, template in tenancy.templates.items()
        ]
        self.recorder.metrics.expect([*tenancy.tenants.values(), *from_templates])
        for name in pools.keys() - self._pools_with_feeds:
            self._start_level_feed(name)

    def _scraper(self) -> Callable[[], Awaitable[bytes]]:
        """Return what answers a scrape: for this process, or for all those on its machine."""
        if shared := self._process.scrapes:
            shared.metrics = self.recorder.metrics
            return shared.scrape
        return partial(asyncio.to_thread, self.recorder.metrics.scrape)

    def _start_level_feed(self, name: str) -> None:
        feed = LevelFeed(self._level_board, name, self.path.pools.levels[name])

        async def tick() -> None:
            pool = self.path.pools.policies[name]
            links = self._process.pool_clients.by_deployment[pool.deployment]
            in_force = pool if name in self.spec.config.pools else None
            await feed.tick(in_force, links.client.spillway, links.replicas)

        self._process.tasks.add(repeating(0, tick))
        self._pools_with_feeds.add(name)
