"""How the log's room is shared, on real Redis."""

import asyncio
import json
import random

import pytest

from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.evidence.records import BrokenLogError, verify
from sordino.metering.log.export import export
from sordino.metering.log.keyring import Keyring, LogKey
from sordino.metering.log.records import signed_line
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board
from sordino.metering.store import connect
from tests.app.front import LOG_KEY, Front, make_plan
from tests.metering.test_ledger import wait
from tests.metering.test_ledger_against_model import TEST_CLOCK

KEYRING, LOG = Keyring(b"", (LOG_KEY,)), "sordino:1:log"
# Six parties: three tenants, the template of all defaults, the operator, and the flags.
PLAN = make_plan({"pace": "none"}, {"honest": {}, "a": {}, "b": {}})
SHARE = 10
SMALL = Retention(10**9, max_records=6 * SHARE + 1)


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        await redis.set("test:elapsed_us", 0)
        yield redis


async def start(redis, plan=PLAN):
    front = Front(plan, redis=redis)
    await front.registry.ready()
    return front, Log(redis)


def refusals(tenant, count):
    return [{"event": "refused", "tenant": tenant}] * count


async def lines_of(log, tenant=None, keyring=KEYRING, **options):
    return [line async for line in export(log, keyring, tenant, **options)]


async def seqs_of(log, tenant, **options):
    lines = await lines_of(log, tenant, **options)
    verify(lines, [LOG_KEY.public_key])
    return [json.loads(line)["seq"] for line in lines[:-1]]


async def sign_up(front, names):
    for name in names:
        await TenantAdmin(front.registry, "test").add(name, None, Overrides())


async def served_requests(front, log):
    for _ in range(100):
        await front.call(1, "a")


async def several_accounts(front, log):
    await log.note(refusals("a", 100) + refusals("b", 100))


async def many_sign_ups(front, log):
    await sign_up(front, names := [f"user {n}" for n in range(100)])
    await log.note([record for name in names for record in refusals(name, 2)])


async def flags_and_calls_with_no_tenant(front, log):
    await log.note([{"event": "flagged", "tenant": "honest"}] * 100)
    await log.note([{"event": "refused", "tenant": None, "key_id": str(n)} for n in range(100)])


@pytest.mark.parametrize(
    "flood", [served_requests, several_accounts, many_sign_ups, flags_and_calls_with_no_tenant]
)
async def test_no_flood_takes_the_share_of_a_tenant_or_of_the_operator(redis, flood):
    front, log = await start(redis)
    await log.note([*refusals("honest", SHARE), {"event": "admin", "action": "log_key_rotate"}])
    await flood(front, log)
    await log.seal(LOG_KEY, SMALL)
    assert await redis.xlen(LOG) == SMALL.max_records
    assert await seqs_of(log, "honest") == list(range(1, SHARE + 1))
    everyones = await lines_of(log)
    assert "log_key_rotate" in "".join(everyones)
    end = verify(everyones, [LOG_KEY.public_key])
    assert (end["records"], end["trimmed"]) == (SMALL.max_records, True)


async def test_a_member_of_a_budget_group_cannot_take_the_share_of_another(redis):
    templates, groups = {"trial": {"budget_group": "g"}}, {"g": {"queries": 1000}}
    front, log = await start(redis, make_plan(templates=templates, budget_groups=groups))
    await sign_up(front, ["quiet", "loud"])
    await log.note(refusals("quiet", 4) + refusals("loud", 300) + refusals("a", 300))
    await log.seal(LOG_KEY, SMALL)
    assert await seqs_of(log, "quiet") == [1, 2, 3, 4, 5]


async def test_a_caller_with_no_good_key_leaves_no_record(redis):
    front, log = await start(redis)
    for key in ("wrong", "sk-sordino-wrong", "", "honest"):
        await front.call(10**6, key)
    await front.recorder.journal.flush(log, flag_board(redis), is_last=True)
    assert await log.records() == 1


@pytest.mark.slow
async def test_where_a_tenants_export_is_cut_follows_its_own_traffic_alone(redis):
    async def seen(others, **options):
        await redis.flushall()
        _, log = await start(redis)
        await log.note(refusals("honest", 40) + refusals("a", others) + refusals("b", others))
        await log.seal(LOG_KEY, SMALL)
        end = json.loads((await lines_of(log, "honest", **options))[-1])
        return await seqs_of(log, "honest", **options), end["trimmed"], end["head_seq"]

    assert await seen(0) == await seen(15) == await seen(500) == (list(range(31, 41)), True, 40)
    assert [len((await seen(n, beyond_share=True))[0]) for n in (0, 500)] == [40, 20]


