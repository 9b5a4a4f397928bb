"""`sordino plan`: what pacing would cost on the operator's own traffic."""

import math
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sordino.app.cli.planning.calibrate import choose_pool, measured_costs
from sordino.app.cli.planning.printing import (
    pool_settings,
    print_settings,
    rate_cells,
    time_cells,
)
from sordino.app.cli.planning.reserve import plan_shares
from sordino.app.config.loading import load_config
from sordino.app.launch.console import out, print_json, print_table, progress, warn
from sordino.app.planning import options, trace
from sordino.app.planning.figures import Figures
from sordino.app.planning.options import Option
from sordino.app.planning.plot import plot
from sordino.app.planning.runs import Arrival, Run
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.shares import Targets
from sordino.app.planning.trace import CostSheet
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.levels import LEAST_ADAPT_BITS

_LOADS = (0.65, 0.5, 0.3)
_RESERVING_LOAD = 0.5
_ADAPT_BITS = 2048
_MOST_REPLICAS, _MOST_DAYS = 256, 2


@dataclass(frozen=True)
class Question:
    """What the operator gave on the command line."""

    trace: Path
    config: Path | None
    pool: str | None
    costs: Path | None
    replicas: list[int]
    load: float | None
    adapt_bits: float | None
    requests: int
    tenants: int
    reserve: list[str]
    max_slowdown: float | None
    max_first_token_s: float | None


def plan(asked: Question, picture: Path, json: bool) -> None:
    """Play a trace, and print the smallest pool, or the smallest shares, that will do."""
    if picture.suffix.lower() not in (".png", ".svg", ".pdf") or not picture.parent.is_dir():
        raise SetupError("--plot: must name a .png, .svg or .pdf file in a folder that exists.")
    _check_options(asked)
    whole = trace.read_trace(asked.trace, asked.tenants)
    scenario = _scenario(asked)
    arrivals, sizes = _traffic(asked, whole, scenario)
    if asked.reserve:
        targets = Targets(asked.max_slowdown or Targets.slowdown, asked.max_first_token_s)
        plan_shares(scenario, arrivals, asked.reserve, targets, replicas=sizes[0], json=json)
    else:
        _plan_size(scenario, arrivals, sizes, picture, json)


def _plan_size(
    scenario: Scenario, arrivals: list[Arrival], sizes: list[int], picture: Path, json: bool
) -> None:
    """Play a trace at each size of pool, and print the smallest that will do, with its settings."""
    sheet, simulated = scenario.sheet, scenario.simulated(arrivals)
    pools = [replace(simulated, replicas=n) for n in sizes]
    progress(f"Simulating {len(arrivals)} requests, with replicas: {', '.join(map(str, sizes))}")
    with ProcessPoolExecutor(min(len(pools), 4)) as workers:
        tried = list(workers.map(partial(options.try_pool, sheet=sheet, trace=arrivals), pools))
    chosen = next((each for each in tried if each.is_good), tried[-1])
    settings = {"pools": {scenario.name: pool_settings(scenario, chosen.replicas)}}
    if tenants := options.tenant_settings(chosen.run, simulated):
        settings["tenants"] = tenants
    refused = Counter(each.tenant for each in chosen.run.of_tenants(chosen.apart).refused)
    for name, count in refused.items():
        warn(f"{count} of {name}'s requests would be refused, at any size of pool.")
    try:
        plot(chosen, sheet, picture)
    except OSError as error:
        warn(f"cannot write {picture}: {error.strerror}.")
    if json:
        print_json({"options": list(map(_as_json, tried)), "settings": settings})
        return
    engine = "vLLM and its queue" if simulated.has_server else "the built-in engine"
    if clock := simulated.clock:
        engine += f", of which {clock.reserved_share:g} is reserved"
    out.print(f"Simulated for {engine}, with nothing cached. {sheet.about}")
    _print_options(tried, chosen, settings)
    out.print(f"{picture} shows its load, level and latency over time.")


def _check_options(asked: Question) -> None:
    if 0 < (asked.adapt_bits or 0) < LEAST_ADAPT_BITS:
        raise SetupError(f"--adapt-bits: must be 0, or at least {LEAST_ADAPT_BITS}.")
    for flag, is_given in (("--load", asked.load), ("--reserve", asked.reserve)):
        if is_given and len(set(asked.replicas)) > 1:
            raise SetupError(f"{flag}: goes with one number of --replicas.")
    targets = {"--max-slowdown": asked.max_slowdown, "--max-first-token-s": asked.max_first_token_s}
    for flag, target in targets.items():
        if target is not None and not asked.reserve:
            raise SetupError(f"{flag}: is a target for a reserved tenant. Name one with --reserve.")
        if target is not None and not math.isfinite(target):
            raise SetupError(f"{flag}: must be a finite number.")


