"""The count of test_bound.py, where the adversary also runs the pool's controller.

It chooses each change of level, the instant at which the real script makes it, how late an ingress
learns of it, and each look's outcome. At a look it may also have kept the level from the ingress.
"""

import asyncio
from dataclasses import replace

import pytest

from sordino.metering import store
from sordino.metering.bound import descent, levels
from sordino.metering.bound.descent import HELD, TICK_S, Change
from sordino.metering.bound.levels import LEAD_TICKS, LevelHistory, LevelPrices, outcome_name
from sordino.metering.bound.look import LAG_LOOK, LAGS, level_look
from sordino.metering.bound.schedule import LEVELS
from sordino.metering.bound.stream import Inbox
from sordino.metering.levels.board import LEASE_TICKS, LevelBoard
from sordino.metering.levels.prices import level_prices
from sordino.metering.store import connect
from tests.app.front import Front, make_plan
from tests.app.serving.adversary import Adversary, kraft_sum, most_per_allowed
from tests.app.serving.test_bound import TIERS, unchecked
from tests.virtual_clock import now, run

pytestmark = pytest.mark.usefixtures("one_set_of_metrics", "quick_descents")

CLOCK = "local now = tonumber(redis.call('GET', 'test:now_us'))"
PACE = {"first_ms": 100, "prompt_token_ms": 0, "token_ms": 100}
POOL = {"pace": PACE, "adapt_bits": 64, "late_bits": 2, "give_up_s": 0.1}
TICKS, WATCHED_TICKS, INSTANTS = 3, 6, (0, 0.25, 0.5, 0.75)
START, RISES = Change(0, 0, 0), range(1, len(LEVELS))
# A tick costs 1 bit, and a change 4.7 more. The bucket holds one change.
LOOK = level_look(1, {outcome_name(n, 0): 1 for n in RISES})
PRICES = LevelPrices(size=LOOK.dearest, refill=LOOK.prices[""], look=LOOK)
POOL_BITS = (PRICES.size + (TICKS - 1) * PRICES.refill) / 1e6


@pytest.fixture
def quick_descents(monkeypatch):
    monkeypatch.setattr(descent, "dwell_ticks", lambda level, thrift: 2 * (level and thrift < HELD))


def flaw_in_script(monkeypatch, right, wrong):
    sources = store._lua_sources()
    assert right in sources["levels"]
    flawed = sources | {"levels": sources["levels"].replace(right, wrong)}
    monkeypatch.setattr(store, "_lua_sources", lambda: flawed)


def on_each_play(redis_url, adversary, play):
    """Runs `play(board, set_tick)` for each of the adversary's choices, on a new ledger."""

    async def search():
        async def set_tick(tick):
            await redis.set("test:now_us", round(tick * TICK_S * 1e6))

        async with connect(redis_url) as redis:
            board = LevelBoard(redis, CLOCK)
            for _ in adversary.plays():
                await redis.flushall()
                await redis.hset(store.redis_key("level", "shared"), "changes", "[[0,0,0]]")
                await play(board, set_tick)

    asyncio.run(search())


def histories(redis_url, prices=PRICES, instants=INSTANTS, shows_instants=False, tries=1, rises=()):
    """What the pool pays for each history of changes that readers can get."""

    async def play(board, set_tick):
        balance, paid, changes = prices.size, 0, [START]
        for tick in range(TICKS):
            has_changed = False
            for _ in range(tries):
                # After a change that emptied the bucket, one more try shows that it is refused.
                is_paid_for, latest = balance >= prices.look.dearest, changes[-1]
                if not (up := adversary.choose([0, *(rises or RISES)] if is_paid_for else [0, 1])):
                    break
                await set_tick(tick + (instant := adversary.choose(instants) * is_paid_for))
                latest = latest._replace(tick=int(latest.tick))
                level = (latest.step_at(tick + LEAD_TICKS).level + up) % len(LEVELS)
                change = Change(tick + LEAD_TICKS, level, 0)
                state = await board.change("shared", prices, latest, change)
                if state.changes[-1] != latest:
                    changes.append(change._replace(tick=change.tick + instant * shows_instants))
                    has_changed = True
                paid, balance = paid + balance - state.balance, state.balance
            # The script takes this from the refill after a change too, which the bound can spare.
            paid += 0 if has_changed else prices.look.prices[""]
        found[tuple(changes)] = paid / 1e6

    adversary, found = Adversary(), {}
    on_each_play(redis_url, adversary, play)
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
        for _ in range(WATCHED_TICKS * len(INSTANTS)):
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
    steady, rising = (streamed(c, monkeypatch, tier=tier) for c in ([START], [START, Change(1, 5)]))
    assert min(steady, key=steady.get) not in rising
    assert all(0.9999 < kraft_sum(each.values()) <= 1 for each in (steady, rising))


