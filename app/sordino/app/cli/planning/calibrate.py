"""`sordino calibrate`: measures an engine, shows the trade of latency for bits, stores a pace."""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.table import Table

from sordino.app.cli.planning.measuring import Measured, Subject, measure
from sordino.app.config.loading import load_config
from sordino.app.config.schema import Config
from sordino.app.hosting.startup_checks import costs_key, pace_keys, store_pace
from sordino.app.launch.console import describe_pace, out, progress
from sordino.app.launch.ledger_store import ledger_store
from sordino.app.planning.calibration import Target, capacity_per_s, choose_pace, forecast
from sordino.app.planning.figures import Figures
from sordino.app.planning.front import policy_of
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.trace import CostSheet
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.gate import Tariff
from sordino.metering.files import write_atomically
from sordino.metering.store import connect
from sordino.replicas.scheduler.costs import StepCosts

_HEADROOMS = (1.0, Target.headroom, 2.5, 4.0)
_LOADS = (0.3, 0.5, 0.8)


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
    name = choose_pool(config, pool_name)
    if costs_file:
        _refuse_an_embedder(config, name)
        _refuse_a_bad_place(costs_file)
    usual = Subject.of(config, path.parent, name)
    target = replace(usual.target, **asked)
    subject = replace(usual, target=target)
    fitting = target.within(subject.spec.context_tokens, subject.settings)
    if fitting != target:
        raise SetupError(
            f"This engine cannot hold that load. Try --concurrency {fitting.concurrency} "
            f"--context {fitting.context_tokens}."
        )
    with ledger_store(config) as redis_url:
        measured = measure(subject, redis_url)
        scenario = Scenario(config, name, measured.sheet)
        _show(scenario, measured.hardware[0], target)
        if not dry_run and scenario.clock:
            asyncio.run(_store_costs(redis_url, subject, measured))
            out.print("Stored the costs. The model clock runs by them from the next start.")
            if subject != usual:
                out.print("With a reservation, `pace: auto` ignores these options. State the pace.")
        elif not dry_run:
            asyncio.run(_store_pace(redis_url, subject, measured))
            out.print("Stored. `pace: auto` uses it from the next start.")
    if costs_file:
        try:
            write_atomically(costs_file, scenario.sheet.model_dump_json(indent=1) + "\n")
        except OSError as error:
            raise SetupError(f"Cannot write {costs_file}: {error.strerror}.") from None


def measured_costs(config: Config, folder: Path, pool_name: str) -> CostSheet:
    """Measure a pool's engine from this machine, for `sordino plan`."""
    _refuse_an_embedder(config, pool_name)
    subject = Subject.of(config, folder, pool_name)
    with ledger_store(config) as redis_url:
        return measure(subject, redis_url).sheet


def _refuse_an_embedder(config: Config, name: str) -> None:
    if config.pools[name].task == "embed":
        raise SetupError(
            f"Pool {name} embeds, which `sordino plan` does not simulate, so it has no costs file. "
            "`sordino calibrate` without --costs measures it and stores its pace."
        )


def _refuse_a_bad_place(file: Path) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    if file.is_dir():
        raise SetupError(f"Cannot write {file}: it is a folder.")
    if not file.parent.is_dir():
        raise SetupError(f"Cannot write {file}: there is no folder {file.parent}.")


def choose_pool(config: Config, name: str | None) -> str:
    """Return the pool that was named, or the config's only one."""
    if name is None and len(config.pools) == 1:
        name = next(iter(config.pools))
    if name is None or name not in config.pools:
        raise SetupError(f"Name one of the config's pools with --pool: {', '.join(config.pools)}.")
    return name


def _show(scenario: Scenario, hardware: str, target: Target) -> None:
    """Print the costs, what each pace would cost if that can be simulated, and the chosen pace."""
    if scenario.pool.task == "embed":
        out.print(_describe_embedder(scenario.sheet.costs, hardware))
    else:
        out.print(_describe_costs(scenario.sheet.costs, hardware, target))
        out.print(_trade_table(scenario, target))
    pace = scenario.pace_for(target)
    out.print(f"\nHeadroom {target.headroom:g} gives pace: {describe_pace(pace)}")
    for line in _describe_reservations(scenario):
        out.print(line)


def _describe_embedder(costs: StepCosts, hardware: str) -> str:
    return (
        f"On {hardware}, a step takes {1000 * costs.step_s:.3g} ms, and each token in it up to "
        f"{1000 * costs.token_s:.3g} ms more.\n"
        "Embedders are not simulated, so there is no table of latency and bits, and no plan. To "
        "try a pace on live traffic, set `shadow: true`."
    )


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


def _trade_table(scenario: Scenario, target: Target) -> Table:
    """Build the table of latency and bits at each headroom and load."""
    table = Table(
        "headroom",
        "load",
        "first token",
        "whole request",
        "bits a token",
        title="Predicted by simulation: medians, and their ratio to unpaced",
    )
    pool, sheet = scenario.pool, scenario.sheet
    has_server = sheet.engine.backend == "vllm"
    predict = partial(
        forecast, sheet.costs, sheet.settings, target, has_server=has_server, clock=scenario.clock
    )
    progress("Simulating the pool unpaced")
    unpaced = {load: predict(None, load=load) for load in _LOADS}
    for load, base in unpaced.items():
        table.add_row("unpaced", f"{load:.0%}", *_latencies(base, base), "no bound")
    for headroom in sorted({*_HEADROOMS, target.headroom}):
        progress(f"Simulating it with headroom {headroom:g}")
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


async def _store_costs(redis_url: str, subject: Subject, measured: Measured) -> None:
    key = costs_key(subject.settings, measured.hardware[0])
    async with connect(redis_url) as redis:
        await redis.set(key, json.dumps(asdict(measured.sheet.costs)))


async def _store_pace(redis_url: str, subject: Subject, measured: Measured) -> None:
    """Store the pace for each of the pool's replicas, since whichever starts first sets it."""
    target = subject.target
    pace = choose_pace(measured.sheet.costs, target)
    async with connect(redis_url) as redis:
        for hardware in measured.hardware:
            key, *_ = pace_keys(subject.settings, hardware, target.passes, target.adapts)
            await store_pace(redis, key, pace, overwrite=True)
