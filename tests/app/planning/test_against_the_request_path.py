"""One trace, through `sordino plan`'s simulation and through the real request path."""

import asyncio
import itertools
import random
from contextlib import aclosing
from dataclasses import asdict, replace

import pytest

from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.planning.calibration import Target, choose_pace
from sordino.app.planning.front import TRANSIT_IN_S
from sordino.app.planning.runs import Arrival, SimulatedPool
from sordino.app.planning.simulation import TRANSIT_OUT_S, simulate_pool
from sordino.app.planning.trace import CostSheet
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.schedule import Pace
from tests.app.front import Front, at_once, make_plan
from tests.floods.pool import ADAPT_BITS, steer
from tests.floods.replicas import BuiltinReplica, QueuedReplica
from tests.replicas.scheduler.traffic import COSTS
from tests.virtual_clock import now, run

SHEET = CostSheet(costs=COSTS, engine={"kv_cache_tokens": 8192})
TIERS = ["priority", "default", "flex"]
TENANTS = ["a", "b", "c"]
START_S = 1000
MAX_WAIT_S = 1


@pytest.fixture(autouse=True)
def exact_steps(monkeypatch):
    monkeypatch.setattr("sordino.app.planning.simulation.STEP_NOISE", 0)
    monkeypatch.setattr("tests.floods.replicas.STEP_NOISE", 0)
    monkeypatch.setattr(TenantExecutor, "run", at_once)


def traffic(count, per_s, tiers):
    draw = random.Random(0)
    times_s = itertools.accumulate(draw.expovariate(per_s) for _ in range(count))
    return [
        Arrival(at_s, draw.randint(20, 400), draw.randint(4, 24), draw.choice(TENANTS), tier)
        for at_s, tier in zip(times_s, itertools.cycle(tiers))
    ]


