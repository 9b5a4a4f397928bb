"""`sordino plan`: what pacing would cost on the operator's own traffic."""

import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from sordino.app.cli.planning.calibrate import choose_pool, measured_costs
from sordino.app.config.loading import load_config
from sordino.app.config.schema import PaceConfig, Pool
from sordino.app.launch.console import out, print_json, print_table, progress, warn
from sordino.app.planning import options, trace
from sordino.app.planning.calibration import Target, choose_pace
from sordino.app.planning.figures import Figures
from sordino.app.planning.options import Option
from sordino.app.planning.plot import plot
from sordino.app.planning.runs import Arrival, SimulatedPool
from sordino.app.planning.trace import CostSheet
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.levels import LEAST_ADAPT_BITS
from sordino.metering.bound.schedule import Pace

_LOADS = (0.65, 0.5, 0.3)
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


def plan(asked: Question, picture: Path, json: bool) -> None:
    """Play a trace at several sizes of pool, and print the smallest that will do, with its
    settings.
    """
    if picture.suffix.lower() not in (".png", ".svg", ".pdf") or not picture.parent.is_dir():
        raise SetupError("--plot: must name a .png, .svg or .pdf file in a folder that exists.")
    whole = trace.read_trace(asked.trace, asked.tenants)
    pool, sheet = _pool_and_costs(asked)
    arrivals, sizes = _traffic(asked, whole, sheet)
    tariff = Tariff(_pace(pool, sheet), pool.late_bits, pool.give_up_s)
    simulated = _simulated_pool(pool, sheet, tariff, arrivals)
    pools = [replace(simulated, replicas=n) for n in sizes]
    progress(f"Simulating {len(arrivals)} requests, with replicas: {', '.join(map(str, sizes))}")
    with ProcessPoolExecutor(min(len(pools), 4)) as workers:
        tried = list(workers.map(partial(options.try_pool, sheet=sheet, trace=arrivals), pools))
    chosen = next((each for each in tried if each.is_good), tried[-1])
    own = {
        "pace": asdict(tariff.pace),
        "adapt_bits": pool.adapt_bits,
        "replicas": {"min": chosen.replicas},
    }
    settings = {"pools": {asked.pool or "shared": own}}
    if tenants := options.tenant_settings(chosen.run, simulated, tariff):
        settings["tenants"] = tenants
    try:
        plot(chosen, sheet, picture)
    except OSError as error:
        warn(f"cannot write {picture}: {error.strerror}.")
    if json:
        print_json({"options": list(map(_as_json, tried)), "settings": settings})
    else:
        engine = "vLLM and its queue" if simulated.has_server else "the built-in engine"
        out.print(f"Simulated for {engine}, with nothing cached. {sheet.about}")
        _print_options(tried, chosen, settings)
        out.print(f"{picture} shows its load, level and latency over time.")


def _pace(pool: Pool, sheet: CostSheet) -> Pace:
    """Return the pool's stated pace, or the one that `pace: auto` would choose."""
    if isinstance(pool.pace, PaceConfig):
        return Pace(**pool.pace.model_dump())
    target = Target(adapts=pool.adapts, step_tokens=sheet.engine.max_step_tokens)
    return choose_pace(sheet.costs, target)


def _simulated_pool(
    pool: Pool, sheet: CostSheet, tariff: Tariff, arrivals: list[Arrival]
) -> SimulatedPool:
    """Describe the pool to the simulation, with the lanes and flex slots that its tenants need."""
    simulated = SimulatedPool(
        costs=sheet.costs,
        settings=sheet.settings,
        tariff=tariff,
        adapt_bits=pool.adapt_bits,
        lanes=options.lanes_for(arrivals, sheet, pool.flex_wait_s),
        max_wait_s=pool.max_wait_s,
        frame_tokens=pool.frame_tokens,
        flex_wait_s=pool.flex_wait_s,
        front_ms=pool.front_ms,
        has_server=pool.backend in ("vllm", "upstream"),
    )
    return replace(simulated, flex_slots=options.flex_slots_for(arrivals, simulated))