def test_a_frame_that_a_rise_puts_off_is_part_of_the_same_tree(monkeypatch):
    own = streamed([START, Change(4, 3)], monkeypatch, frame_tokens=2)
    punctual_bits = make_plan(POOL).pools["shared"].tariff.punctual_microbits / 1e6
    assert min(own.values()) == pytest.approx(5 * punctual_bits)  # four tokens, and one put off
    of_looks = [bits - punctual_bits * seen.count("Frame(") for seen, bits in own.items()]
    assert 0.9999 < kraft_sum(of_looks) <= 1


@pytest.mark.slow
def test_the_count_is_exceeded_when_a_change_of_level_is_free(redis_url, monkeypatch):
    free = unchecked(dict.fromkeys(LOOK.prices, 0) | {"": PRICES.refill}, monkeypatch)
    pool = histories(redis_url, replace(PRICES, look=free), instants=[0], rises=range(1, 5))
    assert len({watched(changes) for changes in pool}) > 2**POOL_BITS


@pytest.mark.slow
def test_the_count_is_exceeded_when_a_descent_follows_load(redis_url, monkeypatch):
    pool, seen = histories(redis_url, instants=[0]), set()
    for dwell_ticks in (1, 2, 3, 4, 5):  # as the load decides
        monkeypatch.setattr(descent, "dwell_ticks", lambda level, _, n=dwell_ticks: level and n)
        seen |= {watched(changes) for changes in pool}
    assert len(seen) > 2**POOL_BITS


@pytest.mark.parametrize("is_flawed", [False, True])
def test_krafts_sum_is_exceeded_only_when_a_tick_can_be_set_twice(
    redis_url, monkeypatch, is_flawed
):
    """Two ingresses that read between the two would each follow another level."""
    if is_flawed:
        flaw_in_script(monkeypatch, "at <= latest", "at < latest")
    look = level_look(1, {outcome_name(1, 0): 1})
    prices = LevelPrices(size=10**9, refill=look.prices[""], look=look)
    pool = histories(redis_url, prices, instants=[0], tries=2, rises=[1])
    assert (kraft_sum(pool.values()) > 1) == is_flawed


def lags(redis_url):
    """What the pool pays, beyond a change's price, for each way that an ingress can show it.

    That ingress then dies, and its successor buys a cover once the lease has run out.
    """
    prices = replace(level_prices(2048), refill=level_prices(2048).look.prices[""])
    change = Change(LEAD_TICKS, 5)

    async def play(board, set_tick):
        await set_tick(0)
        state, history = await board.lease_cover("shared", prices, "first"), LevelHistory()
        history.learn(state.changes, state.open_tick - 1)
        history.covered_until = state.covered_until
        before = await board.change("shared", prices, START, change)
        ticks = [(tick + 0.5) * TICK_S for tick in range(LEAD_TICKS + max(LAGS) + 1)]
        seen = [history.at(each) for each in ticks[: adversary.choose(range(len(ticks)))]]
        history.learn(before.changes, len(ticks))
        seen += [history.at(each) for each in ticks[len(seen) :]]
        if history.covered_until < 0:
            await set_tick(LEASE_TICKS + 1)
        state = await board.lease_cover("shared", prices, "first")
        found[tuple(seen)] = (before.balance - state.balance + LAG_LOOK.prices[0]) / 1e6

    adversary, found = Adversary(), {}
    on_each_play(redis_url, adversary, play)
    return found


def test_an_ingresss_lag_is_part_of_the_same_tree(redis_url):
    found = lags(redis_url)
    assert len(found) == 1 + len(LAGS)
    assert 0.9999 < kraft_sum(found.values()) <= 1


def test_krafts_sum_is_exceeded_when_a_crash_refunds_what_was_paid(redis_url, monkeypatch):
    asking = "  local price = redis.call("
    flaw_in_script(
        monkeypatch, asking, f"purse.left = purse.left + bucket.cover * expired {asking}"
    )
    assert kraft_sum(lags(redis_url).values()) > 2


def test_more_is_seen_than_is_priced_when_a_late_change_counts_as_it_comes(redis_url, monkeypatch):
    every_lag = range(1, max(LAGS) + 1)
    prices = dict.fromkeys(every_lag, LAG_LOOK.dearest) | {0: LAG_LOOK.prices[0]}
    monkeypatch.setattr(levels, "LAG_LOOK", unchecked(prices, monkeypatch))
    monkeypatch.setattr(levels, "LAGS", every_lag)
    assert kraft_sum(lags(redis_url).values()) > 1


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
    assert 1.1 < kraft_sum(streamed([START, Change(2, 1)], monkeypatch).values()) < 3
