"""What a replica must do before it joins its pool, and what the pool keeps of that in Redis."""

import hashlib
import json
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import msgspec
import psutil
from redis.asyncio import Redis

from sordino.app.config.schema import Pool
from sordino.app.hosting.quiet import NeverQuietError, undisturbed
from sordino.app.planning.calibration import Target, choose_pace, pace_on_clock
from sordino.app.protocol.errors import SetupError, logger
from sordino.metering.bound.schedule import Pace
from sordino.metering.store import KEY_PREFIX, connect, redis_key
from sordino.replicas.backends.base import Backend, Capabilities, OptionRange
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.reservations.terms import ClockTerms, Reservation
from sordino.replicas.scheduler.costs import StepCosts

_Measure = Callable[[], Awaitable[Pace | StepCosts]]


@dataclass(frozen=True)
class Promise:
    """What a pool's first replica showed, and every later one must keep to."""

    capabilities: Capabilities
    pace: Pace | None = None  # if it is calibrated
    clock: ClockTerms | None = None  # if it holds reservations

    @property
    def id(self) -> str:
        """A name that is equal for replicas which a tenant could tell apart only by the clock.

        It is never stored, so only the processes of one deployment have to agree on it.
        """
        facts = json.dumps(asdict(self.capabilities), sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    def dumps(self) -> str:
        fields = asdict(self.capabilities) | {"pace": self.pace and asdict(self.pace)}
        if self.clock:
            fields["clock"] = asdict(self.clock)
        return json.dumps(fields)

    @classmethod
    def parse(cls, stored: str | bytes) -> "Promise":
        pace = (fields := json.loads(stored)).pop("pace")
        ranges = tuple(OptionRange._make(each) for each in fields.pop("option_ranges", ()))
        clock = msgspec.convert(fields.pop("clock", None), ClockTerms | None)
        return cls(Capabilities(**fields, option_ranges=ranges), pace and Pace(**pace), clock)


def promise_key(pool_id: str) -> str:
    return f"{KEY_PREFIX}pool:{pool_id}"


def engine_settings(pool: Pool, model_dir: str) -> EngineSettings:
    # Left to itself, torch would get one thread from Ray.
    options = pool.engine.model_dump(exclude={"gpus", "backend", "command", "args"})
    options["device"] = "cpu" if pool.engine.is_on_cpu else pool.engine.device
    settings = EngineSettings(model_dir, speculation=pool.speculation == "ngram", **options)
    return replace(settings, threads=settings.threads or _cores())


def _cores() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores


def pace_key(settings: EngineSettings, hardware: str, passes: int) -> str:
    """Return the key that a pace for this model, hardware and engine is stored under.

    The names and values below are a stored format. A change to any of them loses every pace.
    """
    file = Path(settings.model_dir, "config.json")
    model_config = file.read_text() if file.exists() else ""
    fields: dict[str, object] = {
        "model_dir": settings.model_dir,
        "device": settings.device,
        "kv_cache_tokens": settings.kv_cache_tokens,
        "max_rows": settings.max_rows,
        "max_step_tokens": settings.max_step_tokens,
        "threads": settings.threads,
        "low_priority": settings.low_priority,
        # These three never change a step's cost, so they are always given the same values.
        "gpu_share": 1.0,
        "speculation": False,
        "public_prefixes": (),
    }
    if limits := settings.adapters:
        fields["adapters"] = limits.slots, limits.max_rank
    facts = json.dumps([fields, model_config, hardware, passes], sort_keys=True)
    return f"{KEY_PREFIX}pace:{hashlib.sha256(facts.encode()).hexdigest()}"


def pace_keys(settings: EngineSettings, hardware: str, passes: int, adapts: bool) -> list[str]:
    """Return the key to store a pace under, and then any older key to look under as well."""
    key = pace_key(settings, hardware, passes)
    return [f"{key}:level0"] if adapts else [f"{key}:curve", key]


def costs_key(settings: EngineSettings, hardware: str) -> str:
    """Return the key of the frozen costs that a model clock runs by."""
    return f"{pace_key(settings, hardware, passes=1)}:costs"


async def store_pace(redis: Redis, key: str, pace: Pace, *, overwrite: bool) -> None:
    await redis.set(key, json.dumps(asdict(pace)), nx=not overwrite)


@dataclass(frozen=True)
class StartupChecks:
    """The checks that each replica runs, before any traffic can disturb the measurements."""

    pool_id: str  # new whenever the pool's replicas are all replaced
    pool: Pool
    settings: EngineSettings
    context_tokens: int
    redis_url: str = field(repr=False)
    passes: int = 1
    quiet: Callable[[], AbstractAsyncContextManager[None]] = nullcontext  # around a measurement
    pool_name: str = ""
    on_gpu: bool = False
    vocab_size: int = 0
    reservations: tuple[Reservation, ...] = ()

    async def promised(self) -> Capabilities | None:
        """Return what the pool's first replica showed, if there has been one."""
        async with connect(self.redis_url) as redis:
            stored = await redis.get(promise_key(self.pool_id))
        return Promise.parse(stored).capabilities if stored else None

    async def __call__(self, backend: Backend) -> Promise:
        """Return the pool's promise, making it if there is none. Raise if the backend breaks it."""
        key, own = promise_key(self.pool_id), await backend.capabilities()
        async with connect(self.redis_url) as redis:
            while (stored := await redis.get(key)) is None:
                first = await self._first_promise(backend, own, redis)
                await redis.set(key, first.dumps(), nx=True)
        promised = (promise := Promise.parse(stored)).capabilities
        if promised.is_builtin != own.is_builtin:  # they started together. Its successor will know
            raise SetupError("Only some of this pool's replicas could run the scheduler class.")
        # A backend that is not reproducible may pass by luck, and promises nothing by it.
        if promised.invariant and promised.reproducible and not own.invariant:
            raise SetupError("This replica's outputs depend on the batch, and its pool's do not.")
        if promised.fingerprint not in ("", own.fingerprint):
            raise SetupError(
                f"This replica's outputs, on {backend.hardware}, differ from its pool's, so a "
                "token would tell which one made it. Keep a pool to one kind of `nodes`."
            )
        if promised.follows_schemas and not own.follows_schemas:
            raise SetupError("This replica's server ignores schemas, and its pool's do not.")
        return promise

    async def _first_promise(self, backend: Backend, own: Capabilities, redis: Redis) -> Promise:
        if not self.reservations:
            return Promise(own, await self._pace(backend, own, redis))
        key = costs_key(self.settings, backend.hardware)
        costs = await self._measured(
            redis, own, [key], ["latest_costs"], partial(self._measure, backend)
        )
        clock = ClockTerms.of(
            self.reservations,
            StepCosts(**costs),
            self.settings,
            context_tokens=self.context_tokens,
            is_invariant=own.invariant,
            on_gpu=self.on_gpu,
            vocab_size=self.vocab_size,
        )
        is_calibrated = self.pool.pace == "auto"
        return Promise(own, pace_on_clock(clock, self._target) if is_calibrated else None, clock)

    async def _pace(self, backend: Backend, own: Capabilities, redis: Redis) -> Pace | None:
        costs: StepCosts | None = None

        async def calibrate() -> Pace:
            nonlocal costs
            return choose_pace(costs := await self._measure(backend), self._target)

        if self.pool.pace != "auto":
            return None
        keys = pace_keys(self.settings, backend.hardware, self.passes, self.pool.adapts)
        # A level 0 is too tight to be a fixed pace, but a fixed pace will do as a level 0.
        kinds = ["latest_level0", "latest_pace"] if self.pool.adapts else ["latest_pace"]
        pace = Pace(**await self._measured(redis, own, keys, kinds, calibrate))
        # So that a reservation can be added later, when the machine is never quiet.
        if costs and pace == choose_pace(costs, self._target):  # or that measurement was dropped
            key = costs_key(self.settings, backend.hardware)
            await redis.set(key, json.dumps(asdict(costs)), nx=True)
        return pace

    async def _measured(
        self, redis: Redis, own: Capabilities, keys: list[str], kinds: list[str], measure: _Measure
    ) -> dict[str, float]:
        """Return the figures under one of `keys`, measuring them if need be.

        If the machine is never quiet, the pool's latest of one of these `kinds` stands in.
        """
        latest = [redis_key(kind, self.pool_name) for kind in kinds]
        try:
            stored = await self._stored(redis, own, keys, measure)
        except NeverQuietError as error:
            # The old replica may have gone to free its GPU. Any pace keeps the bound.
            if not (stored := next(filter(None, await redis.mget(latest)), "")):
                raise
            logger.warning("Pool %s keeps its last pace. %s", self.pool_name, error)
        await redis.set(latest[0], stored)
        return dict(json.loads(stored))

    async def _stored(
        self, redis: Redis, own: Capabilities, keys: list[str], measure: _Measure
    ) -> str | bytes:
        while (stored := next(filter(None, await redis.mget(keys)), None)) is None:
            async with self.quiet():
                if not await redis.exists(keys[0]):  # another replica may have had its turn first
                    # Wherever they run, a pool's replicas load a backend that is not ours.
                    pool = None if own.managed else self.pool_name
                    figures = await undisturbed(measure, redis, pool)
                    await redis.set(keys[0], json.dumps(asdict(figures)), nx=True)
        return stored

    @property
    def _target(self) -> Target:
        target = Target.of(self.pool, self.passes, self.on_gpu)
        return target.within(self.context_tokens, self.settings)

    async def _measure(self, backend: Backend) -> StepCosts:
        return await backend.measure(self._target.concurrency, self._target.context_tokens)
