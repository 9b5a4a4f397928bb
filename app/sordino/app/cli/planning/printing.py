"""What both kinds of plan print: progress, assumptions, tables' cells and a config's lines."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from time import monotonic
from typing import Any

import yaml

from sordino.app.launch.console import out, progress
from sordino.app.planning.figures import Figures
from sordino.app.planning.refill import Played
from sordino.app.planning.runs import Arrival, SimulatedPool
from sordino.app.planning.scenario import Scenario

_PROGRESS_EVERY_S = 10


class ProgressLines:
    """Prints a line as each simulation starts, and more while a long one goes on."""

    def __init__(self) -> None:
        self._pool: SimulatedPool | None = None
        self._next_s = 0.0

    def __call__(self, pool: SimulatedPool, part: float) -> None:
        now_s = monotonic()
        if pool is self._pool and now_s < self._next_s:
            return
        self._pool, self._next_s = pool, now_s + _PROGRESS_EVERY_S
        what = f"Replicas: {pool.replicas}, {'paced' if pool.tariff else 'unpaced'}"
        if pool.thrift != SimulatedPool.thrift:
            what += ", again with slower changes of level"
        progress(f"{what}: {part:.0%} of requests sent" if part else what)


def print_assumptions(scenario: Scenario, trace: Sequence[Arrival], played: Played) -> None:
    """Say what the suggested pool's figures rest on."""
    pool = played.pool
    engine = "vLLM and its queue" if pool.has_server else "the built-in engine"
    if pool.clock:
        engine += f", of which {pool.clock.reserved_share:g} is reserved"
    out.print(f"Simulated for {engine}. {scenario.sheet.about}")
    out.print(_describe_cache(scenario, trace, played))
    if pool.thrift != SimulatedPool.thrift:
        out.print("A first run spent more than the refill, so these figures are from a later one.")
    if len(played.trace) > len(trace):
        seconds = played.trace[-1].at_s
        out.print(f"The trace is too short to show that, so it was repeated for {seconds:.0f} s.")


def _describe_cache(scenario: Scenario, trace: Sequence[Arrival], played: Played) -> str:
    def cached(arrivals: Sequence[Arrival]) -> float:
        return sum(a.cached_tokens for a in arrivals) / sum(a.prompt_tokens for a in arrivals)

    if not cached(trace):
        return "Nothing is cached, since the trace has no cached_tokens."
    held = cached(scenario.sheet.as_served(trace, played.pool.replicas))
    said = (
        f"The trace calls {cached(trace):.0%} of its prompts' tokens cached. "
        f"The suggested pool's caches would hold about {held:.0%}"
    )
    if played.pool.tariff:
        said += f", and {Figures.of(played.run).cached:.0%} brought a paced first token forward"
    return f"{said}."


def percent(part: float) -> str:
    """Round down, so that a size which falls short never shows the figure that it misses."""
    return f"{math.floor(round(1000 * part, 6)) / 10:.1f}%"


def token_cell(figures: Figures) -> dict[str, object]:
    return {"token_ms": f"{1000 * figures.median_token_s:.0f} / {1000 * figures.p99_token_s:.0f}"}


def time_cells(figures: Figures) -> dict[str, object]:
    return {
        "first_token": f"{figures.median_first_token_s:.2f} / {figures.p99_first_token_s:.2f}",
        "request": f"{figures.median_request_s:.2f} / {figures.p99_request_s:.2f}",
    }


def rate_cells(figures: Figures) -> dict[str, object]:
    return {
        "slipped": f"{figures.slipped / figures.requests:.2%}",
        "refused": f"{figures.refused / figures.requests:.2%}",
    }


def pool_settings(scenario: Scenario, pool: SimulatedPool) -> dict[str, Any]:
    """Return the settings of the pool that was simulated, as a config would have them."""
    settings: dict[str, Any] = {"pace": "none"}
    if tariff := scenario.tariff:
        settings = {"pace": asdict(tariff.pace), "adapt_bits": scenario.pool.adapt_bits}
    settings["replicas"] = {"min": pool.replicas}
    if pool.clock or pool.guaranteed_blocks:  # slices and guarantees follow from the stated size
        settings["engine"] = {"kv_cache_tokens": scenario.cache_tokens}
    return settings


def print_settings(settings: object) -> None:
    out.print(
        yaml.safe_dump(
            settings, sort_keys=False, allow_unicode=True, default_flow_style=None, width=200
        )
    )
