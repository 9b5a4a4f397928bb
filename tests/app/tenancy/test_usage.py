"""Usage for billing: real listeners and Redis, and a scripted engine."""

import asyncio
import csv
import io
import random
from collections import Counter, defaultdict
from datetime import UTC, datetime
from urllib.parse import quote

import httpx
import pytest

from sordino.app.protocol.errors import ApiError
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.app.tenancy.usage import Span, as_csv
from sordino.metering.bound.budget import Account, Amounts, Claim, Settlement
from sordino.metering.directory.keys import hash_key
from sordino.metering.ledger import Ledger
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board
from sordino.metering.store import connect
from sordino.metering.usage import BLOCK_HOURS, Counts, UsageKey, UsageQuery
from tests.app.front import LOG_KEY, Front, ScriptedEngine, Transcript, make_plan
from tests.virtual_clock import now, run, use_idle_clock

CLOCK = "local now = tonumber(redis.call('GET', 'test:now_us'))"
NEW_YEAR = datetime(2031, 1, 1, tzinfo=UTC).timestamp()
ROOMY = {"budget": {"bits": 10**6, "concurrent": 100}, "tiers": ["priority", "default"]}
QUICK = {"pace": {"first_ms": 40, "prompt_token_ms": 0, "token_ms": 10}, "front_ms": 10}
SECTIONS = {
    "admin": {"key_sha256": hash_key("root")},
    "service_keys": {"backend": {"key_sha256": hash_key("backend"), "templates": ["trial"]}},
    "templates": {"trial": ROOMY},
}


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        yield redis


class Books:
    """The ledger alone, on a clock that the test sets."""

    def __init__(self, redis):
        self.redis, self.ledger, self.log = redis, Ledger(redis, CLOCK), Log(redis, CLOCK)

    async def at(self, seconds):
        self.now_s = NEW_YEAR + seconds
        await self.redis.set("test:now_us", round(self.now_s * 1e6))

    async def admit(self, request, tenant="a"):
        account, key = (
            Account(tenant, Amounts(10**6, 10**6, 10**9), 1),
            UsageKey(tenant, "", "m", "default"),
        )
        await self.ledger.admit(
            Claim(request, account, None, Amounts(1, 99, 99), 30, usage_key=key)
        )

    async def settle(self, request):
        await self.ledger.settle(
            Settlement(request, Amounts(1, 8, 7), billed=Counts(1, 5, 2, 3, 7))
        )

    async def rows(self, since="2030-11-01", until="", period="", **query):
        span = Span.of(self.now_s, since, until, period)
        return span.rows(await self.ledger.usage(UsageQuery(span.hours, **query)))


async def test_it_is_the_sum_of_what_clients_were_told_through_trimming_and_leaving(redis):
    async def call(number):
        rng, seen = random.Random(number), Transcript()
        tenant, tier = rng.choice("ab"), rng.choice(["priority", "default"])
        tokens = rng.choice([3, 9, 9, 10**6])
        prompt, n = "tide " * rng.randrange(1, 20), rng.choice([1, 1, 2])
        leaves = tokens == 9 and n == 1 and rng.random() < 0.6
        if leaves:
            prompt = f"{number} {prompt}"  # it is never told what was cached
            seen.write = lambda frame: leave(seen, frame)
        task = asyncio.create_task(front.call(tokens, tenant, prompt, seen, n=n, service_tier=tier))
        await asyncio.wait([task])
        own = told[tenant, tier]
        if leaves:
            own.update(requests=1, prompt_tokens=len(prompt), completion_tokens=1, left=1)
        elif seen.error:
            own.update(refusals=1)
        else:
            own.update({name: getattr(seen.usage, name) for name in fields}, requests=n)

    async def leave(seen, frame):
        raise asyncio.CancelledError

    fields, told = ("prompt_tokens", "completion_tokens", "cached_tokens"), defaultdict(Counter)
    use_idle_clock()
    # The second token is not ready before a client that leaves has gone.
    engine = ScriptedEngine(lambda n: 0.4 * (n > 0), cached_tokens=0)
    front = Front(make_plan(QUICK, {"a": ROOMY, "b": ROOMY}), engine, redis=redis)
    await asyncio.gather(*map(call, range(40)))
    await front.path.ledger.finish()
    await front.recorder.journal.flush(log := Log(redis), flag_board(redis))
    await log.seal(LOG_KEY, Retention(10**9, max_records=1))

    span = Span.of(datetime.now(UTC).timestamp(), "2h")
    rows = span.rows(await Ledger(redis).usage(UsageQuery(span.hours)))
    names = (*fields, "requests", "refusals")
    assert {(r["tenant"], r["tier"]): [r[n] for n in names] for r in rows} == {
        key: [own[n] for n in names] for key, own in told.items()
    }
    assert all(sum(told.values(), Counter())[name] for name in ("left", "refusals"))
    for tenant in "ab":
        bits = sum(row["bits"] for row in rows if row["tenant"] == tenant)
        assert round(bits * 1e6) == (await Ledger(redis).causes(tenant)).total() > 0


