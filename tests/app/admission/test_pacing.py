"""Due times, levels and early looks as a tenant meets them, on the virtual clock."""

import asyncio
import math
from dataclasses import replace

import pytest

from sordino.metering.bound.schedule import LEVELS, SLOWEST_SERVING
from sordino.replicas.backends.base import Capabilities
from sordino.v1.inference_pb2 import Isolation
from tests.app.front import PACE, Front, ScriptedEngine, make_plan
from tests.app.telemetry.test_telemetry import samples
from tests.metering.levels import held
from tests.virtual_clock import now, run

SLOW_PROMPTS = {"pace": PACE | {"prompt_token_ms": 100}}
ADAPTIVE = {"adapt_bits": 2048}
ROOMY = {"budget": {"concurrent": 1000, "bits": 10**6}}
UNBACKED = {"guaranteed_cache_tokens": 0}


def front_at(level, pool=ADAPTIVE, tenants=None):
    front = Front(make_plan(pool, tenants))
    front.path.pools.levels["shared"].learn(held((0, level)), 10**9)
    return front


async def wait_s(front, *args, **fields):
    began_s = now()
    return round((await front.call(1, *args, **fields)).times[0] - began_s, 3)


def test_a_prompts_time_follows_the_cost_curve_of_what_is_not_cached():
    front = Front(make_plan({"pace": SLOW_PROMPTS["pace"] | {"prompt_pair_us": 1000}}))

    async def twice():
        return [await wait_s(front, prompt="x" * 100) for _ in range(2)]

    assert run(twice()) == [2 + 10 + 5, 2 + 0.4 + 0.392]


# With levels, each prompt's 4 s of work moves the clock on by 4 / 0.66 s, and the burst is 64 s.
@pytest.mark.parametrize(
    ("pool", "waits_s"), [({}, [6, 10, 14, 18]), (ADAPTIVE, [6] * 11 + [8.667, 14.727])]
)
def test_with_levels_a_tenant_may_burst_within_its_rate(pool, waits_s):
    front = front_at(0, SLOW_PROMPTS | pool, tenants={"a": ROOMY})

    async def burst():
        letters = "abcdefghijklm"[: len(waits_s)]
        return await asyncio.gather(*(wait_s(front, prompt=letter * 40) for letter in letters))

    assert run(burst()) == waits_s


def test_a_request_starts_at_the_level_of_its_arrival_which_its_report_names():
    front = front_at(4)
    assert run(front.call(2)).times == [2.2, 4.15]
    levels = Isolation(**run(front.report("isolation"))).levels
    assert (levels.level, levels.first_factor, levels.gap_factor, levels.bits) == (
        4,
        1.1,
        1.95,
        2052,
    )
    assert levels.prompt_factor == 2.7


@pytest.mark.parametrize(("tokens", "stretched_s"), [(10, 1), (40, 1.5)])
def test_a_level_stretches_the_start_of_a_prompts_work_whether_it_came_before_or_after(
    tokens, stretched_s
):
    steady, rising = front_at(4, SLOW_PROMPTS | ADAPTIVE), Front(make_plan(SLOW_PROMPTS | ADAPTIVE))
    rising.path.pools.levels["shared"].learn(held((0, 0), (1, 4)), 10**9)
    for front in (steady, rising):
        due_s = 2 * 1.1 + tokens / 10 + stretched_s * (2.7 - 1)
        assert run(wait_s(front, prompt="x" * tokens)) == pytest.approx(due_s)


@pytest.mark.parametrize("level", range(SLOWEST_SERVING, len(LEVELS)))
@pytest.mark.slow
def test_the_top_levels_refuse_their_share_for_free_and_quick_retries_gain_nothing(level):
    front = front_at(level, tenants={"a": ROOMY})

    async def call_at(at_s):
        await asyncio.sleep(at_s)
        return (await front.call(1)).error

    async def calls():
        return await asyncio.gather(*(call_at(n / 2 + 0.1) for n in range(400)))

    errors = run(calls())
    refused = [error for error in errors if error]
    assert len(refused) / 400 == pytest.approx(LEVELS[level].refusal, abs=0.08)
    assert errors[::2] == errors[1::2]
    assert {(e["reason"], e["retry_after_s"]) for e in refused} <= {("pool_overloaded", 15)}
    assert front.charged()["queries"] == len(front.engine.requests) == 400 - len(refused)


def test_a_shadow_pool_refuses_nobody_and_shows_no_level():
    front = front_at(len(LEVELS) - 1, ADAPTIVE | {"shadow": True})
    assert run(front.call(2)).times == [0, 0]
    assert run(front.report("isolation"))["levels"] is None


def test_an_ingress_that_cannot_learn_the_level_admits_nothing():
    front = Front(make_plan(ADAPTIVE))
    assert run(front.call(1)).error["reason"] == "ledger_unavailable"
    assert not front.engine.requests


