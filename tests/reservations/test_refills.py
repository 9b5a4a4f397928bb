"""A purse that has run dry is covered again at a time that follows only from public ones."""

import asyncio

import pytest

from sordino.metering.bound.reserved.reports import TRANSIT_S
from tests.reservations.observer import MEMBER, Scene, call, differences, play
from tests.reservations.replica import loop_time
from tests.reservations.world import READY_S, UNPACED, Pool, matching
from tests.virtual_clock import run


def late_step(late_s):
    def step_s(_number, worked_s):
        return stalls.pop() if stalls and loop_time() > READY_S + 0.2 else worked_s

    stalls = [late_s + 0.065]  # which is about a step and its slack
    return {"replicas": [{"step_s": step_s}]}


def late_report(late_s):
    def out_s(report):
        if stalls and report.stamp_s > READY_S + 0.2:
            return report.stamp_s + TRANSIT_S + stalls.pop() - loop_time()
        return 0.001

    stalls = [late_s]
    return {"links": {"out_s": out_s}}


def late_input(late_s):
    def in_s(message):
        return message.entry.at_s + stalls.pop() - loop_time() if stalls else 0.001

    stalls = [late_s]
    return {"links": {"in_s": in_s}}


@pytest.mark.parametrize("stall", [late_step, late_report, late_input])
def test_a_long_stall_shows_its_rung_and_not_where_within_it_the_event_came(stall):
    async def watch(late_s):
        world = await Pool(
            UNPACED, {"bank": {"reserved_share": 0.2}, "a": {}}, **stall(late_s)
        ).ready()
        return await asyncio.gather(*(world.call_at(at_s, 9) for at_s in (0.01, 0.02)))

    early, late = (run(watch(late_s)) for late_s in (0.45, 0.79))
    assert max(each.ended_at for each in early) > READY_S + 0.8
    assert early == late


@pytest.mark.slow
def test_a_tenant_that_drains_the_jobs_purse_learns_nothing_from_its_refills(
    redis_url, monkeypatch
):
    """Its slow masks are late however the party moves the steps, so both runs stall alike."""
    never, quick = matching("a+|900000ms"), matching("a+")
    tenants = {f"n{n}": MEMBER for n in range(4)}
    calls = [call(0.1 + 0.2371 * n, name, 5, 1, **never) for n, name in enumerate(tenants)]
    calls.append(call(0, "a", 5, 40, **quick))
    bank = {"bank": MEMBER | {"reserved_share": 0.2, "sensitive": True}}
    scene = Scene(UNPACED, bank | tenants, calls, ends_s=3)
    secrets = [], [call(0, "bank", 300, 20)]
    idle, busy = (play(scene, each, redis_url, monkeypatch) for each in secrets)
    assert idle.world.replicas["0"].host.status.stalls["job"] > 4
    assert differences(idle, busy) == []