async def test_a_repeated_settle_counts_once_and_an_expired_hold_is_not_billed(redis):
    await (books := Books(redis)).at(0)
    for request in ("settled", "killed"):
        await books.admit(request)
    for _ in range(2):
        await books.settle("settled")
    await books.at(31)
    await books.ledger.expire()
    await books.settle("killed")
    (row,) = await books.rows()
    assert list(row.values()) == ["a", "m", "default", None, 1, 5, 2, 3, 7e-6, 0, 1, 0]


async def test_a_request_belongs_to_the_hour_of_its_arrival_and_spans_that_meet_add_up(redis):
    books = Books(redis)
    for number, arrival_s in enumerate([-BLOCK_HOURS * 3600, -1, 0, 3599, 3600]):
        await books.at(arrival_s)
        await books.admit(f"r{number}")
        await books.at(arrival_s + 5)
        await books.settle(f"r{number}")

    async def requests(**asked):
        return {row["period"]: row["requests"] for row in await books.rows(**asked)}

    assert await requests(period="month") == {"2030-11": 1, "2030-12": 1, "2031-01": 3}
    assert await requests(since="", period="hour") == {
        "2031-01-01T00:00Z": 2,
        "2031-01-01T01:00Z": 1,
    }
    assert await requests(since="", until="2031-01-01", period="day") == {"2030-12-31": 1}
    cut = "2031-01-01T06:00+05:30"
    assert (await requests(until=cut), await requests(since=cut)) == ({None: 2}, {None: 3})


