"""A name that changes hands passes on its spending, and nothing else."""

import json
import time
from dataclasses import replace

import pytest

from sordino.app.protocol.errors import ApiError, SetupError
from sordino.app.tenancy.adapters import AdapterAdmin
from sordino.app.tenancy.keys import KeyAdmin
from sordino.app.tenancy.roster import check_names
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.app.tenancy.usage import Span
from sordino.app.tenancy.views import tenant_details
from sordino.evidence.records import verify
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.directory.directory import Change
from sordino.metering.directory.entries import AdapterEntry, TenantEntry
from sordino.metering.directory.keys import hash_key
from sordino.metering.log.export import export
from sordino.metering.log.keyring import Keyring
from sordino.metering.log.signed_log import KEEP_ALL, Log
from sordino.metering.names import alias
from sordino.metering.presence import flag_board
from sordino.metering.store import connect
from sordino.metering.usage import UsageQuery
from tests.app.front import LOG_KEY, Front, make_plan
from tests.app.tenancy.stored import write_the_old_way

BUDGET = {"budget": {"bits": 100, "per": "366d"}}
SERVICE = {"backend": {"key_sha256": hash_key("backend"), "templates": ["trial"]}}


def plan_of(*names, services=SERVICE, **settings):
    tenants = {"other": {}} | dict.fromkeys(names, BUDGET | settings)
    return make_plan({"pace": "none"}, tenants, templates={"trial": BUDGET}, service_keys=services)


class Service:
    """One ingress at a time, on a Redis that lasts."""

    def __init__(self, redis, by_restart=True):
        self.redis, self.by_restart, self.front, self.log = redis, by_restart, None, Log(redis)

    async def run(self, plan):
        if self.by_restart or self.front is None:
            self.front = Front(plan, redis=self.redis)
        await self.front.registry.prepare(plan.tenancy)
        self.front.registry.spec = plan.tenancy

    @property
    def tenants(self):
        return TenantAdmin(self.front.registry, "test")

    @property
    def keys(self):
        return KeyAdmin(self.front.registry, "test")

    async def new_key(self, tenant="acme", service=""):
        return (await self.keys.create(tenant, service, None))["key"]

    async def error_of(self, key, max_tokens=1, **fields):
        error = (await self.front.call(max_tokens, key, **fields)).error
        return error and error["reason"]

    async def scope_of(self, key):
        assert await self.error_of(key) is None
        return self.front.engine.requests[-1].scope

    async def records_of(self, tenant):
        await self.front.recorder.journal.flush(self.log, flag_board(self.redis), is_last=True)
        await self.log.seal(LOG_KEY, KEEP_ALL)
        lines = [line async for line in export(self.log, Keyring(b"", (LOG_KEY,)), tenant)]
        assert verify(lines, [LOG_KEY.public_key])["tenant"] == "acme"
        return [json.loads(line) for line in lines[:-1]]

    async def bills(self, tenant=None):
        span = Span.of(time.time() + 3600, "2d")
        rows = span.rows(await self.front.ledger.usage(UsageQuery(span.hours, tenant)))
        return {row["tenant"]: row["completion_tokens"] for row in rows if row["requests"]}


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        yield redis


async def take(service, how):
    if how == "config":
        await service.run(plan_of("acme"))
    else:
        await service.tenants.add("acme", "trial", Overrides())


async def give_up(service, how):
    if how == "config":
        await service.run(plan_of())
    else:
        await service.tenants.remove("acme")


async def add_adapter(registry):
    async def decide():
        adapters = (AdapterEntry("own", "shared", "m", "/adapter"),)
        entry = replace(await registry.entry("acme"), adapters=adapters)
        return Change({"action": "adapter_add"}, "acme", {"acme": entry})

    await registry.directory.commit(decide)


