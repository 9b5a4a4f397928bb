"""What the operator's commands, metrics and bills show of reservations and of unpaced tenants."""

import asyncio
import json
import math
import re
from dataclasses import asdict
from pathlib import Path

import pytest

from sordino.app.config.loading import parse_config
from sordino.app.config.schema import Config
from sordino.app.launch.console import describe_exceptions, warn_of_open_channels
from sordino.app.telemetry.gauges import Gauges
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.app.tenancy.usage import billed_reservations, reserved_members
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.ledger import Ledger
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board, live_board
from sordino.metering.stall_ledger import StallLedger
from sordino.metering.store import connect
from sordino.replicas.pool.scaling import Demand
from sordino.replicas.reservations.status import ClockStatus, SliceStatus
from sordino.replicas.scheduler.request_queue import EngineStats
from tests.app.front import Front, make_config
from tests.app.serving.test_visibility import NO_PACE, PACED, RESERVED, UNPACED, reserving_plan
from tests.app.tenancy.test_usage import Books
from tests.server import write_config
from tests.virtual_clock import use_idle_clock

ROOT = Path(__file__).parents[3]
SECTIONS = {"pool": UNPACED, "tenants": {"a": RESERVED, "b": {}}}
QUICK = PACED | {"pace": {"first_ms": 40, "prompt_token_ms": 0, "token_ms": 10}}


async def post_a_stalling_pool(redis):
    """Two replicas, of which one is paused, and an ingress. A step's purse has been bought."""
    for name, is_paused in (("r1", False), ("r2", True)):
        own = SliceStatus(streams=1, served=7, given_s=10, used_s=2.5, stalls=1)
        stalls = {"step": 2, "input": 1, "job": 0}
        clock = ClockStatus(
            caution=1 + is_paused, stalls=stalls, is_paused=is_paused, slices={"tenant:a": own}
        )
        notice = Demand().figures(0) | {"pool": "shared", "host": "h", "tenants": {}}
        notice |= {"engine": asdict(EngineStats(*[0] * 8)), "clock": asdict(clock)}
        await live_board(redis).post(name, notice | {"fault": "paused" if is_paused else ""})
    ingress = {"host": "h", "grpc_address": "g", "http_url": "u", "late_reports": {"shared": 3}}
    await live_board(redis).post("i1", ingress)
    ledger = StallLedger(redis, "shared")
    ledger.size_microbits = 1024 * MICROBITS_PER_BIT
    purse = ledger.allowances.new_purse("step")
    await ledger.allowances.fill(ledger.now_s(), ledger.now_s)
    purse.take_in(math.inf)
    return 1024 - purse.held_microbits / MICROBITS_PER_BIT


def with_redis(url, work):
    async def run():
        async with connect(url) as redis:
            return await work(redis)

    return asyncio.run(run())


def test_status_shows_shares_their_use_stalls_bits_and_a_paused_clock(sordino, tmp_path, redis_url):
    path = write_config(tmp_path, make_config(redis=redis_url, **SECTIONS))
    left = with_redis(redis_url, post_a_stalling_pool)
    found = json.loads(sordino("status", path, "--json", config=False))
    own = {"share": 0.1, "streams": 2, "served": 14, "given_s": 20, "used_s": 5, "stalls": 2}
    assert found["pools"]["shared"]["reservations"] == {
        "stall_bits": 1024,
        "stall_bits_left": pytest.approx(left, abs=3),
        "stalls": {"step": 4, "report": 3, "input": 2, "job": 0},
        "caution": 2,
        "paused": ["r2"],
        "parties": {"tenant:a": own | {"stall_bits_left": 1024}},
    }
    assert [each["reserved_share"] for each in found["tenants"].values()] == [0.1, 0]
    said = sordino("status", path, config=False)
    assert "caution 2 of 6; stalls: 4 step, 3 report, 2 input, 0 job" in said
    assert re.search(r"tenant:a +0.1 +25% +2 +14 +2 +1024", said)
    assert "for every tenant: r2." in said


