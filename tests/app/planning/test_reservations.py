"""The simulation of pools that have a reserved tenant, or one with `pace: none`."""

import asyncio
from dataclasses import replace

import pytest

from sordino.app.config.schema import Config
from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.planning.runs import Arrival
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.simulation import simulate_pool
from sordino.app.planning.trace import CostSheet
from sordino.metering.bound.reserved.model_clock import PAUSE_S
from sordino.replicas.reservations.stepper import Stepper
from tests.app.front import at_once, make_config
from tests.reservations.world import COSTS, READY_S, Pool
from tests.virtual_clock import run

SHEET = CostSheet(costs=COSTS, engine={"device": "cuda"}, context_tokens=4096)
TENANTS = {"bank": {"reserved_share": 0.2, "budget": {"concurrent": 2}}, "a": {}, "b": {}}
UNPACED = {"pace": "none", "query_bits": 0}
FIXED = {"pace": {"first_ms": 300, "prompt_token_ms": 0.5, "token_ms": 30}}
LEVELS = {"pace": "auto", "adapt_bits": 2048}
OTHERS = [Arrival(READY_S + n / 7, 40 + 90 * (n % 5), 12, "ab"[n % 2]) for n in range(12)]
BANKS = [Arrival(READY_S + 0.1 + n / 20, 100, 10, "bank") for n in range(3)]
TRACE = sorted(OTHERS + BANKS)


def scenario_of(pool, tenants=TENANTS):
    config = Config.model_validate(make_config({"front_ms": 30} | pool, tenants))
    return Scenario(config, "shared", SHEET)


def play(pool, trace, tenants=TENANTS, replicas=1):
    simulated = scenario_of(pool, tenants).simulated(trace, replicas)
    return simulate_pool(replace(simulated, lanes={}), trace)


def times_s(served):
    return [seconds for each in served for seconds in (each.first_s, each.request_s)]


@pytest.fixture
def exact_steps(monkeypatch):
    monkeypatch.setattr("sordino.app.planning.simulation.STEP_NOISE", 0)


@pytest.mark.parametrize("pool", [UNPACED, FIXED])
def test_it_gives_the_times_slips_and_refusals_of_the_real_feeds(pool, exact_steps, monkeypatch):
    async def through_the_feeds():
        world = await Pool(pool, TENANTS).ready()
        # A real clock starts one pause later, when its purse has been filled.
        calls = [
            world.call_at(
                at_s + PAUSE_S - READY_S, output, tenant=tenant, prompt=f"{n} ".ljust(prompt, ".")
            )
            for n, (at_s, prompt, output, tenant, *_) in enumerate(TRACE)
        ]
        return dict(zip(TRACE, await asyncio.gather(*calls), strict=True))

    monkeypatch.setattr(TenantExecutor, "run", at_once)
    real, planned = run(through_the_feeds()), play(pool, TRACE)
    if pool is FIXED:  # only then is a reserved tenant held to its slots
        assert planned.refused == [each for each in TRACE if real[each].error] == BANKS[-1:]
        assert any(each.slips for each in planned.served)
    served = [each for each in planned.served if not real[each.arrival].error]
    seen = [(each.arrival.at_s + PAUSE_S, real[each.arrival]) for each in served]
    assert len(served) == len(TRACE) - 1
    assert [each.slips for each in served] == [each.usage.slips for _, each in seen]
    real_s = [each.times[n] - at_s for at_s, each in seen for n in (0, -1)]
    assert times_s(served) == pytest.approx(real_s, abs=1e-4)


def test_a_report_waits_for_the_mean_dither():
    undithered, dithered = (play(UNPACED | {"dither_ms": ms}, TRACE) for ms in (0, 10))
    assert times_s(dithered.served) == pytest.approx(
        [s + 0.005 for s in times_s(undithered.served)]
    )


@pytest.mark.parametrize("replicas", [1, 3])
def test_the_level_follows_the_others_load_and_not_a_reserved_tenants(replicas, exact_steps):
    burst = [Arrival(3 + n / 100, 300, 8, f"t{n % 6}") for n in range(10 * replicas)]
    # Both have as many requests, since a request's number picks its replica.
    trickle, flood = ([Arrival(0.5, tokens, 4, "bank")] * 2 for tokens in (1, 1500))
    quiet, busy = (play(LEVELS, own + burst, replicas=replicas) for own in (trickle, flood))
    assert max(level for _, level in quiet.levels) > 0
    assert busy.levels[: len(quiet.levels)] == quiet.levels
    assert times_s(busy.served[2:]) == pytest.approx(times_s(quiet.served[2:]))
    assert [each.slips for each in busy.served] == [0] * len(flood + burst)


def test_an_idle_stretch_takes_few_steps(monkeypatch):
    def counted(stepper):
        steps.append(stepper.start_s)
        run_step(stepper)

    run_step, steps = Stepper.run_step, []
    monkeypatch.setattr(Stepper, "run_step", counted)
    first, last = play(UNPACED, [Arrival(s, 50, 5, "bank") for s in (0, 600)]).served
    assert len(steps) < 100
    assert last.request_s == pytest.approx(first.request_s, abs=2 * COSTS.step_s)


def test_steps_that_outrun_their_slack_stall(monkeypatch):
    assert play(UNPACED, TRACE).stalls == 0
    monkeypatch.setattr("sordino.app.planning.simulation.STEP_NOISE", 0.99)
    assert play(UNPACED, TRACE).stalls > 0


def test_a_request_is_refused_if_it_exceeds_its_part_of_the_cache():
    trace = [Arrival(0, 200, 2, "a"), Arrival(0, 900, 2, "a"), Arrival(1, 200, 2, "bank")]
    small = replace(
        scenario_of(UNPACED), sheet=CostSheet(costs=COSTS, engine={"kv_cache_tokens": 1024})
    )
    assert simulate_pool(small.simulated(trace), trace).refused == trace[1:]


def test_a_tenant_with_no_pace_skips_the_gate_and_the_calibrated_pace_leaves_it_time():
    mixed = {"a": {"pace": "none"}, "b": {}}
    played = play(LEVELS, OTHERS, mixed)
    assert {each.arrival.tenant for each in played.served if each.microbits} == {"b"}
    assert played.served[0].first_s < 0.1 < played.served[1].first_s
    whole, halved = (scenario_of(LEVELS, each).tariff.pace for each in ({"b": {}}, mixed))
    assert halved.token_ms == pytest.approx(2 * whole.token_ms)


def test_a_reserved_stream_does_not_wait_for_its_partys_long_prompt():
    stream, prompt = Arrival(0, 20, 30, "bank"), Arrival(0.2, 600, 1, "bank")
    alone = play(UNPACED, [stream, Arrival(5, 1, 1, "a")]).served[0]
    assert play(UNPACED, [stream, prompt]).served[0].request_s == pytest.approx(alone.request_s)
