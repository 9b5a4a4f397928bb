"""The ladder's prices, the pool's bucket on a real Redis, what readers learn, the controller."""

import math
import random
from decimal import Decimal, localcontext
from itertools import pairwise
from operator import ge

import pytest

from sordino.app.config.schema import Config
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.descent import HELD, TICK_S, Change, dwell_ticks, state_bits
from sordino.metering.bound.levels import (
    LEAD_TICKS,
    TICKS_AN_HOUR,
    LevelHistory,
    level_bits,
    outcome_of,
)
from sordino.metering.bound.look import LAG_LOOK, LAGS, MOST_INGRESSES
from sordino.metering.bound.schedule import LEVELS, SLOWEST_SERVING
from sordino.metering.levels.board import LEASE_TICKS, LevelBoard, Posted
from sordino.metering.levels.controller import Controller, Need
from sordino.metering.levels.prices import (
    LEAST_ADAPT_BITS,
    changes_an_hour,
    level_prices,
)
from sordino.metering.store import connect, redis_key
from tests.app.front import make_config
from tests.metering.test_ledger_against_model import TEST_CLOCK

PRICES = level_prices(2048)
EPOCH_S = 1_800_000_000  # of the test clock
FIRST_TICK = round(EPOCH_S / TICK_S) + LEAD_TICKS  # that it can set
TOP, START, COVER = len(LEVELS) - 1, Change(0, 0), LAG_LOOK.dearest


def price_of(latest, change, prices=PRICES):
    return prices.look.prices[outcome_of(latest, change)]


@pytest.mark.parametrize("adapt_bits", [LEAST_ADAPT_BITS, 100.5, 512, 2048, 10**5, 10**9])
def test_a_tick_and_every_ingresss_lag_satisfy_krafts_inequality_together(adapt_bits):
    def chance(microbits):
        return Decimal(2) ** (Decimal(-microbits) / 10**6)

    prices = level_prices(adapt_bits)
    changes = dict(prices.look.prices)
    with localcontext(prec=60):
        one_ingress = 1 + len(LAGS) * chance(COVER)  # which pays nothing if it is in time
        no_change = chance(changes.pop(""))
        assert no_change + sum(map(chance, changes.values())) * one_ingress**MOST_INGRESSES <= 1
    assert len(changes) == len(LEVELS) * (HELD + 1) - 1
    assert 0 < prices.saving < prices.refill <= adapt_bits * 10**6 / TICKS_AN_HOUR
    assert changes_an_hour(prices) >= 2.5
    before_the_start = (LEAD_TICKS + 1 + max(LAGS)) * prices.refill
    assert (prices.size + before_the_start) / 1e6 + state_bits() <= level_bits(adapt_bits)


def test_each_level_is_slower_and_the_most_that_they_tell_at_once():
    assert all(b != a and all(map(ge, b, a)) for a, b in pairwise(LEVELS))
    assert [level_bits(bits) for bits in (0, 512, 2048)] == [0, 516, 2052]


