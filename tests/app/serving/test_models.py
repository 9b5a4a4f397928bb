"""One key and one budget over several pools."""

import asyncio
import json

import httpx
import pytest
from pydantic import ValidationError

from sordino.app.protocol.request import EmbedRequest
from sordino.app.tenancy.exposure import exposure_bits
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.evidence.report import figures
from sordino.metering.directory.keys import hash_key
from sordino.metering.store import connect
from tests.app.front import PACE, Front, ScriptedEngine, make_plan
from tests.virtual_clock import run

QUICK = {"pace": PACE | {"prompt_token_ms": 100}, "dither_ms": 0, "front_ms": 30}
POOLS = {
    "small": QUICK | {"aliases": ["chat"]},
    "large": QUICK | {"model": "org/big@abc", "front_ms": 200},
    "open": {"model": "loose", "pace": "none"},
    "vectors": QUICK | {"model": "embedder", "task": "embed"},
}
TENANTS = {"a": {"pools": list(POOLS)}, "b": {"pool": "small"}}


def front_of(pools=POOLS, tenants=TENANTS, redis=None, invariant=True, **sections):
    front = Front(make_plan(None, tenants, invariant, pools=pools, **sections), redis=redis)
    front.path.pools.replicas = {name: ScriptedEngine() for name in pools}
    return front


def served(front):
    return {
        name: n for name, each in front.path.pools.replicas.items() if (n := len(each.requests))
    }


def test_a_model_or_an_alias_picks_the_pool_and_all_draw_on_one_budget():
    async def play():
        front = front_of(tenants=TENANTS | {"a": TENANTS["a"] | {"budget": {"queries": 6}}})
        calls = [await front.call(1, model=name) for name in (None, "chat", "m", "org/big")]
        calls += [await front.call(1, model="loose", n=2), await front.call(1, model="org/big")]
        return served(front), [call.error and call.error["resource"] for call in calls]

    assert run(play()) == ({"small": 3, "large": 1, "open": 2}, [*[None] * 5, "queries"])


def test_anothers_model_is_refused_like_one_that_does_not_exist():
    async def seen(tenant, model):
        front = front_of()
        return await front.call(1, tenant, model=model)

    unknown = run(seen("b", "nothing"))
    assert unknown.error["reason"] == "model_not_found"
    assert run(seen("b", "org/big")) == unknown
    assert run(seen("a", "org/big")).error is None


def test_a_pool_serves_only_its_own_task():
    async def problem(tenant, **fields):
        return (await front_of().call(1, tenant, **fields)).error["message"]

    assert run(problem("a", model="embedder")) == "model: that one cannot generate text"
    request = EmbedRequest(input_texts=["a"])
    assert run(problem("b", request=request)) == "model: this key has none that can embed text"


def test_each_pool_keeps_its_own_clocks():
    async def times(model, before=None):
        front = front_of()
        earlier = [front.call(1, prompt="x" * 100, model=before)] if before else []
        *_, call = await asyncio.gather(*earlier, front.call(1, model=model))
        return round(call.began_at, 2), round(call.times[0], 2)

    assert [run(times(each))[0] for each in ("chat", "org/big", "loose")] == [0.03, 0.2, 0]
    assert run(times("chat", before="org/big")) == run(times("chat"))
    assert run(times("chat", before="chat"))[1] > run(times("chat"))[1] + 5


def test_the_report_is_of_the_pool_that_was_asked_about():
    async def report(tenant="a", invariant=True, **asked):
        return await front_of(invariant=invariant).report("isolation", tenant, **asked)

    first, loose = run(report()), run(report(model="loose"))
    assert (first["models"], first["bounded"], loose["bounded"]) == (["chat", "m"], True, False)
    (gap,) = set(first["outside_the_bound"]) - set(run(report("b"))["outside_the_bound"])
    assert "your other pools" in gap
    for invariant in (True, False):
        vectors = run(report(invariant=invariant, model="embedder"))
        assert vectors["bounded"] == (vectors["bit_budget"]["mode"] == "bound") == invariant


async def test_each_key_lists_its_own_models(redis_url):
    async def listed(key, **headers):
        reply = await client.get("/v1/models", headers={"authorization": f"Bearer {key}"} | headers)
        return [each["id"] for each in reply.json()["data"]]

    sections = {
        "templates": {"trial": {"pool": "small"}, "paid": {"pool": "large"}},
        "service_keys": {"s": {"key_sha256": hash_key("s"), "templates": ["trial", "paid"]}},
    }
    async with (
        connect(redis_url) as redis,
        (front := front_of(redis=redis, **sections)).listening() as addresses,
        httpx.AsyncClient(base_url=addresses.http_url) as client,
    ):
        assert await listed("a") == ["chat", "m", "org/big", "loose", "embedder"]
        assert await listed("b") == await listed("s", **{"sordino-tenant": "new"}) == ["chat", "m"]
        assert await front.registry.entry("new") is None
        assert await listed("s") == ["chat", "m", "org/big"]