@pytest.mark.parametrize("by_restart", [True, False], ids=["restart", "reload"])
@pytest.mark.parametrize("second", ["config", "command"])
@pytest.mark.parametrize("first", ["config", "command"])
async def test_the_next_holder_inherits_only_what_was_spent(redis, first, second, by_restart):
    await (service := Service(redis, by_restart)).run(plan_of())
    await take(service, first)
    old_scope = await service.scope_of(old_key := await service.new_key())
    assert await service.error_of(old_key, max_tokens=6) is None
    assert await service.error_of(old_key, max_tokens=10**6) == "context_length_exceeded"
    await add_adapter(service.front.registry)
    await redis.zadd("sordino:1:tenant:acme:history", {"digest": 1})
    await service.front.recorder.journal.flush(service.log, flag_board(redis))
    await give_up(service, first)
    old_records = await service.records_of("acme")
    assert await service.bills() == {"acme": 7}

    await take(service, second)
    assert await service.error_of(old_key) == "invalid_api_key"
    assert (await service.front.registry.entry("acme")).adapters == ()
    assert not await redis.exists("sordino:1:tenant:acme:history")
    key = await service.new_key()
    assert await service.front.usage(key) == []
    bits = (await service.front.report("budget", key))["bits"]["remaining"]
    assert bits == pytest.approx(98, abs=0.01)
    assert await service.scope_of(key) != old_scope
    seen = [(each["seq"], each.get("action")) for each in await service.records_of("acme")]
    assert seen == [(1, "tenant_add"), (2, "key_create"), (3, None)]
    assert await service.bills() == {"acme": 1, "acme~former-1": 7}
    assert await service.bills("acme") == {"acme": 1}
    assert await service.bills("acme~former-1") == {"acme~former-1": 7}
    assert await service.records_of("acme~former-1") == old_records


async def test_a_tenant_that_stays_keeps_everything_even_with_a_new_key(redis):
    await (service := Service(redis)).run(plan_of("acme"))
    scope = await service.scope_of(key := await service.new_key())
    await service.run(plan_of("acme", "newcomer"))
    await service.run(plan_of("acme", key_sha256=hash_key("rotated")))
    assert await service.scope_of(key) == await service.scope_of("rotated") == scope
    assert (await service.bills(), len(await service.records_of("acme"))) == ({"acme": 3}, 4)


async def test_a_config_that_is_rolled_back_and_forward_lifts_no_suspension(redis):
    await (service := Service(redis)).run(plan_of("acme"))
    await service.tenants.switch("acme", "suspended")
    await service.run(plan_of())
    await service.run(plan_of("acme"))
    assert await service.error_of("acme") == "tenant_suspended"
    await service.tenants.switch("acme", "active")
    assert await service.error_of("acme") is None


@pytest.mark.parametrize("state", ["active", "removed"])
async def test_a_tenant_that_an_earlier_release_let_the_config_take_over_stays(redis, state):
    await write_the_old_way(redis, {"tenant:acme": TenantEntry("trial", "{}", state, "old")})
    for _ in range(2):
        await (service := Service(redis)).run(plan_of("acme"))
        assert (await service.front.registry.entry("acme")).generation == "old"


async def test_holders_that_an_earlier_release_kept_together_are_told_apart(redis):
    await (service := Service(redis)).run(plan_of())
    for generation, tokens in (("first", 5), ("second", 2)):
        await write_the_old_way(redis, {"tenant:acme": TenantEntry("trial", generation=generation)})
        await service.log.note([{"event": "admin", "action": "tenant_add", "tenant": "acme"}])
        await service.run(plan_of())
        assert await service.error_of("backend", tokens, headers={"sordino-tenant": "acme"}) is None
    assert await service.bills() == {"acme": 2, "acme~former-0": 5}
    for name, tokens in (("acme", 2), ("acme~former-0", 5)):
        assert [r.get("completion_tokens") for r in await service.records_of(name)] == [
            None,
            tokens,
        ]
    await service.tenants.remove("acme")
    assert await service.bills() == {"acme": 2, "acme~former-0": 5}
    await take(service, "command")
    assert await service.bills() == {"acme~former-1": 2, "acme~former-0": 5}


