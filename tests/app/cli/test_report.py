"""A tenant's report, and checking it as its reviewer would."""

import asyncio
import html
import json
import re
import resource
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from sordino.metering.log.keyring import Keyring, save_keyring
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board
from sordino.metering.store import connect
from tests.app.front import Front, ScriptedEngine, make_config, make_plan
from tests.server import write_config
from tests.virtual_clock import use_idle_clock

NAME = "<script>東京</script>"
PACE = {"pace": {"first_ms": 40, "prompt_token_ms": 0, "token_ms": 10}}
CLIENT_ONLY = """
import sys
for name in ("sordino.app", "sordino.metering", "sordino.replicas", "redis", "jinja2", "typer"):
    sys.modules[name] = None
from sordino.evidence.cli import main
main()
"""


def tenants(bits):
    own = {"budget": {"bits": bits, "per": "366d"}, "budget_group": "g"}
    return {NAME: own, "neighbour": {}}


@pytest.fixture
def usages(sordino, tmp_path, redis_url):
    """Two requests on time, a slip under a larger budget, then one with no pace."""

    async def send():
        use_idle_clock()
        seen = []
        async with connect(redis_url) as redis:
            for pool, bits, ready_s, count in [
                (PACE, 100, 0, 2),
                (PACE, 150, 0.2, 1),
                ({"pace": "none"}, 150, 0, 1),
            ]:
                plan = make_plan(pool, tenants(bits), budget_groups=groups)
                front = Front(plan, ScriptedEngine(lambda _, s=ready_s: s), redis=redis)
                for _ in range(count):
                    seen.append((await front.call(2, NAME)).usage)
                    await front.call(1, "neighbour")
                await front.recorder.journal.flush(Log(redis), flag_board(redis))
        return seen

    groups = {"g": {"queries": 99}}
    write_config(tmp_path, make_config(PACE, tenants(150), redis=redis_url, budget_groups=groups))
    (tmp_path / "key.pem").write_text(sordino("log", "key"))
    return asyncio.run(send())


@pytest.fixture
def verified(sordino, tmp_path):
    def verify(content):
        (path := tmp_path / "report.html").write_bytes(content.encode())
        return sordino("verify", path, "--public-key", tmp_path / "key.pem", config=False)

    return verify


def test_the_page_gives_what_held_when_it_changed_and_the_bits(sordino, usages, verified):
    page = sordino("report", "--tenant", NAME)
    bits = float(re.search("<th>Bits spent</th><td>(.*?)<", page)[1])
    looks = (bits - sum(usage.bits_charged for usage in usages)) / 0.00141
    slips = sum(usage.slips for usage in usages)
    assert slips >= 1
    assert f"<td>4 admitted, with {slips} late tokens" in page
    assert round(looks, 3) in range(4, 30)  # three admissions, and each raise of a hold
    assert "<td>150.00 bits" in page
    periods = re.findall(r"<h3>(From|Changed).*?(\d) requests? .*?<p>(.*?)\.", page, re.DOTALL)
    assert periods == [
        ("From", "2", "Your tokens were paced and charged"),
        ("Changed", "1", "Your tokens were paced and charged"),
        ("Changed", "1", "There was no bound"),
    ]
    assert re.findall("<th>(.*?)</th>", page.split("<h3>")[2]) == ["Bit budget"]
    assert ("<script" in page, NAME in html.unescape(page), page.isascii()) == (False, True, True)
    assert '"neighbour"' not in html.unescape(page)
    said = verified(page)
    assert f"Bits spent: {bits:.6f}, of at most 150.0" in said
    assert "4 admitted requests, 1 of them not shown to be under the bound" in said
    assert verified("\ufeff" + page.replace("\n", "\r\n") + "\r\n") == said


def test_the_bound_counts_the_pools_levels_for_a_tenant_that_only_watched(
    sordino, usages, verified, tmp_path, redis_url
):
    groups, pool = {"g": {"queries": 99}}, PACE | {"adapt_bits": 2048}
    write_config(tmp_path, make_config(pool, tenants(150), redis=redis_url, budget_groups=groups))
    page = sordino("report", "--tenant", NAME, "--since", "25h", "--until", "1h")
    whole = float(re.search("<th>Bound</th><td>(.*?) ", page)[1])
    assert "No request was admitted" in page
    assert whole == pytest.approx(150 + 2052 + 24 * 2048, abs=1)
    assert float(re.search(r"of at most (\d+\.\d+)", verified(page))[1]) == pytest.approx(whole)


