"""`sordino plan`: what pacing would cost on the operator's own traffic."""

import math
from dataclasses import dataclass
from pathlib import Path

from sordino.app.cli.planning.calibrate import choose_pool, measured_costs
from sordino.app.cli.planning.reserve import plan_shares
from sordino.app.cli.planning.size import plan_size
from sordino.app.config.loading import load_config
from sordino.app.launch.console import progress, warn
from sordino.app.planning import trace
from sordino.app.planning.runs import Arrival
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.shares import Targets
from sordino.app.planning.sizing import MOST_REPLICAS, usual_replicas
from sordino.app.planning.targets import LatencyTargets
from sordino.app.planning.trace import CostSheet
from sordino.app.protocol.errors import SetupError
from sordino.metering.levels.prices import LEAST_ADAPT_BITS

_LOADS = (0.65, 0.5, 0.3)
_ADAPT_BITS = 2048
_MOST_DAYS = 2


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
    keep_times: bool
    reserve: list[str]
    max_slowdown: float | None
    max_first_token_s: float | None
    max_token_ms: float | None

    @property
    def max_token_s(self) -> float | None:
        return self.max_token_ms and self.max_token_ms / 1000

    @property
    def targets(self) -> LatencyTargets | None:
        if not (self.max_first_token_s or self.max_token_s):
            return None
        return LatencyTargets(self.max_first_token_s or math.inf, self.max_token_s or math.inf)


def plan(asked: Question, picture: Path, json: bool) -> None:
    """Play a trace, and print the smallest pool, or the smallest shares, that will do."""
    if picture.suffix.lower() not in (".png", ".svg", ".pdf") or not picture.parent.is_dir():
        raise SetupError("--plot: must name a .png, .svg or .pdf file in a folder that exists.")
    _check_options(asked)
    whole = trace.read_trace(asked.trace, asked.tenants, keep_times=asked.keep_times, warn=warn)
    scenario = _scenario(asked)
    arrivals, sizes = _traffic(asked, whole, scenario)
    progress(f"Simulating {len(arrivals)} requests")
    if asked.reserve:
        slowdown = asked.max_slowdown or Targets.slowdown
        targets = Targets(slowdown, asked.max_first_token_s, asked.max_token_s)
        plan_shares(scenario, arrivals, asked.reserve, targets, replicas=sizes[0], json=json)
    else:
        if asked.targets and not (asked.replicas or asked.load):
            sizes = []  # to be searched for
        plan_size(scenario, arrivals, asked.targets, sizes, picture=picture, json=json)


def _check_options(asked: Question) -> None:
    if 0 < (asked.adapt_bits or 0) < LEAST_ADAPT_BITS:
        raise SetupError(f"--adapt-bits: must be 0, or at least {LEAST_ADAPT_BITS}.")
    for flag, is_given in (("--load", asked.load), ("--reserve", asked.reserve)):
        if is_given and len(set(asked.replicas)) > 1:
            raise SetupError(f"{flag}: goes with one number of --replicas.")
    if asked.max_slowdown is not None and not asked.reserve:
        raise SetupError(
            "--max-slowdown: is a target for a reserved tenant. Name one with --reserve."
        )
    targets = {
        "--max-slowdown": asked.max_slowdown,
        "--max-first-token-s": asked.max_first_token_s,
        "--max-token-ms": asked.max_token_ms,
    }
    for flag, target in targets.items():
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
    sizes = _sizes(asked, scenario, trace.busy_replicas(arrivals, scenario.sheet))
    busy = trace.busy_replicas(arrivals, scenario.sheet, sizes[0])
    arrivals = trace.retimed(arrivals, busy / sizes[0] / asked.load if asked.load else 1)
    if sizes[-1] > MOST_REPLICAS or arrivals[-1].at_s > _MOST_DAYS * 86_400:
        raise SetupError(
            f"That takes {sizes[-1]} replicas for {arrivals[-1].at_s:.0f} s, and a plan covers at "
            f"most {MOST_REPLICAS} for {_MOST_DAYS} days. Is arrival_s in seconds? --load plays "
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
    if asked.reserve or asked.targets:
        return [usual_replicas(busy_replicas)]
    return sorted({math.ceil(busy_replicas / load) for load in _LOADS})
