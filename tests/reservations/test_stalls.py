"""The looks of a model clock, and the bucket in Redis that pays for them."""

import asyncio
import math
import random

import pytest

from sordino.metering.bound.look import MICROBITS_PER_BIT, Purse
from sordino.metering.bound.reserved.allowances import _KEPT_PARTS, Purchase
from sordino.metering.bound.reserved.stalls import (
    COVER_MICROBITS,
    JOB_LOOK,
    ROOMS,
    RUNGS_S,
    STALL_LOOK,
    Caution,
    Jobs,
    Series,
)
from sordino.metering.stall_ledger import StallLedger, bucket_key
from tests.reservations.replica import loop_time
from tests.reservations.store import SCRIPTS_CLOCK
from tests.virtual_clock import run

BIT = MICROBITS_PER_BIT


def test_an_event_in_time_counts_from_its_public_time_however_early_it_came():
    series = Series(Purse(math.inf))
    assert [series.count_from(10, came_s) for came_s in (-math.inf, 9.9, 10)] == [10] * 3
    assert series.purse.spent_microbits == 3 * STALL_LOOK.prices["in time"] > 0
    assert series.stalls == 0


@pytest.mark.parametrize(
    ("came_s", "is_end", "counts_from_s", "bits"),
    [
        (10.001, False, 10.025, 17),
        (10.03, False, 10.05, 18),
        (10.05, False, 10.05, 18),
        (35, False, 35.6, 27),
        (36, False, None, 27),
        (9, True, 10.025, 17),
        (math.inf, True, None, 27),
    ],
)
def test_a_stall_counts_from_its_rung_and_the_cover_pays_for_any(
    came_s, is_end, counts_from_s, bits
):
    series = Series(Purse(COVER_MICROBITS))
    assert series.count_from(10, came_s, is_end=is_end) == pytest.approx(counts_from_s)
    assert (series.purse.spent_microbits, series.stalls) == (bits * BIT, 1)


def test_the_events_behind_a_stall_wait_for_its_rung_and_get_more_time_until_a_calm():
    series = Series(Purse(math.inf))
    assert series.count_from(10, 11) == 11.6
    assert series.count_from(10.5, 11.5) == 11.6 and series.stalls == 1
    assert series.due_s(20) == 20 + ROOMS[1].extra_s
    assert series.due_s(25) == 25


def test_a_series_with_no_cover_reads_no_time():
    series = Series(Purse(COVER_MICROBITS - 1))
    with pytest.raises(RuntimeError, match="must be covered"):
        series.count_from(10, came_s=None)
    assert STALL_LOOK.dearest + len(RUNGS_S) * BIT == COVER_MICROBITS


def test_caution_has_a_top_and_comes_down_one_degree_for_each_calm():
    caution = Caution(most=3)
    for _ in range(5):
        caution.rise(100)
    assert caution.calm_s == pytest.approx(56.6, abs=0.1)
    assert [caution.at(each) for each in (0, 156, 157, 214, 999)] == [3, 3, 2, 1, 0]
    caution.rise(214)
    assert (caution.at(289), caution.at(290)) == (2, 1)


def test_a_late_job_lengthens_its_own_partys_term_and_three_lengthen_everyones():
    jobs = Jobs(Purse(math.inf))
    assert jobs.are_done("a", 0, lambda: True) and jobs.term_s("a", 0) == 0
    for _ in range(2):
        assert not jobs.are_done("a", 0, lambda: False)
    assert (jobs.term_s("a", 0), jobs.term_s("b", 0)) == (0.08, 0)
    jobs.are_done("c", 0, lambda: False)
    assert (jobs.term_s("b", 0), jobs.term_s("a", 100)) == (0.01, 0)
    assert jobs.purse.spent_microbits == 3 * JOB_LOOK.dearest + JOB_LOOK.prices[True]
    for _ in range(99):
        jobs.are_done("a", 0, lambda: False)
    assert jobs.term_s("b", 0) == 5


