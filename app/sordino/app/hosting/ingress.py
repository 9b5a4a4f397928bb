"""The ingress as a Ray Serve deployment."""

import asyncio
import contextlib
import gc
import logging
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from sordino.app.api.grpc.admin import admin_methods
from sordino.app.api.listeners import Listeners
from sordino.app.api.ports import Addresses, free_ports
from sordino.app.config.listen import Listen
from sordino.app.hosting.heartbeat import Heartbeat, controller_pid, ledger_run_id
from sordino.app.hosting.levels import LevelFeed
from sordino.app.hosting.peers import Peers
from sordino.app.hosting.pool_clients import PoolClients
from sordino.app.hosting.quiet import whereabouts
from sordino.app.hosting.scrapes import SharedScrapes
from sordino.app.hosting.specs import ServiceSpec
from sordino.app.inputs.model_files import Model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.protocol.errors import SetupError
from sordino.app.release.timer import ExactTimer
from sordino.app.serving.path import RequestPath
from sordino.app.serving.tasks import repeating
from sordino.app.telemetry.gauges import Gauges
from sordino.app.telemetry.recorder import Recorder
from sordino.app.telemetry.tracing import Tracing, configured_exporter
from sordino.app.tenancy.access import Access
from sordino.app.tenancy.policy import PoolPolicy, TenancySpec, TenantPolicy
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.running import RunningConfig
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.clock import sleep_until
from sordino.metering.bound.tasks import spawn
from sordino.metering.client import MeterClient
from sordino.metering.directory.directory import Directory
from sordino.metering.directory.entries import TenantEntry
from sordino.metering.ledger import Ledger
from sordino.metering.levels.board import LevelBoard
from sordino.metering.log.keyring import load_keyring
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board, live_board
from sordino.metering.store import OrderedScripts, check_format, connect
from sordino.replicas.protocol.request import cache_owner

_log = logging.getLogger(__name__)

_PORT_PATIENCE_S = 15  # for the ingress that this one replaces
_STREAMS_END_S = 3
_ADOPTION_PATIENCE_S = 10