async def test_the_metrics_of_the_alerts_and_the_dashboard_are_served(redis_url):
    plan = reserving_plan(**SECTIONS)
    async with connect(redis_url) as redis:
        left, front = await post_a_stalling_pool(redis), Front(plan, redis=redis)
        metrics = front.recorder.metrics
        gauges = Gauges(metrics, front.recorder.neediest, front.registry, redis)
        await gauges.update({"shared": plan.pools["shared"].config})
    for so_far in (2, 5, 0, 1):  # a new deployment counts afresh
        metrics.note_late_reports("shared", so_far)
    found = {
        (each.name.removeprefix("sordino_"), *list(each.labels.values())[1:]): each.value
        for family in metrics.families()
        for each in family.samples
    }
    expected = {
        ("reserved_share", "tenant:a"): 0.1,
        ("slice_given_seconds", "r1", "tenant:a"): 10,
        ("slice_used_seconds", "r1", "tenant:a"): 2.5,
        ("stalls", "r2", "step"): 2,
        ("stalls", "r2", "reserved"): 1,
        ("late_reports_total",): 6,
        ("stall_bits_left_ratio", ""): pytest.approx(left / 1024, abs=0.003),
        ("stall_bits_left_ratio", "tenant:a"): 1,
        ("pool_caution",): 2,
        ("pool_clocks_paused",): 1,
        ("pool_replicas_down",): 0,
    }
    assert {name: found[name] for name in expected} == expected
    text = "".join((ROOT / "cluster" / n).read_text() for n in ("dashboard.json", "alerts.yaml"))
    used = re.findall(r"sordino_(\w*(?:stall|slice|caution|paused|late_rep)\w*)", text)
    assert set(used) == {name for name, *_ in expected} - {"reserved_share", "pool_replicas_down"}


async def test_each_minute_of_a_reservation_is_billed_once_and_shown_when_its_hour_is_over(
    redis_url,
):
    async def hours(**query):
        rows = await books.rows(period="hour", **query)
        return [(r["tenant"], r["tier"], r["requests"], r["reserved_share_hours"]) for r in rows]

    members = {"budget_group": "g"}
    plan = reserving_plan(
        pool=UNPACED,
        tenants={"a": RESERVED, "b": {}, "c": members, "d": members},
        budget_groups={"g": {"reserved_share": 0.3}},
    )
    async with connect(redis_url) as redis:
        books, registry = Books(redis), Front(plan, redis=redis).registry
        billed = await billed_reservations(
            registry, reserved_members(plan.tenancy), {"shared": "m"}
        )
        # Three minutes with several calls in each, and then none until the next hour.
        for at_s in (0, 10, 59, 60, 61, 170, 3600, 3601):
            await books.at(at_s)
            await books.ledger.bill_reservations(billed)
        await books.admit("r")
        await books.settle("r")
        own = [
            ("a", "default", 1, 0),
            ("a", "reserved", 0, 0.3 / 60),
            ("a", "reserved", 0, 0.1 / 60),
        ]
        group = [("group:g", "reserved", 0, 0.015), ("group:g", "reserved", 0, 0.005)]
        assert await hours() == [*(pytest.approx(each) for each in own + group)]
        assert await hours(tenant="group:g") == group
        assert await hours(tenant="group:g", generation="") == []
        assert await hours(tenant="a", generation="") == [pytest.approx(each) for each in own[:2]]
        await books.at(7200)
        assert await hours(tenant="a", generation="") == [pytest.approx(each) for each in own]


def test_the_usage_table_has_the_share_hours_only_if_there_are_any(sordino, traffic, redis_url):
    async def bill(redis):
        plan = reserving_plan(**SECTIONS)
        registry, members = Front(plan, redis=redis).registry, reserved_members(plan.tenancy)
        billed = await billed_reservations(registry, members, {"shared": "m"})
        await Ledger(redis).bill_reservations(billed)

    assert "reserved" not in sordino("usage", "--since", "2h")
    with_redis(redis_url, bill)
    assert re.search(r"a +m +reserved .* 0.0017\n", sordino("usage", "--since", "2h"))