def test_jobs_with_no_cover_are_not_looked_at_and_count_as_not_done():
    jobs = Jobs(Purse(JOB_LOOK.dearest - 1))
    assert not jobs.are_done("a", 0, lambda: pytest.fail("it looked"))
    assert jobs.stalls == jobs.purse.spent_microbits == 0


async def buy(store, bits, kind="step", party="", size_bits=None):
    """Buy as a process that has just started. An ingress knows the size, and a replica does not."""
    ledger = StallLedger(store.client(), "shared", SCRIPTS_CLOCK)
    ledger.size_microbits = size_bits and size_bits * BIT
    return await ledger._buy(Purchase(kind, party, round(bits * BIT), _KEPT_PARTS[kind])) / BIT


def test_the_bucket_sells_nothing_until_an_ingress_has_given_its_size(store):
    async def play():
        return [await buy(store, 5), await buy(store, 5, size_bits=100), await buy(store, 999)]

    assert run(play()) == [0, 5, 95]


def test_no_restart_and_no_change_of_size_refills_the_bucket(store):
    async def play():
        sold = [await buy(store, 999, size_bits=size) for size in (100, 100, 10, 100, 130)]
        await asyncio.sleep(360)
        return [*sold, await buy(store, 999)]

    assert run(play()) == [100, 0, 0, 0, 30, 13]


def test_jobs_and_inputs_leave_their_kept_parts_and_each_kind_is_recorded(store):
    async def play():
        kinds = ("job", "job", "input", "report", "step")
        return [await buy(store, 999, kind, size_bits=100) for kind in kinds]

    assert run(play()) == [60, 0, 20, 20, 0]
    (causes,) = store.redis.keys(f"{bucket_key('shared')}:causes:*")
    recorded = {kind: int(each) / BIT for kind, each in store.redis.hgetall(causes).items()}
    assert recorded == {"job": 60, "input": 20, "report": 20}


def test_a_reserved_partys_bucket_is_as_large_and_leaves_the_pools_alone(store):
    async def play():
        await buy(store, 1, size_bits=100)
        await asyncio.sleep(1)
        before = store.redis.hgetall(bucket_key("shared"))
        sold = [await buy(store, 999, "input", f"tenant:{name}") for name in ("x", "x", "y")]
        assert store.redis.hgetall(bucket_key("shared")) == before
        return sold

    assert run(play()) == [80, 0, 80]


def test_in_any_time_the_bucket_sells_at_most_its_size_and_its_refill(store):
    async def play():
        rng, sold = random.Random(0), 0
        for _ in range(60):
            await asyncio.sleep(rng.choice([0, 1e-6, 0.1, 70]))
            sold += await buy(store, 9 * rng.random(), rng.choice(list(_KEPT_PARTS)), size_bits=100)
            assert sold <= 100 * (1 + loop_time() / 3600) + 1e-9
        return sold + await buy(store, 999), loop_time()

    sold, elapsed_s = run(play())
    assert sold == pytest.approx(100 * (1 + elapsed_s / 3600), abs=2)


def test_noise_between_two_degrees_of_caution_costs_few_stalls():
    caution, stalls = Caution(most=6), 0
    for time_s in range(0, 10 * 3600, 10):
        if caution.at(time_s) < 2:
            caution.rise(time_s)
            stalls += 1
    assert 10 < stalls / 10 < 13  # an hour, which is about a fifth of the default bucket


def test_others_late_jobs_do_not_slow_a_party_that_was_punctual_before():
    jobs = Jobs(Purse(math.inf))
    jobs.are_done("old", 0, lambda: True)
    for number in range(12):
        jobs.are_done(str(number), 0, lambda: False)
    jobs.are_done("new", 0, lambda: True)
    assert (jobs.term_s("old", 0), jobs.term_s("new", 0)) == (0, 5)


def test_bits_that_are_given_back_never_lift_a_bucket_above_its_size(store):
    async def play():
        await buy(store, 30, size_bits=100)
        await buy(store, -10)
        sold = await buy(store, 999)
        await buy(store, -999)
        return sold, await buy(store, 999)

    assert run(play()) == (80, 100)
