"""Seeded traffic for the simulated engine, and the gate's view of what came back."""

import itertools
import random
from collections import defaultdict
from dataclasses import astuple, replace
from functools import cache

from sordino.app.planning.calibration import Target, choose_pace
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.simulation import simulate
from tests.replicas.deadlines import due_in

# SmolLM2-135M on two AMD EPYC cores, as `measure(16, 256)` gave them.
COSTS = StepCosts(step_s=0.0135, token_s=0.0019, sample_s=0.0009, key_s=2.5e-6, pair_s=0.7e-6)
SETTINGS = EngineSettings("simulated")
PACE = choose_pace(COSTS, Target())
FIRST_S, PROMPT_TOKEN_S, TOKEN_S = (ms / 1000 for ms in astuple(PACE)[:3])
TRANSIT_S = 0.01  # each way

_numbers = itertools.count()


def request(tenant, prompt_tokens=128, max_tokens=64, **fields):
    """An unpaced job whose prompt shares no block with any other."""
    number = next(_numbers)
    prompt = (number,) * prompt_tokens
    made = EngineRequest(
        f"{tenant}/{number}", prompt, SamplingParams(max_tokens), tenant, tenant.encode(), tenant
    )
    return replace(made, **fields)


def paced(arrivals, lanes=1, expected_cached=(), pace=PACE):
    """Adds due times as the front would, with its prompt clock for each tenant."""
    clocks = defaultdict(float)
    result = []
    first_s, prompt_token_s, token_s = (ms / 1000 for ms in astuple(pace)[:3])
    for arrival, each in sorted(arrivals, key=lambda pair: pair[0]):
        work = prompt_token_s * (16 if each.tenant in expected_cached else len(each.prompt))
        start = max(arrival, clocks[each.tenant])
        clocks[each.tenant] = start + work / lanes
        first_due_s = start + work + first_s - arrival
        deadlines = due_in(first_due_s, token_s, first_s, prompt_token_s, lanes)
        result.append((arrival, replace(each, deadlines=deadlines)))
    return result


def run(arrivals, noise=0.0, seed=0, settings=SETTINGS):
    source = random.Random(seed)
    return simulate(COSTS, settings, arrivals, noise=lambda: 1 + source.uniform(-noise, noise))


def backlog(seqs=200):
    return [(0.0, request(f"honest{n % 8}")) for n in range(seqs)]


def requests_per_s(ready):
    return len(ready) / max(times[-1] for times in ready.values())


@cache
def capacity():
    """Requests a second, unpaced, with every row in use."""
    return requests_per_s(run(backlog(320)))


def honest(load, seqs, seed):
    """Eight tenants, Poisson, at a part of the unpaced capacity."""
    source = random.Random(seed)
    times = itertools.accumulate(source.expovariate(load * capacity()) for _ in range(seqs))
    return [(time, request(f"honest{source.randrange(8)}")) for time in times]


def late_tokens(arrivals, ready, tenants="honest"):
    return sum(
        len(slips(arrival + each.deadlines.first_due_s, ready[each.request_id]))
        for arrival, each in arrivals
        if each.tenant.startswith(tenants)
    )


def slips(due, ready):
    """Which tokens miss the gate's first look. After a slip come its rungs, and a wider gap."""
    late, gap, punctual = [], TOKEN_S, 0
    for index, time in enumerate(ready):
        here = time + 2 * TRANSIT_S
        if here > due:
            late.append(index)
            due += next(gap * 2**rung for rung in itertools.count() if due + gap * 2**rung >= here)
            gap, punctual = min(2 * gap, 8 * TOKEN_S), 0
        elif (punctual := punctual + 1) == 16:
            gap, punctual = max(gap / 2, TOKEN_S), 0
        due += gap
    return late


def every(period_s, until):
    return [n * period_s for n in range(int(until / period_s) + 1)]


def evicted_prompts(until, seed):
    """Long prompts that the front expects to be cached. Pace them with `expected_cached`."""
    source = random.Random(seed)
    return [(time, request("flood", source.randint(1000, 2000))) for time in every(3, until)]


def trial_accounts(until, seed):
    source = random.Random(seed)
    return [
        (time, request(f"flood{n}", source.randint(1000, 2000), party="trials"))
        for time in every(15, until)
        for n in range(8)
    ]


def many_streams(until, seed):
    """64 streams at once, long enough to outlast the honest traffic."""
    return [(0.0, request("flood", 16, int(until / TOKEN_S))) for _ in range(64)]


def evicted_short_prompts(until, seed):
    """Too short to yield for their length, so that only the engine's prompt clock stops them."""
    return [(time, request("flood", 200, 1)) for time in every(0.5, until)]