def test_a_chats_later_turns_come_early_ever_cheaper_and_another_tenants_copy_does_not():
    front = Front(make_plan(SLOW_PROMPTS, {"a": UNBACKED, "b": UNBACKED}))
    front.path.pools.replicas["shared"] = ScriptedEngine(cached_tokens=999)

    async def chat():
        calls = [await front.call(1, tenant, "x" * 161) for tenant in "aaaab"]
        waits_s = [round(call.times[0] - call.began_at, 3) for call in calls]
        return waits_s, [call.usage for call in calls]

    waits_s, usages = run(chat())
    assert waits_s == [18.1, 2.1, 2.1, 2.1, 18.1]
    assert [usage.cached_tokens for usage in usages] == [0, 160, 160, 160, 0]
    assert [round(usage.microbits / 1e6, 2) for usage in usages] == [0, 0.42, 0.19, 0.13, 0]


def test_an_evicted_prefix_comes_at_the_cold_time_and_early_looks_stop_at_half_the_budget():
    budget = {"bits": 80, "per": "9d", "concurrent": 1}
    front = Front(make_plan(SLOW_PROMPTS, {"a": UNBACKED | {"budget": budget}}))

    async def repeat(ready_s):
        front.path.pools.replicas["shared"] = ScriptedEngine(lambda _: ready_s)
        call = await front.call(1, prompt="x" * 161)
        return round(call.times[0] - call.began_at, 3), call.usage.cached_tokens, call.usage.slips

    async def calls():
        return [await repeat(10 * (n % 2 == 0)) for n in range(60)]

    seen = run(calls())
    assert seen[:3] == [(18.1, 0, 0), (2.1, 160, 0), (18.1, 0, 0)]
    assert seen[-2:] == [(18.1, 0, 0)] * 2
    assert 40 < front.charged()["microbits"] / 1e6 < 42


def test_misses_that_come_together_fall_back_to_times_that_one_lane_can_keep():
    front = Front(make_plan(SLOW_PROMPTS, {"a": UNBACKED}))

    async def together(ready_s):
        front.path.pools.replicas["shared"] = ScriptedEngine(lambda _: ready_s)
        return await asyncio.gather(*(wait_s(front, prompt=each * 161) for each in "abc"))

    async def rounds():
        return [await together(ready_s) for ready_s in (0, 0, 0, 10)]

    cold, *warm, missed = run(rounds())
    assert cold == missed == [18.1, 34.2, 50.3]
    assert warm == [[2.1, 2.2, 2.3]] * 2


@pytest.mark.parametrize(("bits", "concurrent", "early"), [(1024, 4, 4), (100, 4, 0)])
def test_early_looks_leave_the_bits_that_a_requests_other_choices_need(bits, concurrent, early):
    own = UNBACKED | {"budget": {"bits": bits, "concurrent": concurrent}}
    front = Front(make_plan(SLOW_PROMPTS, {"a": own}))

    async def choices():
        await front.call(1, prompt="x" * 161)
        return await front.call(1, prompt="x" * 161, n=4)

    assert run(choices()).usage.cached_tokens == 160 * early


@pytest.mark.parametrize(("stall_s", "slips"), [(0.5, 0), (0, 1)])
def test_an_ingress_that_stalls_waits_for_its_levels_but_a_punctual_one_does_not(stall_s, slips):
    front = Front(make_plan(ADAPTIVE))
    (history := front.path.pools.levels["shared"]).learn(held((0, 0)), 10)

    async def stall():
        calling = asyncio.create_task(front.call(1))
        await asyncio.sleep(1.99)
        asyncio.get_running_loop().stall(stall_s)
        await asyncio.sleep(0.03)
        history.learn(held((0, 0)), 10**9)
        return await calling

    assert run(stall()).usage.slips == slips
    causes = {s.labels["cause"] for s in samples(front) if "cause" in s.labels}
    assert ("late_level" in causes) == bool(slips)


def test_a_request_may_spill_only_where_that_neither_shows_nor_loses_a_guaranteed_prefix():
    def patience_s(tenant, **capabilities):
        plan = make_plan(SLOW_PROMPTS | {"replicas": {"min": 2}}, {"a": tenant})
        pool = plan.pools["shared"]
        plan.pools["shared"] = replace(pool, capabilities=Capabilities(**capabilities))
        front = Front(plan)

        async def twice():
            for _ in range(2):
                await front.call(1, prompt="x" * 161)

        run(twice())
        return [(s := each.route.spill) and s.patience_s for each in front.engine.requests]

    assert patience_s(UNBACKED, invariant=True) == [0.8, 0.8]
    assert patience_s({}, invariant=True) == [0.8, math.inf]
    assert patience_s({}, invariant=False) == [None, None]
    assert patience_s({}, invariant=True, reproducible=False) == [None, None]