async def test_a_ceiling_counts_a_tenant_once_wherever_it_may_watch(redis_url):
    async def sums():
        totals = await front.registry.directory.totals(without=())
        return [exposure_bits(front.plan.tenancy, p, totals) for p in pools]

    pools = {name: QUICK | {"model": name, "nodes": name[0]} for name in ("x1", "x2", "y", "z")}
    both = {"pools": ["y", "x1", "x2"], "budget": {"bits": 100}}
    async with connect(redis_url) as redis:
        front = front_of(pools, {"a": both}, redis, templates={"t": both})
        assert await sums() == [100, 100, 100, 0]
        await (admin := TenantAdmin(front.registry, "test")).add("new", "t", Overrides())
        assert await sums() == [200, 200, 200, 0]
        await admin.remove("new")  # it counts for another hour
        assert await sums() == [200, 200, 200, 0]


@pytest.mark.parametrize(("new", "fails"), [({}, False), ({"frame_tokens": 8}, True)])
def test_a_waiting_request_follows_its_alias_unless_its_padding_would_be_wrong(new, fails):
    def plan(holder):
        pools = {"old": QUICK, "new": QUICK | {"model": "n"} | new}
        pools[holder] = pools[holder] | {"aliases": ["chat"]}
        tenant = {"pools": ["old", "new"], "sensitive": True, "budget": {"concurrent": 1}}
        return pools, {"a": tenant}

    async def play():
        front = front_of(*plan("old"))
        flex = (front.call(8, model="chat", service_tier="flex") for _ in range(2))
        calls = asyncio.gather(*flex)
        await asyncio.sleep(1)
        front.registry.spec = front_of(*plan("new")).plan.tenancy
        return [call.error and call.error["reason"] for call in await calls], served(front)

    moved = [None, None], {"old": 1, "new": 1}
    assert run(play()) == (([None, "pool_changed"], {"old": 1}) if fails else moved)


def test_nobody_pays_to_wait_for_a_model_that_is_being_replaced():
    async def play():
        front = front_of()
        running = asyncio.gather(front.call(50), front.call(5, model="org/big"))
        await asyncio.sleep(3)
        front.path.pools.gone = {"small"}
        refused = await front.call(1)
        front.path.streams.end_in_deployments({"small"})
        return refused, *await running

    refused, ended, other = run(play())
    assert (refused.error["reason"], refused.error["usage"]) == ("pool_changed", None)
    assert (ended.error["reason"], ended.usage.slips, other.error) == ("pool_changed", 0, None)


@pytest.mark.parametrize(
    ("changes", "tenant", "problem"),
    [
        ({}, {"pool": "small", "pools": ["small"]}, "not both"),
        ({}, {"pools": ["small", "lost"]}, "tenants.a.pools: no pool is named 'lost'"),
        (
            {"large": {"aliases": ["chat"]}},
            TENANTS["a"],
            "small and large both have the alias chat",
        ),
        ({"large": {}}, TENANTS["a"], "no request could pick large"),
        ({"large": {"task": "embed", "speculation": "ngram"}}, {}, "speculation: does not go"),
    ],
)
def test_a_config_that_cannot_be_routed_is_refused(changes, tenant, problem):
    with pytest.raises(ValidationError, match=problem):
        front_of(POOLS | changes, {"a": tenant})


def test_only_a_pool_with_no_model_needs_the_configs():
    with pytest.raises(ValidationError, match="model: is required, since pool small names none"):
        front_of(model=None)
    plan = make_plan({"model": "own"}, {"a": {"pools": ["shared"]}}, model=None)
    assert plan.tenants == make_plan(model="own").tenants


def test_a_signed_page_has_periods_for_each_pool_and_not_for_each_switch():
    def record(second, pool):
        at = f"2026-01-01T00:00:0{second}+00:00"
        return {"at": at, "arrived": at, "charged": {"bits": 1}, "policy": {"pool": pool}}

    end = {"at": "2026-01-01T00:00:09+00:00", "since": None, "until": None}
    seal = {"isolations": {}, "budget": {"bits": 9, "per_s": 9, "granted_bits": 0}}
    lines = map(json.dumps, [*(record(n, pool) for n, pool in enumerate("ababa")), end])
    periods = figures(list(lines), seal).periods
    assert [(each.policy["pool"], each.requests) for each in periods] == [("a", 3), ("b", 2)]
