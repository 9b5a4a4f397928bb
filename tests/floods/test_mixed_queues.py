"""Each queue keeps the paced share, and no more, in the simulator. test_mixed.py has the front."""

from dataclasses import replace
from functools import cache

import pytest

from sordino.app.planning.figures import Figures
from sordino.app.planning.runs import Arrival
from sordino.app.planning.simulation import simulate_pool
from sordino.app.planning.trace import CostSheet
from sordino.replicas.reservations.slices import SlicedScheduler
from sordino.replicas.scheduler.costs import StepCosts
from tests.benchmarks.mixed import merged, scenario_of

# Steps are slow and few, so that a run is cheap. The cache holds four of the long requests.
COSTS = StepCosts(step_s=0.03, token_s=1e-3, sample_s=1e-3, key_s=1e-6, pair_s=1e-7)
SHEET = CostSheet(
    costs=COSTS, engine={"kv_cache_tokens": 4096, "max_rows": 16, "max_step_tokens": 2048}
)
PAID, TRIALS = ["paid-0", "paid-1", "paid-2"], ["trial-0", "trial-1", "trial-2"]
SIZES = {"prompts": (900, 2), "streams": (8, 60), "long": (900, 40)}
QUEUES = pytest.mark.parametrize("has_server", [False, True], ids=["builtin", "server"])


def chats(tenants):
    return [Arrival(1.3 + 2.5 * n, 60 + 40 * (n % 3), 24, tenants[n % 3]) for n in range(4)]


def flood(kind, tenants):
    count = 30 if kind == "streams" else 9
    return [Arrival(n / 100, *SIZES[kind], tenants[n % 3]) for n in range(count)]


@cache
def pool_of(has_server, adapt_bits=2048, is_reserved=False):
    bank = {"bank": {"pace": "none", "reserved_share": 0.2}} if is_reserved else {}
    scenario = scenario_of(PAID, adapt_bits=adapt_bits, has_server=has_server, sheet=SHEET, **bank)
    return replace(scenario.simulated(chats(TRIALS)), lanes={})


def seen_by_trials(pool, others=()):
    run = simulate_pool(pool, merged(chats(TRIALS), others))
    own = run.of_tenants(TRIALS)
    assert len(own.served) == len(chats(TRIALS))
    return [each._replace(made_s=0) for each in own.served], run.levels


@QUEUES
@pytest.mark.parametrize(
    ("adapt_bits", "kind"), [(2048, "prompts"), (2048, "streams"), (2048, "long"), (0, "long")]
)
def test_trials_see_nothing_of_an_unpaced_flood(has_server, adapt_bits, kind):
    pool = pool_of(has_server, adapt_bits)
    served, levels = seen_by_trials(pool, flood(kind, PAID))
    assert (served, levels) == seen_by_trials(pool)
    assert not any(each.slips for each in served)


@QUEUES
def test_trials_see_the_flood_if_the_queue_is_not_told_of_their_share(has_server):
    pool = replace(pool_of(has_server), paced_share=1)
    assert seen_by_trials(pool, flood("prompts", PAID)) != seen_by_trials(pool)


def test_trials_see_neither_a_reserved_bank_nor_unpaced_tenants_on_a_model_clock():
    pool = pool_of(has_server=False, is_reserved=True)
    others = flood("prompts", PAID)[:6] + flood("streams", ["bank"] * 3)[:4]
    served, levels = seen_by_trials(pool, others)
    assert (served, levels) == seen_by_trials(pool)
    assert not any(each.slips for each in served)


def test_trials_keep_their_share_after_an_unpaced_prompt_has_waited_for_blocks():
    holder, too_large = Arrival(0, 1200, 300, TRIALS[0]), Arrival(4, 3000, 200, PAID[0])
    later = [Arrival(at_s, 8, 4, TRIALS[1]) for at_s in range(6, 24, 2)]
    run = simulate_pool(pool_of(has_server=False), [holder, too_large, *later])
    (paid,) = run.of_tenants(PAID).served
    assert paid.first_s > 10
    assert [each.slips for each in run.of_tenants(TRIALS).served] == [0] * 10


@pytest.mark.parametrize(("flooders", "others"), [(PAID, TRIALS), (TRIALS, PAID)])
def test_neither_kind_can_take_all_the_places_on_a_model_clock(flooders, others, monkeypatch):
    monkeypatch.setattr(SlicedScheduler, "most_requests", 4)
    streams = [Arrival(0, 8, 300, flooders[n % 3]) for n in range(4)]
    pool = pool_of(has_server=False, is_reserved=True)
    run = simulate_pool(pool, [*streams, Arrival(2, 8, 2, others[0])])
    (newcomer,) = run.of_tenants(others).served
    assert newcomer.first_s < 2
    assert not newcomer.slips


def slowdown_of_paid(pool, kind):
    def median_s(others):
        run = simulate_pool(pool, merged(chats(PAID), others))
        return Figures.of(run.of_tenants(PAID)).median_request_s

    return median_s(flood(kind, TRIALS)) / median_s([])


@pytest.mark.slow
@QUEUES
@pytest.mark.parametrize("kind", SIZES)
def test_no_flood_of_trials_starves_unpaced_tenants(has_server, kind):
    assert slowdown_of_paid(pool_of(has_server), kind) <= 2.5  # half of the engine is theirs


def test_a_flood_of_trials_starves_them_if_the_queue_is_not_told_of_the_share():
    assert slowdown_of_paid(replace(pool_of(has_server=False), paced_share=1), "streams") > 2.5
