"""The ingress as a Ray Serve deployment."""

import asyncio
import contextlib
import gc
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from sordino.app.config import Listen
from sordino.app.errors import SetupError, logger
from sordino.app.hosting.blueprint import Blueprint
from sordino.app.hosting.pool_clients import PoolClients
from sordino.app.listeners import Listeners
from sordino.app.model_files import Model
from sordino.app.path import Plan, RequestPath
from sordino.app.ports import Addresses, free_ports
from sordino.app.prompts import PromptEncoder
from sordino.app.tasks import repeating, spawn
from sordino.app.telemetry.gauges import Gauges
from sordino.app.telemetry.tracing import Tracing, configured_exporter
from sordino.app.telemetry.witness import Witness
from sordino.app.tenancy.access import Access
from sordino.app.tenancy.admin_api import AdminService
from sordino.app.tenancy.roster import Roster
from sordino.app.tls import check_certificates
from sordino.metering.budget import LedgerUnavailableError
from sordino.metering.client import MeterClient
from sordino.metering.directory import Directory, TenantEntry
from sordino.metering.driver import sleep_until
from sordino.metering.keyring import load_keyring
from sordino.metering.ledger import Ledger
from sordino.metering.log import Log
from sordino.metering.presence import flag_board, live_board
from sordino.metering.store import Scripts, check_format, connect
from sordino.metering.timer import ExactTimer
from sordino.replicas.job import cache_owner
from sordino.replicas.text import Vocabulary

_PORT_PATIENCE_S = 15  # for the ingress that this one replaces
_STREAMS_END_S = 3
_ADOPTION_PATIENCE_S = 10


@dataclass(frozen=True)
class Footing:
    """All that an ingress cannot change while it runs."""

    model: Model
    listen: Listen
    drain_s: float
    secrets_file: Path
    redis_url: str = field(repr=False)


