"""A pool's replica as a Ray Serve deployment."""

import asyncio
import time
from contextlib import aclosing
from contextvars import Context
from dataclasses import asdict, replace
from typing import Any

from ray import serve
from redis.asyncio import Redis

from sordino.app.hosting.backends import generator_of, starting
from sordino.app.hosting.heartbeat import Heartbeat
from sordino.app.hosting.levels import LoadPoster
from sordino.app.hosting.peers import Peer
from sordino.app.hosting.quiet import quiet_machine, whereabouts
from sordino.app.hosting.specs import PoolSpec
from sordino.app.hosting.startup_checks import Promise, StartupChecks, engine_settings
from sordino.app.telemetry.spans import engine_attributes
from sordino.app.telemetry.tracing import Tracing, configured_exporter
from sordino.metering.levels.board import LevelBoard
from sordino.metering.presence import live_board, serving_board
from sordino.metering.store import connect
from sordino.replicas.pool.client import in_frames
from sordino.replicas.pool.scaling import Demand
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.request_queue import EngineStats

_REPORTED_TENANTS = 200


class Replica(Peer):
    """One replica of a pool. It joins only if it passes its start-up checks."""

    _is_constructed = False  # Serve calls `__del__` even if `__init__` failed

    async def __init__(self, spec: PoolSpec, pool_id: str) -> None:  # type: ignore[misc]  # Serve awaits it
        folder = await asyncio.to_thread(spec.model.folder_here, not spec.pool.upstream)
        settings = replace(
            engine_settings(spec.pool, folder),
            gpu_share=min(spec.gpus, 1.0) or 1.0,
            public_prefixes=spec.public_prefixes,
            adapters=spec.adapters,
        )
        check = StartupChecks(
            pool_id=pool_id,
            pool=spec.pool,
            settings=settings,
            context_tokens=spec.context_tokens,
            redis_url=spec.redis_url,
            passes=spec.passes,
            quiet=quiet_machine,
            pool_name=spec.name,
            on_gpu=spec.gpus > 0,
        )
        # Serve gives each replica a rank, which its replacement inherits. That picks its URL.
        async with starting(spec, settings, serve.get_replica_context().rank.rank) as backend:
            self._backend, promise = backend, await check(backend)
        backend.join(promise.capabilities)
        self._outputs_of = generator_of(backend, spec.adapters)
        self._takes_adapters = bool(spec.adapters)
        self._promise, self._promise_id, self._served = (pool_id, promise), promise.id, 0
        self._id, self._pool = serve.get_replica_context().replica_id.unique_id, spec.name
        self._demand = Demand()
        self._poster = LoadPoster(self._backend, self._demand)
        self._tracing = Tracing("replica", configured_exporter())
        self._served_at_last_sample = 0
        await self._serve_links(lambda request: in_frames(self._generate(request), request))
        self._heartbeat = Heartbeat(redis := connect(spec.redis_url), "replica")
        self._reporting = asyncio.create_task(self._report(redis, pool_id), context=Context())
        self._is_constructed = True

    async def _generate(self, request: EngineRequest) -> Outputs:
        lacks_adapters = request.adapter and not self._takes_adapters
        if request.promise not in ("", self._promise_id) or lacks_adapters:
            return  # old and new replicas serve side by side in a rollout
        self._served += 1
        if request.wants_load:
            self._poster.wanted.set()
        stream, made = self._demand.open(request, time.monotonic()), []
        facts = {"sordino.replica": self._id, "sordino.resumed_at": len(request.produced)}
        with self._tracing.under(request.trace, "replica generate", facts) as span:
            try:
                async with aclosing(self._outputs_of(request)) as outputs:
                    async for output in outputs:
                        is_last = bool(output.token.finish_reason)
                        self._demand.note_token(stream, is_last, time.monotonic())
                        made.append(output)
                        yield output
            finally:
                self._demand.close(stream)
                if span.is_recording():
                    span.set_attributes(engine_attributes(made))
                    span.set_attribute("sordino.tokens.made", len(made))

    async def promise(self) -> tuple[str, Promise]:
        return self._promise

    async def purge(self, owner: str) -> int:
        return await self._backend.purge(owner)

    async def stats(self) -> EngineStats:
        return self._backend.stats()

    async def check_health(self) -> None:
        self._backend.check_health()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        figures = self._demand.figures(time.monotonic())
        # A pool whose requests all fall between two samples must not shrink to nothing.
        figures["streams"] = max(figures["streams"], self._served > self._served_at_last_sample)
        self._served_at_last_sample = self._served
        return figures

    async def __del__(self) -> None:
        """Finish the running streams and stop the backend. Serve awaits this at the end."""
        if self._is_constructed:
            await self._heartbeat.stop()
            await self._links.drain()
            self._reporting.cancel()
            await self._backend.stop()
            await asyncio.to_thread(self._tracing.close)

    async def _report(self, redis: Redis, pool_id: str) -> None:
        await asyncio.gather(
            self._poster.run(LevelBoard(redis), self._pool, self._id),
            serving_board(redis).keep_posting(pool_id, dict),
            live_board(redis).keep_posting(self._id, self._notice),
        )

    def _notice(self) -> dict[str, Any]:
        now_s = time.monotonic()
        return self._demand.figures(now_s) | {
            "pool": self._pool,
            **whereabouts(),
            "served": self._served,
            "fault": self._backend.fault(),
            "tenants": dict(self._demand.by_tenant(now_s).most_common(_REPORTED_TENANTS)),
            "engine": asdict(self._backend.stats()),
        }