def test_any_change_to_the_page_is_caught(sordino, usages, verified, tmp_path):
    page = sordino("report", "--tenant", NAME)
    body, seal = page.rsplit('<pre id="seal"', 1)
    shorter = sordino("report", "--tenant", NAME, "--until", "1h")
    assert "No request was admitted" in shorter
    assert verified(shorter).startswith("Verified")
    for changed, cause in [
        (page.replace("There was no bound", "There was a bound"), "was edited after"),
        (page.replace("&#34;slips&#34;:0", "&#34;slips&#34;:1"), "was edited after"),
        (body + shorter[shorter.rindex('<pre id="seal"') :], "was edited after"),
        (page + "<p>All is well.", "does not end with its seal"),
        (page[:-100], "does not end with its seal"),
        (body, "does not end with its seal"),
        (body + '<pre id="seal"' + seal.replace("150.0", "950.0"), "does not match its signature"),
        ("", "is empty"),
    ]:
        assert cause in verified(changed)
    save_keyring(tmp_path / ".sordino/secrets.json", Keyring.new(), overwrite=True)
    (tmp_path / "key.pem").write_text(sordino("log", "key"))
    assert "signed by none of these public keys" in verified(page)


def test_the_client_alone_verifies_a_report_and_an_export(sordino, usages, tmp_path):
    def verify(name):
        command = [sys.executable, "-c", CLIENT_ONLY, "verify", name, "--public-key", "key.pem"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return result.returncode, (result.stdout + result.stderr).partition(":")[0]

    assert sordino("report", "--tenant", NAME, "--output", tmp_path / "report.html") == ""
    (tmp_path / "log.jsonl").write_text(log := sordino("log", "export", "--tenant", NAME))
    assert json.loads(log.splitlines()[-1])["records"] == 4
    assert verify("report.html") == verify("log.jsonl") == (0, "Verified")
    assert verify("key.pem") == verify("absent") == (1, "Error")


def test_a_report_needs_a_known_tenant_and_somewhere_to_go(sordino, tmp_path):
    assert "No tenant is or was named 'c'" in sordino("report", "--tenant", "c")
    assert "Cannot write" in sordino("report", "--tenant", "a", "--output", tmp_path / "no" / "r")


def test_a_pool_that_fails_an_assumption_is_not_shown_as_under_the_bound(
    sordino, tmp_path, redis_url, verified
):
    async def send():
        async with connect(redis_url) as redis:
            await (front := Front(make_plan(PACE, invariant=False), redis=redis)).call(1)
            await front.recorder.journal.flush(Log(redis), flag_board(redis))

    asyncio.run(send())
    (tmp_path / "key.pem").write_text(sordino("log", "key"))
    assert "it was not. Output values" in (page := sordino("report", "--tenant", "a"))
    assert "1 of them not shown to be under the bound" in verified(page)


def test_a_report_that_cannot_be_written_leaves_the_old_file(sordino, tmp_path):
    (path := tmp_path / "report.html").write_text("last month's")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # as on a full disk
    try:
        said = sordino("report", "--tenant", "a", "--output", path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ("Cannot write" in said, path.read_text()) == (True, "last month's")


@pytest.mark.parametrize("whose", ["config", "template", "moved"])
def test_the_bound_counts_the_levels_of_a_pool_that_the_tenant_has_no_longer(
    sordino, tmp_path, redis_url, whose
):
    def put_in_force(pool):
        async def start():
            async with connect(redis_url) as redis:
                await Front(make_plan(**sections), redis=redis).registry.ready()

        pools = {pool: PACE | {"adapt_bits": 2048}, "fixed": PACE}
        templates = {"levelled": {"pool": pool}, "steady": {"pool": "fixed"}}
        sections = {"pools": pools, "tenants": {"a": {"pool": pool}}, "templates": templates}
        write_config(tmp_path, make_config(redis=redis_url, **sections))
        asyncio.run(start())

    def levels_bits(*span):
        page = sordino("report", "--tenant", "a" if whose == "config" else "t", *span)
        found = re.search(r"under load \((.*?)\)", page)
        return float(found[1]) if found else 0

    put_in_force("old")
    sordino("tenant", "add", "t", "--template", "levelled")
    one_pool = levels_bits("--since", "1h")
    assert one_pool == pytest.approx(2052 + 2048, abs=10)
    put_in_force("new")
    if whose == "moved":
        sordino("tenant", "set", "t", "--template", "steady")
    assert levels_bits("--since", "1h") == pytest.approx(2 * one_pool, abs=20)
    since_then = levels_bits("--since", datetime.now(UTC).isoformat())
    assert since_then == pytest.approx(0 if whose == "moved" else 2052, abs=10)
