"""Flex work takes what is left, and weights divide the rest."""

from dataclasses import replace

import pytest

from sordino.app.admission.engine_requests import deadlines_of
from sordino.app.planning.calibration import Target, choose_pace
from sordino.metering.bound.pacing import Pacing
from sordino.metering.bound.schedule import SLOWEST_SERVING, Schedule
from tests.replicas.scheduler.test_scheduler import Driver
from tests.replicas.scheduler.traffic import COSTS, PACE, honest, late_tokens, paced, request, run

LEVEL_0 = choose_pace(COSTS, Target(adapts=True))


def of_tier(tier, each, level=None):
    schedule = Schedule(PACE if level is None else LEVEL_0, tier, adapts=level is not None)
    pacing = Pacing(schedule=schedule, prompt_tokens=len(each.prompt), level=level or 0)
    deadlines = deadlines_of(pacing, 0, 1)
    return replace(each, tier=tier, deadlines=deadlines)


@pytest.mark.slow
def test_a_backlog_of_overdue_flex_work_makes_no_other_token_late_and_fills_the_idle_time():
    def with_backlog(tier):
        backlog = [replace(of_tier("flex", request(f"b{n % 50}")), tier=tier) for n in range(200)]
        ready = run(others + [(0.0, each) for each in backlog])
        end_s = others[-1][0]
        return late_tokens(others, ready), sum(ready[b.request_id][0] < end_s for b in backlog)

    others = paced(honest(0.3, 60, seed=0))
    (late, done), (late_as_default, _) = with_backlog("flex"), with_backlog("default")
    assert late == 0 < late_as_default
    assert done > 100


@pytest.mark.parametrize("is_paced", [False, True])
def test_flex_gives_up_its_blocks_and_takes_nobodys(is_paced):
    def add(tier, tenant):
        each = request(tenant, 100, 20, tier=tier)
        return driver.add(of_tier(tier, each) if is_paced else each)

    driver = Driver(blocks=12)
    flex = add("flex", "a")
    while not flex.generated:
        driver.step()
    chat = add("default", "a")
    driver.step()
    assert chat.blocks and not flex.blocks
    driver.finish()
    assert (driver.scheduler.stats().preemptions, flex.generated) == (1, 20)


def test_unpaced_prompts_go_by_tier():
    arrivals = [(0, request("a", 256, 1, tier=tier)) for tier in ("flex", "default", "priority")]
    ready = run(arrivals)
    assert sorted(ready, key=ready.get) == [each.request_id for _, each in reversed(arrivals)]


def test_a_tenants_flex_work_puts_none_of_its_chats_beyond_its_share():
    driver = Driver(blocks=1000)
    for _ in range(64):
        driver.add(of_tier("flex", request("a")))
    chats = [driver.add(of_tier("default", request("a"))) for _ in range(2)]
    driver.step()
    assert not any(each.beyond_share for each in chats)
    assert chats[0].timetable.promised_s == chats[0].timetable.due_s


def test_flex_asks_for_a_level_only_if_it_would_be_late_and_never_for_a_high_one():
    def load(tier, count, now=0):
        driver = Driver(blocks=10_000)
        for n in range(count):
            driver.add(of_tier(tier, request(f"t{n}"), level=0))
        return driver.scheduler.load(now)

    assert load("flex", 400) == (0, 0, 0)
    assert load("default", 16).need > 3
    assert load("flex", 400, now=16).need == 3


@pytest.mark.parametrize("tiers", [["default"], ["priority"], ["default", "priority"]])
def test_one_party_gets_nobody_refused_whichever_tiers_it_floods(tiers):
    driver = Driver(blocks=10**5)
    for tier in tiers * 1000:
        driver.add(of_tier(tier, request("a", 16), level=0))
    assert driver.scheduler.load(0).need == SLOWEST_SERVING


@pytest.mark.parametrize("weight", [1, 3])
@pytest.mark.parametrize("sizes", [(16, 200), (256, 1)])
def test_unpaced_rows_and_prompts_are_dealt_by_weight(weight, sizes):
    driver, served = Driver(blocks=10_000, max_rows=16), {"a": 0, "b": 0}
    for _ in range(60):
        driver.add(request("a", *sizes, weight=weight)), driver.add(request("b", *sizes))
    for _ in range(60):
        for chunk in driver.step():
            served[chunk.seq.request.tenant] += chunk.tokens
    assert served["a"] / served["b"] == pytest.approx(weight, rel=0.25)


@pytest.mark.parametrize("weight", [1, 3])
def test_paced_shares_go_by_weight(weight):
    driver = Driver(blocks=200)
    seqs = [
        driver.add(of_tier("default", request(name, 64, weight=own), level=0))
        for _ in range(40)
        for name, own in (("a", weight), ("b", 1))
    ]
    driver.step()
    within = [sum(not each.beyond_share for each in seqs[n::2]) for n in (0, 1)]
    assert within[0] / within[1] == pytest.approx(weight, rel=0.1)
