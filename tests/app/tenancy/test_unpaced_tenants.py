"""`pace: none` on a tenant or a template of a paced pool: the config, and what follows from it."""

import asyncio

import pytest
from pydantic import ValidationError

from sordino.app.config.placement import refuse_exposed_sensitive_tenants
from sordino.app.config.schema import Config
from sordino.app.config.unpaced import paced_share
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.credentials import hash_key
from sordino.app.tenancy.exposure import exposure_bits
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.metering.store import connect
from tests.app.front import PACE, Front, ScriptedEngine, make_config, make_plan
from tests.virtual_clock import run

UNPACED = {"pace": "none"}


def config_of(tenants, pool=None, **sections):
    return Config.model_validate(make_config(pool, tenants, **sections))


@pytest.mark.parametrize("word", ["none", "None", "off", "no", False])
def test_a_tenant_turns_its_pace_off_in_a_pools_words(word):
    assert config_of({"a": {"pace": word}}).tenants["a"].pace == "none"


@pytest.mark.parametrize("pace", ["auto", True, {"first_ms": 1}])
def test_a_tenant_cannot_have_a_pace_of_its_own(pace):
    with pytest.raises(ValidationError, match=r"tenants\.a\.pace\n.*can only be none"):
        config_of({"a": {"pace": pace}})


def test_only_the_paced_tenant_is_gated_and_bounded_and_only_the_other_pays_the_flat_charge():
    plan = make_plan({"query_bits": 2}, {"trial": {}, "paid": UNPACED})
    pool, (trial, paid) = plan.pools["shared"], plan.tenancy.tenants.values()
    assert pool.has_unpaced_tenants
    assert (trial.seat.is_gated, paid.seat.is_gated) == (True, False)
    assert (pool.is_bounded_for(trial), pool.is_bounded_for(paid)) == (True, False)
    assert pool.for_tenant(trial).query_microbits == 0
    assert pool.for_tenant(paid).query_microbits == 2_000_000


def test_a_service_key_that_reaches_both_kinds_leaves_its_paced_tenants_unbounded():
    plan = make_plan(
        templates={"trial": {}, "paid": UNPACED, "other": {}},
        service_keys={"app": {"key_sha256": hash_key("app"), "templates": ["trial", "paid"]}},
    )
    pool, templates = plan.pools["shared"], plan.tenancy.templates
    assert templates["trial"].tenant("x").seat.is_gated
    assert not pool.is_bounded_for(templates["trial"].tenant("x"))
    assert pool.is_bounded_for(templates["other"].tenant("x"))


@pytest.mark.parametrize("setting", ["budget_group", "cache_group"])
def test_no_group_has_both_kinds(setting):
    member, groups = {setting: "g"}, {"g": {}}
    config_of({"a": member | UNPACED, "b": member | UNPACED, "c": {}}, budget_groups=groups)
    with pytest.raises(ValidationError, match=rf"templates\.t\.{setting}: .* tenants\.a, which"):
        config_of({"a": member}, templates={"t": member | UNPACED}, budget_groups=groups)


def test_a_sensitive_tenant_beside_unpaced_ones_needs_a_reservation():
    bank = {"sensitive": True}
    with pytest.raises(ValidationError, match=r"tenants\.bank\.sensitive: templates\.paid has"):
        config_of({"bank": bank}, templates={"paid": UNPACED})
    with pytest.raises(ValidationError, match=r"templates\.banks\.sensitive: templates\.banks"):
        config_of({"a": {}}, templates={"banks": bank | UNPACED})
    config_of({"bank": bank | UNPACED, "trial": {}})  # only paced tenants watch it
    config_of({"bank": bank | {"reserved_share": 0.1}, "paid": UNPACED}, {"front_ms": 30})


@pytest.mark.parametrize("embedder", [{}, UNPACED])
def test_a_reservation_does_not_excuse_a_sensitive_tenant_in_an_embedding_pool(embedder):
    pools = {"shared": {"front_ms": 30}, "vectors": {"task": "embed", "model": "e"} | embedder}
    bank = {"sensitive": True, "reserved_share": 0.1, "pools": list(pools)}
    config_of({"bank": bank, "paid": UNPACED}, pools=pools)
    with pytest.raises(ValidationError, match=r"tenants\.bank\.sensitive: .*'vectors'"):
        config_of({"bank": bank, "paid": UNPACED | {"pool": "vectors"}}, pools=pools)


