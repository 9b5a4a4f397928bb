import asyncio
import os
import signal
from dataclasses import replace
from itertools import count

import pytest

from sordino.app.launch.embedded_redis import embedded_redis
from sordino.metering.bound.budget import (
    NO_LIMIT,
    Account,
    Admission,
    Amounts,
    Claim,
    Extension,
    History,
    LedgerUnavailableError,
    PromptWork,
    Refusal,
    Settlement,
    Tally,
)
from sordino.metering.ledger import Ledger
from sordino.metering.store import connect
from tests.metering.test_ledger_against_model import TEST_CLOCK

ACME = Account("acme", Amounts(5, 1000, 100_000_000), per_s=3600, slots=100)
HOLD = Amounts(1, 100, 10_000_000)
ids = count()


def claim(tenant=ACME, group=None, hold=HOLD, lease_s=30, prompt=None):
    return Claim(str(next(ids)), tenant, group, hold, lease_s, prompt)


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        await redis.set("test:elapsed_us", 0)
        yield redis


@pytest.fixture
def ledger(redis):
    return Ledger(redis, TEST_CLOCK)


async def wait(redis, seconds):
    await redis.incrby("test:elapsed_us", round(seconds * 1e6))


async def spend(ledger, request, history=None):
    answer = await ledger.admit(request)
    if isinstance(answer, Admission):
        await ledger.settle(Settlement(request.request_id, request.hold, history))
    return answer


async def test_simultaneous_admissions_never_pass_the_quota(ledger):
    answers = await asyncio.gather(*(ledger.admit(claim()) for _ in range(50)))
    assert answers.count(Admission()) == 5
    assert answers.count(Refusal("queries", False, 720)) == 45


async def test_a_refusal_changes_nothing_and_its_retry_time_is_exact(ledger, redis):
    await spend(ledger, claim(hold=Amounts(1, 950, 0)))
    before = await ledger.remaining(ACME)
    assert await ledger.admit(claim()) == Refusal("tokens", False, 180)
    assert await ledger.remaining(ACME) == before
    await wait(redis, 179.999)
    assert isinstance(await ledger.admit(claim()), Refusal)
    await wait(redis, 0.001)
    assert await ledger.admit(claim()) == Admission()


async def test_settle_returns_what_was_not_used_and_counts_once(ledger):
    await ledger.admit(request := claim())
    assert await ledger.remaining(ACME) == Amounts(4, 900, 90_000_000)
    for _ in range(2):
        await ledger.settle(
            Settlement(request.request_id, Amounts(1, 30, 23), tally=Tally("t", {"slips": 2}))
        )
    assert await ledger.remaining(ACME) == Amounts(4, 970, 99_999_977)
    assert await ledger.tally("t") == {"slips": 2}
    assert await ledger.extend(request.request_id, Amounts(microbits=20_000_000)) is None


async def test_refill_never_lifts_balance_plus_holds_above_the_size(ledger, redis):
    await ledger.admit(claim(lease_s=100_000))
    await wait(redis, 50_000)
    assert await ledger.remaining(ACME) == Amounts(4, 900, 90_000_000)


async def test_a_lapsed_hold_is_charged_in_full_on_the_servers_own_clock(redis):
    ledger, one_slot = Ledger(redis), replace(ACME, slots=1, per_s=10**8)
    await ledger.admit(request := claim(one_slot, lease_s=0.001))
    assert (await ledger.admit(claim(one_slot))).resource == "slots"
    await asyncio.sleep(0.01)
    await ledger.expire()
    await ledger.settle(Settlement(request.request_id, Amounts()))
    assert (await ledger.remaining(one_slot)).tokens == 900
    assert await ledger.admit(claim(one_slot)) == Admission()


async def test_an_admit_that_arrives_after_its_settle_holds_nothing(ledger):
    request = claim()
    await ledger.settle(Settlement(request.request_id, Amounts()))
    with pytest.raises(LedgerUnavailableError):
        await ledger.admit(request)
    assert await ledger.remaining(ACME) == ACME.limits


async def test_an_extension_is_an_absolute_total_granted_whole_or_not_at_all(ledger):
    await ledger.admit(request := claim())
    wanted = Amounts(1, 100, 60_000_000)
    for _ in range(2):
        assert await ledger.extend(request.request_id, wanted) == Extension(wanted)
    await ledger.admit(claim(hold=Amounts(1, 1, 30_000_000)))
    refused = await ledger.extend(request.request_id, Amounts(1, 200, 80_000_000))
    assert refused == Extension(wanted, Refusal("bits", False, 360))


async def test_an_extension_takes_what_is_left_of_a_tenants_tokens_and_expiry_charges_them(
    ledger, redis
):
    await ledger.admit(request := claim(replace(ACME, per_s=10**8)))
    extension = await ledger.extend(request.request_id, replace(HOLD, tokens=5000))
    assert extension == Extension(replace(HOLD, tokens=1000))
    await wait(redis, 31)
    await ledger.expire()
    assert (await ledger.remaining(replace(ACME, per_s=10**8))).tokens == 0


