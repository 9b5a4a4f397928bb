"""Paced trials beside unpaced tenants, on the real request path and the built-in scheduler."""

import asyncio

import pytest

from sordino.app.planning.runs import Arrival
from sordino.app.planning.trace import CostSheet
from tests.floods import floods
from tests.floods.mixed import MixedPool
from tests.floods.pool import Setting
from tests.replicas.scheduler.traffic import COSTS
from tests.virtual_clock import now

SHEET = CostSheet(costs=COSTS, engine={"kv_cache_tokens": 8192, "max_step_tokens": 1024})
TYPICAL = [Arrival(0, prompt_tokens=128, output_tokens=32, tenant="")]


def pool_of(pace="levels", **more):
    return MixedPool(Setting(SHEET, SHEET.engine.kv_cache_tokens, TYPICAL, pace), **more)


async def watch(front):
    """Return all that a trial gets of a few requests and its reports, and each tick's level."""
    calls, levels, reports, start_s = [], [], [], now() + 2.05
    for tick in range(80):
        await asyncio.sleep(start_s + tick / 10 - now())
        levels.append(front.path.pools.levels["shared"].at(now()))
        if tick % 20 == 0:
            calls.append(asyncio.create_task(front.call(40, "trial-0", str(tick).ljust(60, "."))))
        if tick % 20 == 10:
            reports.append(await front.report("isolation", "trial-0"))
    seen = await asyncio.gather(*calls)
    times_s = [s for each in seen for s in (each.began_at, *each.times, each.ended_at)]
    frames = [(each.frames, each.error) for each in seen]
    return times_s, (frames, levels, reports, await front.report("budget", "trial-0"))


def can_tell_a_flood(pool):
    idle_s, idle = pool.play(watch)
    busy_s, busy = pool.play(watch, beside=floods.prompts, flooders=pool.payers)
    return idle != busy or idle_s != pytest.approx(busy_s, abs=1e-5)  # the clock has microseconds


def test_a_trial_gets_the_same_transcript_whether_unpaced_tenants_are_idle_or_flood():
    assert not can_tell_a_flood(pool_of())


def test_a_trial_can_tell_the_flood_if_the_replica_is_not_told_of_its_share():
    assert can_tell_a_flood(pool_of(keeps_share=False))


def test_an_unpaced_tenant_has_no_delay_no_bound_and_a_flat_charge_and_is_never_shed():
    async def call_both(front):
        history = front.path.pools.levels["shared"]
        history.at = lambda _: 12  # at which 19 of 20 paced requests are shed
        start_s = now()
        paid = [await front.call(4, "paid-0") for _ in range(3)]
        return start_s, paid, [await front.call(4, name) for name in pool.trials]

    pool = pool_of()
    start_s, paid, trials = pool.play(call_both)
    assert paid[0].began_at == pytest.approx(start_s, abs=1e-5)
    assert {(each.usage.bounded, each.usage.microbits) for each in paid} == {(False, 10**6)}
    assert trials[0].ended_at >= paid[-1].ended_at + 0.03
    assert "pool_overloaded" in {each.error and each.error["reason"] for each in trials}