class Ingress:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        footing: Footing,
        meter: DeploymentHandle[Any],
        _pools: Sequence[DeploymentHandle[Any]],  # only so that Serve deploys them
    ) -> None:
        # Else each call that a tenant drops is a write to disk on the gates' loop.
        logger.addFilter(lambda record: not str(record.msg).startswith("Cancelling request"))
        check_certificates(footing.listen.tls)
        self._footing, self._keyring = footing, load_keyring(footing.secrets_file)
        self._redis, self._meter = connect(footing.redis_url), MeterClient(meter)
        await check_format(self._redis)
        folder = await asyncio.to_thread(footing.model.folder_here, weights=False)
        self._encoder = await asyncio.to_thread(
            PromptEncoder, folder, footing.model.vocab_size, footing.model.eos_ids
        )
        self._longest_token = Vocabulary(Path(folder, "tokenizer.json")).longest_token_bytes()
        self._pools = PoolClients(self._redis)
        self._log, self._flags = Log(self._redis), flag_board(self._redis)
        self._tasks: set[asyncio.Task[None]] = set()
        self._listen = await self._free_ports()
        self._starting: asyncio.Task[None] | None = None
        self._adopted: Blueprint | None = None
        self._adopting: asyncio.Task[None] | None = None

    async def reconfigure(self, packed: str) -> None:
        """Serve calls this at the start, and with each new config.

        It waits only a while: Serve sends no further config until it returns, and a pool that
        never starts must not keep out the config that mends it.
        """
        if self._adopting:
            self._adopting.cancel()
        self._adopting = spawn(self._tasks, self._adopt(Blueprint.unpack(packed)))
        await asyncio.wait([self._adopting], timeout=_ADOPTION_PATIENCE_S)
        await self.check_health()

    async def check_health(self) -> None:
        if self._adopting and self._adopting.done() and not self._adopting.cancelled():
            self._adopting.result()

    async def describe(self) -> tuple[str, Plan, Addresses] | None:
        return (self._adopted.id, self._path.plan, self._addresses) if self._adopted else None

    async def drain(self) -> None:
        if self._adopted is None:
            return
        self._adopted = None
        await self._listeners.drain()
        await self._path.finish_settling()
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(LedgerUnavailableError):
            for _ in range(2):  # the first may only finish a batch that was cut short
                await self._witness.journal.flush(self._log, self._flags, is_last=True)
        await asyncio.to_thread(self._witness.tracing.close)

    async def __del__(self) -> None:
        """Serve awaits this when it stops the replica."""
        if hasattr(self, "_adopted"):
            await self.drain()

    async def _adopt(self, blueprint: Blueprint) -> None:
        plan = await self._plan(blueprint)
        self._starting = self._starting or spawn(self._tasks, self._start(blueprint, plan))
        await asyncio.shield(self._starting)
        self._switch_to(blueprint, plan)
        self._witness.journal.add({"event": "configured", "deployment_id": blueprint.id})

    async def _start(self, blueprint: Blueprint, plan: Plan) -> None:
        self._roster = roster = Roster(blueprint.prepared.rules, Directory(Scripts(self._redis)))
        await roster.directory.refresh()
        roster.directory.on_tenant_change = self._tenant_changed
        tracing = Tracing("ingress", configured_exporter())
        self._witness = witness = Witness(plan.model, self._keyring.current, tracing)
        access = Access(roster)
        timer = ExactTimer().sleep_until if sys.platform == "linux" else sleep_until
        self._path = RequestPath(plan, access, self._encoder, self._meter, {}, witness, timer)
        admin, listen = AdminService(access, Ledger(self._redis)), self._listen
        self._listeners = Listeners(
            self._path, admin, witness.metrics.scrape, listen, self._footing.drain_s
        )
        self._addresses = Addresses.of(listen)
        while not await self._ledger_answers():  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        # A full collection over torch's and Ray's objects would stall every stream.
        gc.collect()
        gc.freeze()
        sys.setswitchinterval(0.001)  # the longest that a look waits for another thread
        self._switch_to(blueprint, plan)
        await self._listeners.start()
        self._start_chores()

    def _switch_to(self, blueprint: Blueprint, plan: Plan) -> None:
        rules = blueprint.prepared.rules
        # A call that has found its tenant may still need a pool that the new config lacks.
        self._path.plan = replace(plan, pools={**self._path.plan.pools, **plan.pools})
        self._path.engines = self._pools.by_name()
        self._roster.rules, self._witness.model = rules, plan.model
        self._pool_names = list(plan.pools)
        made = (replace(m.tenant(""), template=name) for name, m in rules.templates.items())
        self._witness.metrics.expect([*rules.tenants.values(), *made])
        self._adopted = blueprint

    async def _hear_from_woken_pools(self) -> None:
        if (blueprint := self._adopted) and self._pools.has_unvetted(blueprint):
            plan = await self._plan(blueprint)
            if blueprint is self._adopted and plan != self._path.plan:
                self._switch_to(blueprint, plan)

    async def _plan(self, blueprint: Blueprint) -> Plan:
        config, pools = blueprint.prepared.config, await self._pools.policies(blueprint)
        return Plan(
            config.model_name, pools, self._keyring.cache, self._longest_token, config.lease_s
        )

    def _start_chores(self) -> None:
        witness, live = self._witness, live_board(self._redis)
        own_id = serve.get_replica_context().replica_id.unique_id
        notice = asdict(self._addresses) | {"host": socket.gethostname(), "pid": os.getpid()}
        spawn(self._tasks, live.keep_posting(own_id, lambda: notice))
        self._tasks |= {
            repeating(0.5, self._roster.directory.refresh),
            repeating(0.5, lambda: witness.journal.flush(self._log, self._flags)),
            repeating(1, self._follow_the_ledger),
            repeating(2, self._read_log_key),
            repeating(2, self._hear_from_woken_pools),
        }
        if self._footing.listen.metrics_port is not None:
            gauges = Gauges(witness.metrics, witness.neediest, self._roster, self._redis)
            self._tasks.add(repeating(3, lambda: gauges.update(self._pool_names)))

    async def _follow_the_ledger(self) -> None:
        """Health follows the ledger alone: a replica's state must not show in it."""
        await self._listeners.set_healthy(healthy := await self._ledger_answers())
        self._witness.metrics.ledger_up.set(healthy)

    async def _ledger_answers(self) -> bool:
        try:
            await self._meter.ping()
        except LedgerUnavailableError:
            return False
        return True

    async def _read_log_key(self) -> None:
        keyring = await asyncio.to_thread(load_keyring, self._footing.secrets_file)
        self._witness.log_key = keyring.current

    async def _free_ports(self) -> Listen:
        for _ in range(_PORT_PATIENCE_S):
            with contextlib.suppress(SetupError):
                return free_ports(self._footing.listen)
            await asyncio.sleep(1)
        return free_ports(self._footing.listen)

    def _tenant_changed(self, name: str, old: TenantEntry, new: TenantEntry) -> None:
        is_gone = old.generation != new.generation and old.template is not None
        has_moved = old.template not in (None, new.template)
        if is_gone or has_moved or new.state == "suspended":
            self._path.end_streams(name)
        tenant = self._roster.policy(name, old) if is_gone or has_moved else None
        if tenant and old.state != "removed":
            spawn(self._tasks, self._purge(tenant.pool, cache_owner(name, tenant.cache_group)))

    async def _purge(self, pool: str, owner: str) -> None:
        """Twice, since the blocks of a stream are free only once its ingress has ended it."""
        for wait_s in (0, _STREAMS_END_S):
            await asyncio.sleep(wait_s)
            await self._pools.by_name()[pool].ask_all("purge", owner)