def test_a_page_leads_with_what_others_can_learn_and_says_when_that_changed(
    sordino, tmp_path, redis_url
):
    async def send(redis, stages):
        use_idle_clock()
        for sections in stages:
            front = Front(reserving_plan(**sections), redis=redis)
            await front.call(1)
            await front.recorder.journal.flush(Log(redis), flag_board(redis))
        await post_a_stalling_pool(redis)

    def page_and_verdict(*stages):
        with_redis(redis_url, lambda redis: send(redis, stages))
        (path := tmp_path / "report.html").write_text(page := sordino("report", "--tenant", "a"))
        return page, sordino("verify", path, "--public-key", tmp_path / "key.pem", config=False)

    write_config(tmp_path, make_config(redis=redis_url, **SECTIONS))
    (tmp_path / "key.pem").write_text(sordino("log", "key"))
    richer = SECTIONS | {"tenants": {"a": RESERVED | {"budget": {"bits": 2000}}, "b": {}}}
    page, _ = page_and_verdict(SECTIONS, richer)
    assert re.search("<h2>(.*?)<", page)[1] == "What others can learn of you"
    assert "hidden for every request" in page
    assert "at most 2048 bits at once, and 1024 more each hour" in page
    assert "have had 9 stalls" in page

    page, said = page_and_verdict({"pool": QUICK}, {"pool": UNPACED})
    assert "hidden for only part of this time" in page
    assert re.findall(r"<h4>(\w+).*?: (\d)", page) == [
        ("Hidden", "2"),
        ("Bounded", "1"),
        ("Neither", "1"),
    ]
    assert (
        "2 of its requests were hidden, 1 were bounded but not hidden, and 1 were neither" in said
    )

    async def forget_verdicts(redis):
        await redis.delete(*await redis.keys("*:isolation:*"))

    with_redis(redis_url, forget_verdicts)
    page, said = page_and_verdict()
    assert ("Your records do not say" in page, "For 4, that is not recorded" in said) == (
        True,
        True,
    )


async def test_the_sum_in_a_report_does_not_follow_sign_ups(redis_url):
    async def seen():
        await front.registry.refresh()
        return (await front.report("isolation"))["visibility"]

    for ceiling in ({}, {"max_exposure_bits": 9000}):
        plan = reserving_plan(pool=QUICK | ceiling, templates={"t": {}})
        async with connect(redis_url) as redis:
            front = Front(plan, redis=redis)
            before = await seen()
            await TenantAdmin(front.registry, "test").add(f"new{len(ceiling)}", "t", Overrides())
            assert (await seen(), before["verdict"]) == (before, "bounded")


@pytest.mark.parametrize("target", ["laptop", "cluster"])
def test_the_recipes_in_a_new_config_are_off_and_work(sordino, tmp_path, target):
    options = ["--model", "o/m", "--redis", "redis://ledger"] if target == "cluster" else []
    sordino("init", target, *options, "--folder", tmp_path / "new", config=False)
    text = (path := tmp_path / "new/sordino.yaml").read_text()
    turned_on = re.sub(r"# (reserved_share: 0.1|pace: none)\n", r"\1\n", text)
    tenants = [parse_config(each.encode(), path).tenants["acme"] for each in (text, turned_on)]
    assert [(each.reserved_share, each.pace) for each in tenants] == [(None, None), (0.1, "none")]


WATCHES, LEAVES_OUT, MIXES = "can watch without a bound", "claim leaves out", "paced and unpaced"
KEY = {"backend": {"key_sha256": "0" * 64, "templates": ["t", "u"]}}


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"tenants": {"a": NO_PACE, "b": {}}}, [WATCHES]),
        ({"tenants": {"a": NO_PACE, "b": RESERVED}}, []),
        ({"tenants": {"a": RESERVED, "b": {}}}, []),
        ({"tenants": {"a": RESERVED, "b": {"pool": "dedicated"}}}, [LEAVES_OUT]),
        ({"tenants": {"a": NO_PACE, "b": {"pool": "dedicated"}}}, ["can watch the load there"]),
        ({"templates": {"t": NO_PACE, "u": {}}, "service_keys": KEY}, [WATCHES, MIXES]),
        ({"templates": {"t": {}, "u": {}}, "service_keys": KEY}, []),
    ],
)
def test_a_start_warns_only_of_what_is_open(sections, expected, capsys):
    warn_of_open_channels(Config.model_validate(make_config(PACED, **sections)), {})
    warnings = capsys.readouterr().err.splitlines()
    assert len(warnings) == len(expected)
    assert all(words in line for words, line in zip(expected, warnings, strict=True))


def test_a_start_names_the_reserved_and_the_unpaced():
    tenants = {"a": RESERVED} | dict.fromkeys("bcdefgh", NO_PACE)
    reserved, unpaced = describe_exceptions(
        Config.model_validate(make_config(PACED, tenants)), "shared"
    )
    assert "reserves 0.1 for tenant:a" in reserved
    assert unpaced.endswith("tenants.e, tenants.f and 2 more")
