"""The paced policy keeps honest tenants punctual, in simulation."""

import random
from dataclasses import replace

import pytest

from sordino.metering.bound.schedule import Schedule
from sordino.replicas.scheduler.simulation import SimulatedBuiltin
from tests.replicas.deadlines import due_in
from tests.replicas.scheduler import traffic
from tests.replicas.scheduler.traffic import (
    COSTS,
    SETTINGS,
    backlog,
    honest,
    late_tokens,
    paced,
    request,
    requests_per_s,
    run,
)

SEEDS = range(3)
SLIP_BITS = 20  # with four rungs
noisy = pytest.mark.parametrize("noise", [0.0, 0.3])


def late_counts(arrivals, noise, seed=0, settings=SETTINGS):
    """Yields each honest request's late tokens as it ends. What comes after the last is not run."""
    source = random.Random(seed)
    replica = SimulatedBuiltin(COSTS, settings, lambda: 1 + source.uniform(-noise, noise))
    for time, each in sorted(arrivals, key=lambda pair: pair[0]):
        replica.send(time, each)
    until_s = 0
    for time, each in arrivals:
        if each.tenant.startswith("honest"):
            while len(replica.ready_s[each.request_id]) < each.sampling.max_tokens:
                replica.run(until_s := until_s + 1)
            yield late_tokens([(time, each)], replica.ready_s)


def honest_late(arrivals, noise, seed=0, settings=SETTINGS):
    return sum(late_counts(arrivals, noise, seed, settings))


@noisy
@pytest.mark.slow
def test_half_capacity_costs_under_five_thousandths_of_a_bit_a_token(noise):
    late = sum(honest_late(paced(honest(0.5, 200, s)), noise, s) for s in SEEDS)
    assert late * SLIP_BITS / (len(SEEDS) * 200 * 64) < 0.005


@noisy
@pytest.mark.slow
def test_under_one_token_in_a_hundred_is_late_at_four_fifths_of_capacity(noise):
    late = sum(honest_late(paced(honest(0.8, 200, s)), noise, s) for s in SEEDS)
    assert late / (len(SEEDS) * 200 * 64) < 0.01


@pytest.mark.slow
def test_the_same_traffic_slips_when_due_times_are_withheld():
    arrivals = paced(honest(0.35, 200, 0))
    blind = [(time, replace(each, deadlines=None)) for time, each in arrivals]
    long_prompt = (30.0, request("other", 4000))
    assert late_tokens(arrivals, run([*blind, long_prompt])) > 0
    assert late_tokens(arrivals, run([*arrivals, *paced([long_prompt])])) == 0


def without_prompt_clock(each):
    free_prompts = Schedule(replace(each.deadlines.schedule.pool_pace, prompt_token_ms=0))
    return replace(each, deadlines=replace(each.deadlines, schedule=free_prompts))


def as_its_own_party(each):
    return replace(each, party=each.request_id)


def without_clock_or_party(each):
    return as_its_own_party(without_prompt_clock(each))


@noisy
@pytest.mark.parametrize(
    ("flood", "expected_cached", "undefended"),
    [
        (traffic.evicted_prompts, ["flood"], without_clock_or_party),
        (traffic.evicted_short_prompts, ["flood"], without_prompt_clock),
        (traffic.trial_accounts, [], as_its_own_party),
        (traffic.many_streams, [], as_its_own_party),
    ],
)
@pytest.mark.slow
def test_a_flood_makes_no_honest_token_late(flood, expected_cached, undefended, noise, monkeypatch):
    def arrivals(seed):
        others = honest(0.3, 40, seed)
        return paced(others + flood(others[-1][0], seed), expected_cached=expected_cached)

    def exposed(seed):
        return [(t, undefended(j) if "flood" in j.tenant else j) for t, j in arrivals(seed)]

    assert sum(honest_late(arrivals(seed), noise, seed) for seed in SEEDS) == 0
    monkeypatch.setattr("sordino.replicas.scheduler.usage._VERY_HEAVY", 1e9)  # another defence
    assert any(late for seed in SEEDS for late in late_counts(exposed(seed), noise, seed))


@pytest.mark.slow
def test_prompts_that_cost_more_than_the_pace_allows_yield(monkeypatch):
    """Attention grows with the square of a prompt's length, and its due time only linearly."""
    arrivals = paced([(0.0, request("flood", 7000)) for _ in range(3)] + honest(0.3, 80, 0))
    monkeypatch.setattr("sordino.replicas.scheduler.usage._VERY_HEAVY", 1e9)  # another defence
    assert honest_late(arrivals, noise=0.3) == 0
    monkeypatch.setattr("sordino.replicas.scheduler.policy._YIELDING", -1e9)
    assert any(late_counts(arrivals, noise=0.3))


@noisy
@pytest.mark.slow
def test_a_flood_that_fills_the_pool_gives_its_blocks_up(noise):
    small = replace(SETTINGS, kv_cache_tokens=4096)
    arrivals = paced([(0.0, request("flood", 200, 600)) for _ in range(24)] + honest(0.3, 60, 0))
    exposed = [(t, as_its_own_party(j) if j.tenant == "flood" else j) for t, j in arrivals]
    for seed in range(6 if noise else 1):  # the seed draws only the noise
        assert honest_late(arrivals, noise, seed, small) == 0
    assert any(late_counts(exposed, noise, settings=small))


@noisy
def test_one_tenant_may_use_the_whole_engine_punctually(noise):
    """Streams beyond a share are served last, which is still in time when nobody else is there."""
    arrivals = paced([(0.0, request("honest", 128, 200)) for _ in range(12)])
    assert honest_late(arrivals, noise) == 0


@noisy
@pytest.mark.parametrize("arrivals", [backlog(), honest(1.5, 300, 0)], ids=["at once", "Poisson"])
@pytest.mark.slow
def test_a_saturated_pool_keeps_its_throughput(arrivals, noise):
    unpaced = requests_per_s(run(arrivals, noise))
    assert requests_per_s(run(paced(arrivals, lanes=16), noise)) >= 0.95 * unpaced


def test_an_impossible_pace_keeps_most_of_the_throughput():
    hopeless = due_in(0.001, 0.001, 0.001, 1e-6, 1)
    arrivals = [(time, replace(each, deadlines=hopeless)) for time, each in backlog(64)]
    assert requests_per_s(run(arrivals)) >= 0.8 * requests_per_s(run(backlog(64)))