@pytest.mark.parametrize(("nodes", "is_met"), [("a", True), ("b", False)])
def test_a_report_tells_of_unpaced_tenants_in_another_pool_on_the_same_machines(nodes, is_met):
    paced = {"pace": PACE, "max_exposure_bits": 10**6}
    pools = {"shared": paced | {"nodes": "a"}, "other": paced | {"nodes": nodes}}
    front = Front(make_plan(None, {"a": {}, "paid": UNPACED | {"pool": "other"}}, pools=pools))
    assert ("Any account with no pace" in str(run(front.report("isolation")))) == is_met


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "on its way in"])
def test_an_unpaced_stream_ends_when_a_reload_gives_its_tenant_a_pace(is_running):
    async def play():
        plan = make_plan(tenants={"a": UNPACED, "b": UNPACED, "trial": {}})
        front = Front(plan, ScriptedEngine(lambda n: n / 10))
        front.encoder.takes_s = 0.2
        calls = asyncio.gather(front.call(10, "a"), front.call(10, "b"))
        await asyncio.sleep(0.5 if is_running else 0.1)
        front.registry.spec = make_plan(tenants={"a": {}, "b": UNPACED, "trial": {}}).tenancy
        front.path.streams.end_newly_paced()
        return [each.error and each.error["reason"] for each in await calls]

    assert run(play()) == ["pool_changed", None]


@pytest.mark.parametrize(("template", "reason"), [("trial", "tenant_suspended"), ("paid", None)])
async def test_a_request_on_its_way_in_ends_if_its_tenant_is_moved(template, reason, redis_url):
    async def move(*_):
        await TenantAdmin(front.registry, "test").set("x", template, Overrides())
        await front.registry.refresh()
        return [1]

    plan = make_plan(
        templates={"trial": {}, "paid": UNPACED},
        service_keys={"app": {"key_sha256": hash_key("app"), "templates": ["paid"]}},
    )
    async with connect(redis_url) as redis:
        front = Front(plan, redis=redis)
        await front.registry.ready()
        front.encoder.encode = move
        seen = await front.call(2, "app", headers={"sordino-tenant": "x"})
    assert (seen.error and seen.error["reason"]) == reason


def test_a_sensitive_tenant_shares_no_machine_with_another_pools_unpaced_tenants():
    tenants = {"bank": {"sensitive": True, "pool": "own"}, "paid": UNPACED}
    config = config_of(tenants, pools={"shared": {}, "own": {}})
    with pytest.raises(SetupError, match=r"bank\.sensitive: pool shared has tenants\.paid with"):
        refuse_exposed_sensitive_tenants(config, {})
    apart = config_of(tenants, pools={"shared": {"nodes": "a"}, "own": {"nodes": "b"}})
    refuse_exposed_sensitive_tenants(apart, {})


def test_an_upstream_with_no_prefix_cache_cannot_have_both_kinds():
    upstream = {"urls": ["http://127.0.0.1:1/v1"]}
    config_of({"trial": {}, "paid": UNPACED}, {"upstream": upstream})
    with pytest.raises(ValidationError, match=r"tenants\.paid\.pace: .* cannot go in slices"):
        config_of({"trial": {}, "paid": UNPACED}, {"upstream": upstream | {"prefix_cache": False}})


def test_the_sum_of_budgets_leaves_out_unpaced_tenants():
    tenants = {"trial": {"budget": {"bits": 100}}}
    paced = make_plan(tenants=tenants).tenancy
    unpaced = {"paid": UNPACED, "member": UNPACED | {"budget_group": "g"}}
    mixed = make_plan(tenants=tenants | unpaced, budget_groups={"g": {"bits": 7}}).tenancy
    assert exposure_bits(mixed, "shared") == exposure_bits(paced, "shared") == 100


@pytest.mark.parametrize(
    ("paid", "share"),
    [
        ({}, 1),
        (UNPACED, 0.5),
        (UNPACED | {"weight": 1}, 0.5),
        (UNPACED | {"weight": 3}, 0.25),
        (UNPACED | {"weight": 1000}, 0.25),
        (UNPACED | {"reserved_share": 0.1}, 1),
    ],
)
def test_the_paced_share_follows_the_weights_in_quarters(paid, share):
    config = config_of({"trial": {}, "paid": paid}, {"front_ms": 30})
    assert paced_share(config, "shared") == share
