from dataclasses import replace

import pytest

from sordino.app.config.schema import Config
from sordino.app.planning.front import SimulatedFront
from sordino.app.planning.options import lanes_for
from sordino.app.planning.runs import Arrival, SimulatedPool
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.simulation import simulate_pool
from sordino.app.planning.trace import CostSheet, fitted
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.schedule import Pace
from tests.app.front import make_config
from tests.replicas.scheduler.traffic import COSTS

SHEET = CostSheet(costs=COSTS, engine={"kv_cache_tokens": 4096})
POOL = SimulatedPool(COSTS, SHEET.settings, Tariff(Pace(500, 4, 50)))
FIRST = Arrival(0, 800, 17, "a", session="s")
SECOND = Arrival(60, 900, 4, "a", cached_tokens=816, session="s", turn=1)
OTHERS = [Arrival(10 * n, 1500, 4, "b") for n in range(1, 5)]  # which fill the cache
COLD_S, WARM_S = 0.5 + 0.004 * 900, 0.5 + 0.004 * 84


@pytest.mark.parametrize(
    ("guaranteed_blocks", "between", "first_s", "bits"),
    [(64, [], WARM_S, 0), (64, OTHERS, WARM_S, 0), (0, [], WARM_S, 0.415), (0, OTHERS, COLD_S, 2)],
)
def test_a_turn_is_due_sooner_by_its_guarantee_or_by_an_early_look_that_may_miss(
    guaranteed_blocks, between, first_s, bits
):
    pool = replace(POOL, guaranteed_blocks={"a": guaranteed_blocks})
    last = simulate_pool(pool, [FIRST, *between, SECOND]).served[-1]
    assert (last.first_s, last.microbits / 1e6) == pytest.approx((first_s, bits), abs=0.001)
    assert last.cached_tokens == (816 if first_s == WARM_S else 0)


@pytest.mark.parametrize("at_s", [1, 700])
def test_a_prefix_counts_only_once_its_request_has_ended_and_until_it_expires(at_s):
    pool = replace(POOL, guaranteed_blocks={"a": 64})
    assert simulate_pool(pool, [FIRST, SECOND._replace(at_s=at_s)]).served[-1].cached_tokens == 0


@pytest.mark.parametrize("has_server", [False, True])
def test_each_session_finds_its_replica_and_is_spared_the_work(has_server):
    turns = [
        each._replace(at_s=each.at_s + 5 * n, session=str(n))
        for each in (FIRST, SECOND)
        for n in range(6)
    ]
    pool = replace(POOL, tariff=None, replicas=4, has_server=has_server)
    times_s = [each.first_s for each in simulate_pool(pool, turns).served]
    assert max(times_s[6:]) < min(times_s[:6]) / 3


def test_the_estimate_counts_only_what_the_caches_would_still_hold():
    def held(trace, replicas=1):
        return SHEET.as_served(trace, replicas)[-1].cached_tokens

    assert held([FIRST, SECOND]) == held([FIRST, *OTHERS, SECOND], replicas=2) == 816
    assert held([FIRST, *OTHERS, SECOND]) == held([SECOND]) == 0
    common = Arrival(0, 900, 4, "a", cached_tokens=512)
    assert (held([common, common]), held([common, common._replace(tenant="b")])) == (512, 0)


def test_lanes_count_on_cached_tokens_only_within_a_guarantee():
    trace = [Arrival(n, 900, 1, "a", cached_tokens=880) for n in range(60)]
    cold = lanes_for([each._replace(cached_tokens=0) for each in trace], SHEET)
    assert lanes_for(trace, SHEET) == cold
    assert lanes_for(trace, SHEET, guaranteed_blocks={"a": 64})["a"] < cold["a"] / 5


def test_tenants_have_the_guarantees_of_the_config_or_else_the_default():
    trace = [FIRST, *OTHERS, SECOND]
    assert Scenario.of(SHEET).simulated(trace).guaranteed_blocks == {"a": 64, "b": 64}
    config = Config.model_validate(make_config({}, {"a": {"guaranteed_cache_tokens": 160}}))
    assert Scenario(config, "shared", SHEET).simulated(trace).guaranteed_blocks == {"a": 10, "b": 0}


def test_a_prompt_that_is_cut_short_keeps_a_token_to_compute():
    (cut,) = fitted([SECOND], 504)
    assert (cut.prompt_tokens, cut.cached_tokens) == (500, 499)


def test_a_look_that_hit_no_longer_delays_what_the_next_falls_back_to():
    def fallback_delay_s(was_early):
        front = SimulatedFront(POOL, secret=b"", caches=True)
        for at_s, outcome in ((0, None), (10, was_early)):
            started = front.admit(Arrival(at_s, 900, 4, "a", cached_tokens=880))
            started.gate.released_tokens, started.gate.was_early = 4, outcome
            front.settle_prefix(started, at_s + 1)
        return front.admit(Arrival(11, 900, 4, "a", cached_tokens=880)).admission.miss_delay_s

    assert fallback_delay_s(was_early=True) == 0
    assert fallback_delay_s(was_early=False) == pytest.approx(0.004 * 900 - 1)
