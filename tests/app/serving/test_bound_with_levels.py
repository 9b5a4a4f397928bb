"""The count of test_bound.py, where the adversary also runs the pool's controller.

It chooses each level, the instant at which the real script sets it, and each look's outcome. At a
look it may also have kept the level from the ingress.
"""

import asyncio
from dataclasses import replace

import pytest

from sordino.metering.bound.levels import LEAD_TICKS, TICK_S, LevelHistory, LevelPrices
from sordino.metering.bound.look import level_look
from sordino.metering.bound.schedule import LEVELS
from sordino.metering.bound.stream import Inbox
from sordino.metering.levels.board import LevelBoard
from sordino.metering.store import connect
from tests.app.front import Front, make_plan
from tests.app.serving.adversary import Adversary, kraft_sum, most_per_allowed
from tests.app.serving.test_bound import TIERS, unchecked
from tests.virtual_clock import now, run

pytestmark = pytest.mark.usefixtures("one_set_of_metrics")

CLOCK = "local now = tonumber(redis.call('GET', 'test:now_us'))"
PACE = {"first_ms": 250, "prompt_token_ms": 0, "token_ms": 100}
POOL = {"pace": PACE, "adapt_bits": 64, "late_bits": 2, "give_up_s": 0.1}
TICKS, INSTANTS = 3, (0, 0.25, 0.5, 0.75)
# Staying costs 1 bit and a change 4.585, of which the bucket holds one.
LOOK = level_look(1, len(LEVELS))
PRICES = LevelPrices(size=LOOK.prices[1], refill=LOOK.prices[0], look=LOOK)
POOL_BITS = (PRICES.size + (TICKS - 1) * PRICES.refill) / 1e6


def histories(redis_url, prices=PRICES, instants=INSTANTS, shows_instants=False):
    """What the pool pays for each history of levels that readers can get."""

    async def play(redis, board):
        await redis.flushall()
        level, balance, paid, changes = 0, prices.size, 0, [(0, 0)]
        for tick in range(TICKS):
            # After a change that emptied the bucket, one more try shows that it is refused.
            balance = min(prices.size, balance + prices.refill)
            is_paid_for = balance >= prices.change
            new = adversary.choose(range(len(LEVELS)) if is_paid_for else (level, (level + 1) % 13))
            instant = adversary.choose(instants) if new != level and is_paid_for else 0
            await redis.set("test:now_us", round((tick + instant) * TICK_S * 1e6))
            state = await board.seal("shared", prices, level, new)
            paid += balance - state.balance
            if state.level != level:
                changes.append((state.changes[-1][0] + instant * shows_instants, state.level))
            level, balance = state.level, state.balance
        found[tuple(changes)] = paid / 1e6

    async def search():
        async with connect(redis_url) as redis:
            board = LevelBoard(redis, CLOCK)
            for _ in adversary.plays():
                await play(redis, board)
                if len(found) > 2 * 2**POOL_BITS:
                    break

    adversary, found = Adversary(), {}
    asyncio.run(search())
    return found


def front_knowing(changes, frame_tokens=1):
    front = Front(make_plan(POOL | {"frame_tokens": frame_tokens}, {"a": {"tiers": TIERS}}))
    front.path.pools.levels["shared"].learn(changes, 10**6)
    return front


def watched(changes):
    """The level, as an observer that keeps asking for its isolation report is told it."""

    async def observe():
        front, seen = front_knowing(changes), []
        await asyncio.sleep(LEAD_TICKS * TICK_S + 0.001)
        for _ in range(TICKS * len(INSTANTS)):
            seen.append((await front.report("isolation"))["levels"]["level"])
            await asyncio.sleep(TICK_S / len(INSTANTS))
        return tuple(seen)

    return run(observe())


def streamed(changes, monkeypatch, frame_tokens=1, tier="default"):
    """The tenant's own bits for each transcript of one stream."""

    def tokens_here(_, wanted):
        outcome = adversary.choose(["here", "not here", "here, but not its level"])
        history.known_until = history.tick(now()) - 1 if "level" in outcome else 10**6
        return wanted * (outcome != "not here")

    monkeypatch.setattr(Inbox, "tokens_here", tokens_here)
    adversary, found = Adversary(), {}
    for _ in adversary.plays():
        history = (front := front_knowing(changes, frame_tokens)).path.pools.levels["shared"]
        transcript = repr(run(front.call(2 * frame_tokens, service_tier=tier)))
        found[transcript] = front.charged()["microbits"] / 1e6
    return found


@pytest.mark.slow
def test_levels_and_looks_together_stay_within_the_sum_of_their_bits(redis_url, monkeypatch):
    pool = histories(redis_url)
    assert len({watched(changes) for changes in pool}) == len(pool) == 1 + 12 * TICKS
    assert max(pool.values()) <= POOL_BITS
    costs, seen = [], set()
    for changes, pool_bits in pool.items():
        own = streamed(changes, monkeypatch)
        assert 0.9999 < kraft_sum(own.values()) <= 1
        costs += [pool_bits + bits for bits in own.values()]
        seen.add(frozenset(own))
    assert len(seen) > 12
    assert most_per_allowed(costs) <= kraft_sum(costs) <= 1


@pytest.mark.parametrize("tier", ["priority", "flex"])
def test_each_tiers_answer_to_a_rise_is_part_of_the_same_tree(tier, monkeypatch):
    steady, rising = (streamed(c, monkeypatch, tier=tier) for c in ([(0, 0)], [(0, 0), (1, 5)]))
    assert min(steady, key=steady.get) not in rising
    assert all(0.9999 < kraft_sum(each.values()) <= 1 for each in (steady, rising))


def test_a_frame_that_a_rise_puts_off_is_part_of_the_same_tree(monkeypatch):
    own = streamed([(0, 0), (5, 3)], monkeypatch, frame_tokens=2)
    punctual_bits = make_plan(POOL).pools["shared"].tariff.punctual_microbits / 1e6
    assert min(own.values()) == pytest.approx(5 * punctual_bits)  # four tokens, and one put off
    of_looks = [bits - punctual_bits * seen.count("Frame(") for seen, bits in own.items()]
    assert 0.9999 < kraft_sum(of_looks) <= 1


@pytest.mark.slow
def test_the_count_is_exceeded_when_a_change_of_level_is_free(redis_url, monkeypatch):
    free = unchecked(dict.fromkeys(LOOK.prices, 0) | {0: PRICES.stay}, monkeypatch)
    pool = histories(redis_url, replace(PRICES, look=free), instants=[0])
    assert len({watched(changes) for changes in pool}) > 2**POOL_BITS


@pytest.mark.slow
def test_the_count_is_exceeded_when_the_instant_of_a_change_shows(redis_url, monkeypatch):
    pool = histories(redis_url, shows_instants=True)
    monkeypatch.setattr(LevelHistory, "tick", lambda _, time_s: time_s / TICK_S)
    assert len({watched(changes) for changes in pool}) > 2**POOL_BITS


def test_krafts_sum_is_exceeded_when_a_late_ingress_uses_an_old_level(monkeypatch):
    def stale(history, *times_s):
        known_s = (history.known_until + 0.5) * TICK_S
        return usual[len(times_s)](history, *(min(each, known_s) for each in times_s))

    usual = {1: LevelHistory.at, 2: LevelHistory.peak}
    monkeypatch.setattr(LevelHistory, "at", stale)
    monkeypatch.setattr(LevelHistory, "peak", stale)
    assert 1.1 < kraft_sum(streamed([(0, 0), (2, 1)], monkeypatch).values()) < 3
