"""Tenants and keys made at run time: real listeners and Redis, and a scripted engine."""

import asyncio
import contextlib
import json
import time
from types import SimpleNamespace
from urllib.parse import quote

import grpc
import httpx
import pytest

from sordino.app.protocol.errors import ApiError, SetupError
from sordino.app.tenancy.exposure import check_ceilings
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.client import AsyncClient, SordinoError
from sordino.client.errors import translated_errors
from sordino.metering.directory.keys import hash_key, key_id
from sordino.metering.ledger import Ledger
from sordino.metering.log.export import export
from sordino.metering.log.keyring import Keyring
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.names import alias
from sordino.metering.store import Scripts, connect
from sordino.v1 import admin_pb2 as pb
from sordino.v1.admin_pb2_grpc import AdminServiceStub
from tests.app.front import LOG_KEY, Front, ScriptedEngine, make_plan
from tests.virtual_clock import use_idle_clock

Code = grpc.StatusCode
SLOWLY = {"per": "366d"}
QUICK = {"pace": {"first_ms": 40, "prompt_token_ms": 0, "token_ms": 10}, "give_up_s": 5}
SECTIONS = {
    "admin": {"key_sha256": hash_key("root")},
    "service_keys": {"backend": {"key_sha256": hash_key("backend"), "templates": ["trial"]}},
    "templates": {"trial": {"budget": SLOWLY}, "paid": {"budget": SLOWLY}},
}


def plan_with(pool=None, **sections):
    return make_plan(pool or {"pace": "none"}, **SECTIONS | sections)


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        yield redis


@contextlib.asynccontextmanager
async def serving(redis, plan=None, engine=None):
    async def admin(method, key="root", **fields):
        request = pb.DESCRIPTOR.services_by_name["AdminService"].methods_by_name[method].input_type
        with translated_errors():
            call = getattr(AdminServiceStub(channel), method)
            metadata = [("authorization", f"Bearer {key}")]
            return await call(getattr(pb, request.name)(**fields), metadata=metadata)

    async def code(key, tenant=None):
        async with AsyncClient(at.grpc_address, key) as client:
            return await code_of(
                (client.for_tenant(tenant) if tenant else client).complete("hi", max_tokens=1)
            )

    front = Front(plan or plan_with(), engine, redis=redis)
    async with (
        front.listening() as at,
        grpc.aio.insecure_channel(at.grpc_address) as channel,
        AsyncClient(at.grpc_address, "backend") as backend,
    ):
        yield SimpleNamespace(front=front, at=at, admin=admin, code=code, backend=backend)


async def code_of(call):
    try:
        await call
    except SordinoError as error:
        return error.code
    return Code.OK


