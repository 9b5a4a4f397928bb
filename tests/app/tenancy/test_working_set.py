"""What an ingress keeps of the directory, and what that may depend on."""

import asyncio
import gc
from dataclasses import replace

import httpx
import pytest

from sordino.app.protocol.errors import ApiError
from sordino.app.tenancy import access as access_module
from sordino.app.tenancy.access import Access
from sordino.app.tenancy.caller_memory import KEPT_S, CallerMemory
from sordino.app.tenancy.keys import KeyAdmin
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.directory.directory import Directory
from sordino.metering.directory.entries import KeyEntry, TenantEntry, stored
from sordino.metering.directory.keys import ISSUED_PREFIX, hash_key, key_id
from sordino.metering.names import alias
from sordino.metering.store import Scripts, connect
from tests.app.front import EmptyDirectory, Front, make_plan
from tests.app.tenancy.stored import Counting, write_the_old_way
from tests.metering.ledger_model import LedgerModel
from tests.virtual_clock import now, run

SECTIONS = {
    "service_keys": {n: {"key_sha256": hash_key(n), "templates": [n]} for n in ("trial", "paid")},
    "templates": {"trial": {}, "paid": {}},
}
ONE, TWO = ISSUED_PREFIX + "1", ISSUED_PREFIX + "2"
STORED = {
    "tenant:x": TenantEntry("paid", generation="g"),
    f"tenant:{alias('x', 'trial')}": TenantEntry("trial", generation="h"),
    "tenant:y": TenantEntry("trial", generation="i"),
} | {f"key:{key_id(hash_key(k))}": KeyEntry(hash_key(k), "x", generation="g") for k in (ONE, TWO)}


class Stored(EmptyDirectory):
    """For the virtual clock. It notes when each read of entries began."""

    def __init__(self, takes_s=0.0):
        self.takes_s, self.reads = takes_s, []

    async def run(self, script, args):
        if script != "entries":
            return await super().run(script, args)
        self.reads.append(now())
        await asyncio.sleep(self.takes_s)
        return [[n, 1, stored(STORED[n]) if n in STORED else "", ""] for n in args["names"]]


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        await write_the_old_way(redis, STORED)
        yield redis


def access_to(scripts, **sections):
    return Access(Registry(make_plan(**SECTIONS | sections).tenancy, Directory(scripts)))


async def call(access, key, name=None):
    """Its caller and its tenant, or why it is refused."""
    headers = {"authorization": f"Bearer {key}"} | ({"sordino-tenant": name} if name else {})
    try:
        caller = await access.identify(headers)
        return caller, await access.tenant(caller, headers, lambda _: 0)
    except ApiError as error:
        return error.reason


def reads_of(observer, others):
    """When the observer's calls read Redis, among the others' calls."""

    async def main():
        await (access := access_to(scripts := Stored())).registry.refresh()
        seen = []
        for at_s in (1, 2, 500, 1000, 1000 + KEPT_S + 1):
            while now() < at_s:
                await asyncio.sleep(min(100, at_s - now()))
                for other in others:
                    await call(access, *other)
            before = len(scripts.reads)
            assert not isinstance(await call(access, *observer), str)
            seen.append(len(scripts.reads) - before)
        return seen

    return run(main())


CALLERS = [(ONE,), (TWO,), ("paid", "x"), ("trial", "x"), ("trial", "y"), ("a",)]
STRANGERS = [(f"{ISSUED_PREFIX}bad{n}",) for n in range(50)]


@pytest.mark.parametrize(
    ("observer", "cold"), [((ONE,), 2), (("trial", "x"), 1), (("paid", "x"), 1), (("a",), 0)]
)
def test_a_callers_round_trips_follow_its_own_past_alone(observer, cold):
    others = [each for each in CALLERS if each != observer] + STRANGERS
    assert reads_of(observer, []) == reads_of(observer, others) == [cold, 0, 0, 0, cold]


def test_the_comparison_sees_a_cache_that_callers_share(monkeypatch):
    async def read_unless_anybody_has(memory, registry, names):
        cells = {name: registry.directory.followed.cell(name) for name in names}
        memory._cells |= cells
        missing = [name for name, cell in cells.items() if cell.revision < 0]
        return bool(missing and await registry.directory.follow(missing))

    monkeypatch.setattr(CallerMemory, "read", read_unless_anybody_has)
    assert reads_of((ONE,), []) != reads_of((ONE,), [("paid", "x")])


