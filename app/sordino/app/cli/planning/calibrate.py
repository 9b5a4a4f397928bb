"""`sordino calibrate`: measures an engine, shows the trade of latency for bits, stores a pace."""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table

from sordino.app.config.engines import Engine
from sordino.app.config.loading import load_config
from sordino.app.config.schema import Config
from sordino.app.hosting.backends import starting
from sordino.app.hosting.quiet import undisturbed
from sordino.app.hosting.specs import PoolSpec
from sordino.app.hosting.startup_checks import costs_key, engine_settings, pace_keys, store_pace
from sordino.app.launch.console import describe_pace, out, progress
from sordino.app.launch.gpus import cluster_gpu_share
from sordino.app.launch.ledger_store import ledger_store
from sordino.app.launch.preflight import find_models, with_layers
from sordino.app.planning.calibration import Target, capacity_per_s, choose_pace, forecast
from sordino.app.planning.figures import Figures
from sordino.app.planning.front import policy_of
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.trace import CostSheet
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.policy import TenancySpec
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.schedule import Pace
from sordino.metering.files import write_atomically
from sordino.metering.store import connect
from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.protocol.hardware import gpu_name
from sordino.replicas.protocol.request import BLOCK_TOKENS
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts

_HEADROOMS = (1.0, Target.headroom, 2.5, 4.0)
_LOADS = (0.3, 0.5, 0.8)


class _Measured(NamedTuple):
    costs: StepCosts
    hardware: str
    cache_tokens: int  # on a GPU, more than the config asks for. 0 if the backend does not say.
    is_invariant: bool


def calibrate(
    path: Path,
    pool_name: str | None,
    asked: dict[str, Any],
    dry_run: bool,
    costs_file: Path | None = None,
) -> None:
    """Measure a pool's engine, print what each pace would cost, and store the chosen one.

    `asked` has the fields of `Target` that the operator has stated.
    """
    config = load_config(path)
    spec, settings, usual = _engine(config, path.parent, choose_pool(config, pool_name))
    pool, target = spec.pool, replace(usual, **asked)
    fitting = target.within(spec.context_tokens, settings)
    if fitting != target:
        raise SetupError(
            f"This engine cannot hold that load. Try --concurrency {fitting.concurrency} "
            f"--context {fitting.context_tokens}."
        )
    with ledger_store(config) as redis_url:
        measured = _measure(spec, settings, target, redis_url)
        scenario = Scenario(config, spec.name, _sheet(measured, spec))
        out.print(_describe_costs(measured.costs, measured.hardware, target))
        out.print(_trade_table(scenario, settings, target))
        pace = scenario.pace_for(target)
        out.print(f"\nHeadroom {target.headroom:g} gives pace: {describe_pace(pace)}")
        for line in _describe_reservations(scenario):
            out.print(line)
        if not dry_run and scenario.clock:
            key = costs_key(settings, measured.hardware)
            asyncio.run(_store_costs(redis_url, key, measured.costs))
            out.print("Stored the costs. The model clock runs by them from the next start.")
            if target != usual:
                out.print("With a reservation, `pace: auto` ignores these options. State the pace.")
        elif not dry_run:
            key, *_ = pace_keys(settings, measured.hardware, target.passes, pool.adapts)
            asyncio.run(_store(redis_url, key, choose_pace(measured.costs, target)))
            out.print("Stored. `pace: auto` uses it from the next start.")
    if costs_file:
        try:
            write_atomically(costs_file, scenario.sheet.model_dump_json(indent=1) + "\n")
        except OSError as error:
            raise SetupError(f"Cannot write {costs_file}: {error.strerror}.") from None


def measured_costs(config: Config, folder: Path, pool_name: str) -> CostSheet:
    """Measure a pool's engine on this machine, for `sordino plan`."""
    spec, settings, target = _engine(config, folder, pool_name)
    with ledger_store(config) as redis_url:
        return _sheet(_measure(spec, settings, target, redis_url), spec)


def _sheet(measured: _Measured, spec: PoolSpec) -> CostSheet:
    engine = spec.pool.engine
    sizes = engine.model_dump(exclude={"command", "args", "gpus"})
    sizes["kv_cache_tokens"] = max(engine.kv_cache_tokens, measured.cache_tokens)
    if spec.gpus:
        sizes["device"] = "cuda"
    return CostSheet(
        about=f"Costs were measured on {measured.hardware}.",
        costs=measured.costs,
        engine=Engine(**sizes),
        is_invariant=measured.is_invariant,
        context_tokens=spec.model.context_within(sizes["kv_cache_tokens"]),
    )