async def test_what_the_last_holder_left_on_its_way_stays_its_own(redis):
    await (service := Service(redis)).run(plan_of())
    await take(service, "command")
    key = await service.new_key()
    await service.tenants.switch("acme", "suspended")
    assert await service.error_of(key) == "tenant_suspended"  # its record is not flushed yet
    await give_up(service, "command")
    await take(service, "command")
    await service.keys.revoke(hash_key(key)[:16])
    assert [each["action"] for each in await service.records_of("acme")] == ["tenant_add"]
    assert [each["event"] for each in await service.records_of("acme~former-1")].count(
        "refused"
    ) == 1


async def test_an_unspent_grant_is_not_passed_on_and_stays_in_the_total(redis):
    await (service := Service(redis)).run(plan_of())
    await take(service, "command")
    await service.tenants.grant("acme", 50, "an outage")
    await give_up(service, "command")
    await take(service, "command")
    report = await service.front.report("isolation", key := await service.new_key())
    assert (report["granted_bits"], report["all_granted_bits"]) == (0, 50)
    assert (await service.front.report("budget", key))["bits"]["remaining"] == 100


async def test_a_sign_up_that_is_made_anew_under_an_alias_starts_a_chain_of_its_own(redis):
    await (service := Service(redis)).run(plan_of("acme"))
    name, headers = alias("acme", "trial"), {"sordino-tenant": "acme"}
    assert await service.error_of("backend", 4, headers=headers) is None
    await service.tenants.remove(name)
    assert await service.error_of("backend", 1, headers=headers) is None
    assert [r.get("completion_tokens") for r in await service.records_of(name)] == [None, 1]
    assert await service.bills() == {name: 1, f"{name}~former-1": 4}
    made_up = {"sordino-tenant": "x~former-1"}
    assert await service.error_of("backend", headers=made_up) == "invalid_field"


async def test_a_config_that_takes_a_standing_tenants_name_gets_nothing_of_it(redis):
    await (service := Service(redis)).run(plan_of())
    await take(service, "command")
    key = await service.new_key()
    await take(service, "config")  # as if it had signed up after the check below
    assert await service.error_of(key) == "invalid_api_key"


async def test_such_a_config_is_refused_beforehand(redis):
    await (service := Service(redis)).run(plan_of())
    await take(service, "command")
    with pytest.raises(SetupError, match="acme: a tenant that was made at run time"):
        await check_names(service.front.registry.directory, plan_of("acme").tenancy)
    await give_up(service, "command")
    await check_names(service.front.registry.directory, plan_of("acme").tenancy)


async def test_the_keys_of_a_service_that_left_the_config_do_not_return_with_its_name(redis):
    await (service := Service(redis)).run(plan_of())
    old, headers = await service.new_key("", "backend"), {"sordino-tenant": "x"}
    await service.run(plan_of())
    assert await service.error_of(old, headers=headers) is None
    await service.run(plan_of(services={}))
    await service.run(plan_of())
    assert await service.error_of(old, headers=headers) == "invalid_api_key"
    assert await service.error_of(await service.new_key("", "backend"), headers=headers) is None


async def test_a_cache_group_that_returns_has_a_new_cache(redis):
    await (service := Service(redis, by_restart=False)).run(plan_of("a", cache_group="g"))
    old_scope = await service.scope_of("a")
    await service.run(plan_of("a", "b", cache_group="g"))
    assert await service.scope_of("b") == old_scope
    await service.run(plan_of())
    await service.run(plan_of("c", "d", cache_group="g"))
    assert await service.scope_of("c") == await service.scope_of("d") != old_scope


@pytest.mark.parametrize("was_used", [False, True])
async def test_a_key_made_before_the_config_starts_is_the_new_holders(redis, was_used):
    await (service := Service(redis)).run(plan_of("acme") if was_used else plan_of())
    await service.run(plan_of(services={}))
    command = KeyAdmin(Front(plan_of("acme"), redis=redis).registry, "test")
    own, services = [await command.create(*each, None) for each in (("acme", ""), ("", "backend"))]
    await service.run(plan_of("acme"))
    assert await service.error_of(own["key"]) is None
    assert await service.error_of(services["key"], headers={"sordino-tenant": "x"}) is None