def test_bad_keys_leave_nothing_behind_and_good_ones_nothing_for_long():
    async def held():
        await asyncio.sleep(0)
        gc.collect()
        return len(access.registry.directory.followed) + len(access._memories)

    async def main():
        await access.registry.refresh()
        at_first = await held()
        assert {await call(access, *each) for each in STRANGERS} == {"invalid_api_key"}
        assert await held() == at_first
        for n in range(50):
            await access.identify({"authorization": "Bearer trial", "sordino-tenant": str(n)})
        await asyncio.sleep(3)
        assert await held() == at_first
        await call(access, ONE)
        assert await held() > at_first
        await asyncio.sleep(KEPT_S + 1)
        assert await held() == at_first

    access = access_to(Stored())
    run(main())


def admits_and_headers(takes_s):
    """A key's first three calls, among those of the tenant's other key, which is known."""
    admitted = []

    class Noting(LedgerModel):
        async def admit(self, claim):
            admitted.append(claim.hold.tokens - len("hello"))
            return await super().admit(claim)

    async def at(after_s, key, number):
        await asyncio.sleep(after_s)
        return (await front.call(number, key)).began_at

    async def main():
        await front.call(1, TWO)
        await asyncio.sleep(100 - now())
        await front.registry.refresh()
        scripts.takes_s = takes_s
        calls = [(0, ONE), (0.001, ONE), (0.003, TWO), (0.009, ONE), (0.012, TWO), (0.02, TWO)]
        return await asyncio.gather(*(at(*each, n) for n, each in enumerate(calls, 1)))

    plan = make_plan({"front_ms": 30}, **SECTIONS)
    front = Front(plan, ledger_class=Noting, scripts=(scripts := Stored()))
    began = run(main())
    return admitted[1:], began


def test_how_long_a_miss_takes_shows_neither_in_the_order_of_admits_nor_in_any_time():
    order, began = admits_and_headers(0.0001)
    assert (order, began[0]) == ([3, 5, 1, 2, 4, 6], 100.03)
    assert admits_and_headers(0.003) == admits_and_headers(0.007) == (order, began)


def test_the_comparison_sees_a_miss_that_is_not_waited_out(monkeypatch):
    monkeypatch.setattr(CallerMemory, "wait_out_miss", lambda *_: asyncio.sleep(0))
    assert admits_and_headers(0.0001) != admits_and_headers(0.007)


def test_calls_behind_a_read_that_fails_do_not_each_wait_for_their_own():
    async def hang(*_):
        await asyncio.sleep(1)
        raise LedgerUnavailableError("no answer")

    async def main():
        await (access := access_to(scripts := Stored())).registry.refresh()
        scripts.run = hang
        return set(await asyncio.gather(*(call(access, ONE) for _ in range(9)))), now()

    assert run(main()) == ({"ledger_unavailable"}, 1)


async def test_a_new_configs_tenants_and_keys_keep_their_suspension_and_revocation(redis):
    access, revoked = access_to(Scripts(redis)), KeyEntry(hash_key("c"), "c", revoked=True)
    suspended = TenantEntry(state="suspended")
    await write_the_old_way(redis, {"tenant:b": suspended, f"key:{key_id(hash_key('c'))}": revoked})
    assert await call(access, "b") == "invalid_api_key"
    access.registry.spec = make_plan(tenants={"b": {}, "c": {}}).tenancy
    assert access.key_of("Bearer c") is None
    assert [await call(access, key) for key in "bc"] == ["tenant_suspended", "invalid_api_key"]


async def test_a_call_that_outlasts_its_callers_memory_still_hears_of_a_suspension(
    redis, monkeypatch
):
    monkeypatch.setattr(access_module, "KEPT_S", 0)
    monkeypatch.setattr(access_module, "BRIEFLY_S", 0)
    access, heard = access_to(Scripts(redis)), []
    access.registry.directory.followed.on_tenant_change = lambda name, *_: heard.append(name)
    _running, tenant = await call(access, ONE)
    await call(access, "trial", "y")
    gc.collect()
    assert access.is_current(tenant)
    for name in "xy":
        await TenantAdmin(access_to(Scripts(redis)).registry, "test").switch(name, "suspended")
    await access.registry.refresh()
    assert (heard, access.is_current(tenant)) == (["x"], False)


