"""An engine as a Ray Serve deployment."""

import asyncio
import fcntl
import os
import socket
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from contextvars import Context
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from ray import serve

from sordino.app.config import Pool, Upstream
from sordino.app.credentials import key_from_env
from sordino.app.errors import SetupError
from sordino.app.model_files import Model
from sordino.app.telemetry.spans import engine_attributes
from sordino.app.telemetry.tracing import Tracing, configured_exporter
from sordino.app.vetting import Findings, Vetting, engine_settings
from sordino.metering.presence import live_board
from sordino.metering.store import connect
from sordino.replicas.job import Job, Token
from sordino.replicas.scaling import Demand
from sordino.replicas.scheduler import EngineStats
from sordino.replicas.text import Vocabulary
from sordino.replicas.upstream.relay import Relay
from sordino.replicas.upstream.server import Address, Server, UpstreamError

if TYPE_CHECKING:
    from sordino.replicas.worker import EngineWorker

_QUIET_PERCENT, _QUIET_PATIENCE_S = 25, 60
_REPORTED_TENANTS = 200


@dataclass(frozen=True)
class Recipe:
    """All that a pool's replicas are made from. They restart only if it changes."""

    name: str
    pool: Pool
    model: Model
    gpus: float
    public_prefixes: tuple[tuple[int, ...], ...]
    context_tokens: int
    passes: int
    redis_url: str = field(repr=False)


class Replica:
    """It is vetted before any traffic reaches it. If that fails, it never joins."""

    async def __init__(self, recipe: Recipe, pool_id: str) -> None:  # type: ignore[misc]  # Serve awaits it
        folder = await asyncio.to_thread(recipe.model.folder_here, not recipe.pool.upstream)
        settings = replace(
            engine_settings(recipe.pool, folder),
            gpu_share=recipe.gpus or 1.0,
            public_prefixes=recipe.public_prefixes,
        )
        sizes = recipe.context_tokens, recipe.redis_url, recipe.passes
        vet = Vetting(pool_id, recipe.pool, settings, *sizes, _quiet_machine)
        self._worker: EngineWorker | Relay
        if recipe.pool.upstream:
            self._worker, findings = await _vetted_relay(recipe, recipe.pool.upstream, folder, vet)
        else:
            # Imported here so that only engines load torch.
            from sordino.replicas import worker

            self._worker = await asyncio.to_thread(worker.EngineWorker, settings)
            findings = await vet(self._worker)
        self._findings = pool_id, findings
        self._id, self._pool = serve.get_replica_context().replica_id.unique_id, recipe.name
        self._demand = Demand()
        self._tracing = Tracing("replica", configured_exporter())
        reporting = live_board(connect(recipe.redis_url)).keep_posting(self._id, self._notice)
        self._reporting = asyncio.create_task(reporting, context=Context())

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        stream, made = self._demand.open(job, time.monotonic()), []
        facts = {"sordino.replica": self._id, "sordino.resumed_at": len(job.produced)}
        with self._tracing.under(job.trace, "replica generate", facts) as span:
            try:
                async with aclosing(self._worker.generate(job)) as tokens:
                    async for token in tokens:
                        self._demand.note_token(stream, bool(token.finish_reason), time.monotonic())
                        made.append(token)
                        yield token
            finally:
                self._demand.close(stream)
                if span.is_recording():
                    span.set_attributes(
                        {"sordino.tokens.made": len(made), **engine_attributes(made)}
                    )

    async def findings(self) -> tuple[str, Findings]:
        return self._findings

    async def purge(self, owner: str) -> int:
        return await self._worker.purge(owner)

    async def stats(self) -> EngineStats:
        return self._worker.stats()

    async def check_health(self) -> None:
        self._worker.check_health()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._demand.figures(time.monotonic())

    async def __del__(self) -> None:
        """Serve awaits this when it stops the replica."""
        if hasattr(self, "_reporting"):
            self._reporting.cancel()
            await asyncio.to_thread(self._tracing.close)

    def _notice(self) -> dict[str, Any]:
        now_s = time.monotonic()
        return self._demand.figures(now_s) | {
            "pool": self._pool,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "tenants": dict(self._demand.by_tenant(now_s).most_common(_REPORTED_TENANTS)),
            "engine": asdict(self._worker.stats()),
        }


async def _vetted_relay(
    recipe: Recipe, upstream: Upstream, folder: str, vet: Vetting
) -> tuple[Relay, Findings]:
    """Serve gives each replica a rank, which its replacement inherits. That picks its URL."""
    url = upstream.urls[serve.get_replica_context().rank.rank % len(upstream.urls)]
    variable, setting = upstream.api_key_env, f"pools.{recipe.name}.upstream"
    key = key_from_env(variable, f"{setting}.api_key_env", os.environ) if variable else None
    address = Address(url, upstream.model or "", upstream.stall_s, upstream.prefix_cache, key)
    vocabulary, end_id = (
        Vocabulary(Path(folder, "tokenizer.json")),
        min(recipe.model.eos_ids, default=0),
    )
    relay = Relay(Server(address), vocabulary, end_id, recipe.context_tokens)
    try:
        return relay, await vet(
            relay, await relay.checks.cache(), await relay.checks.follows_schemas()
        )
    except UpstreamError as error:
        raise SetupError(f"{setting}: {url} cannot be used: {error}.") from None


@asynccontextmanager
async def _quiet_machine() -> AsyncIterator[None]:
    """One calibration at a time on a machine, once the rest of the service has loaded."""
    path = Path(tempfile.gettempdir(), f"sordino-{os.getuid()}.lock")
    with await asyncio.to_thread(path.open, "a") as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        for _ in range(_QUIET_PATIENCE_S):
            if await asyncio.to_thread(psutil.cpu_percent, 1) < _QUIET_PERCENT:
                break
        yield
