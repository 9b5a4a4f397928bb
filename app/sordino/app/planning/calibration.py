"""Chooses a pace from an engine's measured costs, and predicts what a pace will cost."""

import math
import random
from dataclasses import dataclass, replace
from itertools import accumulate

from sordino.app.config.schema import Pool
from sordino.app.planning.figures import Figures
from sordino.app.planning.runs import Arrival, SimulatedPool
from sordino.app.planning.simulation import simulate_pool
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.schedule import PROMPT_HEADROOM, Pace
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.reservations.terms import ClockTerms
from sordino.replicas.scheduler.costs import StepCosts

_TENANTS = 8
_REQUESTS = 200
# Level 0 leaves a lone stream this much room, and a first token time for a few steps and a rise.
_GAP_HEADROOM, _LEAST_GAP_MS = 1.5, 5
_FIRST_STEPS, _RISE_S = 5, 0.16
_FEED_S = 0.04  # until a request enters a model clock, and a report leaves its ingress


@dataclass(frozen=True)
class Target:
    """The load that a pace is chosen for."""

    concurrency: int = 8
    context_tokens: int = 256
    headroom: float = 1.8
    passes: int = 1  # that a step may need
    adapts: bool = False  # then the pace is level 0, which need only suit a quiet pool
    step_tokens: int = 256

    @classmethod
    def of(cls, pool: Pool, passes: int, on_gpu: bool = False) -> "Target":
        target = cls(passes=passes, adapts=pool.adapts, step_tokens=pool.engine.max_step_tokens)
        return replace(target, concurrency=32, context_tokens=1024) if on_gpu else target

    @property
    def prompt_tokens(self) -> int:
        return self.context_tokens // 2

    @property
    def answer_tokens(self) -> int:
        return self.context_tokens // 4

    def within(self, context_tokens: int, settings: EngineSettings) -> "Target":
        """Lower the target to what this context and this engine can hold."""
        context = min(self.context_tokens, context_tokens)
        rows = min(self.concurrency, settings.max_rows, settings.kv_cache_tokens // context)
        return replace(self, concurrency=rows, context_tokens=context)


def choose_pace(costs: StepCosts, target: Target) -> Pace:
    """Return a pace that an engine with these costs can keep at the target's load."""
    if target.adapts:
        return _level_zero(costs, target)
    prefill_ms = 1000 * costs.prefill_s(target.prompt_tokens)
    more_passes_s = (min(target.passes, target.concurrency) - 1) * costs.step_s
    decode_ms = 1000 * (costs.decode_s(target.concurrency, target.context_tokens) + more_passes_s)
    # The floors leave time for admission and the hop to a replica, however quick the engine is.
    return Pace(
        # Time for the step in progress and for a few other tenants' prompts that came just before.
        first_ms=math.ceil(max(1.75 * target.headroom * (prefill_ms + 1000 * more_passes_s), 100)),
        # One tenant's lane may take half of the engine.
        prompt_token_ms=math.ceil(1130 * target.headroom * prefill_ms / target.prompt_tokens)
        / 1000,
        token_ms=math.ceil(max(target.headroom * decode_ms, 10)),
        prompt_pair_us=_rounded(1.13e6 * target.headroom * costs.pair_s),
        context_token_us=_rounded(1e6 * target.headroom * (costs.key_s + costs.pair_s)),
    )


def pace_on_clock(clock: ClockTerms, target: Target) -> Pace:
    """Return the pace of a pool's unreserved tenants, whose tokens wait for their stamps."""
    pace = choose_pace(clock.unreserved_costs, target)
    return replace(pace, first_ms=pace.first_ms + math.ceil(1000 * (clock.slack_s + _FEED_S)))


def _level_zero(costs: StepCosts, target: Target) -> Pace:
    """Return the quickest pace of a pool with levels."""
    more = target.headroom / Target.headroom
    gap, prompt = more * _GAP_HEADROOM, more * PROMPT_HEADROOM
    return Pace(
        first_ms=math.ceil(1000 * (_RISE_S + more * _FIRST_STEPS * costs.step_s)),
        prompt_token_ms=_rounded(
            1e3 * prompt * (costs.token_s + costs.step_s / target.step_tokens)
        ),
        token_ms=_rounded(max(1e3 * gap * costs.decode_s(1, 1), _LEAST_GAP_MS)),
        prompt_pair_us=_rounded(1e6 * prompt * costs.pair_s),
        context_token_us=_rounded(1e6 * gap * (costs.key_s + costs.pair_s)),
    )


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")


def capacity_per_s(costs: StepCosts, target: Target) -> float:
    """Return the unpaced requests a second, with `target.concurrency` always running."""
    mean_context = target.prompt_tokens + target.answer_tokens // 2
    decode_s = costs.decode_s(target.concurrency, mean_context) / target.concurrency
    return 1 / (costs.chunk_s(0, target.prompt_tokens) + target.answer_tokens * decode_s)


def forecast(
    costs: StepCosts,
    settings: EngineSettings,
    target: Target,
    tariff: Tariff | None,
    *,
    load: float,
    adapt_bits: float = 0,
    has_server: bool = False,
    clock: ClockTerms | None = None,
) -> Figures:
    """Predict the figures for even traffic, at `load` times the unpaced capacity.

    With a `clock`, the traffic is unreserved, and the capacity is what the reservations leave.
    """
    sensitive = frozenset(map(str, range(target.passes - 1)))
    pool = SimulatedPool(
        costs=costs,
        settings=settings,
        tariff=tariff,
        adapt_bits=adapt_bits,
        sensitive=sensitive,
        has_server=has_server,
        clock=clock,
    )
    most_per_s = capacity_per_s(clock.unreserved_costs if clock else costs, target)
    trace = even_traffic(target, per_s=load * most_per_s)
    return Figures.of(simulate_pool(pool, trace))


def even_traffic(target: Target, per_s: float) -> list[Arrival]:
    """Make up Poisson arrivals of unrelated prompts, from tenants with one lane each."""
    rng = random.Random(0)
    times_s = accumulate(rng.expovariate(per_s) for _ in range(_REQUESTS))
    return [
        Arrival(at_s, target.prompt_tokens, target.answer_tokens, str(rng.randrange(_TENANTS)))
        for at_s in times_s
    ]