async def test_a_share_that_grows_does_not_show_what_was_left_beyond_the_old_one(redis):
    async def seen(others):
        await redis.flushall()
        _, log = await start(redis)
        await log.note(refusals("honest", 40) + refusals("a", others))
        await log.seal(LOG_KEY, SMALL)
        await log.seal(LOG_KEY, Retention(10**9, 10**6))
        return await seqs_of(log, "honest")

    assert await seen(1) == await seen(500) == list(range(31, 41))


async def test_a_record_past_its_time_is_left_out_although_nobody_has_logged_since(redis):
    log = Log(redis, TEST_CLOCK)
    await log.note(refusals("a", 1))
    await wait(redis, 100)
    await log.seal(LOG_KEY, Retention(retain_s=60, max_records=100))
    assert (await redis.xlen(LOG), await seqs_of(log, "a")) == (1, [])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
async def test_racing_meters_keep_a_log_that_verifies_and_leave_nothing_behind(redis, seed):
    rng, log, retention = random.Random(seed), Log(redis, TEST_CLOCK), Retention(100, 30)
    keyring = KEYRING
    for turn in range(25):
        await wait(redis, rng.choice([0, 1, 30]))
        names = rng.choices(["a", "b", "東京 ~", None], [20, 5, 1, 1], k=rng.randrange(1, 50))
        await log.note([{"event": "refused", "tenant": name} for name in names])
        keyring = keyring.rotated() if turn % 10 == 9 else keyring
        sealing = (log.seal(keyring.current, retention) for _ in range(3))
        lines, *_ = await asyncio.gather(lines_of(log, keyring=keyring), *sealing)
        verify(lines, [each.public_key for each in keyring.log_keys])
        assert await redis.hlen(f"{LOG}:gaps") <= await redis.xlen(LOG) <= 30
    await wait(redis, 200)
    await log.note([{"event": "configured"}])
    await log.seal(keyring.current, retention)
    assert await redis.keys(f"{LOG}:ids:*") + await redis.keys(f"{LOG}:sizes*") == []
    assert (await redis.xlen(LOG), await redis.hlen(f"{LOG}:gaps") <= 1) == (1, True)


@pytest.fixture
async def thinned(redis):
    """A log with three of one tenant's records, and gaps after the first two."""
    _, log = await start(redis)
    await log.note((refusals("honest", 1) + refusals("a", 50)) * 3 + refusals("a", 1))
    await log.seal(LOG_KEY, SMALL)
    return log


async def test_an_export_with_gaps_still_shows_every_dropped_line(thinned):
    lines = await lines_of(thinned)
    assert [json.loads(line)["event"] for line in lines[:4]] == ["refused", "removed"] * 2
    for dropped in range(5):
        with pytest.raises(BrokenLogError, match=f"line {dropped + 1}:"):
            verify(lines[:dropped] + lines[dropped + 1 :], [LOG_KEY.public_key])


async def test_a_record_that_is_deleted_from_redis_never_passes_for_retention(redis, thinned):
    await redis.xdel(LOG, (await redis.xrange(LOG))[1][0])
    for _ in range(2):  # again once retention has removed the records around it
        for tenant in (None, "honest"):
            with pytest.raises(BrokenLogError, match="the chain breaks"):
                await lines_of(thinned, tenant)
        await thinned.note(refusals("a", 100))
        await thinned.seal(LOG_KEY, SMALL)


async def test_a_forged_gap_hides_no_record_and_is_never_signed_anew(redis, thinned):
    (_, (hidden, _), (following, _), *_) = await redis.xrange(LOG)
    before, after = map(json.loads, await redis.hmget(f"{LOG}:gaps", [hidden, following]))
    wider = after | {name: before[name] for name in ("seq", "previous")}
    del wider["signature"]
    await redis.xdel(LOG, hidden)
    await redis.hset(f"{LOG}:gaps", following, signed_line(wider, LogKey.new()))
    for _ in range(2):
        with pytest.raises(BrokenLogError, match="none of these public keys"):
            await lines_of(thinned, "honest")
        with pytest.raises(BrokenLogError, match="line 2: was signed by none"):
            verify(await lines_of(thinned), [LOG_KEY.public_key])
        await thinned.note(refusals("a", 100))
        await thinned.seal(LOG_KEY, SMALL)
