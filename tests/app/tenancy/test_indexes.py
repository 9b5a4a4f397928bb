"""The directory's indexes, and the ceiling that is checked against them."""

import asyncio
import contextlib
import json
import random
import time
from dataclasses import replace

import pytest
import yaml
from typer.testing import CliRunner

from sordino.app.cli.commands import cli
from sordino.app.protocol.errors import ApiError
from sordino.app.tenancy.exposure import exposure_bits, own_bits
from sordino.app.tenancy.keys import KeyAdmin
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.tenants import Overrides, TenantAdmin, existing
from sordino.metering.directory.directory import Directory
from sordino.metering.directory.entries import KeyEntry, Row, TenantEntry
from sordino.metering.directory.keys import hash_key, key_id
from sordino.metering.names import alias
from sordino.metering.store import connect
from tests.app.front import make_config, make_plan
from tests.app.tenancy.stored import ENTRIES, Counting, write_the_old_way

POOLS = {name: {"pace": "none", "nodes": name, "model": name} for name in ("shared", "other")}
TEMPLATES = {
    "paid": {"pool": "shared", "budget": {"bits": 100}},
    "both/é": {"pools": ["shared", "other"], "budget": {"bits": 10, "per": "7m"}},
    "apart": {"pool": "other", "budget": {"bits": 10**6}},
}
PAID = TenantEntry("paid", generation="g")


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        yield redis


def admin_of(scripts, ceiling=10**9):
    pools = POOLS | {"shared": POOLS["shared"] | {"max_exposure_bits": ceiling}}
    tenants = {"a": {"pool": "shared", "budget": {"bits": 0}}}
    spec = make_plan(tenants=tenants, pools=pools, templates=TEMPLATES).tenancy
    return TenantAdmin(Registry(spec, Directory(scripts)), "test")


async def adds(admin, name, template="paid", **overrides):
    try:
        await admin.add(name, template, Overrides(**overrides))
    except ApiError as error:
        assert error.reason == "exposure_ceiling"
        return False
    return True


async def summed(registry, pool="shared"):
    totals = await registry.directory.totals(without=registry.spec.tenants)
    return exposure_bits(registry.spec, pool, totals)


@pytest.mark.parametrize(("ceiling", "served"), [(3200, 32), (1050, 10)])
async def test_sign_ups_at_once_retry_only_when_the_room_has_gone(redis, ceiling, served):
    scripts = Counting(redis)
    admins = [admin_of(scripts, ceiling) for _ in range(32)]
    elsewhere = [adds(admin_of(Counting(redis)), f"far {n}", "apart") for n in range(8)]
    here = [adds(admin, str(n), bits=100 - n / 1000) for n, admin in enumerate(admins)]
    assert sum(await asyncio.gather(*elsewhere, *here)) == 8 + served
    assert scripts.runs["change"] <= 32
    assert ceiling - 100 < await summed(admins[0].registry) <= ceiling


@pytest.mark.parametrize("rival", ["new", "old", "old, and far behind"])
@pytest.mark.parametrize(("ceiling", "fits"), [(199, False), (200, True)])
async def test_a_rival_that_lands_after_the_check_is_counted(redis, rival, ceiling, fits):
    async def land():
        del scripts.before["change"]
        if rival == "new":
            assert await adds(admin_of(Counting(redis), ceiling), "rival")
        else:
            keys = {f"key:{n:016x}": KeyEntry("", "a") for n in range(500 * ("behind" in rival))}
            await write_the_old_way(redis, keys | {"tenant:rival": PAID})

    (scripts := Counting(redis)).before["change"] = land
    assert await adds(admin := admin_of(scripts, ceiling), "late") == fits
    assert await summed(admin.registry) == (200 if fits else 100)