async def test_a_group_counts_as_one_observer_and_gives_a_coarse_retry_time(ledger):
    group = Account("trials", Amounts(NO_LIMIT, NO_LIMIT, 35_000_000), per_s=3600)
    members = [replace(ACME, name=f"trial-{n}") for n in range(100)]
    answers = [await spend(ledger, claim(member, group)) for member in members]
    assert answers == [Admission()] * 3 + [Refusal("bits", True, 60)] * 97
    assert await ledger.admit(claim(members[-1])) == Admission()


async def test_changing_a_budget_and_changing_it_back_refills_nothing(ledger, redis):
    for _ in range(5):
        await spend(ledger, claim())
    await wait(redis, 700)
    for other in (replace(ACME, per_s=1), replace(ACME, limits=Amounts(1, 1000, 10**8)), ACME):
        assert (await ledger.admit(claim(other))).resource == "queries"


async def test_refill_at_an_awkward_rate_is_never_early_however_often_it_is_read(ledger, redis):
    tenant = Account("odd", Amounts(NO_LIMIT, 997, 0), per_s=7)
    await spend(ledger, claim(tenant, hold=Amounts(1, 997, 0)))
    for step in range(1, 200):
        await wait(redis, 0.0031)
        await spend(ledger, claim(tenant, hold=Amounts(1, 0, 0)))
        exact = step * 0.0031 * 997 / 7
        assert exact - 1.1 < (await ledger.remaining(tenant)).tokens <= exact


def work(lanes=1, digests=()):
    return PromptWork(
        tokens=100,
        token_us=100_000,
        lanes=lanes,
        max_wait_s=15,
        block_tokens=16,
        block_digests=digests,
    )


async def test_the_prompt_clock_delays_then_refuses_only_its_own_tenant(ledger):
    answers = [await spend(ledger, claim(prompt=work())) for _ in range(3)]
    assert answers == [Admission(0), Admission(10), Refusal("prompt_clock", False, 5)]
    wide = replace(ACME, name="wide")
    answers = [await spend(ledger, claim(wide, prompt=work(lanes=4))) for _ in range(3)]
    assert answers == [Admission(0), Admission(2.5), Admission(5)]


async def test_history_is_a_tenants_own_capped_and_expiring(ledger, redis):
    async def expected(tenant, digests):
        answer = await spend(ledger, claim(tenant, prompt=work(1000, digests)))
        return answer.expected_cached_tokens

    await spend(ledger, claim(), History(("a", "b", "c", "d"), max_blocks=3, lifetime_s=600))
    assert await expected(ACME, ("a", "b", "c", "d")) == 48
    assert await expected(ACME, ("a", "x", "c")) == 16
    assert await expected(replace(ACME, name="other"), ("a", "b")) == 0
    await wait(redis, 600)
    assert await expected(ACME, ("a", "b")) == 0


async def test_spending_survives_the_embedded_server_being_killed(tmp_path):
    tenant = replace(ACME, per_s=10**8)
    with embedded_redis(tmp_path) as url:
        async with connect(url) as redis:
            await spend(Ledger(redis), claim(tenant))
            os.kill((await redis.info())["process_id"], signal.SIGKILL)
            with pytest.raises(LedgerUnavailableError):
                await Ledger(redis).admit(claim(tenant))
    with embedded_redis(tmp_path) as url:
        async with connect(url) as redis:
            assert (await Ledger(redis).remaining(tenant)).queries == 4
            assert await redis.config_get("port", "appendfsync") == {
                "port": "0",
                "appendfsync": "always",
            }


async def test_a_tenants_load_rises_at_once_and_falls_after_two_minutes(ledger, redis):
    roomy = replace(ACME, limits=Amounts(NO_LIMIT, NO_LIMIT, NO_LIMIT))
    burst = [claim(roomy) for _ in range(9)]
    assert [(await ledger.admit(each)).load for each in burst] == list(range(1, 10))
    for each in burst:
        await ledger.settle(Settlement(each.request_id, HOLD))
    loads = []
    for _ in range(3):
        await wait(redis, 50)
        loads.append((await spend(ledger, claim(roomy))).load)
    await wait(redis, 15)
    assert [*loads, (await ledger.statement(roomy)).load] == [9, 9, 9, 1]
    work = PromptWork(
        tokens=100, token_us=50_000, lanes=2, max_wait_s=60, block_tokens=16, lane_streams=4
    )
    waiting = [(await ledger.admit(claim(roomy, prompt=work))).load for _ in range(3)]
    assert waiting == [1, 2 + 2 * 4, 3 + 2 * 4]


async def test_calls_that_begin_together_take_effect_in_order_and_share_a_round_trip(redis_url):
    async with connect(redis_url) as redis:
        ledger, account = Ledger(redis), Account("ordered", Amounts(100, 100, 100), 10**7)
        claims = [Claim(str(n), account, None, Amounts(1), 30) for n in range(50)]
        for _ in range(2):  # the first round loads the script
            before = (await redis.info("stats"))["total_reads_processed"]
            answers = await asyncio.gather(*map(ledger.admit, claims))
            reads = (await redis.info("stats"))["total_reads_processed"] - before
            if len(claims) == 50:
                assert [each.remaining.queries for each in answers] == [*range(99, 49, -1)]
            claims = [Claim(f"again {n}", account, None, Amounts(1), 30) for n in range(40)]
    assert [each.remaining.queries for each in answers] == [*range(49, 9, -1)]
    assert reads < 10
