"""`sordino calibrate`: measures an engine, shows the trade of latency for bits, stores a pace."""

import asyncio
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich.table import Table

from sordino.app.config.loading import load_config
from sordino.app.config.schema import Config, Pool
from sordino.app.hosting.calibration import Forecast, Target, capacity_per_s, choose_pace, forecast
from sordino.app.hosting.quiet import undisturbed
from sordino.app.hosting.startup_checks import engine_settings, pace_key, store_pace
from sordino.app.inputs.model_files import find_model
from sordino.app.launch.console import describe_pace, out, progress
from sordino.app.launch.ledger_store import ledger_store
from sordino.app.protocol.errors import SetupError
from sordino.metering.pace import Pace, Tariff
from sordino.metering.store import connect
from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts

_HEADROOMS = (1.0, Target.headroom, 2.5, 4.0)
_LOADS = (0.3, 0.5, 0.8)


def calibrate(path: Path, pool_name: str | None, target: Target, dry_run: bool) -> None:
    config = load_config(path)
    pool_name = _choose_pool(config, pool_name)
    pool, target = config.pools[pool_name], replace(target, passes=config.passes(pool_name))
    if pool.upstream:
        raise SetupError(f"Pool {pool_name} has an upstream. State its pace, or leave it auto.")
    model = find_model(config.model, path.parent)
    settings = engine_settings(pool, model.folder)
    fitting = target.within(model.context_within(settings.kv_cache_tokens), settings)
    if fitting != target:
        raise SetupError(
            f"This engine cannot hold that load. Try --concurrency {fitting.concurrency} "
            f"--context {fitting.context_tokens}."
        )
    with ledger_store(config) as redis_url:
        progress(f"Measuring {target.concurrency} streams at {target.context_tokens} tokens")
        costs, hardware = _measure(settings, target, redis_url)
        out.print(_describe_costs(costs, hardware, target))
        out.print(_trade(costs, settings, pool, target))
        pace = choose_pace(costs, target)
        out.print(f"\nHeadroom {target.headroom:g} gives pace: {describe_pace(pace)}")
        if not dry_run:
            asyncio.run(_store(redis_url, pace_key(settings, hardware, target.passes), pace))
            out.print("Stored. `pace: auto` uses it from the next start.")


def _choose_pool(config: Config, name: str | None) -> str:
    if name is None and len(config.pools) == 1:
        name = next(iter(config.pools))
    if name is None or name not in config.pools:
        raise SetupError(f"Name one of the config's pools with --pool: {', '.join(config.pools)}.")
    return name


def _measure(settings: EngineSettings, target: Target, redis_url: str) -> tuple[StepCosts, str]:
    from sordino.replicas.engine.worker import EngineWorker  # loads torch

    async def measure() -> StepCosts:
        async with connect(redis_url) as redis:
            once = partial(worker.measure, target.concurrency, target.context_tokens)
            return await undisturbed(once, redis, None)

    try:
        worker = EngineWorker(settings)
    except UnsupportedModelError as error:
        raise SetupError(f"model: cannot be served: {error}") from None
    with closing(worker):
        return asyncio.run(measure()), worker.hardware


def _describe_costs(costs: StepCosts, hardware: str, target: Target) -> str:
    step_ms = 1000 * costs.decode_s(target.concurrency, target.context_tokens)
    prompt_ms = 1000 * costs.prefill_s(target.prompt_tokens)
    return (
        f"On {hardware}, a step for {target.concurrency} streams takes {step_ms:.0f} ms, and a "
        f"{target.prompt_tokens}-token prompt {prompt_ms:.0f} ms.\n"
        f"Unpaced capacity, at {target.prompt_tokens} tokens in and {target.answer_tokens} out: "
        f"{capacity_per_s(costs, target):.2f} requests a second.\n"
    )


def _trade(costs: StepCosts, settings: EngineSettings, pool: Pool, target: Target) -> Table:
    table = Table(
        "headroom",
        "load",
        "first token",
        "whole request",
        "bits a token",
        title="Predicted by simulation: medians, and their ratio to unpaced",
    )
    unpaced = {load: forecast(costs, settings, target, None, load) for load in _LOADS}
    for load, base in unpaced.items():
        table.add_row("unpaced", f"{load:.0%}", *_latencies(base, base), "no bound")
    for headroom in sorted({*_HEADROOMS, target.headroom}):
        table.add_section()
        pace = choose_pace(costs, replace(target, headroom=headroom))
        for load, base in unpaced.items():
            tariff = Tariff(pace, pool.late_bits, pool.give_up_s)
            paced = forecast(costs, settings, target, tariff, load)
            table.add_row(
                f"{headroom:g}",
                f"{load:.0%}",
                *_latencies(paced, base),
                f"{paced.bits_per_token:.6f}",
                style="bold" if headroom == target.headroom else None,
            )
    return table


def _latencies(run: Forecast, base: Forecast) -> list[str]:
    pairs = [
        (run.median_first_token_s, base.median_first_token_s),
        (run.median_request_s, base.median_request_s),
    ]
    return [f"{seconds:.2f} s ({seconds / unpaced_s:.1f}x)" for seconds, unpaced_s in pairs]


async def _store(redis_url: str, key: str, pace: Pace) -> None:
    async with connect(redis_url) as redis:
        await store_pace(redis, key, pace, overwrite=True)