async def test_a_rival_is_counted_when_the_counters_start_again(redis):
    async def land():
        del scripts.before["change"]
        await redis.hset(f"{ENTRIES}:added", "other", 2**52)
        assert await adds(admin_of(Counting(redis)), "rival", "both/é")

    (scripts := Counting(redis)).before["change"] = land
    assert not await adds(admin_of(scripts, 150), "late")
    assert not await redis.exists(f"{ENTRIES}:added")


async def test_nobody_is_checked_against_a_partial_sum(redis):
    await write_the_old_way(redis, {f"tenant:{n}": PAID for n in range(700)})
    assert await summed(admin_of(Counting(redis)).registry) == 70_000
    await write_the_old_way(redis, {f"tenant:{n}": PAID for n in range(700, 1400)})
    assert not await adds(admin_of(Counting(redis), 140_099), "new")


async def random_changes(redis, seed, count):
    rng, admin = random.Random(seed), admin_of(Counting(redis))
    names = ["a", "x", "x y", "東京", '"', alias("x", "paid"), alias("x", "gone"), "x~", "Z"]

    def draw():
        own = Overrides(bits=rng.choice([None, 0.1, 1 / 3, 7.0]), per=rng.choice([None, 90.0]))
        return rng.choice(names), rng.choice(list(TEMPLATES)), own

    for n in range(8):  # what the first release left
        name, template, own = draw()
        gave_up = tuple((pool, 0.7, time.time() + rng.choice([-9999, 99])) for pool in POOLS)
        old = TenantEntry(template, own.over(), rng.choice(["active", "removed"]), str(n))
        old = replace(old, granted_microbits=n, retiring=gave_up)
        old_key = {f"key:{key_id(hash_key(str(n)))}": KeyEntry(hash_key(str(n)), name)}
        await write_the_old_way(redis, {f"tenant:{name}": old} | old_key)
    for _ in range(count):
        name, template, own = draw()
        change, *arguments = rng.choice(
            [
                (admin.add, name, template, own),
                (admin.set, name, rng.choice([None, template]), own),
                (admin.remove, name),
                (admin.switch, name, rng.choice(["active", "suspended"])),
                (admin.grant, name, 1.5, "why not"),
                (KeyAdmin(admin.registry, "test").create, name, "", None),
            ]
        )
        with contextlib.suppress(ApiError):
            await change(*arguments)
    return admin.registry


async def as_indexed(registry):
    await registry.directory.refresh()
    keys, names = KeyAdmin(registry, "test"), [name async for name, _ in registry.listing()]
    return {
        "names": names,
        "keys": [view["id"] async for view in keys.listing()],
        "keys of": {name: [view["id"] async for view in keys.listing(name)] for name in names},
        "namesakes": await registry.namesakes("x"),
        "granted": registry.directory.granted_microbits,
        "bits": [await summed(registry, pool) for pool in POOLS],
    }


async def recounted(redis, registry):
    rows = [Row(name, 0, value, "") for name, value in (await redis.hgetall(ENTRIES)).items()]
    tenants = {row.name[7:]: row.tenant() for row in rows if row.name.startswith("tenant:")}
    owners = {row.name[4:]: row.key().tenant for row in rows if row.name.startswith("key:")}
    owners[key_id(hash_key("a"))] = "a"
    names = sorted({"a", *(name for name, each in tenants.items() if each.stands_on_template)})

    def bits(pool):
        policies = (registry.policy(name, tenants.get(name, PAID)) for name in names)
        gave_up = (each for entry in tenants.values() for each in entry.retiring)
        return sum(own_bits(each) for each in policies if pool in each.pools) + sum(
            amount for where, amount, until_s in gave_up if where == pool and until_s > time.time()
        )

    return {
        "names": names,
        "keys": sorted(owners),
        "keys of": {name: sorted(n for n in owners if owners[n] == name) for name in names},
        "namesakes": sorted({alias("x", "paid"), alias("x", "gone")} & tenants.keys()),
        "granted": sum(each.granted_microbits for each in tenants.values()),
        "bits": pytest.approx([bits(pool) for pool in POOLS], rel=1e-13),
    }


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
async def test_the_indexes_equal_a_recount_after_a_migration_and_changes(redis, seed):
    registry = await random_changes(redis, seed, 200)
    assert await as_indexed(registry) == await recounted(redis, registry)