async def test_when_a_tenant_sees_a_refusal_does_not_follow_when_it_was_flushed(redis):
    async def seen(flushed_s, **query):
        await redis.flushall()
        books, counts = Books(redis), []
        for second in range(12):
            await books.at(second)
            if second == flushed_s:
                for _ in range(2):
                    await books.log.note([], "batch", {(UsageKey("a", ""), int(NEW_YEAR // 5)): 3})
            counts.append([row["refusals"] for row in await books.rows(tenant="a", **query)])
        return counts

    assert await seen(1, generation="") == await seen(4, generation="") == [[]] * 10 + [[3]] * 2
    assert await seen(1) != await seen(4)  # the operator's view


async def test_the_route_gives_a_tenant_its_own_and_the_admin_everyones_in_pages(
    redis, monkeypatch
):
    def headers(key, tenant=None):
        return {"authorization": f"Bearer {key}"} | (
            {"sordino-tenant": quote(tenant)} if tenant else {}
        )

    async def get(key, tenant=None, query=""):
        return await http.get(f"/v1/usage{query}", headers=headers(key, tenant))

    monkeypatch.setattr("sordino.metering.ledger._USAGE_PAGE", 2)
    front = Front(make_plan({"pace": "none"}, **SECTIONS), redis=redis)
    async with front.listening() as at, httpx.AsyncClient(base_url=at.http_url) as http:
        body = {"prompt": "hello", "max_tokens": 2}
        for caller in [
            ("a",),
            ("backend", "a"),
            ("backend", "a"),
            ("backend", "007"),
            ("backend", "東 &京"),
        ]:
            (
                await http.post("/v1/completions", json=body, headers=headers(*caller))
            ).raise_for_status()
        for caller, requests in {("a",): 1, ("backend", "a"): 2}.items():
            (row,) = (await get(*caller)).json()["rows"]
            assert (row["tenant"], row["model"], row["requests"]) == ("a", "m", requests)
            assert (row["prompt_tokens"], row["completion_tokens"]) == (5 * requests, 2 * requests)

        names, query = [], "?period=day"
        while query:
            page = (await get("root", query=query)).json()
            names, query = names + [row["tenant"][:4] for row in page["rows"]], page["next"]
        assert names == ["007", "a", names[2], "東 &京"]
        assert names[2].startswith("a~")
        assert "next" in (await get("root", query="?format=csv")).links
        assert (await get("a", query="?format=csv")).text.splitlines()[1].startswith('"a","m"')

        for query, cause in {
            "?tenant=007": "takes only",
            "?since=100d": "at most 93 days",
            "?since=soon": "needs an age",
            "?period=week": "must be one of",
            "?since=0001-01-01&until=0001-01-02": "no older usage",
            "?since=9999-12-31": "not in the future",
        }.items():
            refusal = await get("a", query=query)
            assert (refusal.status_code, cause in refusal.text) == (400, True), query

        await (admin := TenantAdmin(front.registry, "test")).remove("007")
        await admin.add("007", "trial", Overrides())
        assert (await get("backend", "007")).json()["rows"] == []
        for name, rows in {"007": 0, "007~former-1": 1}.items():
            assert len((await get("root", query=f"?tenant={name}")).json()["rows"]) == rows


async def test_a_call_whose_second_choice_is_refused_is_one_refusal(redis):
    front = Front(
        make_plan({"pace": "none"}, {"a": {"budget": {"queries": 3, "per": "366d"}}}), redis=redis
    )
    await front.call(1, n=2)
    seen = await front.call(1, n=3)
    assert seen.error["reason"] == "queries_exhausted"
    await front.path.ledger.finish()
    await front.recorder.journal.flush(Log(redis), flag_board(redis))
    span = Span.of(datetime.now(UTC).timestamp(), "2h")
    (row,) = span.rows(await Ledger(redis).usage(UsageQuery(span.hours)))
    told = seen.error["usage"].prompt_tokens if seen.error["usage"] else 0
    assert (row["refusals"], row["prompt_tokens"]) == (1, 10 + told)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@x", "  =1", "\t=1", "'x", 'a,"b"\n', "007"])
def test_a_name_stays_text_in_the_csv(name):
    text = as_csv([{"tenant": name, "requests": 1}])
    cell, _ = list(csv.reader(io.StringIO(text)))[1]
    assert cell.lstrip()[0] not in "=+-@"
    assert cell.removeprefix("'") == name
    assert text.split("\r\n", 1)[1].startswith('"')


def test_a_span_that_ends_before_it_starts_is_refused():
    with pytest.raises(ApiError, match="before `until`"):
        Span.of(NEW_YEAR, "1h", "2h")


async def test_no_call_reads_much_and_a_tenant_that_asks_for_more_is_told(redis, monkeypatch):
    await (books := Books(redis)).at(0)
    slots = [int(NEW_YEAR - 3600 * hour) // 5 for hour in range(1, 73)]
    keys = [UsageKey(tenant, "", f"m{n}", "flex") for tenant in "ab" for n in range(100)]
    await books.log.note([], None, {(key, slot): 1 for key in keys for slot in slots})
    await redis.delete(*await redis.keys("*:refusals:*"))
    hours = Span.of(NEW_YEAR, "3d").hours
    assert (await books.ledger.usage(UsageQuery(hours, "a", ""))).is_cut
    assert not (await books.ledger.usage(UsageQuery(hours[-20:], "a", ""))).is_cut
    assert sum(row["refusals"] for row in await books.rows(tenant="a")) == 7200
    monkeypatch.setattr("sordino.metering.ledger._USAGE_PAGE_BYTES", 1000)
    page = await books.ledger.usage(UsageQuery(hours))
    assert ([name for name, _ in page.packed], page.next_after) == (["a", "a"], "a")


def test_a_refusal_that_was_kept_waiting_counts_from_the_end_of_its_wait():
    async def crowd():
        front = Front(make_plan({"front_ms": 30}))
        front.recorder.journal.count_refusal = lambda _, at_s: ages_s.append(now() - at_s)
        return await asyncio.gather(*(front.call(10**6) for _ in range(600)))

    ages_s = []
    assert "calls_exhausted" in {each.error["reason"] for each in run(crowd())}
    assert (len(ages_s), max(ages_s) < 0.01) == (600, True)