def _pool_and_costs(asked: Question) -> tuple[Pool, CostSheet]:
    """Return the pool to plan for, which always has a pace, and its engine's costs."""
    if 0 < (asked.adapt_bits or 0) < LEAST_ADAPT_BITS:
        raise SetupError(f"--adapt-bits: must be 0, or at least {LEAST_ADAPT_BITS}.")
    pool, sheet = Pool(), asked.costs and CostSheet.read(asked.costs)
    if asked.config:
        config = load_config(asked.config)
        name = choose_pool(config, asked.pool)
        pool = config.pools[name]
        sheet = sheet or measured_costs(config, asked.config.parent, name)
    if not sheet:
        raise SetupError(
            "Give the engine's costs: --config to measure them on this machine, or --costs with a "
            "file from `sordino calibrate --costs`."
        )
    if not asked.config:  # then the costs say which backend they are of
        pool = Pool(engine=sheet.engine)
    adapt_bits = (pool.adapt_bits or _ADAPT_BITS) if asked.adapt_bits is None else asked.adapt_bits
    pace = "auto" if pool.pace == "none" else pool.pace
    return pool.model_copy(update={"pace": pace, "adapt_bits": adapt_bits}), sheet


def _traffic(
    asked: Question, whole: list[Arrival], sheet: CostSheet
) -> tuple[list[Arrival], list[int]]:
    """Return the requests to play, and the numbers of replicas to try."""
    part = trace.busiest(whole, asked.requests) if asked.requests else whole
    if len(part) < len(whole):
        progress(f"Taking the busiest {len(part)} requests of {len(whole)}. --requests 0 takes all")
    arrivals = trace.fitted(part, most := sheet.engine.kv_cache_tokens)
    if cut := sum(a != b for a, b in zip(part, arrivals, strict=True)):
        warn(f"{cut} requests are longer than kv_cache_tokens, and were cut to {most} tokens.")
    busy, sizes = trace.busy_replicas(arrivals, sheet), sorted(set(asked.replicas))
    if asked.load and len(sizes := sizes or [1]) > 1:
        raise SetupError("--load: goes with one number of --replicas.")
    arrivals = trace.retimed(arrivals, busy / sizes[0] / asked.load if asked.load else 1)
    sizes = sizes or sorted({math.ceil(busy / load) for load in _LOADS})
    if sizes[-1] > _MOST_REPLICAS or arrivals[-1].at_s > _MOST_DAYS * 86_400:
        raise SetupError(
            f"That takes {sizes[-1]} replicas for {arrivals[-1].at_s:.0f} s, and a plan covers at "
            f"most {_MOST_REPLICAS} for {_MOST_DAYS} days. Is arrival_s in seconds? --load plays "
            "a trace at another speed."
        )
    return arrivals, sizes


def _as_json(option: Option) -> dict[str, Any]:
    figures = {"unpaced": asdict(option.unpaced), "paced": asdict(option.paced)}
    figures["tiers"] = {tier: asdict(each) for tier, each in option.tiers.items()}
    return {"replicas": option.replicas, "load": option.load, **figures}


def _print_options(tried: list[Option], chosen: Option, settings: object) -> None:
    rows = []
    for each in tried:
        size = {"replicas": each.replicas, "load": f"{each.load:.0%}"}
        paced = _times("paced", each.paced) | _price(each.paced, f"{each.slowdown:.2f}x")
        rows += [size | _times("unpaced", each.unpaced), paced]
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
    out.print(
        yaml.safe_dump(
            settings, sort_keys=False, allow_unicode=True, default_flow_style=None, width=200
        )
    )


def _times(name: str, figures: Figures) -> dict[str, object]:
    return {
        "pool": name,
        "first_token": f"{figures.median_first_token_s:.2f} / {figures.p99_first_token_s:.2f}",
        "request": f"{figures.median_request_s:.2f} / {figures.p99_request_s:.2f}",
    }


def _price(paced: Figures, ratio: str = "") -> dict[str, object]:
    return {
        "ratio": ratio,
        "slipped": f"{paced.slipped / paced.requests:.2%}",
        "refused": f"{paced.refused / paced.requests:.2%}",
        "bits/M_tokens": f"{paced.bits_per_million_tokens:.0f}",
        "pool_bits/h": f"{paced.pool_bits_an_hour:.0f}",
    }