async def test_awkward_names_never_collide_on_either_transport(redis):
    names = [
        "x",
        "x:history",
        "x:causes:0",
        "{x}",
        "x ",
        " x",
        "x y",
        "x%20y",
        "x+y",
        "X",
        "\u00e9",
        "e\u0301",
    ]
    names += [
        "東京",
        "🍕",
        "tenant:x",
        "trial",
        "group:trial",
        '"x"',
        "x\\",
        "x/y",
        "0",
        "00",
        "1e3",
    ]
    async with serving(redis) as s, httpx.AsyncClient(base_url=s.at.http_url) as http:
        for count, name in enumerate(names, 1):
            await s.backend.for_tenant(name).complete("hi", max_tokens=count)
        for count, name in enumerate(names, 1):
            headers = {"authorization": "Bearer backend", "sordino-tenant": quote(name)}
            budget = (await http.get("/v1/budget", headers=headers)).json()
            assert (budget["queries"]["remaining"], name) == (9999, name)
            assert 5_000_000 - budget["tokens"]["remaining"] == 2 + count
        raw = {"authorization": "Bearer backend", "sordino-tenant": "東京".encode()}
        assert (await http.get("/v1/isolation", headers=raw)).json()["tenant"] == "東京"
        for bad in (
            [("sordino-tenant", "%ff")],
            [("sordino-tenant", "a%0Ab")],
            [],
            [("sordino-tenant", "x")] * 2,
        ):
            reply = await http.get(
                "/v1/budget", headers=[("authorization", "Bearer backend"), *bad]
            )
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, "sordino-tenant")
        assert len({request.scope for request in s.front.engine.requests}) == len(names)
        assert len((await s.admin("ListTenants")).tenants) == len(names) + 1
        page = await s.admin("ListTenants", after="0", page_size=2)
        assert [tenant.name for tenant in page.tenants] == ["00", "1e3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "served"), [({"queries": 30}, 30), ({"bits": 20}, 20), ({}, 200)]
)
async def test_a_hundred_fresh_accounts_get_no_more_than_their_group_has(redis, group, served):
    use_idle_clock()  # or on a busy machine some would wait too long for a permit
    templates = {"trial": {"budget_group": "g"}}
    plan = plan_with(templates=templates, budget_groups={"g": group | SLOWLY})
    async with serving(redis, plan) as s:
        calls = [s.backend.for_tenant(str(n // 2)).complete("hi", max_tokens=1) for n in range(200)]
        codes = await asyncio.gather(*map(code_of, calls))
    assert (codes.count(Code.OK), codes.count(Code.RESOURCE_EXHAUSTED)) == (served, 200 - served)


async def test_one_member_cannot_spend_more_than_its_share(redis):
    groups = {"g": {"queries": 10, "member_share": 0.3} | SLOWLY}
    templates = {"trial": {"budget_group": "g", "budget": SLOWLY}}
    async with serving(redis, plan_with(templates=templates, budget_groups=groups)) as s:
        assert [await s.code("backend", "greedy") for _ in range(10)].count(Code.OK) == 3
        assert await s.code("backend", "other") == Code.OK
        raised = await s.admin("SetTenant", name="greedy", settings={"queries": 99})
        assert raised.settings.queries == 3


async def test_each_key_opens_only_what_is_its_own(redis):
    methods = pb.DESCRIPTOR.services_by_name["AdminService"].methods_by_name
    async with serving(redis) as s:
        await s.admin("AddTenant", name="customer", template="paid")
        key = (await s.admin("CreateKey", tenant="customer")).key
        for method in methods:
            for other in ("a", key, "backend"):
                assert await code_of(s.admin(method, other)) == Code.PERMISSION_DENIED
            assert await code_of(s.admin(method, "wrong")) == Code.UNAUTHENTICATED
        assert [await s.code(key), await s.code("backend", "new")] == [Code.OK] * 2
        for caller, tenant in [
            (key, "a"),
            (key, "customer"),
            ("root", None),
            ("root", "a"),
        ]:
            assert await s.code(caller, tenant) == Code.PERMISSION_DENIED
        for name in ("a", "customer"):  # the key gets a tenant of its own under that name
            assert await s.code("backend", name) == Code.OK
            assert s.front.engine.requests[-1].tenant == alias(name, "trial")
        assert key not in str(await s.admin("ListKeys")) + str(
            await redis.hgetall("sordino:1:directory")
        )


async def test_keys_expire_rotate_with_grace_and_stay_revoked(redis, monkeypatch):
    async with serving(redis) as s:
        short = await s.admin("CreateKey", tenant="a", expires_in_s=100)
        successor = await s.admin("RotateKey", id=key_id(hash_key("a")), grace_s=200)
        service = await s.admin("CreateKey", service="backend")
        await s.admin("RevokeKey", id=key_id(hash_key("backend")))
    started_s = time.time()
    async with serving(redis) as s:  # as after a restart, with the config still naming both
        working = []
        for later_s in (0, 150, 250):
            monkeypatch.setattr(time, "time", lambda later_s=later_s: started_s + later_s)
            working.append([await s.code(k) == Code.OK for k in (short.key, "a", successor.key)])
        assert working == [[True, True, True], [False, True, True], [False, False, True]]
        assert await s.code("backend", "t") == Code.UNAUTHENTICATED
        assert await s.code(service.key, "t") == Code.OK
        assert await code_of(s.admin("RotateKey", id=short.id)) == Code.INVALID_ARGUMENT
        states = sorted(key.state for key in (await s.admin("ListKeys", tenant="a")).keys)
        assert states == ["active", "expired", "expired"]


async def test_another_ingress_knows_a_new_key_at_once_and_a_change_within_two_seconds(redis):
    async with serving(redis) as s, serving(redis) as other:
        assert await other.code("a") == Code.OK
        key = await s.admin("CreateKey", tenant="a")
        assert await other.code(key.key) == Code.OK
        await s.admin("RevokeKey", id=key.id)
        await s.admin("SuspendTenant", name="a")
        other.front.registry.directory.read_at_s -= 2  # with no polling at all
        assert await other.code(key.key) == Code.UNAUTHENTICATED
        assert await other.code("a") == Code.PERMISSION_DENIED
        await other.admin("ResumeTenant", name="a")
        assert await other.code("a") == Code.OK


async def test_a_name_that_is_taken_again_keeps_its_spending_and_nothing_else(redis):
    async with serving(redis) as s:
        await s.admin("AddTenant", name="t", template="trial", settings={"queries": 2})
        key = (await s.admin("CreateKey", tenant="t")).key
        assert await s.code(key) == Code.OK
        await redis.zadd("sordino:1:tenant:t:history", {"digest": 1})
        assert (
            await code_of(s.admin("AddTenant", name="t", template="trial")) == Code.ALREADY_EXISTS
        )
        await s.admin("RemoveTenant", name="t")
        assert not await redis.exists("sordino:1:tenant:t:history")
        assert await code_of(s.admin("GetTenant", name="t")) == Code.NOT_FOUND
        again = await s.admin("AddTenant", name="t", template="trial", settings={"queries": 2})
        assert (again.remaining.queries, await s.code(key)) == (1, Code.UNAUTHENTICATED)
        assert await s.code("backend", "t") == Code.OK
        assert len({request.scope for request in s.front.engine.requests}) == 2


async def test_the_config_wins_on_the_settings_of_a_tenant_that_it_names(redis):
    async with serving(redis) as s:
        for method in ("SetTenant", "RemoveTenant"):
            with pytest.raises(SordinoError, match="the config defines 'a'"):
                await s.admin(method, name="a")
        await s.admin("AddTenant", name="t", template="trial", settings={"queries": 2})
        await s.admin("AddTenant", name="left", template="paid")
    plan = plan_with(tenants={"t": {"budget": {"queries": 7}}}, templates={"trial": {}})
    async with serving(redis, plan) as s:
        assert (await s.admin("GetTenant", name="t")).settings.queries == 7
        assert await s.code("backend", "t") == Code.OK
        assert s.front.engine.requests[-1].tenant == alias("t", "trial")
        assert (await s.admin("GetTenant", name="left")).state == "orphaned"
        assert (await s.admin("SetTenant", name="left", template="trial")).state == "active"


async def test_no_race_or_churn_takes_a_pool_over_its_ceiling(redis, monkeypatch):
    def plan(ceiling):
        return plan_with(
            {"pace": "none", "max_exposure_bits": ceiling},
            tenants={"a": {"budget": {"bits": 50, "per": "30m"}}, "b": {"budget_group": "g"}},
            templates={"trial": {"budget_group": "g"}, "paid": {"budget": {"bits": 100}}},
            budget_groups={"g": {"bits": 500}},
        )

    async def adds(admin, name, template="paid"):
        with contextlib.suppress(ApiError):
            return await admin.add(name, template, Overrides()) is None
        return False

    admins = [TenantAdmin(Front(plan(1000), redis=redis).registry, "test") for _ in range(12)]
    added = await asyncio.gather(*(adds(admin, str(n)) for n, admin in enumerate(admins)))
    assert sum(added) == 4
    assert all([await adds(admins[0], f"trial {n}", "trial") for n in range(5)])
    admin, (one, two, *_) = admins[0], [str(n) for n in range(12) if added[n]]
    with pytest.raises(ApiError, match="over its max_exposure_bits of 1000"):
        await admin.set(one, None, Overrides(bits=101.0))
    await admin.remove(one)
    await admin.set(two, None, Overrides(bits=0.0))
    assert not await adds(admin, "too soon")
    with pytest.raises(SetupError, match="with those made at run time, add up to 1000"):
        check_ceilings(plan(999).tenancy, await admin.registry.directory.totals(without=()))
    later_s = time.time() + 3661
    monkeypatch.setattr(time, "time", lambda: later_s)
    assert [await adds(admin, name) for name in "xyz"] == [True, True, False]
    async with serving(redis, plan(1000)) as s, AsyncClient(s.at.grpc_address, "a") as client:
        assert (await client.isolation()).max_exposure_bits == 1000


async def test_a_grant_restores_service_and_counts_in_the_stated_bound(redis):
    use_idle_clock()
    groups = {"g": {"bits": 45} | SLOWLY}
    templates = {"trial": {"budget": {"bits": 45} | SLOWLY, "budget_group": "g"}}
    plan = plan_with(QUICK | {"max_exposure_bits": 2000}, templates=templates, budget_groups=groups)
    async with serving(redis, plan, ScriptedEngine(lambda n: 0.2)) as s:
        assert [await s.code("backend", "t") for _ in range(2)] == [
            Code.OK,
            Code.RESOURCE_EXHAUSTED,
        ]
        before = await s.admin("GetTenant", name="t")
        assert before.bits_by_cause["overload"] == pytest.approx(
            45 - before.remaining.bits, abs=0.01
        )
        assert await code_of(s.admin("GrantBits", name="t", bits=100)) == Code.INVALID_ARGUMENT
        after = await s.admin("GrantBits", name="t", bits=100, reason="our outage")
        for bucket in ("remaining", "group_remaining"):
            gained = getattr(after, bucket).bits - getattr(before, bucket).bits
            assert gained == pytest.approx(100, abs=0.01)
        codes = [await s.code("backend", "t") for _ in range(8)]
        assert (codes[0], codes[-1]) == (Code.OK, Code.RESOURCE_EXHAUSTED)
        assert sum((await s.admin("GetTenant", name="t")).bits_by_cause.values()) <= 145
        report = await s.backend.for_tenant("t").isolation()
        assert (report.granted_bits, report.all_granted_bits) == (100, 100)
        assert "plus 100 granted" in report.bit_budget.detail
        assert "grants: 100 so far" in report.ceiling.detail


async def test_a_request_whose_body_is_held_back_does_not_outlive_its_key(redis):
    async def body():
        yield b'{"prompt": "hi", "max_tokens": 1'
        await asyncio.sleep(0.2)
        await s.admin("RevokeKey", id=key_id(hash_key("a")))
        yield b"}"

    async with serving(redis) as s, httpx.AsyncClient(base_url=s.at.http_url) as http:
        reply = await http.post(
            "/v1/completions", content=body(), headers={"authorization": "Bearer a"}
        )
    assert (reply.status_code, s.front.engine.requests) == (401, [])


async def test_a_service_key_cannot_revive_a_removed_tenant_that_was_barred_or_anothers(redis):
    async with serving(redis) as s:
        for name, template in {"own": "trial", "barred": "trial", "anothers": "paid"}.items():
            await s.admin("AddTenant", name=name, template=template)
        await s.admin("SuspendTenant", name="barred")
        codes = []
        for name in ("own", "barred", "anothers"):
            await s.admin("RemoveTenant", name=name)
            codes.append(await s.code("backend", name))
    assert codes == [Code.OK, Code.PERMISSION_DENIED, Code.OK]
    assert await s.front.registry.entry("anothers") is None


async def test_a_lowered_budget_reaches_a_running_stream(redis):
    class Late(ScriptedEngine):
        async def generate(self, request):
            async for output in super().generate(request):
                yield output
                await lowered.wait()
                await asyncio.sleep(0.5)

    use_idle_clock()
    lowered = asyncio.Event()
    async with serving(redis, plan_with(QUICK | {"give_up_s": 60}), Late()) as s:
        stream = s.backend.for_tenant("t").generate("hi", max_tokens=4)
        await anext(stream)
        await s.admin("SetTenant", name="t", settings={"bits": 1})
        lowered.set()
        with pytest.raises(SordinoError, match="budget of bits"):
            _ = [response async for response in stream]


async def test_a_service_key_cannot_tell_another_backends_customer_from_an_unused_name(
    redis, monkeypatch
):
    async def all_that_it_sees(name):
        client = s.backend.for_tenant(name)
        usage = (await client.complete("hi", max_tokens=3)).usage
        report = await client.isolation()
        assert report.tenant == name
        report.ClearField("tenant")
        return usage, report, await client.budget()

    # Time stands still, or the budgets would differ by what had refilled before each report.
    # The directory's is earlier, so that a sign-up comes before its requests in the log.
    stopped, earlier = (f"local now = {int(time.time() - ago_s) * 10**6}" for ago_s in (0, 60))
    monkeypatch.setattr("tests.app.front.Ledger", lambda redis: Ledger(redis, stopped))
    monkeypatch.setattr("tests.app.front.Scripts", lambda redis: Scripts(redis, earlier))
    async with serving(redis) as s:
        for name in ("theirs", "suspended", "removed"):
            await s.admin("AddTenant", name=name, template="paid", settings={"queries": 7})
        await s.admin("SuspendTenant", name="suspended")
        await s.admin("RemoveTenant", name="removed")
        unused = await all_that_it_sees("unused")
        for name in ("theirs", "suspended", "removed", "a"):
            assert await all_that_it_sees(name) == unused
        assert (await all_that_it_sees("theirs"))[2].queries.remaining == 9998
        assert (await s.admin("GetTenant", name="theirs")).remaining.queries == 7
        assert (await s.admin("GetTenant", name="a")).remaining.queries == 10_000
        for name in ("theirs", "unused"):
            assert await s.code("backend", alias(name, "trial")) == Code.INVALID_ARGUMENT
    await (log := Log(redis)).seal(LOG_KEY, Retention(10**9, 10**9))
    lines = [e async for e in export(log, Keyring(b"", (LOG_KEY,)), alias("theirs", "trial"))]
    assert [json.loads(line)["tenant"] for line in lines] == ["theirs"] * 4
    assert "~" not in "".join(lines)


async def test_two_backends_that_race_for_a_name_are_both_served_and_kept_apart(redis):
    keys = {n: {"key_sha256": hash_key(n), "templates": [n]} for n in ("trial", "paid")}
    plan = plan_with(service_keys=keys)
    fronts = [Front(plan, redis=redis) for _ in keys]
    calls = (
        f.call(1, key, headers={"sordino-tenant": "x"}) for f, key in zip(fronts, keys, strict=True)
    )
    assert [seen.error for seen in await asyncio.gather(*calls)] == [None, None]
    assert len({front.engine.requests[0].tenant for front in fronts}) == 2


@pytest.mark.parametrize(("nodes", "meets"), [(None, True), ("one", True), ("two", False)])
async def test_a_ceiling_counts_every_pool_that_may_share_its_machines(redis, nodes, meets):
    def plan(bits):
        pools = {
            "shared": QUICK | {"nodes": "one", "max_exposure_bits": 1000},
            "b": {"nodes": nodes},
        }
        tenants = {"a": {"budget": {"bits": 100}}, "b": {"pool": "b", "budget": {"bits": bits}}}
        return plan_with(pools=pools, tenants=tenants, templates={"trial": {"pool": "b"}})

    def is_refused(caught):
        return pytest.raises(caught, match="machines") if meets else contextlib.nullcontext()

    check_ceilings(plan(900).tenancy)
    with is_refused(SetupError):
        check_ceilings(plan(901).tenancy)
    with is_refused(ApiError):
        admin = TenantAdmin(Front(plan(1), redis=redis).registry, "test")
        await admin.add("newcomer", "trial", Overrides())
    said = (await Front(plan(1)).report("isolation"))["ceiling"]["detail"]
    assert ("other pools that may run on its machines" in said) == meets


async def test_a_later_sign_up_under_its_name_does_not_undo_a_suspension(redis):
    keys = {"main": ["trial", "paid"], "signup": ["trial"]}
    keys = {name: {"key_sha256": hash_key(name), "templates": each} for name, each in keys.items()}
    async with serving(redis, plan_with(service_keys=keys)) as s:
        await s.admin("AddTenant", name="acme", template="paid")
        await s.admin("SuspendTenant", name="acme")
        assert await s.code("signup", "acme") == Code.OK
        assert await s.code("main", "acme") == Code.PERMISSION_DENIED


async def test_a_name_that_the_config_has_dropped_passes_nothing_on_to_a_sign_up(redis):
    async with serving(redis) as s:
        assert await s.code("a") == Code.OK
    async with serving(redis, plan_with(tenants={"b": {}})) as s:
        for name in ("a", "unused"):
            assert await s.code("backend", name) == Code.OK
        assert [each.tenant for each in s.front.engine.requests] == [alias("a", "trial"), "unused"]


def test_a_ceiling_counts_the_levels_of_each_pool_once():
    def tenancy(ceiling):
        pools = {"shared": {"adapt_bits": 512, "max_exposure_bits": ceiling}}
        pools |= {"b": {"adapt_bits": 2048}, "shadow": {"adapt_bits": 2048, "shadow": True}}
        tenants = {name: {"budget": {"bits": 100}} for name in "abc"}
        return make_plan(tenants=tenants, pools=pools).tenancy

    check_ceilings(tenancy(300 + 516 + 2052))
    with pytest.raises(SetupError, match="with adapt_bits, add up to 2868 bits"):
        check_ceilings(tenancy(2867))
