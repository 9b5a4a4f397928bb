"""A tenant's export and report are the same whatever its neighbours do and however slow Redis is.

The ledger's scripts, the flush loop and the Meter's loop are the real ones, on a virtual clock.
"""

import asyncio
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from sordino.app.cli.evidence.report import render
from sordino.app.serving.tasks import repeating
from sordino.metering.ledger import Ledger
from sordino.metering.log.export import export
from sordino.metering.log.keyring import Keyring
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board
from sordino.metering.store import connect
from tests.app.front import LOG_KEY, EmptyDirectory, Front, make_plan
from tests.metering.test_ledger_against_model import TEST_CLOCK
from tests.virtual_clock import now, run

EPOCH_S = 1_800_000_000
POOL = {"pace": {"first_ms": 40, "prompt_token_ms": 0, "token_ms": 10}, "front_ms": 30}
PLAN = make_plan(POOL, {"observer": {"budget": {"concurrent": 100}}, "neighbour": {}})
TOO_LONG, FOR_EVER = 10**6, Retention(10**9, 10**9)


class VirtualDate(datetime):
    elapsed_s = 0

    @classmethod
    def now(cls, _zone):
        return datetime.fromtimestamp(EPOCH_S + cls.elapsed_s, UTC)


class Delayed:
    """Runs each method on real Redis after a delay, while the virtual clock stands still."""

    def __init__(self, target, wait, delay_s):
        self._target, self._wait, self._delay_s = target, wait, delay_s

    def __getattr__(self, name):
        async def call(*args, **options):
            await asyncio.sleep(self._delay_s)
            return self._wait(getattr(self._target, name)(*args, **options))

        return call


@pytest.fixture
def handed_over(redis_url, monkeypatch):
    def wait(work):
        async def at_this_time():
            await redis.set("test:elapsed_us", round(VirtualDate.elapsed_s * 1e6))
            return await work

        VirtualDate.elapsed_s = now()
        return thread.submit(runner.run, at_this_time()).result()

    def request_id(_size):
        VirtualDate.elapsed_s = now()
        return asyncio.current_task().get_name()

    async def lines():
        return [line async for line in export(log, Keyring(b"", (LOG_KEY,)), "observer")]

    async def play(own_calls, neighbours_calls, delay_s, ingresses=1, until_s=20, **sealing):
        async def call_at(number, at_s, tenant, max_tokens):
            asyncio.current_task().set_name(f"{tenant} {number}")
            await asyncio.sleep(at_s)
            await fronts[number % ingresses].call(max_tokens, tenant)

        def ingress():
            directory = Delayed(EmptyDirectory(), wait, delay_s)
            front = Front(PLAN, None, lambda _: Delayed(ledger, wait, delay_s), scripts=directory)
            front.path.ledger.offset_s += EPOCH_S
            chores.append(repeating(0.5, lambda: front.recorder.journal.flush(slow_log, flags)))
            return front

        wait(redis.flushall())
        slow_log, flags = (Delayed(each, wait, delay_s) for each in (log, flag_board(redis)))
        chores = [repeating(1, lambda: slow_log.seal(LOG_KEY, FOR_EVER, **sealing))]
        fronts = [ingress() for _ in range(ingresses)]
        await asyncio.gather(*(front.registry.refresh() for front in fronts))
        await asyncio.sleep(1 - now())
        calls = [(at_s, "observer", tokens) for at_s, tokens in own_calls]
        calls += [(at_s, "neighbour", TOO_LONG) for at_s in neighbours_calls]
        await asyncio.gather(*(call_at(number, *call) for number, call in enumerate(calls)))
        await asyncio.sleep(until_s - now())
        for chore in chores:
            chore.cancel()
        own, pools = wait(lines()), {"shared": PLAN.pools["shared"].config}
        return own, wait(render(log, PLAN.tenants["observer"], pools, own, LOG_KEY))

    monkeypatch.setattr(
        "sordino.app.serving.context.secrets", SimpleNamespace(token_hex=request_id)
    )
    for module in ("app.serving.context", "metering.log.export"):
        monkeypatch.setattr(f"sordino.{module}.datetime", VirtualDate)
    with ThreadPoolExecutor(1) as thread:
        runner, redis = asyncio.Runner(), connect(redis_url)
        ledger, log = Ledger(redis, TEST_CLOCK), Log(redis, TEST_CLOCK)
        yield lambda *args, **options: run(play(*args, **options))
        thread.submit(runner.run, redis.aclose()).result()
        thread.submit(runner.close).result()


# One refusal, among requests that end 5 ms apart for longer than a flush takes to come. No two
# of its steps fall at one instant, since a loop fires timers that tie in no fixed order.
AMONG_ENDS = [(5.2, TOO_LONG), *((5.2 + 0.005013 * n, 1) for n in range(1, 110))]
REFUSED = {count: [0.5 * n for n in range(count)] for count in (0, 1, 3, 7)}


def place_of_refusal(lines):
    return [json.loads(line)["event"] for line in lines].index("refused")


@pytest.mark.parametrize("ingresses", [1, 2])
@pytest.mark.slow
def test_a_refusal_keeps_its_place_however_often_a_neighbour_is_refused(handed_over, ingresses):
    alone, *others = (
        handed_over(AMONG_ENDS, calls, 0.002, ingresses, in_order=True)
        for calls in REFUSED.values()
    )
    assert [place_of_refusal(lines) for lines, _ in others] == [place_of_refusal(alone[0])] * 3
    assert others == [alone] * 3
    assert len(alone[0]) == len(AMONG_ENDS) + 1


@pytest.mark.slow
def test_if_records_were_signed_as_they_came_a_neighbour_would_move_it(handed_over):
    own = [(at_s + 0.5, tokens) for at_s, tokens in AMONG_ENDS]
    often = [0.5 * n for n in range(10)]
    for in_order, count in ((False, 2), (True, 1)):
        seen = (handed_over(own, calls, 0.002, in_order=in_order) for calls in ([], often))
        assert len({place_of_refusal(lines) for lines, _ in seen}) == count


def test_no_time_shows_how_slow_redis_was(handed_over):
    # Each finds the directory stale, and comes just before a whole second.
    own = list(zip((2.999, 5.998, 8.996, 11.5), itertools.cycle([1, TOO_LONG])))
    quick, *slower = (handed_over(own, [], s, in_order=True) for s in (0, 0.002, 0.004))
    assert slower == [quick] * 2
    arrivals = [json.loads(line)["arrived"][17:23] for line in quick[0][:-1]]
    assert arrivals == ["03.000", "06.000", "09.000", "12.000"]


@pytest.mark.slow
def test_a_flood_of_its_own_refusals_shares_the_same_records(handed_over):
    own = [(50 + 0.04 * n, TOO_LONG) for n in range(400)]
    alone = handed_over(own, [], 0.01, until_s=130, in_order=True)
    neighbours = [0.5 * n for n in range(90)]
    assert handed_over(own, neighbours, 0.01, until_s=130, in_order=True) == alone
    counts = [json.loads(line).get("count", 1) for line in alone[0][:-1]]
    assert (len(counts), sum(counts)) == (202, 400)