def test_a_config_with_more_ingresses_than_a_change_pays_for_is_refused():
    def config(pool):
        return Config.model_validate(make_config(pool, ingress_replicas=MOST_INGRESSES // 2 + 1))

    assert config({})
    with pytest.raises(ValueError, match="allows for 512 ingress processes"):
        config({"adapt_bits": 2048})


def test_the_bound_counts_every_state_that_a_newcomer_can_find():
    states = set()
    for thrift in range(HELD + 1):
        steps = Change(0, TOP, thrift).steps()
        for (tick, level), (ends, _) in pairwise(steps):
            states |= {(level, thrift, left) for left in range(ends - tick)}
        states |= {(level, thrift, None) for level in range(steps[-1].level + 1)}
    assert math.log2(len(states)) == state_bits()


def test_a_level_comes_down_by_itself_and_a_held_one_only_stops_refusing():
    quick, slow = (Change(7, 5, thrift).steps() for thrift in (2, 3))
    assert [level for _, level in quick] == [5, 4, 3, 2, 1, 0]
    assert all(a.tick < b.tick for a, b in zip(quick[2:], slow[2:], strict=True))
    assert Change(7, TOP, HELD).step_at(10**9).level == SLOWEST_SERVING
    assert Change(7, 5, HELD).step_at(10**9) == (7, 5)


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        yield redis


@pytest.fixture
def at(redis):
    async def board_at(tick):
        await redis.set("test:elapsed_us", round(tick * TICK_S * 1e6))
        return board

    board = LevelBoard(redis, TEST_CLOCK)
    return board_at


async def test_a_tick_is_set_once_ahead_of_time_and_by_whoever_knew_the_last_change(at):
    first = Change(FIRST_TICK, 4, 3)
    state = await (await at(0.7)).change("p", PRICES, START, first)
    assert (state.changes[-1], state.balance) == (first, PRICES.size - price_of(START, first))
    tries = [(0.9, first, 4), (-50, first, 4), (1, START, 4), (2, first, 7)]
    for tick, latest, level in tries:
        change = Change(FIRST_TICK + math.floor(tick), 7, 3)
        assert (await (await at(tick)).change("p", PRICES, latest, change)).level == level
    assert (await (await at(2)).read("another")).level == 0


async def test_a_change_that_comes_late_takes_the_open_tick_unless_its_price_would_differ(at):
    first, late, descent = Change(FIRST_TICK, 4, 3), Change(FIRST_TICK + 1, 6, 3), dwell_ticks(4, 3)
    for pool in "pq":
        await (await at(0)).change(pool, PRICES, START, first)
    assert (await (await at(descent)).change("q", PRICES, first, late)).changes[-1] == first
    state = await (await at(descent - 1)).change("p", PRICES, first, late)
    assert state.changes[-1] == late._replace(tick=FIRST_TICK + descent - 1)


async def test_every_tick_is_paid_for_even_with_no_script_and_nothing_is_overdrawn(at):
    prices, rng = level_prices(LEAST_ADAPT_BITS), random.Random(0)
    tick, latest, balance, paid_for = 0, START, prices.size, []
    for _ in range(300):
        tick += (ticks := rng.choice([1, 1, 2, 8000]))
        balance = min(prices.size, balance + ticks * (prices.refill - prices.look.prices[""]))
        change = Change(FIRST_TICK + tick, rng.randrange(len(LEVELS)), rng.randrange(HELD + 1))
        state = await (await at(tick)).change("p", prices, latest, change)
        paid_for.append(balance >= prices.look.dearest and bool(outcome_of(latest, change)))
        if paid_for[-1]:
            balance, latest = balance - price_of(latest, change, prices), change
        assert (state.changes[-1], state.balance) == (latest, balance)
    assert balance >= 0 and {*paid_for} == {True, False}


async def test_a_new_config_never_fills_the_bucket(at):
    small = level_prices(LEAST_ADAPT_BITS)
    before = (await (await at(0)).change("p", small, START, Change(FIRST_TICK, 1))).balance
    assert (await (await at(1)).read("p", PRICES)).balance == before + PRICES.saving


async def test_a_bucket_and_a_level_from_version_0_2_are_kept(at, redis):
    stored = {"sealed": EPOCH_S * 10, "balance": 10**8, "changes": f"[[0,0],[{EPOCH_S * 10},5]]"}
    await redis.hset(redis_key("level", "p"), mapping=stored)
    for _ in range(2):
        state = await (await at(25)).read("p", PRICES)
        assert (state.level, state.balance) == (5, 10**8 + 25 * PRICES.saving)


async def test_a_cover_is_paid_for_once_takes_up_room_and_is_never_refunded(at):
    for tick in (0, 0, 100):
        state = await (await at(tick)).lease_cover("p", PRICES, "first")
        assert state.balance == PRICES.size - COVER
        assert state.covered_until == FIRST_TICK - LEAD_TICKS + tick + LEASE_TICKS
    # Its ingress dies, and another starts once the lease has run out.
    state = await (await at(101 + LEASE_TICKS)).lease_cover("p", PRICES, "second")
    assert state.balance == PRICES.size - 2 * COVER
    assert (await (await at(10**6)).read("p", PRICES)).balance == PRICES.size - COVER


async def test_covers_leave_the_bucket_enough_to_come_down(at):
    prices, board = level_prices(256), await at(0)
    states = [await board.lease_cover("p", prices, str(n)) for n in range(16)]
    assert states[0].covered_until > 0 > states[-1].covered_until
    assert states[-1].balance >= 2 * prices.look.dearest


async def test_covers_lapse_when_a_new_config_leaves_no_room_for_them(at):
    small = level_prices(LEAST_ADAPT_BITS)
    for name in "ab":
        await (await at(0)).lease_cover("p", PRICES, name)
    for tick in (100, LEASE_TICKS + 1):
        assert (await (await at(tick)).lease_cover("p", small, "a")).covered_until == -1
    assert (await (await at(10**6)).read("p", small)).balance == small.size


async def test_a_closed_tick_stays_closed_when_the_clock_goes_back(at):
    closed = (await (await at(100)).read("p")).open_tick - 1
    state = await (await at(0)).change("p", PRICES, START, Change(FIRST_TICK, 4, 3))
    assert state.changes[-1] == Change(closed + 1, 4, 3)


async def test_a_change_that_is_priced_as_none_cannot_restart_a_descent(at):
    await (await at(0)).change("p", PRICES, START, first := Change(FIRST_TICK, 4, 3))
    state = await (await at(5)).change("p", PRICES, first, Change(FIRST_TICK + 5, 4, 3))
    assert state.changes[-1] == first


async def test_reads_and_loads_write_nothing_durable_but_a_replica_refuses_them(at, redis):
    async def written():
        return (await redis.info("persistence"))["aof_current_size"]

    board = await at(0)
    before = await written()
    await board.read("p", PRICES)
    await board.post("p", "replica", Posted(1, 0.5, 0))
    assert await written() == before
    await board.lease_cover("p", PRICES, "a")
    assert await written() > before
    await redis.replicaof("127.0.0.1", 1)
    try:
        with pytest.raises(LedgerUnavailableError):
            await board.read("p", PRICES)
    finally:
        await redis.replicaof("no", "one")


@pytest.mark.parametrize("adapt_bits", [LEAST_ADAPT_BITS, 100, 127, 128, 200, 256, 2048])
def test_every_bucket_can_pay_to_leave_a_held_level(adapt_bits):
    prices = level_prices(adapt_bits)
    controller, held = Controller(prices), Change(0, SLOWEST_SERVING, HELD)
    assert controller.choose(held, 10**5, Need(), prices.size).level <= 1


async def test_a_replicas_load_is_forgotten_when_it_stops_posting(at):
    await (await at(0)).post("p", "dead", Posted(9, 2.5, 8))
    state = await (await at(0.9 / TICK_S)).post("p", "live", Posted(1, 0.5, 0))
    assert state.loads == {"dead": (9, 2.5, 8), "live": (1, 0.5, 0)}
    assert (await (await at(1.1 / TICK_S)).read("p")).loads == {"live": (1, 0.5, 0)}


def levels_at(history, *ticks):
    return [history.at((tick + 0.5) * TICK_S) for tick in ticks]


def test_a_reader_with_no_cover_knows_whole_ticks_and_never_guesses_or_rewrites_one():
    def peak(first, last):
        return history.peak((first + 0.5) * TICK_S, (last + 0.5) * TICK_S)

    history = LevelHistory()
    assert history.at(0) is None
    history.learn([START, Change(3, 5), Change(4, 2)], 6)
    assert levels_at(history, 2, 2.49, 2.51, 3, 4, 6, 7) == [0, 0, 5, 5, 2, 2, None]
    assert [peak(0, 2), peak(0, 6), peak(4, 6), peak(0, 7)] == [0, 5, 2, None]
    history.learn([Change(0, 9)], 6)
    history.learn([Change(20, 1)], 25)  # it has missed more changes than are kept
    assert levels_at(history, 6, 15, 20) == [2, None, 1]
    assert peak(6, 20) is None


def covered_history(latest=START, until=10**6):
    (history := LevelHistory()).learn([latest], 10)
    history.covered_until = until
    return history


def test_a_reader_with_a_cover_follows_the_rule_for_a_while_with_no_word_from_the_ledger():
    latest = Change(0, 4, 2)
    descent, last = dwell_ticks(4, 2), 10 + max(LAGS)
    assert descent < last
    found = levels_at(covered_history(latest), descent - 1, descent, last, last + 1)
    assert found == [4, 3, latest.step_at(last).level, None]
    assert levels_at(covered_history(until=20), 20, 21) == [0, None]


@pytest.mark.parametrize(("answered", "starts"), [(11, 12), (12, 13), (13, 14), (14, 16), (50, 76)])
def test_a_late_change_counts_from_a_lag_that_no_answer_has_reached(answered, starts):
    history = covered_history()
    assert levels_at(history, answered) == [0]
    history.learn([START, Change(12, 5)], 100)
    assert levels_at(history, starts - 1, starts) == [0, 5]
    assert levels_at(history, 101) == [5 if starts == 12 else None]  # a late one spent the cover


@pytest.mark.parametrize("answered", [11, 30, 10 + max(LAGS)])
def test_after_missing_changes_a_reader_resumes_at_a_tick_that_no_answer_moves(answered):
    levels_at(history := covered_history(), answered)
    history.learn([Change(20, 5)], 1000)  # and no longer `START`
    assert levels_at(history, 10 + max(LAGS), 11 + max(LAGS)) == [None, 5]


def test_changes_behind_a_late_one_wait_for_it():
    levels_at(history := covered_history(), 17)
    history.learn([START, Change(12, 5), Change(14, 7), Change(21, 3)], 100)
    assert levels_at(history, 14, 19, 20, 21) == [0, 0, 7, 3]


def steer(needs, changes, latest=START):
    """The changes that it makes, a tick for each need, from a bucket that covers that many."""
    needs = [need if isinstance(need, Need) else Need(need, need) for need in needs]
    controller, balance, made = Controller(PRICES), changes * PRICES.look.dearest, [latest]
    for tick, need in enumerate(needs, start=1000):
        if change := controller.choose(made[-1], tick, need, balance):
            made.append(change)
            balance -= PRICES.look.dearest
    return made[1:]


def levels_of(changes):
    return [change.level for change in changes]


def test_it_rises_at_once_and_a_level_further_and_leaves_coming_down_to_the_rule():
    assert levels_of(steer([0, 2] + [0] * 400, 90)) == [3]
    assert levels_of(steer([1, 2, 3, 4, 7, 8], 90)) == [2, 4, 7, 8]


def test_it_overrules_a_descent_only_if_the_time_already_given_will_not_do():
    first, second, *_ = steer([4] * 5000, 90)
    assert second == first._replace(tick=first.steps()[2].tick)
    assert steer([4] + [Need(lasting=4, now=0)] * 5000, 90) == [first]


def test_a_level_that_an_earlier_release_stored_comes_down():
    assert levels_of(steer([0] * 2000, 90, Change(0, 1))) == [0]


def test_a_nearly_empty_bucket_comes_down_more_slowly():
    full, half, low = (steer([3], changes)[0].thrift for changes in (90, 45, 3))
    assert full == half < low


@pytest.mark.parametrize("adapt_bits", [512, 2048])
def test_with_more_bursts_than_it_can_pay_for_it_still_keeps_its_bucket(adapt_bits):
    prices, rng = level_prices(adapt_bits), random.Random(0)
    controller, latest, balance, levels = Controller(prices), START, prices.size, set()
    for tick in range(1, TICKS_AN_HOUR):
        need = 1 + int(rng.expovariate(1)) % 6 if tick % 50 == 0 else 0
        balance = min(prices.size, balance + prices.saving)
        if change := controller.choose(latest, tick, Need(need, need), balance):
            balance, latest = balance - price_of(latest, change, prices), change
            levels.add(change.level)
        assert balance > prices.size / 2
    assert len(levels) > 1 and max(levels) < SLOWEST_SERVING


@pytest.mark.parametrize("need", [SLOWEST_SERVING, SLOWEST_SERVING + 2])
def test_an_hour_of_overload_leaves_most_of_the_bucket(need):
    controller, latest, balance = Controller(PRICES), START, PRICES.size
    for tick in range(1, TICKS_AN_HOUR):
        balance = min(PRICES.size, balance + PRICES.saving)
        if change := controller.choose(latest, tick, Need(need, need), balance):
            balance, latest = balance - price_of(latest, change), change
    assert balance > PRICES.size / 2


def test_an_ingress_counts_what_the_others_have_spent():
    controller, latest = Controller(PRICES), Change(0, 0, 0)
    for tick in range(0, 1000, 100):
        latest = Change(tick, 2, 0)
        assert not controller.choose(latest, tick + 1, Need(), PRICES.size)
    assert controller.choose(latest, 1000, Need(3, 3), PRICES.size).thrift >= 3


def test_a_pool_that_cannot_pay_neither_sinks_nor_goes_on_refusing():
    assert steer([1], 0) == []
    assert steer([1], 1) == [Change(1000, 2, HELD)]
    assert steer([TOP], 1) == [Change(1000, SLOWEST_SERVING, HELD)]
    small = level_prices(LEAST_ADAPT_BITS)  # whose next change is a long way off
    assert (
        Controller(small).choose(START, 1, Need(1, 1), small.look.dearest).level == SLOWEST_SERVING
    )
    assert steer([TOP] + [0] * 10_000, 2) == [Change(1000, TOP, HELD)]
    assert steer([0] * 10_000, 1, Change(0, SLOWEST_SERVING, HELD)) == []
    assert levels_of(steer([0] * 10_000, 2, Change(0, SLOWEST_SERVING, HELD))) == [1]


@pytest.mark.parametrize(
    ("thrift", "changes", "calm_s", "level"),
    [(10, 90, 30, 8), (3, 90, 30, 3), (3, 1, 30, SLOWEST_SERVING), (3, 1, 600, 3)],
)
def test_a_pool_that_is_short_of_bits_leaps_if_it_lately_had_a_backlog(
    thrift, changes, calm_s, level
):
    controller, latest = Controller(PRICES), Change(0, 0, thrift)
    balance = changes * PRICES.look.dearest
    controller.choose(latest, 1, Need(SLOWEST_SERVING, 0), balance)
    assert controller.choose(latest, round(calm_s / TICK_S), Need(2, 2), balance).level == level


@pytest.mark.parametrize("need", [2, 5, SLOWEST_SERVING, TOP])
@pytest.mark.parametrize("adapt_bits", [LEAST_ADAPT_BITS, 2048])
def test_under_a_lasting_need_the_level_never_falls_below_what_serves_it(need, adapt_bits):
    prices = level_prices(adapt_bits)
    controller, latest, balance = Controller(prices), START, 3 * prices.look.dearest
    for tick in range(1, 30_000):
        balance += prices.saving
        if change := controller.choose(latest, tick, Need(need, need), balance):
            balance, latest = balance - price_of(latest, change, prices), change
        assert latest.step_at(tick).level >= min(need, SLOWEST_SERVING)