def _engine(config: Config, folder: Path, name: str) -> tuple[PoolSpec, EngineSettings, Target]:
    """Set up a pool's engine as a replica on this machine would, with the load to calibrate for."""
    if (pool := config.pools[name]).upstream:
        raise SetupError(
            f"Pool {name} has an upstream, which only `sordino serve` measures, for "
            "`pace: auto`. To try another pace on it, set `shadow: true`."
        )
    if pool.task == "embed":
        raise SetupError(
            f"Pool {name} embeds, which is not simulated. State its pace, or leave it auto."
        )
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
    )
    tenancy = with_layers(TenancySpec.of(config, {}, {}, keys_required=False), {name: model})
    settings = replace(engine_settings(pool, model.folder), adapters=tenancy.adapter_limits(name))
    target = Target.of(pool, spec.passes, gpus > 0)
    return spec, settings, target.within(spec.context_tokens, settings)


def choose_pool(config: Config, name: str | None) -> str:
    """Return the pool that was named, or the config's only one."""
    if name is None and len(config.pools) == 1:
        name = next(iter(config.pools))
    if name is None or name not in config.pools:
        raise SetupError(f"Name one of the config's pools with --pool: {', '.join(config.pools)}.")
    return name


def _measure(spec: PoolSpec, settings: EngineSettings, target: Target, redis_url: str) -> _Measured:
    async def measure() -> _Measured:
        async with connect(redis_url) as redis, starting(spec, settings, 0) as backend:
            capabilities = await backend.capabilities()
            once = partial(backend.measure, target.concurrency, target.context_tokens)
            costs = await undisturbed(once, redis, None)
            cache_tokens = backend.stats().free_blocks * BLOCK_TOKENS
        await backend.stop()
        return _Measured(costs, backend.hardware, cache_tokens, capabilities.invariant)

    progress(f"Measuring {target.concurrency} streams at {target.context_tokens} tokens")
    try:
        return asyncio.run(measure())
    except UnsupportedModelError as error:
        raise SetupError(f"model: cannot be served: {error}") from None


def _describe_costs(costs: StepCosts, hardware: str, target: Target) -> str:
    step_ms = 1000 * costs.decode_s(target.concurrency, target.context_tokens)
    prompt_ms = 1000 * costs.prefill_s(target.prompt_tokens)
    return (
        f"On {hardware}, a step for {target.concurrency} streams takes {step_ms:.0f} ms, and a "
        f"{target.prompt_tokens}-token prompt {prompt_ms:.0f} ms.\n"
        f"Unpaced capacity, at {target.prompt_tokens} tokens in and {target.answer_tokens} out: "
        f"{capacity_per_s(costs, target):.2f} requests a second.\n"
    )


def _describe_reservations(scenario: Scenario) -> Iterator[str]:
    """Say what the pool's reservations take, and what each reserved tenant gets."""
    if not (clock := scenario.clock):
        return
    yield (
        f"Reservations take {clock.reserved_share:g} of each replica. The table is for everyone "
        "else, at those parts of the capacity that is left."
    )
    pool = policy_of(scenario.simulated(trace=[]))
    for name, tenant in scenario.own_terms.items():
        if tenant.seat.reserved_share:
            pace = pool.reserved_pace(tenant) if tenant.seat.is_gated else None
            yield (
                f"{name} may use {pool.context_tokens_of(tenant)} tokens of context, with pace: "
                f"{describe_pace(pace) if pace else 'none'}"
            )


def _trade_table(scenario: Scenario, settings: EngineSettings, target: Target) -> Table:
    """Build the table of latency and bits at each headroom and load."""
    table = Table(
        "headroom",
        "load",
        "first token",
        "whole request",
        "bits a token",
        title="Predicted by simulation: medians, and their ratio to unpaced",
    )
    pool, costs = scenario.pool, scenario.sheet.costs
    predict = partial(
        forecast, costs, settings, target, has_server=pool.backend == "vllm", clock=scenario.clock
    )
    unpaced = {load: predict(None, load=load) for load in _LOADS}
    for load, base in unpaced.items():
        table.add_row("unpaced", f"{load:.0%}", *_latencies(base, base), "no bound")
    for headroom in sorted({*_HEADROOMS, target.headroom}):
        table.add_section()
        pace = scenario.pace_for(replace(target, headroom=headroom))
        for load, base in unpaced.items():
            tariff = Tariff(pace, pool.late_bits, pool.give_up_s)
            paced = predict(tariff, load=load, adapt_bits=pool.adapt_bits)
            table.add_row(
                f"{headroom:g}",
                f"{load:.0%}",
                *_latencies(paced, base),
                f"{paced.bits_per_million_tokens / 1e6:.6f}",
                style="bold" if headroom == target.headroom else None,
            )
    return table


def _latencies(run: Figures, base: Figures) -> list[str]:
    pairs = [
        (run.median_first_token_s, base.median_first_token_s),
        (run.median_request_s, base.median_request_s),
    ]
    return [f"{seconds:.2f} s ({seconds / unpaced_s:.1f}x)" for seconds, unpaced_s in pairs]


async def _store_costs(redis_url: str, key: str, costs: StepCosts) -> None:
    async with connect(redis_url) as redis:
        await redis.set(key, json.dumps(asdict(costs)))


async def _store(redis_url: str, key: str, pace: Pace) -> None:
    async with connect(redis_url) as redis:
        await store_pace(redis, key, pace, overwrite=True)
