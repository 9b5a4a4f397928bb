"""Chooses a pace from an engine's measured costs, and predicts what a pace will cost."""

import math
import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sordino.app.admission.processed_request import deadlines_at
from sordino.metering.budget import MICROBITS_PER_BIT, Admission
from sordino.metering.gate import Gate, replay
from sordino.metering.pace import Pace, Tariff
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.simulation import simulate

_TENANTS = 8
_REQUESTS = 200
_STEP_NOISE = 0.3


@dataclass(frozen=True)
class Target:
    """The load that a pace is chosen for."""

    concurrency: int = 8
    context_tokens: int = 256
    headroom: float = 1.8
    passes: int = 1  # that a step may need

    @property
    def prompt_tokens(self) -> int:
        return self.context_tokens // 2

    @property
    def answer_tokens(self) -> int:
        return self.context_tokens // 4

    def within(self, context_tokens: int, settings: EngineSettings) -> "Target":
        context = min(self.context_tokens, context_tokens)
        rows = min(self.concurrency, settings.max_rows, settings.kv_cache_tokens // context)
        return replace(self, concurrency=rows, context_tokens=context)


@dataclass(frozen=True)
class Forecast:
    bits_per_token: float
    median_first_token_s: float
    median_request_s: float


def choose_pace(costs: StepCosts, target: Target) -> Pace:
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
    )


def capacity_per_s(costs: StepCosts, target: Target) -> float:
    """Requests a second, unpaced, with `target.concurrency` of them always running."""
    mean_context = target.prompt_tokens + target.answer_tokens // 2
    decode_s = costs.decode_s(target.concurrency, mean_context) / target.concurrency
    return 1 / (costs.chunk_s(0, target.prompt_tokens) + target.answer_tokens * decode_s)


def forecast(
    costs: StepCosts, settings: EngineSettings, target: Target, tariff: Tariff | None, load: float
) -> Forecast:
    """Runs the real scheduler and gate on a virtual clock, at `load` times the unpaced capacity."""
    rng = random.Random(0)
    pace = tariff.pace if tariff else None
    arrivals = list(_traffic(rng, target, pace, load * capacity_per_s(costs, target)))
    ready_s = simulate(
        costs, settings, arrivals, noise=lambda: rng.uniform(1 - _STEP_NOISE, 1 + _STEP_NOISE)
    )
    microbits, first_s, total_s = 0, [], []
    for arrival_s, request in arrivals:
        times_s = ready_s[request.request_id]
        if tariff and request.deadlines:
            gate = Gate(tariff, arrival_s + request.deadlines.first_due_s, len(times_s))
            times_s = replay(gate, times_s) or [gate.look_at_s]
            microbits += gate.spent_microbits
        first_s.append(times_s[0] - arrival_s)
        total_s.append(times_s[-1] - arrival_s)
    return Forecast(
        microbits / MICROBITS_PER_BIT / (len(arrivals) * target.answer_tokens),
        statistics.median(first_s),
        statistics.median(total_s),
    )


def _traffic(
    rng: random.Random, target: Target, pace: Pace | None, per_s: float
) -> Iterator[tuple[float, EngineRequest]]:
    """Poisson arrivals of unrelated prompts, from tenants with one lane each."""
    now_s, prompt_clocks_s = 0.0, [0.0] * _TENANTS
    for number in range(_REQUESTS):
        now_s += rng.expovariate(per_s)
        tenant, deadlines = rng.randrange(_TENANTS), None
        if pace:
            start_s = max(now_s, prompt_clocks_s[tenant])
            prompt_clocks_s[tenant] = start_s + target.prompt_tokens * pace.prompt_token_ms / 1000
            first_due_s = pace.first_due_s(0, target.prompt_tokens, Admission(start_s - now_s))
            deadlines = deadlines_at(pace, first_due_s, prompt_lanes=1)
        name, prompt = str(tenant), (number,) * target.prompt_tokens
        sampling = SamplingParams(target.answer_tokens)
        request = EngineRequest(str(number), prompt, sampling, name, name.encode(), name)
        yield now_s, replace(request, deadlines=deadlines, sensitive=tenant < target.passes - 1)
