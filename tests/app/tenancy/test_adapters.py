"""Whose adapters are whose, how they are added, and when their tokens are due."""

from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from pydantic import ValidationError

from sordino.app.inputs.model_files import find_model
from sordino.app.launch.preflight import with_adapters
from sordino.app.protocol.errors import SetupError
from sordino.client import AsyncClient, SordinoError
from sordino.metering.store import connect
from tests.app.front import PACE, Front, ScriptedEngine, make_plan
from tests.app.tenancy.test_tenancy import SECTIONS, Code, serving
from tests.replicas.adapters import save_adapter
from tests.replicas.models import save_tiny
from tests.virtual_clock import run

TAKING = {"pace": "none", "adapters": {"max_rank": 8}}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return save_adapter(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        yield redis


@pytest.fixture
def plan(tiny):
    def make(pool, tenants=None, **sections):
        plan = make_plan(pool, tenants, **SECTIONS | sections)
        models = dict.fromkeys(plan.pools, find_model(tiny, Path()))
        return replace(plan, tenancy=with_adapters(plan.tenancy, models))

    return make


def owning(folder, *names, **settings):
    return {"adapters": {name: {"path": folder} for name in names}} | settings


def test_anothers_adapter_is_like_one_that_does_not_exist_and_equal_files_share_nothing(
    plan, folder
):
    async def play():
        tenants = {n: owning(folder, f"{n}-own", cache_group="all") for n in "ab"}
        front = Front(plan(None, tenants))
        for tenant, model in [("a", "a-own"), ("b", "b-own"), ("a", "m"), ("b", None)]:
            assert not (await front.call(1, tenant, model=model)).error
        others, unknown = [(await front.call(1, "b", model=m)).error for m in ("a-own", "x")]
        assert (others, others["reason"]) == (unknown, "model_not_found")
        assert (await front.report("isolation", "b"))["models"] == ["m", "b-own"]
        return front.engine.requests

    a, b, *bare = run(play())
    assert (a.adapter.digest, bare[0].adapter, bare[0].scope) == (
        b.adapter.digest,
        None,
        bare[1].scope,
    )
    assert a.adapter.id != b.adapter.id
    assert len({a.scope, b.scope, bare[0].scope}) == 3


def test_due_times_allow_for_a_load_every_time_and_count_on_no_prefix_of_the_bare_models(
    plan, folder
):
    async def play():
        front = Front(made)
        calls = [
            await front.call(1, prompt="p" * 32 + "x" * 33, model=m)
            for m in ("m", "m", "own", "own")
        ]
        waits_s = [call.times[0] - call.began_at for call in calls]
        return waits_s, [call.usage.cached_tokens for call in calls], front.engine.requests

    pool = {"pace": PACE | {"prompt_token_ms": 100}, "public_prefixes": ["p" * 32]}
    made = plan(pool | {"adapters": {"load_ms_per_mb": 10_000}}, {"a": owning(folder, "own")})
    waits_s, cached, requests = run(play())
    load_s = 10 * 4e-6 * made.tenants["a"].adapters[0].parameters
    assert load_s > 0.5
    assert cached == [32, 64, 0, 64]
    assert waits_s == pytest.approx([5.3, 2.1, 8.5 + load_s, 2.1 + load_s])
    assert requests[3].deadlines.first_due_s == pytest.approx(waits_s[3])


@pytest.mark.parametrize("is_paced", [True, False])
def test_a_load_shows_only_without_a_pace_and_a_longer_one_is_a_slip(plan, folder, is_paced):
    def seen(load_s):
        async def play():
            return await Front(made, ScriptedEngine(lambda _: load_s)).call(3, model="own")

        return run(play())

    pool = {"adapters": {"load_ms_per_mb": 10_000}} | ({} if is_paced else {"pace": "none"})
    made = plan(pool, {"a": owning(folder, "own")})
    assert (seen(0) == seen(2.4)) == is_paced
    assert seen(9).usage.slips == is_paced


@pytest.mark.parametrize(
    ("pools", "tenant", "reason"),
    [
        (
            {"x": {}, "y": {"model": "n"}},
            {"pools": ["x", "y"]},
            r"own.pool: must be one of .* x, y",
        ),
        ({"x": {"aliases": ["own"]}}, {}, "one of the tenant's models has that name"),
        ({"x": {"task": "embed"}}, {}, "takes no adapters"),
        ({"x": {"upstream": {"urls": ["http://127.0.0.1:1"]}}}, {}, "takes no adapters"),
        (
            {"x": {}, "y": {}},
            {"pool": "x", "adapters": {"own": {"pool": "y", "path": "p"}}},
            "own.pool",
        ),
    ],
)
def test_a_config_that_cannot_serve_its_adapter_is_refused(pools, tenant, reason):
    with pytest.raises(ValidationError, match=reason):
        make_plan(None, {"a": owning("p", "own") | tenant}, pools=pools)


def test_a_configs_adapter_is_checked_before_anything_starts(plan, folder):
    with pytest.raises(SetupError, match=r"tenants\.a\.adapters\.own\.path: .* its rank is 8"):
        plan({"adapters": {"max_rank": 4}}, {"a": owning(folder, "own")})
    dedicated = plan(None, {"a": owning(folder, "own", pool="dedicated")}, pools={"shared": {}})
    assert list(dedicated.tenancy.adapter_pools) == ["dedicated:a"]


async def test_adapters_come_and_go_at_run_time_on_every_ingress(redis, plan, folder, tmp_path):
    async def names(**headers):
        async with httpx.AsyncClient(headers=headers) as http:
            return [
                each["id"]
                for each in (await http.get(f"{two.at.http_url}/v1/models")).json()["data"]
            ]

    async def changed(method, **fields):
        answer = await one.admin(method, **fields)
        await two.front.registry.directory.refresh()
        return answer

    made, acting = plan(TAKING, {"a": owning(folder, "old")}), {"authorization": "Bearer backend"}
    async with serving(redis, made) as one, serving(redis, made) as two:
        await one.admin("AddTenant", name="t", template="trial")
        for tenant in "at":
            added = await changed("AddAdapter", tenant=tenant, name="new", path=folder)
        assert (added.rank, added.pool, added.state) == (8, "shared", "active")
        assert await names(authorization="Bearer a") == ["m", "old", "new"]
        assert await names(**acting, **{"sordino-tenant": "t"}) == ["m", "new"]
        assert await names(**acting, **{"sordino-tenant": "u"}) == await names(**acting) == ["m"]
        await two.backend.for_tenant("t").complete("hi", model="new", max_tokens=1)
        assert two.front.engine.requests[0].adapter.digest == added.digest

        for fields, code, reason in [
            ({"name": "new"}, Code.ALREADY_EXISTS, "already"),
            ({"name": "m"}, Code.ALREADY_EXISTS, "already"),
            ({"name": "a\nb"}, Code.INVALID_ARGUMENT, "control characters"),
            ({"tenant": "nobody"}, Code.NOT_FOUND, "No tenant"),
            ({"pool": "other"}, Code.INVALID_ARGUMENT, "take adapters: shared"),
            ({"path": "relative"}, Code.INVALID_ARGUMENT, "whole path"),
            ({"path": "/a\0b"}, Code.INVALID_ARGUMENT, "whole path"),
            ({"path": "/" + "a" * 300}, Code.INVALID_ARGUMENT, "cannot read"),
            ({"path": str(tmp_path)}, Code.INVALID_ARGUMENT, "no adapter_config.json"),
            ({"key": "a"}, Code.PERMISSION_DENIED, "admin key"),
        ]:
            with pytest.raises(SordinoError, match=reason) as refusal:
                await one.admin(
                    "AddAdapter", **{"tenant": "a", "name": "x", "path": folder} | fields
                )
            assert refusal.value.code == code
        with pytest.raises(SordinoError, match="the config defines"):
            await one.admin("RemoveAdapter", tenant="a", name="old")

        await changed("RemoveAdapter", tenant="a", name="new")
        async with AsyncClient(two.at.grpc_address, "a") as a:
            with pytest.raises(SordinoError, match="has only m, old"):
                await a.complete("hi", model="new")
        await one.admin("RemoveTenant", name="t")
        await changed("AddTenant", name="t", template="trial")
        assert await names(**acting, **{"sordino-tenant": "t"}) == ["m"]


@pytest.mark.parametrize(
    "pool", [TAKING | {"model": "other"}, {"pace": "none"}, TAKING | {"adapters": {"max_rank": 4}}]
)
async def test_one_is_not_served_once_its_pool_has_changed_under_it(redis, plan, folder, pool):
    async with serving(redis, plan(TAKING)) as before, serving(redis, plan(pool)) as after:
        await before.admin("AddAdapter", tenant="a", name="own", path=folder)
        for each, state in ((before, "active"), (after, "orphaned")):
            assert (await each.admin("ListAdapters", name="a")).adapters[0].state == state
            assert bool((await each.front.call(1, model="own")).error) == (each is after)


async def test_those_of_a_tenant_that_the_config_dropped_can_be_seen_and_removed(
    redis, plan, folder
):
    async with (
        serving(redis, plan(TAKING)) as before,
        serving(redis, plan(TAKING, {"b": {}})) as after,
    ):
        await before.admin("AddAdapter", tenant="a", name="own", path=folder)
        assert (await after.admin("ListAdapters", name="a")).adapters[0].state == "orphaned"
        await after.admin("RemoveAdapter", tenant="a", name="own")
        assert not (await before.admin("ListAdapters", name="a")).adapters
