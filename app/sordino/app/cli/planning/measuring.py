"""Measures what makes a pool's tokens or vectors, for `sordino calibrate` and `plan`."""

import asyncio
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from sordino.app.cli.planning.scratch_service import slowdown_in_service
from sordino.app.cli.planning.slowdown import Round
from sordino.app.config.engines import Engine
from sordino.app.config.schema import Config
from sordino.app.hosting.backends import starting
from sordino.app.hosting.quiet import undisturbed
from sordino.app.hosting.specs import PoolSpec, upstream_of
from sordino.app.hosting.startup_checks import engine_settings
from sordino.app.launch.console import progress, warn
from sordino.app.launch.gpus import cluster_gpu_share
from sordino.app.launch.preflight import find_models, with_layers
from sordino.app.planning.calibration import Target, capacity_per_s
from sordino.app.planning.trace import CostSheet
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.policy import TenancySpec
from sordino.metering.store import connect
from sordino.replicas.backends.base import Backend, Capabilities
from sordino.replicas.backends.upstream.backend import UpstreamBackend
from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.protocol.hardware import gpu_name
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts


@dataclass(frozen=True)
class Subject:
    """A pool as a replica on this machine would run it, and the load to measure it at."""

    spec: PoolSpec
    settings: EngineSettings
    target: Target

    @classmethod
    def of(cls, config: Config, folder: Path, name: str) -> Self:
        """Find the pool's model, and take the load that `pace: auto` would."""
        progress(f"Finding the model {config.model_of(name)}")
        pool = config.pools[name].model_copy(update={"upstream": upstream_of(config, name)})
        model, gpus = find_models(config, [name], folder)[name], 0.0
        if gpu_name() and (gpus := cluster_gpu_share(pool, its_nodes_have_gpus=True)):
            pool = pool.model_copy(update={"engine": pool.engine.on_gpus()})
        spec = PoolSpec(
            name=name,
            pool=pool,
            model=model,
            gpus=gpus,
            public_prefixes=(),
            context_tokens=model.context_in(pool),
            passes=config.passes(name),
            redis_url="",
            class_needs=config.class_needs(name),
        )
        tenancy = with_layers(TenancySpec.of(config, {}, {}, keys_required=False), {name: model})
        adapters = tenancy.adapter_limits(name)
        settings = replace(engine_settings(pool, model.folder), adapters=adapters)
        target = Target.of(pool, spec.passes, gpus > 0)
        return cls(spec, settings, target.within(spec.context_tokens, settings))

    @property
    def shares_cores_with_the_front(self) -> bool:
        return self.spec.pool.backend == "builtin" and not self.spec.gpus


class Measured(NamedTuple):
    sheet: CostSheet
    # What its replicas would call their hardware, slowest first. An upstream has one for each URL.
    hardware: list[str]


class _Replica(NamedTuple):
    """What one replica's backend showed."""

    costs: StepCosts
    hardware: str
    cache_tokens: int  # 0 if it does not say
    capabilities: Capabilities


def measure(subject: Subject, redis_url: str) -> Measured:
    """Measure a pool's costs. Of an upstream's servers, the slowest counts."""
    spec = subject.spec
    ranks = range(len(spec.pool.upstream.urls) if spec.pool.upstream else 1)
    try:
        replicas = [asyncio.run(_measure_replica(subject, rank, redis_url)) for rank in ranks]
    except UnsupportedModelError as error:
        raise SetupError(f"model: cannot be served: {error}") from None
    replicas.sort(key=lambda each: capacity_per_s(each.costs, subject.target))
    slowest = replicas[0]
    if subject.shares_cores_with_the_front:
        slowest = slowest._replace(costs=_in_service(subject, slowest.costs, redis_url))
    return Measured(_sheet(slowest, spec), [each.hardware for each in replicas])


def _in_service(subject: Subject, alone: StepCosts, redis_url: str) -> StepCosts:
    """Scale the costs that an engine has alone to those that it has in a running service."""
    plain = alone
    if subject.settings.adapters:
        progress("Measuring again without adapters, to compare with requests that use none")
        without = replace(subject, settings=replace(subject.settings, adapters=None))
        plain = asyncio.run(_measure_replica(without, 0, redis_url)).costs
    requests = Round.of(plain, subject.settings, subject.spec.context_tokens)
    if not requests.is_worth_timing:
        return alone
    factor = slowdown_in_service(subject.spec, requests, redis_url)
    progress(f"In the service, the engine's costs are {factor:.2f} times what they are alone")
    return alone.times(factor)


async def _measure_replica(subject: Subject, rank: int, redis_url: str) -> _Replica:
    spec, target = subject.spec, subject.target
    upstream = spec.pool.upstream
    progress(f"Checking {upstream.urls[rank]}" if upstream else "Loading and checking the model")
    async with connect(redis_url) as redis, starting(spec, subject.settings, rank) as backend:
        capabilities = await backend.capabilities()
        if spec.pool.task == "embed":
            progress("Measuring short and long inputs")
        else:
            progress(f"Measuring {target.concurrency} streams at {target.context_tokens} tokens")
        once = partial(backend.measure, target.concurrency, target.context_tokens)
        # Wherever they run, a pool's replicas load a backend that is not ours.
        costs = await undisturbed(once, redis, None if capabilities.managed else spec.name)
        cache_tokens = _cache_tokens(backend, subject.settings)
    await backend.stop()
    return _Replica(costs, backend.hardware, cache_tokens, capabilities)


def _cache_tokens(backend: Backend, settings: EngineSettings) -> int:
    if isinstance(backend, UpstreamBackend):
        return 0 if (tokens := backend.cache_tokens) == math.inf else int(tokens)
    # A GPU's is larger than the config asks for.
    stats = backend.stats()
    return max(stats.free_blocks * stats.block_tokens, settings.kv_cache_tokens)


def _sheet(replica: _Replica, spec: PoolSpec) -> CostSheet:
    pool = spec.pool
    engine = pool.engine.on_gpus() if pool.upstream else pool.engine  # as its queue has them
    sizes = engine.model_dump(exclude={"command", "args", "gpus"})
    sizes["kv_cache_tokens"] = replica.cache_tokens or engine.kv_cache_tokens
    context_tokens = spec.model.context_within(sizes["kv_cache_tokens"])
    if spec.gpus:
        sizes["device"] = "cuda"
    # A plan simulates "vllm" behind the queue. With the class, vLLM has the built-in scheduler.
    sizes["backend"] = "builtin" if replica.capabilities.is_builtin else "vllm"
    if pool.upstream:
        context_tokens = replica.capabilities.context_within(spec.context_tokens)
        if not replica.cache_tokens and pool.task == "generate":
            warn(
                f"the upstream does not say how large its cache is, so it is simulated with "
                f"{engine.kv_cache_tokens} tokens. Set pools.{spec.name}.engine.kv_cache_tokens."
            )
    return CostSheet(
        about=f"Costs were measured on {replica.hardware}.",
        costs=replica.costs,
        engine=Engine(**sizes),
        is_invariant=replica.capabilities.invariant,
        context_tokens=context_tokens,
    )