async def test_an_ingress_that_restarts_in_an_old_cluster_removes_nobody_from_the_new(redis):
    async def start(cluster, plan):
        (front := Front(plan, redis=redis)).registry.cluster = cluster
        await front.registry.ready()
        return front

    await start("old", plan_of())
    new = await start("new", plan_of("acme"))
    key = (await KeyAdmin(new.registry, "test").create("acme", "", None))["key"]
    await start("old", plan_of())
    await new.registry.refresh()
    assert (await new.call(1, key)).error is None
    await start("newer", plan_of())
    await new.registry.refresh()
    with pytest.raises(ApiError, match="not valid"):
        await new.report("budget", key)


async def start_in(cluster, redis, plan):
    (service := Service(redis, by_restart=False)).front = Front(plan, redis=redis)
    service.front.registry.cluster = cluster
    await service.run(plan)
    return service


async def test_an_ingress_that_restarts_in_an_old_cluster_takes_no_name_from_the_new(redis):
    await start_in("old", redis, plan_of("acme"))
    await take(new := await start_in("new", redis, plan_of()), "command")
    key = await new.new_key()
    await start_in("old", redis, plan_of("acme"))
    await new.front.registry.refresh()
    assert await new.error_of(key) is None


async def test_a_name_that_an_old_cluster_served_to_the_last_is_still_passed_on_empty(redis):
    await start_in("old", redis, plan_of("acme"))
    await start_in("new", redis, plan_of())
    assert await (await start_in("old", redis, plan_of("acme"))).error_of("acme", 7) is None
    new = await start_in("new", redis, plan_of("acme", key_sha256=hash_key("another")))
    assert [each["event"] for each in await new.records_of("acme")] == ["admin"]
    assert await new.bills() == {"acme~former-1": 7}


async def test_a_rollback_undoes_a_config_that_was_only_half_taken_on(redis, monkeypatch):
    async def commit_and_lose_redis(decide):
        await commit(decide)
        raise LedgerUnavailableError("it went away")

    service = await start_in("only", redis, plan_of("acme"))
    commit = (directory := service.front.registry.directory).commit
    with monkeypatch.context() as patch:
        patch.setattr(directory, "commit", commit_and_lose_redis)
        with pytest.raises(LedgerUnavailableError):
            await service.run(plan_of())
    await service.run(plan_of("acme"))
    key = await service.new_key()
    await service.run(plan_of("acme", "newcomer"))
    assert await service.error_of(key) is None


async def test_a_command_that_only_looks_with_a_stale_config_moves_no_bill(redis):
    await (service := Service(redis)).run(plan_of("acme"))
    assert await service.error_of("acme", 7) is None
    await service.run(plan_of())
    stale = Front(plan_of("acme"), redis=redis)
    await tenant_details(stale.registry, stale.ledger, "acme")
    await AdapterAdmin(stale.registry, "test").listing("acme")
    assert len([each async for each in KeyAdmin(stale.registry, "test").listing("acme")]) == 1
    assert await service.bills("acme") == {"acme": 7}


async def test_a_change_of_hands_that_a_failover_loses_is_made_again(redis):
    await (service := Service(redis, by_restart=False)).run(plan_of("acme"))
    old_key = await service.new_key()
    await service.run(plan_of())
    on_the_replica = {key: await redis.dump(key) for key in await redis.keys()}
    await service.run(plan_of("acme"))
    await redis.flushall()
    for key, value in on_the_replica.items():
        await redis.restore(key, 0, value)
    await service.front.registry.refresh()
    assert await service.error_of(old_key) == "invalid_api_key"
    assert [each["action"] for each in await service.records_of("acme")] == ["tenant_add"]
