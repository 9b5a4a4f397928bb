"""What a replica must do before it joins its pool, and what the pool keeps of that in Redis."""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Protocol

import psutil
from redis.asyncio import Redis

from sordino.app.calibration import Target, choose_pace
from sordino.app.config import Pool
from sordino.app.errors import SetupError
from sordino.metering.pace import Pace
from sordino.metering.store import KEY_PREFIX, connect
from sordino.replicas.costs import StepCosts
from sordino.replicas.job import Cache
from sordino.replicas.settings import EngineSettings


class Engine(Protocol):
    @property
    def hardware(self) -> str: ...

    async def check_invariance(self) -> bool: ...

    async def measure(self, concurrency: int, context_tokens: int) -> StepCosts: ...


@dataclass(frozen=True)
class Findings:
    invariant: bool
    pace: Pace | None  # if it is calibrated
    upstream_cache: Cache | None = None
    follows_schemas: bool = True

    @classmethod
    def parse(cls, stored: str | bytes) -> "Findings":
        fields = json.loads(stored)
        return cls(**fields | {"pace": Pace(**fields["pace"]) if fields["pace"] else None})


def findings_key(pool_id: str) -> str:
    return f"{KEY_PREFIX}pool:{pool_id}"


def engine_settings(pool: Pool, model_dir: str) -> EngineSettings:
    # Left to itself, torch would get one thread from Ray.
    options = pool.engine.model_dump(exclude={"gpus"})
    settings = EngineSettings(model_dir, speculation=pool.speculation == "ngram", **options)
    return replace(settings, threads=settings.threads or _cores())


def _cores() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores


def pace_key(settings: EngineSettings, hardware: str, passes: int) -> str:
    model_config = (Path(settings.model_dir) / "config.json").read_text()
    # None of these changes what a step costs.
    settings = replace(settings, gpu_share=1.0, speculation=False, public_prefixes=())
    facts = json.dumps([asdict(settings), model_config, hardware, passes], sort_keys=True)
    return f"{KEY_PREFIX}pace:{hashlib.sha256(facts.encode()).hexdigest()}"


async def store_pace(redis: Redis, key: str, pace: Pace, *, overwrite: bool) -> None:
    await redis.set(key, json.dumps(asdict(pace)), nx=not overwrite)


@dataclass(frozen=True)
class Vetting:
    """Runs inside each replica, before any traffic can disturb the measurements."""

    pool_id: str  # new whenever the pool's replicas are all replaced
    pool: Pool
    settings: EngineSettings
    context_tokens: int
    redis_url: str = field(repr=False)
    passes: int = 1
    quiet: Callable[[], AbstractAsyncContextManager[None]] = nullcontext  # around a measurement

    async def __call__(
        self, engine: Engine, cache: Cache | None = None, follows_schemas: bool = True
    ) -> Findings:
        """The first replica's findings are the pool's promise, which later ones must keep."""
        key, invariant = findings_key(self.pool_id), await engine.check_invariance()
        async with connect(self.redis_url) as redis:
            while (stored := await redis.get(key)) is None:
                own = Findings(invariant, await self._pace(engine, redis), cache, follows_schemas)
                await redis.set(key, json.dumps(asdict(own)), nx=True)
        promise = Findings.parse(stored)
        # An upstream may pass by luck, and its values are outside the bound anyway.
        if promise.invariant and not invariant and not self.pool.upstream:
            raise SetupError("This replica's outputs depend on the batch, and its pool's do not.")
        loses_salt = cache == "shared" and promise.upstream_cache != "shared"
        if loses_salt or (promise.follows_schemas and not follows_schemas):
            raise SetupError(
                "This upstream ignores the cache salt or schemas, and its pool's do not."
            )
        return promise

    async def _pace(self, engine: Engine, redis: Redis) -> Pace | None:
        if self.pool.pace != "auto":
            return None
        key = pace_key(self.settings, engine.hardware, self.passes)
        while (stored := await redis.get(key)) is None:
            async with self.quiet():
                if not await redis.exists(key):  # another replica may have had its turn first
                    await store_pace(redis, key, await self._calibrate(engine), overwrite=False)
        return Pace(**json.loads(stored))

    async def _calibrate(self, engine: Engine) -> Pace:
        target = Target(passes=self.passes).within(self.context_tokens, self.settings)
        return choose_pace(await engine.measure(target.concurrency, target.context_tokens), target)