class Ingress:
    """It cannot change its arguments while it runs. The rest comes through `reconfigure`."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        listen: Listen,
        drain_s: float,
        secrets_file: Path,
        redis_url: str,
        meter: DeploymentHandle[Any],
        _pools: Sequence[DeploymentHandle[Any]],  # only so that Serve deploys them
    ) -> None:
        self._drain_s, self._secrets_file = drain_s, secrets_file
        self._keyring = load_keyring(secrets_file)
        self._redis, self._meter = connect(redis_url), MeterClient(Peers(meter))
        await check_format(self._redis)
        self._encoders: dict[Model, PromptEncoder] = {}
        self._pools = PoolClients(self._redis)
        self._log, self._flags = Log(self._redis), flag_board(self._redis)
        self._board, self._fed = LevelBoard(self._redis), set[str]()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._listen = await _free_ports(listen)
        self._heartbeats: list[Heartbeat] = []
        self._certificate_fault = ""
        self._starting: asyncio.Task[None] | None = None
        self._adopted: ServiceSpec | None = None
        self._running: RunningConfig | None = None
        self._adopting: asyncio.Task[None] | None = None
        self._scrapes = SharedScrapes() if listen.processes > 1 else None
        if self._scrapes:
            await self._scrapes.start()

    async def reconfigure(self, packed: str) -> None:
        """Serve calls this at the start, and with each new config.

        It waits only a while: Serve sends no further config until it returns, and a pool that
        never starts must not keep out the config that mends it.
        """
        if self._adopting:
            self._adopting.cancel()
        self._latest = ServiceSpec.unpack(packed)
        if self._adopted:
            removed = self._adopted.deployment_names - self._latest.deployment_names
            self._path.pools.gone |= removed
            spawn(self._tasks, self._end_streams_left_in(removed))
        self._adopting = spawn(self._tasks, self._adopt(self._latest))
        await asyncio.wait([self._adopting], timeout=_ADOPTION_PATIENCE_S)
        await self.check_health()

    async def check_health(self) -> None:
        if self._adopting and self._adopting.done() and not self._adopting.cancelled():
            self._adopting.result()

    async def describe(self) -> tuple[str, dict[str, PoolPolicy], Addresses] | None:
        spec = self._adopted
        return (spec.id, dict(self._path.pools.policies), self._addresses) if spec else None

    async def renew_certificates(self) -> str:
        """Returns why it could not, if so."""
        tls = self._adopted and self._adopted.config.listen.tls
        try:
            if tls and self._listeners.certificates:
                await asyncio.to_thread(self._listeners.certificates.renew, tls)
        except SetupError as error:
            if str(error) != self._certificate_fault:
                _log.error("The last certificates stay in force, since %s", error)
            self._certificate_fault = str(error)
        else:
            self._certificate_fault = ""
        return self._certificate_fault

    async def record_replica_metadata(self) -> dict[str, Any]:
        return await self._scrapes.record_replica_metadata() if self._scrapes else {}

    async def drain(self) -> None:
        if self._adopted is None:
            return
        self._adopted = None
        await asyncio.gather(self._listeners.drain(), *(each.stop() for each in self._heartbeats))
        await self._path.ledger.finish()
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(LedgerUnavailableError):
            for _ in range(2):  # the first may only finish a batch that was cut short
                await self._recorder.journal.flush(self._log, self._flags, is_last=True)
        await asyncio.to_thread(self._recorder.tracing.close)

    async def __del__(self) -> None:
        """Serve awaits this when it stops the replica."""
        if hasattr(self, "_adopted"):
            await self.drain()

    async def _adopt(self, spec: ServiceSpec) -> None:
        for model in spec.models.values():
            await self._load_encoder(model)
        arriving = set[str]()
        if self._adopted:
            arriving = spec.deployment_names - (
                self._adopted.deployment_names - self._path.pools.gone
            )
        pools = await self._pools.policies(spec, arriving)
        running = RunningConfig(spec.tenancy, spec.config.pools)
        await asyncio.to_thread(lambda: running.stored)
        self._starting = self._starting or spawn(self._tasks, self._start(spec, pools))
        await asyncio.shield(self._starting)
        with contextlib.suppress(LedgerUnavailableError):  # then it is done once Redis is back
            await self._registry.prepare(spec.tenancy)
        self._running = running
        await self._publish()
        self._switch_to(spec, pools)
        self._recorder.journal.add({"event": "configured", "deployment_id": spec.id})

    async def _publish(self) -> None:
        if self._running:
            with contextlib.suppress(LedgerUnavailableError):
                await self._running.publish(self._redis)

    async def _load_encoder(self, model: Model) -> None:
        """A model that this node cannot get must not end the service of the others."""
        while model not in self._encoders:
            try:
                self._encoders[model] = await asyncio.to_thread(_encoder, model)
            except SetupError as error:
                if not self._adopted:
                    raise
                _log.error("The last config stays in force, since %s", error)
                await asyncio.sleep(_ADOPTION_PATIENCE_S)

    async def _end_streams_left_in(self, removed: set[str]) -> None:
        """Their replicas are gone by then, and paced tenants would pay for waiting."""
        await asyncio.sleep(self._drain_s)
        if self._adopted:
            self._path.streams.end_in_deployments(removed & self._path.pools.gone)

    async def _start(self, spec: ServiceSpec, pools: dict[str, PoolPolicy]) -> None:
        # On one connection, so that a flood of unknown keys leaves the others free.
        directory = Directory(OrderedScripts(self._redis))
        cluster = ray.get_runtime_context().get_session_name()
        self._registry = registry = Registry(spec.tenancy, directory, cluster)
        await registry.refresh()
        tracing = Tracing("ingress", configured_exporter())
        self._recorder = recorder = Recorder(self._keyring.current, tracing)
        access = Access(registry)
        timer = ExactTimer().sleep_until if sys.platform == "linux" else sleep_until
        secret = self._keyring.cache
        self._path = RequestPath(
            access=access,
            meter=self._meter,
            recorder=recorder,
            scope_secret=secret,
            sleep_until=timer,
        )
        directory.followed.on_tenant_change = self._tenant_changed
        directory.on_departure = self._tenant_left
        admin = admin_methods(access, Ledger(self._redis))
        scrape: Callable[[], Awaitable[bytes]] = partial(asyncio.to_thread, recorder.metrics.scrape)
        if self._scrapes:
            self._scrapes.metrics, scrape = recorder.metrics, self._scrapes.scrape
        self._listen = self._listen.model_copy(update={"tls": spec.config.listen.tls})
        self._listeners = Listeners(self._path, admin, scrape, self._listen, self._drain_s)
        self._addresses = Addresses.of(self._listen)
        while not await self._ledger_answers():  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        # A full collection over torch's and Ray's objects would stall every stream.
        gc.collect()
        gc.freeze()
        gc.set_threshold(5000)  # most of a request's objects are gone by then
        sys.setswitchinterval(0.001)  # the longest that a look waits for another thread
        self._switch_to(spec, pools)
        await self._listeners.start()
        self._start_chores()

    def _switch_to(self, spec: ServiceSpec, pools: dict[str, PoolPolicy]) -> None:
        tenancy = spec.tenancy
        # A call that has found its tenant may still need a pool that the new config lacks.
        self._path.pools.policies = {**self._path.pools.policies, **pools}
        self._path.pools.gone -= spec.deployment_names
        self._path.pools.replicas |= self._pools.by_deployment
        self._path.pools.encoders |= {
            p.deployment: self._encoders[spec.models[n]] for n, p in pools.items()
        }
        self._purge_for_leavers(tenancy)
        self._registry.spec, self._pool_configs = tenancy, spec.config.pools
        made = (replace(m.tenant(""), template=name) for name, m in tenancy.templates.items())
        self._recorder.journal.retain_s = spec.config.log.retain
        self._recorder.metrics.expect([*tenancy.tenants.values(), *made])
        self._adopted = spec
        for name in pools.keys() - self._fed:
            self._feed_levels(name)

    def _feed_levels(self, name: str) -> None:
        feed = LevelFeed(self._board, name, self._path.pools.levels[name])

        async def tick() -> None:
            pool = self._path.pools.policies[name]
            spillway = self._pools.by_deployment[pool.deployment].spillway
            await feed.tick(pool if name in self._pool_configs else None, spillway)

        self._tasks.add(repeating(0, tick))
        self._fed.add(name)

    async def _hear_from_woken_pools(self) -> None:
        if (spec := self._latest) is self._adopted and self._pools.has_unchecked(spec):
            pools = await self._pools.policies(spec)
            if spec is self._latest is self._adopted and pools != self._path.pools.policies:
                self._switch_to(spec, pools)

    async def _follow_rollouts(self) -> None:
        """New replicas serve long before the last old one has gone."""
        for name, old in list(self._path.pools.policies.items()):
            spec = self._latest
            new = await self._pools.rolled(spec, name, old)
            if new is not old and spec is self._latest and self._path.pools.policies[name] is old:
                self._path.pools.policies = {**self._path.pools.policies, name: new}

    def _start_chores(self) -> None:
        recorder, live = self._recorder, live_board(self._redis)
        own_id = serve.get_replica_context().replica_id.unique_id
        notice = asdict(self._addresses) | whereabouts()
        spawn(self._tasks, live.keep_posting(own_id, lambda: notice | self._path.traffic()))
        self._tasks |= {
            repeating(0.5, self._registry.refresh),
            repeating(0.5, lambda: recorder.journal.flush(self._log, self._flags)),
            repeating(0.25, self._follow_rollouts),
            repeating(1, self._follow_the_ledger),
            repeating(2, self._publish),
            repeating(2, self.renew_certificates),
            repeating(2, self._read_log_key),
            repeating(2, self._hear_from_woken_pools),
        }
        self._heartbeats = [
            Heartbeat(self._redis, "ingress"),
            Heartbeat(self._redis, "controller", controller_pid),
            Heartbeat(self._redis, "ledger", partial(ledger_run_id, self._redis)),
        ]
        if self._listen.metrics_port is not None:
            gauges = Gauges(recorder.metrics, recorder.neediest, self._registry, self._redis)
            self._tasks.add(repeating(3, lambda: gauges.update(self._pool_configs)))

    async def _follow_the_ledger(self) -> None:
        """Health follows the ledger alone: a replica's state must not show in it."""
        await self._listeners.set_healthy(healthy := await self._ledger_answers())
        self._recorder.metrics.ledger_up.set(healthy)

    async def _ledger_answers(self) -> bool:
        try:
            await self._path.ledger.ping()
        except LedgerUnavailableError:
            return False
        return True

    async def _read_log_key(self) -> None:
        keyring = await asyncio.to_thread(load_keyring, self._secrets_file)
        self._recorder.log_key = keyring.current

    def _tenant_changed(self, name: str, old: TenantEntry, new: TenantEntry) -> None:
        is_gone = old.generation != new.generation and old.template is not None
        has_moved = old.template not in (None, new.template)
        if is_gone or has_moved or new.state == "suspended":
            self._path.streams.end_for_tenant(name)

    def _tenant_left(self, name: str, template: str) -> None:
        if tenant := self._registry.policy(name, TenantEntry(template)):
            self._purge_cache_of(tenant)

    def _purge_for_leavers(self, new: TenancySpec) -> None:
        """Erases the cache of each tenant that leaves the config, or leaves its cache group."""
        for name, old in self._registry.spec.tenants.items():
            if name not in new.tenants or new.tenants[name].cache_group != old.cache_group:
                self._purge_cache_of(self._registry.policy(name, TenantEntry()) or old)

    def _purge_cache_of(self, tenant: TenantPolicy) -> None:
        for pool in tenant.pools:
            spawn(self._tasks, self._purge(pool, cache_owner(tenant.name, tenant.cache_group)))

    async def _purge(self, pool: str, owner: str) -> None:
        """Twice, since the blocks of a stream are free only once its ingress has ended it."""
        for wait_s in (0, _STREAMS_END_S):
            await asyncio.sleep(wait_s)
            if pool in self._pool_configs:  # else it has gone, with its cache
                await self._pools.purge(self._path.pools.policies[pool].deployment, owner)


def _encoder(model: Model) -> PromptEncoder:
    folder = model.folder_here(weights=False)
    return PromptEncoder(folder, model.vocab_size, model.eos_ids, model.embedder)


async def _free_ports(listen: Listen) -> Listen:
    for _ in range(_PORT_PATIENCE_S):
        with contextlib.suppress(SetupError):
            return free_ports(listen)
        await asyncio.sleep(1)
    return free_ports(listen)