async def test_an_ingress_hears_of_every_template_that_a_tenant_unknown_to_it_has_left(redis):
    await (directory := Directory(Scripts(redis))).refresh()
    left, admin = [], TenantAdmin(access_to(Scripts(redis)).registry, "test")
    directory.on_departure = lambda *each: left.append(each)
    await admin.set("x", None, Overrides(queries=5))
    await admin.set("x", "trial", Overrides())
    await admin.remove("x")
    await admin.add("x", "paid", Overrides())
    await write_the_old_way(redis, {"tenant:y": replace(STORED["tenant:y"], state="removed")})
    for _ in range(2):
        await directory.refresh()
    assert left == [("x", "paid"), ("x", "trial"), ("y", "trial")]


async def test_a_read_that_the_feed_has_overtaken_does_not_undo_a_revocation(redis):
    class Slow(Counting):
        async def run(self, script, args):
            reply = await super().run(script, args)
            if args.get("names") == [f"key:{key_id(hash_key(ONE))}"]:
                await KeyAdmin(access_to(Scripts(redis)).registry, "").revoke(key_id(hash_key(ONE)))
                await access.registry.directory.refresh()
            return reply

    access = access_to(Slow(redis))
    assert await call(access, ONE) == "invalid_api_key"


async def test_a_key_that_was_not_known_when_it_connected_gets_no_room_past_the_limit(redis):
    async def body():
        yield b"{"
        await asyncio.Event().wait()

    async def post(key, **content):
        async with httpx.AsyncClient(base_url=at.http_url) as http:
            headers = {"authorization": f"Bearer {key}"}
            return await http.post("/v1/completions", headers=headers, **content)

    front = Front(make_plan({"pace": "none"}, **SECTIONS), redis=redis)
    async with front.listening(max_connections=1) as at:
        holding = asyncio.create_task(post(ONE, content=body()))
        while not front.path.traffic()["served"] or not front.path.access.key_of(f"Bearer {ONE}"):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        reply = await post(TWO, json={"prompt": "hi", "max_tokens": 1})
        holding.cancel()
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "too_many_connections")


async def test_what_a_failover_lost_is_forgotten_unless_it_is_a_ban(redis):
    access = Access(registry := Registry(make_plan(**SECTIONS).tenancy, Directory(Scripts(redis))))
    ended = []
    registry.directory.followed.on_tenant_change = lambda name, *_: ended.append(name)
    await call(access, TWO)
    before = {key: await redis.dump(key) for key in await redis.keys()}
    await (admin := TenantAdmin(registry, "t")).add("z", "paid", Overrides())
    lost = (await KeyAdmin(registry, "t").create("z", "", None))["key"]
    await call(access, lost)
    await KeyAdmin(registry, "t").revoke(key_id(hash_key(TWO)))

    await redis.flushall()
    for key, value in before.items():
        await redis.restore(key, 0, value)
    await admin.add("later", "paid", Overrides())
    assert ended == ["z"]
    assert [await call(access, key) for key in (lost, TWO)] == ["invalid_api_key"] * 2
    assert (await call(access, ONE))[1].name == "x"


async def test_a_cold_keys_burst_of_connections_is_not_taken_for_strangers(redis):
    front, body = (
        Front(make_plan({"pace": "none"}, **SECTIONS), redis=redis),
        b'{"prompt":"hi","max_tokens":1}',
    )
    head = f"POST /v1/completions HTTP/1.1\r\nhost: h\r\nauthorization: Bearer {ONE}\r\n"
    async with front.listening(max_connections=32) as at:
        port = httpx.URL(at.http_url).port
        connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(14)]
        for _, writer in connections:
            writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        assert {await reader.readline() for reader, _ in connections} == {b"HTTP/1.1 200 OK\r\n"}
        for _, writer in connections:
            writer.close()


def test_a_first_call_is_in_time_for_the_quickest_of_its_tenants_pools():
    pools = {
        name: {"front_ms": ms, "model": name, "dither_ms": 0}
        for name, ms in {"quick": 30, "slow": 200}.items()
    }
    templates = {"trial": {"pool": "quick"}, "paid": {"pools": [*pools]}}
    plan = make_plan(
        tenants={"a": {"pool": "quick"}}, pools=pools, **SECTIONS | {"templates": templates}
    )
    front = Front(plan, scripts=Stored(0.0001))
    assert run(front.call(1, ONE, model="quick")).began_at == pytest.approx(0.03)
