"""The ladder's prices, the pool's bucket on a real Redis, what readers learn, the controller."""

import random
from decimal import Decimal, localcontext
from itertools import pairwise

import pytest

from sordino.metering.bound.levels import (
    LEAD_TICKS,
    LEAST_ADAPT_BITS,
    LevelHistory,
    level_bits,
    level_prices,
)
from sordino.metering.bound.schedule import LEVELS, SLOWEST_SERVING
from sordino.metering.levels.board import LevelBoard, Posted
from sordino.metering.levels.controller import Controller
from sordino.metering.store import connect
from tests.metering.test_ledger_against_model import TEST_CLOCK

PRICES = level_prices(2048)
FIRST_TICK = 18_000_000_000 + LEAD_TICKS  # that the test clock can set
TOP = len(LEVELS) - 1


@pytest.mark.parametrize("adapt_bits", [LEAST_ADAPT_BITS, 100.5, 512, 2048, 10**5, 10**9])
def test_a_ticks_prices_satisfy_krafts_inequality_and_the_refill_pays_for_staying(adapt_bits):
    prices = level_prices(adapt_bits)
    with localcontext(prec=60):
        stay, change = (Decimal(2) ** (Decimal(-p) / 10**6) for p in (prices.stay, prices.change))
        assert stay + TOP * change <= 1
    assert prices.stay < prices.refill <= adapt_bits * 10**6 / 36_000
    assert prices.changes_an_hour >= 3


def test_each_level_is_slower_and_the_most_that_they_tell_at_once():
    assert all(b.first > a.first and b.gap >= a.gap for a, b in pairwise(LEVELS))
    assert [level_bits(bits) for bits in (0, 512, 2048)] == [0, 516, 2052]


@pytest.fixture
async def at(redis_url):
    async def board_at(seconds):
        await redis.set("test:elapsed_us", round(seconds * 1e6))
        return board

    async with connect(redis_url) as redis:
        board = LevelBoard(redis, TEST_CLOCK)
        yield board_at


async def test_a_tick_is_set_once_ahead_of_time_and_by_whoever_knew_the_last(at):
    state = await (await at(0.07)).seal("p", PRICES, 0, 4)
    assert (state.sealed, state.changes[-1]) == (FIRST_TICK, [FIRST_TICK, 4])
    assert state.balance == PRICES.size - PRICES.change
    for seconds, old, level in [(0.09, 4, 4), (-5, 4, 4), (0.1, 0, 4), (0.2, 4, 7)]:
        assert (await (await at(seconds)).seal("p", PRICES, old, 7)).level == level
    assert (await (await at(0.2)).read("another")).level == 0


async def test_every_tick_is_paid_for_even_with_no_script_and_nothing_is_overdrawn(at):
    prices, rng = level_prices(LEAST_ADAPT_BITS), random.Random(0)
    tick, level, balance, paid_for = -1, 0, prices.size, []
    for _ in range(300):
        for _ in range((ticks := rng.choice([1, 1, 2, 3000]) if tick >= 0 else 1) - 1):
            balance = min(prices.size, balance + prices.refill) - prices.stay
        tick, balance = tick + ticks, min(prices.size, balance + prices.refill)
        new = rng.choice([level, rng.randrange(len(LEVELS))])
        state = await (await at(tick / 10)).seal("p", prices, level, new)
        if new != level:
            paid_for.append(balance >= prices.change)
        is_change = new != level and paid_for[-1]
        balance -= prices.change if is_change else prices.stay
        level = new if is_change else level
        assert (state.level, state.balance) == (level, balance)
    assert balance >= 0 and {*paid_for} == {True, False}


async def test_a_new_config_never_fills_the_bucket(at):
    small = level_prices(LEAST_ADAPT_BITS)
    before = (await (await at(0)).seal("p", small, 0, 1)).balance
    after = (await (await at(0.1)).seal("p", PRICES, 1, 1)).balance
    assert after == before + PRICES.refill - PRICES.stay


async def test_a_replicas_load_is_forgotten_when_it_stops_posting(at):
    await (await at(0)).post("p", "dead", Posted(9, 2.5))
    state = await (await at(0.9)).post("p", "live", Posted(1, 0.5))
    assert state.loads == {"dead": (9, 2.5), "live": (1, 0.5)}
    assert (await (await at(1.1)).read("p")).loads == {"live": (1, 0.5)}


def test_a_reader_knows_whole_ticks_and_never_guesses_or_rewrites_one():
    history = LevelHistory()
    assert history.at(0) is None
    history.learn([(0, 0), (3, 5), (4, 2)], 6)
    assert [history.at(s) for s in (0.29, 0.31, 0.39, 0.41, 0.69, 0.71)] == [0, 5, 5, 2, 2, None]
    assert [history.peak(*s) for s in [(0, 0.25), (0, 0.65), (0.45, 0.65)]] == [0, 5, 2]
    assert history.peak(0, 0.75) is None
    history.learn([(0, 9)], 6)
    history.learn([(20, 1)], 25)  # it has missed more changes than are kept
    assert [history.at(s) for s in (0.65, 1.5, 2.05)] == [2, None, 1]
    assert history.peak(0.65, 2.05) is None


def steer(needs, changes, level=0):
    """The levels that it chooses, a tick for each need, from a bucket with that many changes."""
    controller, balance, chosen = Controller(PRICES), changes * PRICES.change, [level]
    for tick, need in enumerate(needs):
        if (new := controller.choose(chosen[-1], need, balance, tick / 10)) != chosen[-1]:
            chosen.append(new)
            balance -= PRICES.change
    return chosen[1:]


def test_it_rises_at_once_leaps_in_a_climb_and_comes_down_after_a_calm():
    assert steer([0, 3], 150) == [3]
    assert steer([1, 2, 3, 4], 150) == [1, 3, 5]
    assert steer([3] + [0] * 5, 150) == [3]
    assert steer([3] + [0] * 50, 150) == [3, 0]


def test_a_low_bucket_keeps_enough_to_rise_again_and_to_stop_refusing():
    assert steer([0] * 10_000, 9, level=3) == []
    assert steer([0] * 10_000, 10, level=3) == [0]
    assert steer([1], 0) == []
    assert steer([1], 1) == steer([TOP], 1) == [SLOWEST_SERVING]
    assert steer([TOP] + [0] * 100, 2) == [TOP, SLOWEST_SERVING]
    assert steer([TOP - 2, TOP] + [0] * 100, 2) == [TOP - 2, SLOWEST_SERVING]
