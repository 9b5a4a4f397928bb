"""No few accounts can stop the rest. tests/benchmarks/floods.py plays more, on a recorded trace."""

import itertools
import random
from dataclasses import replace
from functools import cache, partial

import pytest

from sordino.app.planning.runs import Arrival
from sordino.app.planning.trace import CostSheet, busy_replicas, retimed
from tests.floods import floods
from tests.floods.pool import Setting, play
from tests.floods.replicas import BuiltinReplica, QueuedReplica
from tests.replicas.scheduler.traffic import COSTS

pytestmark = pytest.mark.slow

SHEET = CostSheet(costs=COSTS, engine={"kv_cache_tokens": 8192})
LOAD = 0.3


def chats(count, load=LOAD, tenants=8):
    draw = random.Random(0)
    times_s = itertools.accumulate(draw.expovariate(1) for _ in range(count))
    trace = [
        Arrival(at_s, draw.randint(16, 256), draw.randint(8, 64), f"honest-{n % tenants}")
        for n, at_s in enumerate(times_s)
    ]
    return retimed(trace, busy_replicas(trace, SHEET) / load)


def setting_of(replica, pace):
    return Setting(SHEET, SHEET.engine.kv_cache_tokens, chats(64), pace, replica, floods_from_s=10)


@cache
def alone(replica, pace):
    honest, _ = play(setting_of(replica, pace))
    assert not honest.errors
    return honest


def assert_unharmed(honest, replica, pace="levels"):
    assert honest.errors == []
    assert honest.median_s <= 1.5 * alone(replica, pace).median_s


@pytest.mark.parametrize("replica", [BuiltinReplica, QueuedReplica])
@pytest.mark.parametrize(
    ("flood", "accounts"),
    [
        ("whole cache", 1),
        ("quarter cache", 4),
        ("prompts and streams", 2),
        ("streams", 4),
        ("both tiers", 4),
    ],
)
def test_a_flood_gets_no_honest_request_refused_or_much_slowed(replica, flood, accounts):
    honest, _ = play(setting_of(replica, "levels"), floods.FLOODS[flood], accounts)
    assert_unharmed(honest, replica)


@pytest.mark.parametrize("replica", [BuiltinReplica, QueuedReplica])
def test_streams_on_a_long_cached_prompt_count_for_their_context(replica):
    setting = replace(setting_of(replica, "levels"), floods_from_s=0, chats_from_s=floods.WAIT_S)
    setting = replace(setting, sheet=CostSheet(costs=COSTS))  # with room for every stream
    flood = partial(floods.long_context, part_of_cache=1 / 16, answer_tokens=1000)
    honest, trials = play(setting, flood, 1)
    assert len(trials.levels) > floods.SLOTS
    assert_unharmed(honest, replica)


@pytest.mark.parametrize("replica", [BuiltinReplica, QueuedReplica])
@pytest.mark.parametrize("tier", ["default", "flex"])
def test_one_request_cannot_keep_the_whole_cache_at_a_fixed_pace(replica, tier):
    flood = partial(floods.whole_cache, service_tier=tier)
    honest, _ = play(setting_of(replica, "fixed"), flood, 1)
    assert_unharmed(honest, replica, "fixed")


@pytest.mark.parametrize("replica", [BuiltinReplica, QueuedReplica])
def test_one_request_cannot_keep_the_whole_cache_without_a_pace(replica):
    honest, _ = play(setting_of(replica, "none"), floods.whole_cache, 1)
    assert honest.errors == []
    assert max(honest.first_seconds) < 5


def test_four_accounts_alone_cannot_take_an_empty_pool_to_a_level_that_refuses():
    setting = replace(setting_of(BuiltinReplica, "levels"), floods_from_s=0, chats_from_s=60)
    honest, trials = play(replace(setting, chats=setting.chats[:16]), floods.prompts, 4)
    assert honest.errors == []
    assert "pool_overloaded" not in trials.errors


def test_a_pool_that_all_its_tenants_overload_still_refuses_some():
    setting = replace(setting_of(BuiltinReplica, "levels"), chats=chats(400, load=2, tenants=24))
    honest, _ = play(setting)
    assert "pool_overloaded" in honest.errors
    assert "gave_up" not in honest.errors
    assert honest.slipped < 0.05 * len(honest.seconds)


def test_a_request_that_fills_the_cache_is_served_when_nobody_else_needs_it():
    setting = setting_of(BuiltinReplica, "levels")
    setting = replace(setting, chats=setting.chats[:1], chats_from_s=200, floods_from_s=0)
    _, trials = play(setting, floods.whole_cache, 1)
    assert trials.seconds and not (trials.errors or trials.slipped)