@pytest.mark.slow
async def test_a_migration_may_stop_after_any_batch(redis):
    registry = await random_changes(redis, 0, 60)
    await write_the_old_way(redis, {f"tenant:{n}": PAID for n in range(900)})
    await redis.delete(*set(await redis.keys(f"{ENTRIES}:*")) - {f"{ENTRIES}:revisions"})
    stops, done, total = 0, 0, 1
    while done < total:
        async with contextlib.aclosing(Directory(Counting(redis)).build_indexes()) as batches:
            stops, (done, total) = stops + 1, await anext(batches)
    assert stops == 5
    assert await as_indexed(registry) == await recounted(redis, registry)


async def test_an_old_release_that_was_left_running_loses_no_revocation_and_no_grant(redis):
    admin = admin_of(Counting(redis))
    assert await adds(admin, "x")
    directory, row = admin.registry.directory, f"key:{key_id(hash_key('a'))}"
    cells = await directory.follow([row, "tenant:x"])
    suspended = replace(cells["tenant:x"].tenant, state="suspended", granted_microbits=7)
    revoked = KeyEntry(hash_key("a"), "a", revoked=True)
    await write_the_old_way(redis, {"tenant:x": suspended, row: revoked})
    await directory.refresh()
    assert (cells["tenant:x"].tenant, cells[row].key) == (suspended, revoked)
    assert directory.granted_microbits == 7


async def test_only_the_migration_indexes_what_was_stored_without_indexes(redis):
    await write_the_old_way(redis, {"tenant:x": PAID})
    scripts, before = Counting(redis), set(await redis.keys())
    assert await scripts.run("changes", {}) == await scripts.run("totals", {"without": []}) == []
    assert await scripts.run("change", {"id": "refused"}) == 0
    assert set(await redis.keys()) == before


async def test_the_command_shows_its_progress_and_can_run_again(redis, redis_url, tmp_path):
    (path := tmp_path / "sordino.yaml").write_text(yaml.safe_dump(make_config(redis=redis_url)))
    await write_the_old_way(redis, {f"tenant:{n}": PAID for n in range(1200)})
    for has_work in (True, False):
        ran = await asyncio.to_thread(CliRunner().invoke, cli, ["migrate", "--config", str(path)])
        assert (ran.exit_code, "cover all 1,200" in ran.stdout) == (0, True)
        assert ("Indexed 200 of 1,200" in ran.stderr) == has_work
        assert await redis.zcard(f"{ENTRIES}:names") == 1200


async def test_a_page_reads_no_more_than_a_page_and_has_the_configs_tenants_in_order(redis):
    await write_the_old_way(redis, {f"tenant:{c}{n}": PAID for c in "Aab" for n in range(400)})
    await (registry := admin_of(scripts := Counting(redis)).registry).directory.refresh()
    scripts.runs.clear()
    async with contextlib.aclosing(registry.listing("A98")) as listing:
        assert [(await anext(listing))[0] for _ in range(3)] == ["A99", "a", "a0"]
    assert scripts.runs == {"page": 1, "entries": 1}
    with pytest.raises(ApiError, match="No tenant"):
        await existing(registry, "\udcff")


async def test_tenants_that_differ_only_in_what_costs_no_bits_are_summed_as_one(redis):
    admin = admin_of(Counting(redis))
    for n in range(20):
        assert await adds(admin, str(n), queries=n + 1)
    shapes = await redis.hgetall(f"{ENTRIES}:shapes")
    assert [(json.loads(each), n) for each, n in shapes.items()] == [(["paid", None, None], "20")]
    for n in range(20):
        await admin.remove(str(n))
    assert await redis.hlen(f"{ENTRIES}:retiring") <= 2  # a minute may have ended
    assert await summed(admin.registry) == 2000
