"""A pool's replica as a Ray Serve deployment."""

import asyncio
from contextvars import Context
from dataclasses import asdict, replace
from typing import Any

from ray import serve
from redis.asyncio import Redis

from sordino.app.hosting.backends import starting
from sordino.app.hosting.heartbeat import Heartbeat
from sordino.app.hosting.peers import Peer
from sordino.app.hosting.quiet import quiet_machine, whereabouts
from sordino.app.hosting.services import service_of
from sordino.app.hosting.specs import PoolSpec
from sordino.app.hosting.startup_checks import Promise, StartupChecks, engine_settings
from sordino.metering.presence import live_board, serving_board
from sordino.metering.store import connect
from sordino.replicas.scheduler.request_queue import EngineStats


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
            vocab_size=spec.model.vocab_size,
            reservations=spec.reservations,
        )
        # Serve gives each replica a rank, which its replacement inherits. That picks its URL.
        rank = serve.get_replica_context().rank.rank
        async with starting(spec, settings, rank, await check.promised()) as backend:
            self._backend, promise = backend, await check(backend)
        backend.join(promise.capabilities)
        self._promise, redis = (pool_id, promise), connect(spec.redis_url)
        self._id, self._pool = serve.get_replica_context().replica_id.unique_id, spec.name
        self._service = await service_of(spec, backend, promise, redis, self._id)
        self._has_model_clock = promise.clock is not None
        await self._serve_links(self._service.answer)
        self._links.on_post = self._service.receive
        self._heartbeat = Heartbeat(redis, "replica")
        self._reporting = asyncio.create_task(self._report(redis, pool_id), context=Context())
        self._is_constructed = True

    async def promise(self) -> tuple[str, Promise]:
        return self._promise

    async def purge(self, owner: str) -> int:
        return await self._service.purge(owner)

    async def stats(self) -> EngineStats:
        return self._backend.stats()

    async def check_health(self) -> None:
        self._backend.check_health()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._service.sample_demand()

    async def __del__(self) -> None:
        """Finish the running streams and stop the backend. Serve awaits this at the end."""
        if self._is_constructed:
            await self._heartbeat.stop()
            self._service.drain()
            await self._links.drain()
            self._reporting.cancel()
            await self._backend.stop()
            await self._service.close()

    async def _report(self, redis: Redis, pool_id: str) -> None:
        await asyncio.gather(
            self._service.keep_up(),
            serving_board(redis).keep_posting(pool_id, dict),
            live_board(redis).keep_posting(self._id, self._notice),
        )

    def _notice(self) -> dict[str, Any]:
        return {
            "pool": self._pool,
            **whereabouts(),
            "fault": self._backend.fault(),
            "engine": asdict(self._backend.stats()),
            **self._service.notice(),
        }