def chats():
    """Sessions that outgrow the cache. Each starts with a system prompt, and two come at once."""
    draw, trace = random.Random(0), []
    for number in range(12):
        tenant, said = TENANTS[number // 2 % 3], 64
        for turn in range(3):
            at_s = 120 * turn + 15 * (number // 2) * (-1) ** turn + 75 * (turn % 2) + number / 50
            prompt = said + draw.randint(300, 500)
            trace.append(Arrival(at_s, prompt, 8, tenant, "default", said, str(number), turn))
            said = prompt + 8
    return sorted(trace)


class Distant:
    """A replica that is as far from the front as the simulation takes it to be."""

    def __init__(self, replica):
        self._replica = replica

    async def generate(self, request):
        await asyncio.sleep(TRANSIT_IN_S)
        if due := request.deadlines:
            due = replace(due, first_due_s=due.first_due_s - TRANSIT_IN_S)
        async with aclosing(self._replica.generate(replace(request, deadlines=due))) as outputs:
            async for output in outputs:
                await asyncio.sleep(TRANSIT_OUT_S)
                yield output


async def through_the_request_path(trace, pace, adapt_bits, replica, guaranteed_tokens=0):
    """Returns each request's first and last times, slips, charge and cached tokens, or None."""

    async def call(number, arrival):
        await asyncio.sleep(START_S + arrival.at_s - now())
        before = said[arrival.tenant, arrival.session] if arrival.turn else "#" * 4096
        prompt = f"{before[: arrival.cached_tokens]}{number} ".ljust(arrival.prompt_tokens, ".")
        said[arrival.tenant, arrival.session] = prompt + "x" * arrival.output_tokens
        seen = await front.call(
            arrival.output_tokens, arrival.tenant, prompt, service_tier=arrival.tier
        )
        if seen.error:
            return None
        first_s, last_s = (seen.times[n] - START_S - arrival.at_s for n in (0, -1))
        return first_s, last_s, seen.usage.slips, seen.usage.microbits, seen.usage.cached_tokens

    said = {}  # the latest prompt and answer of each session
    pool = {
        "engine": {"kv_cache_tokens": SHEET.engine.kv_cache_tokens},
        "pace": asdict(pace) if pace else "none",
        "adapt_bits": adapt_bits,
        "front_ms": None,
        "max_wait_s": MAX_WAIT_S,
        "query_bits": 0,
    }
    tenant = {
        "tiers": TIERS,
        "guaranteed_cache_tokens": guaranteed_tokens,
        "budget": {"bits": 10**5},
    }
    front = Front(make_plan(pool, dict.fromkeys(TENANTS, tenant)), Distant(replica))
    await replica.start()
    await asyncio.sleep(START_S - now())
    steering = None
    if adapt_bits:
        steering = asyncio.create_task(steer(front.path.pools.levels["shared"], replica))
    seen = await asyncio.gather(*itertools.starmap(call, enumerate(trace)))
    if steering:
        steering.cancel()
    await front.path.ledger.finish()
    return seen


def through_the_simulation(trace, pace, adapt_bits, has_server=False, guaranteed_tokens=0):
    pool = SimulatedPool(
        costs=COSTS,
        settings=SHEET.settings,
        tariff=Tariff(pace) if pace else None,
        adapt_bits=adapt_bits,
        max_wait_s=MAX_WAIT_S,
        has_server=has_server,
        guaranteed_blocks=dict.fromkeys(TENANTS, guaranteed_tokens // 16),
    )
    played = simulate_pool(pool, trace)
    served = {
        s.arrival: (s.first_s, s.request_s, s.slips, s.microbits, s.cached_tokens)
        for s in played.served
    }
    return [served.get(arrival) for arrival in trace], played


def assert_alike(planned, real):
    assert [each and each[2:] for each in planned] == [each and each[2:] for each in real]
    times_s = [[s for each in seen if each for s in each[:2]] for seen in (planned, real)]
    assert times_s[0] == pytest.approx(times_s[1], abs=1e-4)


def test_a_fixed_pace_that_is_too_tight_gives_the_same_times_slips_charges_and_refusals():
    trace, pace = traffic(30, 4, ["default", "default", "priority"]), Pace(200, 4, 40)
    planned, _ = through_the_simulation(trace, pace, 0)
    assert None in planned and any(each and each[2] for each in planned)
    assert_alike(planned, run(through_the_request_path(trace, pace, 0, BuiltinReplica(SHEET))))


def test_levels_and_flex_give_the_same_times_and_charges():
    trace, pace = traffic(30, 3, [*TIERS, "flex"]), choose_pace(COSTS, Target(adapts=True))
    planned, played = through_the_simulation(trace, pace, ADAPT_BITS)
    assert len(played.levels) > 2
    assert max(each.first_s for each in played.of("flex").served) > 35  # so it waited for another
    real = run(through_the_request_path(trace, pace, ADAPT_BITS, BuiltinReplica(SHEET)))
    assert_alike(planned, real)


@pytest.mark.parametrize("guaranteed_tokens", [0, 1024])
def test_cached_prefixes_give_the_same_due_times_early_looks_and_misses(guaranteed_tokens):
    trace, pace = chats(), Pace(400, 5, 80)
    planned, played = through_the_simulation(trace, pace, 0, guaranteed_tokens=guaranteed_tokens)
    looks = [each for each in played.served if each.early_microbits]
    assert {each.cached_tokens + 16 > each.arrival.cached_tokens for each in looks} == {True, False}
    is_backed = any(each.cached_tokens and not each.early_microbits for each in played.served)
    assert is_backed == bool(guaranteed_tokens)
    real = run(through_the_request_path(trace, pace, 0, BuiltinReplica(SHEET), guaranteed_tokens))
    assert_alike(planned, real)


def test_early_looks_that_miss_together_fall_back_to_the_same_times():
    """The last two come at once, after a neighbour has evicted their prefix."""
    hopes = [Arrival(at_s, 500, 2, "a", cached_tokens=480) for at_s in (0, 10, 60, 60.1)]
    others = [Arrival(at_s, 2800, 2, "b") for at_s in (15, 30, 45)]
    trace, pace = sorted([*hopes, *others]), Pace(400, 5, 80)
    planned, played = through_the_simulation(trace, pace, 0)
    first, second = played.of_tenants("a").served[-2:]
    assert second.first_s - first.first_s > MAX_WAIT_S / 2
    assert_alike(planned, run(through_the_request_path(trace, pace, 0, BuiltinReplica(SHEET))))


def test_an_unpaced_pool_gives_the_same_times():
    trace = traffic(20, 3, TIERS)
    planned, _ = through_the_simulation(trace, None, 0)
    assert_alike(planned, run(through_the_request_path(trace, None, 0, BuiltinReplica(SHEET))))


def test_a_pool_with_a_server_is_planned_with_the_queue_that_it_has():
    """Its real backend measures the costs for itself, so the two differ a little."""
    streams = [Arrival(n / 10, 32, 60, "a") for n in range(2)]
    trace = [*streams, Arrival(0.5, 2600, 4, "b"), Arrival(1, 32, 8, "c")]
    real = run(through_the_request_path(trace, None, 0, QueuedReplica(SHEET)))
    with_queue, _ = through_the_simulation(trace, None, 0, has_server=True)
    builtin, _ = through_the_simulation(trace, None, 0)
    real_s, with_queue_s, builtin_s = (
        [s for each in seen for s in each[:2]] for seen in (real, with_queue, builtin)
    )
    assert with_queue_s == pytest.approx(real_s, rel=0.05, abs=0.03)
    assert builtin_s != pytest.approx(real_s, rel=0.3, abs=0.03)