def _scenario(asked: Question) -> Scenario:
    """Return the pool to plan for. It gets a pace and levels, unless shares are asked for."""
    sheet = CostSheet.read(asked.costs) if asked.costs else None
    if asked.config:
        config = load_config(asked.config)
        name = choose_pool(config, asked.pool)
        scenario = Scenario(
            config, name, sheet or measured_costs(config, asked.config.parent, name)
        )
    elif sheet:
        scenario = Scenario.of(sheet, asked.pool or "shared")
    else:
        raise SetupError(
            "Give the engine's costs: --config to measure them on this machine, or --costs with a "
            "file from `sordino calibrate --costs`."
        )
    if asked.adapt_bits is not None:
        return scenario.with_levels(asked.adapt_bits)
    if asked.reserve:
        return scenario
    return scenario.with_levels(scenario.pool.adapt_bits or _ADAPT_BITS)


def _traffic(
    asked: Question, whole: list[Arrival], scenario: Scenario
) -> tuple[list[Arrival], list[int]]:
    """Return the requests to play, and the numbers of replicas to try."""
    part = trace.busiest(whole, asked.requests) if asked.requests else whole
    if len(part) < len(whole):
        progress(f"Taking the busiest {len(part)} requests of {len(whole)}. --requests 0 takes all")
    most_tokens = scenario.sheet.engine.kv_cache_tokens
    arrivals = trace.fitted(part, most_tokens)
    if cut := sum(a != b for a, b in zip(part, arrivals, strict=True)):
        warn(f"{cut} requests are longer than kv_cache_tokens, and were cut to {most_tokens}.")
    busy = trace.busy_replicas(arrivals, scenario.sheet)
    sizes = _sizes(asked, scenario, busy)
    arrivals = trace.retimed(arrivals, busy / sizes[0] / asked.load if asked.load else 1)
    if sizes[-1] > _MOST_REPLICAS or arrivals[-1].at_s > _MOST_DAYS * 86_400:
        raise SetupError(
            f"That takes {sizes[-1]} replicas for {arrivals[-1].at_s:.0f} s, and a plan covers at "
            f"most {_MOST_REPLICAS} for {_MOST_DAYS} days. Is arrival_s in seconds? --load plays "
            "a trace at another speed."
        )
    return arrivals, sizes


def _sizes(asked: Question, scenario: Scenario, busy_replicas: float) -> list[int]:
    """Return the numbers of replicas to try, from the smallest. Shares are found for only one."""
    if asked.replicas:
        return sorted(set(asked.replicas))
    if asked.reserve and "replicas" in scenario.pool.model_fields_set:
        return [max(1, scenario.pool.replicas.min)]
    if asked.load:
        return [1]
    loads = [_RESERVING_LOAD] if asked.reserve else _LOADS
    return sorted({math.ceil(busy_replicas / load) for load in loads})


def _as_json(option: Option) -> dict[str, Any]:
    figures = {"unpaced": asdict(option.unpaced), "paced": asdict(option.paced)}
    figures["tiers"] = {tier: asdict(each) for tier, each in option.tiers.items()}
    figures["tenants"] = {
        kind: {tenant: asdict(each) for tenant, each in option.apart_in(run).items()}
        for kind, run in (("unpaced", option.unpaced_run), ("paced", option.run))
    }
    return {"replicas": option.replicas, "load": option.load, **figures}


def _print_options(tried: list[Option], chosen: Option, settings: object) -> None:
    rows = []
    for each in tried:
        size = {"replicas": each.replicas, "load": f"{each.load:.0%}"}
        paced = _times("paced", each.paced) | _price(each.paced, f"{each.slowdown:.2f}x")
        rows += [size | _times("unpaced", each.unpaced), *_tenant_rows(each, each.unpaced_run)]
        rows += [paced, *_tenant_rows(each, each.run)]
        if [*each.tiers] != ["default"]:
            rows += [_times(f"  {tier}", own) | _price(own) for tier, own in each.tiers.items()]
    out.print("Times are the median / p99, in seconds.\n")
    print_table(rows, *rows[0], *_price(chosen.paced))
    aim = (
        f"refuses nobody, costs at most {options.GOOD_BITS_PER_MILLION} bits a million tokens and "
        f"keeps the median request within {options.GOOD_SLOWDOWN} times unpaced"
    )
    if chosen.is_good:
        out.print(f"\nThe smallest of these that {aim}:\n")
    else:
        out.print(f"\nNone of these {aim}. Try more --replicas or --adapt-bits. The largest:\n")
    print_settings(settings)


def _tenant_rows(option: Option, run: Run) -> list[dict[str, object]]:
    apart = option.apart_in(run)
    return [_times(f"  tenant {name}", own) | rate_cells(own) for name, own in apart.items()]


def _times(name: str, figures: Figures) -> dict[str, object]:
    return {"pool": name, **time_cells(figures)}


def _price(paced: Figures, ratio: str = "") -> dict[str, object]:
    return {
        "ratio": ratio,
        **rate_cells(paced),
        "bits/M_tokens": f"{paced.bits_per_million_tokens:.0f}",
        "pool_bits/h": f"{paced.pool_bits_an_hour:.0f}",
    }
