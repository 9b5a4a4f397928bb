"""format_1/ is what that format looks like on disk and in Redis. Never write it again.

Its secrets were made for this test, and guard nothing.
"""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from sordino.app.cli.evidence.report import render
from sordino.app.config.loading import load_config
from sordino.app.config.schema import Pool
from sordino.app.hosting.startup_checks import (
    Promise,
    StartupChecks,
    engine_settings,
    pace_key,
    promise_key,
)
from sordino.app.protocol.errors import ApiError
from sordino.app.release.shadow import tally_name
from sordino.app.tenancy.access import Access
from sordino.app.tenancy.policy import TenancySpec
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.usage import Span
from sordino.app.tenancy.views import tenant_details
from sordino.evidence.records import verify
from sordino.evidence.report import verify_report
from sordino.metering.bound.schedule import Pace
from sordino.metering.directory.directory import Directory
from sordino.metering.directory.entries import AdapterEntry
from sordino.metering.ledger import Ledger
from sordino.metering.log.export import export
from sordino.metering.log.keyring import load_keyring
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.store import Scripts, check_format, connect
from sordino.metering.usage import UsageQuery
from sordino.replicas.backends.base import Capabilities
from sordino.replicas.protocol.adapters import AdapterLimits
from tests.app.front import Front, make_plan

SAMPLE = Path(__file__).with_name("format_1")
WITH_OWN_CHAINS = SAMPLE / "with_own_chains"  # it has a name that was removed and added again
# What each release stored for several pools, and what it read back. The log is left out.
PACES_OF_0_1, PACES_OF_0_2 = SAMPLE / "paces_of_0_1", SAMPLE / "paces_of_0_2"
THEN = "local now = tonumber(redis.call('GET', 'test:now_us'))"


async def restore(redis, sample=SAMPLE):
    for line in (sample / "redis.jsonl").read_text().splitlines():
        await redis.execute_command(*json.loads(line))


async def test_what_format_1_stored_opens_whole(redis_url):
    config = load_config(SAMPLE / "sordino.yaml")
    keyring = load_keyring(config.secrets_path)
    public = [keyring.current.public_key]
    assert verify((SAMPLE / "export.jsonl").read_text().splitlines(), public)["records"] == 5
    async with connect(redis_url) as redis:
        await restore(redis)
        await check_format(redis)
        await (directory := Directory(Scripts(redis))).refresh()
        registry, ledger, log = (
            Registry(TenancySpec.of(config, {}, {}), directory),
            Ledger(redis, THEN),
            Log(redis, THEN),
        )
        access = Access(registry)
        with pytest.raises(ApiError, match="revoked"):
            await access.identify({"authorization": "Bearer a"})
        assert (await registry.entry("a")).state == "suspended"
        name = (await access.identify({"authorization": "Bearer sk-sordino-sample"})).holder.name
        assert [each async for each, _ in registry.listing()] == ["a", name]
        view = await tenant_details(registry, ledger, name)
        assert (name, view["granted_bits"], view["group_remaining"]["queries"]) == ("東京:1", 7, 49)
        assert (view["remaining"]["queries"], round(view["remaining"]["bits"])) == (
            1,
            1024 + 7 - 10,
        )
        await redis.incrby("test:now_us", 60 * 10**6)
        await ledger.expire()
        await log.seal(keyring.current, Retention(10**9, 99))
        assert verify([line async for line in export(log, keyring)], public)["records"] == 7


async def test_format_1s_log_goes_on_unbroken_in_both_chains(redis_url):
    config, name = load_config(SAMPLE / "sordino.yaml"), "東京:1"
    public = [(keyring := load_keyring(config.secrets_path)).current.public_key]
    async with connect(redis_url) as redis:
        await restore(redis)
        log = Log(redis, THEN)
        await log.note([{"event": "refused", "tenant": name}] * 2)
        await log.seal(keyring.current, Retention(10**9, 99))
        whole = [line async for line in export(log, keyring)]
        assert whole[:5] == (SAMPLE / "export.jsonl").read_text().splitlines()[:5]
        assert verify(whole, public)["records"] == 8
        own = [line async for line in export(log, keyring, name)]
        assert verify(own, public)["trimmed"] is False
        assert [json.loads(line)["seq"] for line in own[:-1]] == [1, 2, 3, 4, 5, 6]
        page = await render(log, make_plan().tenants["a"], {"shared": Pool()}, own, keyring.current)
        assert verify_report(page, public).unbounded_requests == 1


def test_an_export_of_one_tenant_in_format_1_verifies():
    public = [load_keyring(SAMPLE / "secrets.json").current.public_key]
    lines = (SAMPLE / "export_of_a_tenant.jsonl").read_text().splitlines()
    assert verify(lines, public)["records"] == 5
    assert [json.loads(line)["seq"] for line in lines[:-1]] != [1, 2, 3, 4, 5]


