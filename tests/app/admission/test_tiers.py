"""Service tiers as a tenant meets them, on the virtual clock."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import pytest

from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.protocol import limits
from sordino.metering.bound.look import microbits_for
from sordino.metering.bound.schedule import LEVELS, SLOWEST_SERVING, Pace, Schedule
from sordino.v1.inference_pb2 import Isolation
from tests.app.admission.test_pacing import ADAPTIVE, ROOMY, SLOW_PROMPTS, front_at
from tests.app.front import Front, Transcript, at_once, make_plan
from tests.app.telemetry.test_telemetry import samples
from tests.metering.levels import held
from tests.virtual_clock import now, run

TIERS = ["priority", "default", "flex"]
ALL = {"tiers": TIERS}
CLOCKED = {"front_ms": 30}


def front_with(pool=None, **budget):
    return Front(make_plan(CLOCKED | (pool or {}), {"a": ALL | {"budget": budget}}))


async def later(at_s, work):
    await asyncio.sleep(at_s)
    return await work


def flex(front, count, max_tokens=1, **fields):
    calls = (front.call(max_tokens, service_tier="flex", **fields) for _ in range(count))
    return asyncio.gather(*(later(n / 10**4, each) for n, each in enumerate(calls)))


def play(*works):
    async def main():
        return await asyncio.gather(*(work() for work in works))

    return run(main())


def reasons(seen):
    return [each.error and each.error["reason"] for each in seen]


def test_no_tier_and_auto_are_the_default_whose_pace_is_the_pools():
    asked = ({}, {"service_tier": "auto"}, {"service_tier": "default"})
    plain, auto, default = (run(front_with().call(2, **each)) for each in asked)
    assert plain == auto == default
    assert (plain.times, plain.usage.tier) == ([2, 3], "default")


@pytest.mark.parametrize(("tier", "times"), [("priority", [1.5, 2.5]), ("flex", [17.03, 20.03])])
def test_each_other_tier_has_a_pace_of_its_own(tier, times):
    front = front_with()
    seen = run(front.call(2, service_tier=tier))
    assert (seen.times, seen.usage.tier, front.engine.requests[0].tier) == (times, tier, tier)
    schedule = front.engine.requests[0].deadlines.schedule
    assert schedule.first_s() == pytest.approx(times[0], abs=0.04)


def test_a_tier_that_was_not_granted_is_refused_for_free():
    front = Front()
    error = run(front.call(1, service_tier="priority")).error
    assert error["message"] == "service_tier: this tenant has default and flex, not priority"
    assert not front.charged()


@pytest.mark.parametrize("first_ms", [0, 400, 30_000])
def test_levels_slow_and_shed_flex_first_and_priority_last(first_ms):
    paces = [Schedule(Pace(first_ms, 1, 10), tier, adapts=True) for tier in TIERS]
    for level in range(1, len(LEVELS)):
        for quicker, slower in pairwise(paces):
            waits_s = [each.first_s(level) - each.first_s() for each in (quicker, slower)]
            assert waits_s[0] <= waits_s[1]
            assert quicker.ladder[level].gap <= slower.ladder[level].gap
            assert quicker.ladder[level].refusal <= slower.ladder[level].refusal
    refusing = [[each.ladder[SLOWEST_SERVING + n].refusal for each in paces] for n in (0, 1)]
    assert refusing == [[0, 0, 0], [0, 1 / 3, 1]]


@pytest.mark.parametrize(("tier", "chance"), [("priority", 1 / 3), ("default", 2 / 3), ("flex", 1)])
@pytest.mark.slow
def test_each_tier_is_shed_by_its_own_chance(tier, chance):
    front = front_at(11, tenants={"a": ROOMY | ALL})
    seen = play(*(lambda n=n: later(n, front.call(1, service_tier=tier)) for n in range(300)))
    assert reasons(seen).count("pool_overloaded") / 300 == pytest.approx(chance, abs=0.08)


def test_each_tier_has_its_own_slots_and_prompt_clock():
    front = front_with(SLOW_PROMPTS, concurrent=1)
    calls = [lambda t=t: front.call(1, prompt=t[0] * 40, service_tier=t) for t in TIERS]
    *served, again = play(*calls, lambda: later(1, front.call(1)))
    assert [each.times for each in served] == [[5.5], [6], [25.03]]
    assert reasons([again]) == ["slots_exhausted"]


def test_200_flex_requests_wait_in_order_with_no_cover_and_delay_no_other_call():
    async def watch():
        while now() < 100:
            held.append(len(front.ledger.holds))
            await asyncio.sleep(0.1)

    front, held = front_with(), []
    batch, chat, _ = play(lambda: flex(front, 200), lambda: later(50, front.call(1)), watch)
    assert reasons(batch) == [None] * 200
    assert [each.times for each in batch] == sorted(each.times for each in batch)
    assert max(held) == 16 + 1
    assert (chat.began_at, chat.times) == (50.03, [52])
    assert front.charged()["microbits"] < 3_000_000
    assert [s.value for s in samples(front) if s.name == "sordino_flex_wait_seconds_count"] == [200]


def test_a_chat_right_behind_a_batch_is_read_before_most_of_it():
    front = front_with()
    _, chat = play(lambda: flex(front, 200), lambda: later(0.05, front.call(1)))
    assert chat.times[0] < 2.1


@pytest.mark.slow
def test_the_window_follows_the_engine_through_scouts_that_are_paid_for():
    async def watch():
        while now() < 400:
            held.append(len(front.ledger.holds))
            await asyncio.sleep(1)

    front, held = front_with(), []
    slowing = lambda: later(100, set_ready_s(front, 10))  # noqa: E731
    batch, *_ = play(lambda: flex(front, 200), slowing, watch)
    assert (held[1], held[6], held[99], held[399]) == (2, 4, 16, 1)
    assert not any(each.usage.slips for each in batch if each.usage)
    scouts = sorted(each.usage.microbits for each in batch if each.usage)
    assert scouts[0] == 23 and 3_000_000 < scouts[-1] < 6_000_000


async def set_ready_s(front, seconds):
    front.engine._ready_s = lambda n: seconds


def test_a_window_grows_only_while_it_is_full_and_starts_afresh_after_five_idle_minutes():
    async def at_once(front):
        batch = flex(front, 16)
        await asyncio.sleep(2)
        return len(front.ledger.holds), await batch

    async def main():
        for _ in range(12):
            await flex(front, 1)
        counts = [(await at_once(front))[0]]
        await flex(front, 40)
        for pause_s in (290, 310):
            await asyncio.sleep(pause_s)
            counts.append((await at_once(front))[0])
        return counts

    front = front_with()
    assert run(main()) == [2, 16, 2]


def test_a_tenants_window_at_one_ingress_does_not_starve_its_window_at_another():
    one = front_with()
    other = Front(one.plan, ledger_class=lambda _: one.ledger)
    _, late = play(lambda: flex(one, 100), lambda: later(2, many(other, 2)))
    assert max(each.began_at for each in late) < 3


def test_flex_waits_for_tokens_that_its_running_requests_only_hold():
    front = front_with(tokens=1000, per="366d")
    leaving = lambda: front.call_and_leave(18, 600, service_tier="flex")  # noqa: E731
    _, [second] = play(leaving, lambda: later(1, many(front, 1, max_tokens=600)))
    assert (second.error, second.began_at) == (None, pytest.approx(18.2, abs=0.2))


def test_a_scouts_look_releases_nothing_and_leaves_the_record_of_early_looks_alone():
    front = front_with()
    [(first, scout)] = play(lambda: flex(front, 2))
    assert scout.times[0] - scout.began_at == pytest.approx(first.times[0] - first.began_at)
    assert scout.usage.microbits - first.usage.microbits == microbits_for(7 / 8)
    assert front.ledger._books["tenant", "a"].pools[""].early_looks == 1


def test_flex_waits_on_its_prompt_clock_before_it_is_admitted():
    front = front_with(SLOW_PROMPTS)
    seen = play(*(lambda c=c: front.call(1, prompt=c * 60, service_tier="flex") for c in "ab"))
    assert sorted(each.began_at for each in seen) == pytest.approx([0, 12 - 7.5], abs=0.4)
    assert {round(each.times[0] - each.began_at, 2) for each in seen} == {28.97}


def test_flex_starts_at_the_level_of_its_turn():
    front = Front(make_plan(ADAPTIVE | CLOCKED, {"a": {"budget": {"concurrent": 1}}}))
    front.path.pools.levels["shared"].learn(held((0, 0), (17.08, 2)), 10**9)
    [(first, second)] = play(lambda: flex(front, 2))
    assert first.times == [17.03]
    assert second.times[0] - second.began_at == pytest.approx(
        2 * LEVELS[2].first + 15 * 1.55 - 0.03
    )


def test_flex_leaves_the_bits_that_the_default_tier_needs():
    front = front_with(bits=100, concurrent=2)
    batch, *chats = play(lambda: flex(front, 6), *[lambda: later(1, front.call(1))] * 2)
    assert reasons([*batch, *chats]) == [None] * 8
    only_one = front_with(bits=30)
    assert reasons(play(lambda: flex(only_one, 2))[0]) == [None] * 2


@pytest.mark.parametrize(
    ("budget", "reason"), [({"queries": 1}, "queries_exhausted"), ({"bits": 5}, "bits_exhausted")]
)
def test_flex_does_not_wait_for_a_quota_or_for_what_can_never_fit(budget, reason):
    front = front_with(**budget)
    last = play(lambda: flex(front, 2))[0][-1]
    assert (reasons([last]), last.ended_at < 18) == ([reason], True)


def test_flex_waits_no_longer_than_the_limit_and_pays_nothing_for_it():
    front = front_with({"flex_wait_s": 20}, concurrent=1)
    seen, chat = play(lambda: flex(front, 16), lambda: later(20.1, front.call(1)))
    assert reasons(seen) == [None] * 2 + ["flex_queue_exhausted"] * 14
    assert all(20 < each.ended_at < 20.2 for each in seen[2:])
    assert (front.charged()["queries"], chat.began_at) == (3, 20.13)


@pytest.mark.parametrize(("size_bytes", "places"), [(0, 16), (4000, 8)])
def test_only_so_many_may_wait(size_bytes, places, monkeypatch):
    monkeypatch.setattr(limits, "FLEX_PLACE_BYTES", 2000)
    front = front_with(concurrent=1)
    running = lambda: front.call(9, service_tier="flex")  # noqa: E731
    _, seen = play(running, lambda: later(1, many(front, 20, size_bytes)))
    assert reasons(seen) == [None] * places + ["flex_queue_exhausted"] * (20 - places)


async def many(front, count, size_bytes=0, max_tokens=1):
    return await flex(front, count, max_tokens, size_bytes=size_bytes)


@pytest.mark.parametrize("leaves_after_s", [0.01, 0.04, 0.07, 0.33, 5])
def test_a_request_that_leaves_while_it_waits_costs_nothing_and_blocks_nobody(leaves_after_s):
    front = front_with(concurrent=1)
    leaving = lambda: front.call_and_leave(leaves_after_s, 1, service_tier="flex")  # noqa: E731
    *_, last = play(
        lambda: many(front, 1),
        lambda: later(0.001, leaving()),
        lambda: later(0.002, many(front, 1)),
    )
    assert last[0].began_at == pytest.approx(17.2, abs=0.2)
    assert (front.charged()["queries"], front.ledger.holds) == (2, {})


def test_waiting_and_leaving_is_no_way_round_the_debt_for_calls_that_are_never_admitted():
    front = front_with(concurrent=16)
    leaving = lambda: front.call_and_leave(5 - now(), 1, service_tier="flex")  # noqa: E731
    *_, chat = play(*[leaving] * 216, lambda: later(5.01, front.call(1)))
    assert chat.began_at == pytest.approx(5 + 214 * 0.02 - 2, abs=0.1)


def test_a_waiting_request_meets_the_terms_that_hold_at_its_turn():
    async def lower_the_budget():
        await asyncio.sleep(5)
        tenant = front.plan.tenants["a"]
        account = replace(tenant.account, limits=replace(tenant.account.limits, queries=1))
        front.registry.spec = replace(
            front.plan.tenancy, tenants={"a": replace(tenant, account=account)}
        )

    front = front_with(concurrent=1)
    seen, _ = play(lambda: flex(front, 2), lower_the_budget)
    assert reasons(seen) == [None, "queries_exhausted"]


def test_a_waiting_request_ends_when_its_pool_begins_to_pace_or_its_tenant_is_removed():
    async def change(how):
        await asyncio.sleep(0.5)
        how()

    def pace():
        front.path.pools.policies = make_plan(CLOCKED).pools

    def remove():
        front.path.access.is_current = lambda _: False

    for how, reason in ((pace, "pool_changed"), (remove, "tenant_suspended")):
        front = Front(make_plan({"pace": "none"}, {"a": {"budget": {"concurrent": 1}}}))
        front.engine._ready_s = lambda n: 1
        seen, _ = play(lambda: flex(front, 2), lambda: change(how))  # noqa: B023
        assert reasons(seen) == [None, reason]


def test_a_choice_that_leaves_while_it_waits_holds_up_no_call_behind_it(monkeypatch):
    monkeypatch.setattr(TenantExecutor, "run", at_once)
    front = front_with(concurrent=2)
    large = {"service_tier": "flex", "n": 2, "size_bytes": 2_000_000}
    *_, chat = play(
        lambda: flex(front, 2),
        lambda: later(1, front.call_and_leave(0.4, 1, **large)),
        lambda: later(3, front.call(1)),
    )
    assert chat.times == [pytest.approx(5, abs=0.02)]


def test_the_choices_of_flex_requests_never_wait_for_each_other():
    front = front_with(concurrent=4)
    seen = play(*[lambda: front.call(1, n=3, service_tier="flex", into=Transcript())] * 4)
    assert [len(each.frames) for each in seen] == [3] * 4
    assert max(each.ended_at for each in seen) < 80


def test_without_a_pace_flex_waits_for_its_slots_alone():
    front = Front(make_plan({"pace": "none"}, {"a": {"budget": {"concurrent": 2}}}))
    front.engine._ready_s = lambda n: 1
    [seen] = play(lambda: flex(front, 4))
    assert [each.times[0] for each in seen] == pytest.approx([1, 1, 2, 2], abs=0.3)


def test_a_groups_refusal_of_flex_is_paid_for_once_a_minute_and_stops_no_other_tier():
    members = {name: {"budget_group": "g"} for name in "ab"}
    front = Front(make_plan(CLOCKED, members, budget_groups={"g": {"concurrent": 1}}))
    _, [waited], chat = play(
        lambda: front.call(1, "b", service_tier="flex"),
        lambda: later(1, many(front, 1)),
        lambda: later(2, front.call(1)),
    )
    assert (chat.times, waited.began_at) == ([4], pytest.approx(61.2, abs=0.2))
    assert front.charged()["microbits"] == 12_000_000 + 2 * (1410 + 23)


def test_flex_leaves_bits_in_its_groups_bucket_too():
    members = {name: {"budget_group": "g"} for name in "abcd"}
    front = Front(make_plan(CLOCKED, members, budget_groups={"g": {"bits": 100}}))
    batches = [lambda t=t: front.call(1, t, service_tier="flex") for t in "bcd"]
    *_, chat, again = play(*batches, *[lambda: later(1, front.call(1))] * 2)
    assert reasons([chat, again]) == [None, None]


def test_the_report_gives_each_granted_tiers_terms():
    tiers = Isolation(**run(front_at(4, tenants={"a": ALL}).report("isolation"))).tiers
    assert [(t.name, t.pace.first_ms, t.first_ms, t.token_ms, t.most_wait_s) for t in tiers] == [
        ("priority", 2000, 2000, 1750, 0),
        ("default", 2000, 2200, 1950, 0),
        ("flex", 17_000, 38_200, 7200, 900),
    ]
    assert [each["name"] for each in run(Front().report("isolation"))["tiers"]] == TIERS[1:]


@pytest.mark.parametrize(
    ("own", "weight"), [({}, 1), ({"weight": 3}, 3), ({"budget_group": "g"}, 5)]
)
def test_a_replica_is_told_the_weight_of_the_tenant_or_its_group(own, weight):
    front = Front(make_plan(None, {"a": own}, budget_groups={"g": {"weight": 5}}))
    run(front.call(1))
    assert front.engine.requests[0].weight == weight