def test_a_stored_pace_and_a_shadows_totals_are_found_under_format_1s_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text("{}\n")
    pool = Pool(engine={"threads": 2, "max_rows": 32}, speculation="ngram")
    assert pace_key(engine_settings(pool, "."), "cpu", passes=2) == (
        "sordino:1:pace:203d209f44de65b8830e32b94de11b758b896e09d25404033bb9f0dab9a91075"
    )
    assert tally_name("p", make_plan().pools["shared"]) == (
        "shadow p Tariff(pace=Pace(first_ms=2000.0, prompt_token_ms=0.0, token_ms=1000.0), "
        "late_bits=16, give_up_s=120)"
    )


class NeverMeasured:
    hardware = "cpu"

    async def capabilities(self):
        return Capabilities(invariant=True, fingerprint="f")

    async def measure(self, *_):
        pytest.fail("The stored pace was not found")


@pytest.mark.parametrize("sample", [PACES_OF_0_1, PACES_OF_0_2], ids=["0.1", "0.2"])
async def test_every_pace_and_tally_that_a_release_stored_is_found(
    sample, redis_url, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text("{}\n")
    stored = json.loads((sample / "as_it_read_them.json").read_text())
    async with connect(redis_url) as redis:
        await restore(redis, sample)
        for number, case in enumerate(stored["paces"]):
            pool = Pool(**case["pool"])
            settings = engine_settings(pool, ".")
            if "adapters" in case:
                settings = replace(settings, adapters=AdapterLimits(**case["adapters"], layers=()))
            checks = StartupChecks(f"new-{number}", pool, settings, 4096, redis_url, case["passes"])
            assert (await checks(NeverMeasured())).pace == Pace(**case["pace"])
        for case in stored["tallies"]:
            name = tally_name("shared", make_plan(case["pool"]).pools["shared"])
            assert await Ledger(redis).tally(name) == case["counts"]


async def test_the_promise_grant_adapter_and_suspension_that_0_2_stored_open_whole(redis_url):
    pace = json.loads((PACES_OF_0_2 / "as_it_read_them.json").read_text())["paces"][0]["pace"]
    async with connect(redis_url) as redis:
        await restore(redis, PACES_OF_0_2)
        promise = Promise.parse(await redis.get(promise_key("pool-0")))
        assert promise == Promise(await NeverMeasured().capabilities(), Pace(**pace))
        tenancy = make_plan({"pace": "none"}, templates={"trial": {}}).tenancy
        registry = Registry(tenancy, Directory(Scripts(redis)))
        await registry.refresh()
        assert (await registry.entry("suspended")).state == "suspended"
        adapter = AdapterEntry("own", "shared", "m", "/adapters/own", "d1", 8, 4096)
        assert (await registry.entry("owner")).adapters == (adapter,)
        view = await tenant_details(registry, Ledger(redis, THEN), "owner")
        assert (view["granted_bits"], view["remaining"]["bits"]) == (7, 107)


async def test_what_the_release_with_tenants_own_chains_stored_opens_whole(redis_url):
    async def exported(tenant):
        lines = [line async for line in export(log, keyring, tenant)]
        verify(lines, public)
        return lines[:-1]

    public = [(keyring := load_keyring(SAMPLE / "secrets.json")).current.public_key]
    old_export = (WITH_OWN_CHAINS / "export_of_a_tenant.jsonl").read_text().splitlines()
    assert verify(old_export, public)["records"] == 2
    assert verify_report((WITH_OWN_CHAINS / "report.html").read_text(), public).requests == 1
    async with connect(redis_url) as redis:
        await restore(redis, WITH_OWN_CHAINS)
        front = Front(make_plan({"pace": "none"}, templates={"trial": {}}), redis=redis)
        for key, is_good in {"stays": True, "first": False, "second": True}.items():
            with nullcontext() if is_good else pytest.raises(ApiError, match="revoked"):
                await front.report("budget", f"sk-sordino-{key}")
        # Each share is smaller than what its tenant has, which must not hide what was there.
        await (log := Log(redis, THEN)).seal(keyring.current, Retention(10**9, max_records=10))
        own = await exported("a")
        assert (own[:2], len(own)) == (old_export[:2], 3)
        assert [len(await exported(each)) for each in (None, "again", "again~former-0")] == [
            10,
            3,
            4,
        ]
        span = Span.of(int(await redis.get("test:now_us")) / 1e6, "2h")
        rows = span.rows(await Ledger(redis, THEN).usage(UsageQuery(span.hours)))
        billed = {row["tenant"]: row["completion_tokens"] for row in rows}
        assert billed == {"a": 4, "again": 2, "again~former-0": 5}
