"""The signed log and the operator's commands, on real Redis."""

import asyncio
import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from redis import Redis

from sordino.evidence.records import BrokenLogError, describe_export, line_hash, verify
from sordino.metering.bound.budget import PromptWork
from sordino.metering.ledger import Ledger
from sordino.metering.log.export import export
from sordino.metering.log.keyring import Keyring, LogKey, load_keyring, save_keyring
from sordino.metering.log.records import signed_line, tenants_record
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.names import alias
from sordino.metering.presence import live_board
from sordino.metering.store import connect
from tests.app.cli.conftest import PROMPT, TENANTS
from tests.app.front import LOG_KEY, make_config, make_plan
from tests.metering.test_ledger import claim, spend, wait
from tests.metering.test_ledger_against_model import TEST_CLOCK
from tests.server import write_config

FOR_EVER = Retention(10**9, 10**9)


def verified(sordino, tmp_path, lines):
    (tmp_path / "key.pem").write_text(sordino("log", "key"))
    (tmp_path / "log.jsonl").write_text("".join(f"{line}\n" for line in lines))
    args = tmp_path / "log.jsonl", "--public-key", tmp_path / "key.pem"
    return sordino("log", "verify", *args, config=False)


def forged(line):
    return signed_line(json.loads(line) | {"signature": None}, LogKey.new())


TAMPERING = {
    "edited": (lambda x: [*x[:2], x[2].replace('"tokens":', '"tokens":1'), *x[3:]], 3),
    "with a second field": (lambda x: [x[0], '{"tenant":"b",' + x[1][1:], *x[2:]], 2),
    "dropped": (lambda x: [x[0], *x[2:]], 2),
    "first dropped": (lambda x: x[1:], 1),
    "reordered": (lambda x: [x[0], x[3], x[2], x[1], *x[4:]], 2),
    "repeated": (lambda x: [x[0], *x], 2),
    "forged": (lambda x: [x[0], forged(x[1]), *x[2:]], 2),
    "cut off": (lambda x: x[:2], 3),
    "cut inside a line": (lambda x: [x[0], x[1][:99]], 2),
    "last dropped": (lambda x: [*x[:-2], x[-1]], -1),
    "added to": (lambda x: [*x, x[-2]], -1),
    "of a later format": (lambda x: [x[0].replace('"format":1', '"format":2'), *x[1:]], 1),
}


@pytest.mark.parametrize("only", [(), ("--tenant", "a")])
def test_any_tampering_fails_and_names_the_line(sordino, tmp_path, traffic, only):
    lines = sordino("log", "export", *only).splitlines()
    assert verified(sordino, tmp_path, lines).startswith(f"Verified: {4 if only else 8} records")
    windows = ["\ufeff" + lines[0] + "\r", *(line + "\r" for line in lines[1:]), ""]
    assert verified(sordino, tmp_path, windows).startswith("Verified")
    for name, (tamper, line) in TAMPERING.items():
        changed = tamper(lines)
        named = f"log.jsonl, line {len(changed) if line < 0 else line}:"
        assert named in verified(sordino, tmp_path, changed), name


def test_one_tenants_records_cannot_pass_for_everyones(sordino, tmp_path, traffic):
    lines = sordino("log", "export").splitlines()
    without_b = [line for line in lines if '"tenant":"b"' not in line]
    assert "line 2: records are missing" in verified(sordino, tmp_path, without_b)


def test_a_text_is_matched_to_its_record_also_after_a_rotation(sordino, tmp_path, traffic):
    def match(record, option, text):
        (tmp_path / "text").write_bytes(text.encode())
        args = tmp_path / "log.jsonl", "--request", record["request_id"], option, tmp_path / "text"
        return sordino("log", "match", *args).partition("text ")[2].strip()

    sordino("log", "export")
    assert "now signs with" in sordino("log", "rotate")
    assert load_keyring(tmp_path / ".sordino/secrets.json").log_keys[0].signing == b""
    lines = sordino("log", "export").splitlines()
    assert verified(sordino, tmp_path, lines).startswith("Verified: 9 records")
    records = [json.loads(line) for line in lines]
    assert [r["event"] for r in records] == [
        *["served"] * 6,
        *("refused", "served", "admin", "end_of_export"),
    ]
    assert len({r["signer"] for r in records}) == 2
    assert len({r["prompt_digest"] for r in records[:8]}) == 8
    assert "canary" not in "".join(lines)
    assert match(records[0], "--prompt", PROMPT) == "matches the record."
    assert "but for its last line break" in match(records[6], "--prompt", PROMPT + "\n")
    assert match(records[0], "--prompt", PROMPT + ".") == "does not match the record."
    assert match(records[0], "--output", "xx") == "matches the record."
    chat = json.dumps([{"role": "user", "content": PROMPT}])
    assert match(records[7], "--messages", chat) == "matches the record."
    assert match(records[0], "--messages", chat) == "does not match the record."


def test_an_export_refuses_another_servers_secrets(sordino, tmp_path, traffic):
    assert len(sordino("log", "export", "--since", "1h").splitlines()) == 9
    assert len(sordino("log", "export", "--since", "2999-01-01").splitlines()) == 1
    assert "needs an age" in sordino("log", "export", "--since", "yesterday")
    save_keyring(path := tmp_path / ".sordino/secrets.json", Keyring.new(), overwrite=True)
    assert "lacks the key" in sordino("log", "export")
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text('{"format": 2}')
    assert "is in format 2, not 1" in sordino("log", "key")


@pytest.mark.parametrize("hidden", [2, -1])
def test_a_record_cannot_be_hidden_from_an_export_by_editing_redis(
    sordino, traffic, redis_url, hidden
):
    assert "end_of_export" in sordino("log", "export")
    with Redis.from_url(redis_url, decode_responses=True) as redis:
        entries, head = redis.xrange("sordino:1:log"), json.loads(redis.get("sordino:1:log:head"))
        entries[hidden][1]["line"] = entries[hidden][1]["line"].replace('"tenant":"', '"tenant":"c')
        redis.delete("sordino:1:log")
        for entry_id, fields in entries:
            redis.xadd("sordino:1:log", fields, entry_id)
        redis.set("sordino:1:log:head", json.dumps(head | {"sha256": line_hash(fields["line"])}))
    assert "The export is incomplete" in sordino("log", "export", "--tenant", "a")


async def exported(log):
    return [line async for line in export(log, Keyring(b"", (LOG_KEY,)))]


async def test_racing_meters_make_one_chain_and_what_retention_leaves_verifies(redis_url):
    async with connect(redis_url) as redis:
        await wait(redis, 0)
        log, ledger = Log(redis, TEST_CLOCK), Ledger(redis, TEST_CLOCK)
        for _ in range(2):
            await log.note([{"event": "refused", "tenant": "a"}] * 700, "one batch")
        await asyncio.gather(*(Log(redis, TEST_CLOCK).seal(LOG_KEY, FOR_EVER) for _ in range(3)))
        assert verify(await exported(log), [LOG_KEY.public_key])["records"] == 700
        await log.seal(LOG_KEY, Retention(10**9, max_records=50))
        assert verify(await exported(log), [LOG_KEY.public_key])["first_seq"] == 651
        await ledger.admit(lapsing := claim())
        await wait(redis, 100)
        await ledger.expire()
        await spend(ledger, claim())
        await log.seal(LOG_KEY, Retention(retain_s=60, max_records=50))
        lines = await exported(log)
        assert verify(lines, [LOG_KEY.public_key])["records"] == 2
        expired = json.loads(lines[0])
        assert (expired["event"], expired["charged"]["tokens"]) == ("expired", lapsing.hold.tokens)
        await redis.xdel("sordino:1:log", (await redis.xrange("sordino:1:log"))[-1][0])
        with pytest.raises(BrokenLogError, match="does not reach record 702"):
            await exported(log)


def test_the_command_line_changes_tenants_and_keys_and_each_change_is_logged(sordino):
    def asked(*args):
        return json.loads(sordino(*args, "--json"))

    name = "[bold]new one"
    added = asked("tenant", "add", name, "--queries", 5, "--per", "2h")
    assert (added["settings"]["per_s"], added["remaining"]["queries"]) == (7200, 5)
    assert (
        asked("tenant", "set", name, "--bits", 2.5)["settings"].items()
        >= {"queries": 5, "bits": 2.5}.items()
    )
    assert "12.5 of 2.5 left" in sordino("tenant", "grant", name, "--bits", 10, "--reason", "why")
    key = asked("key", "create", name, "--expires-in", "30d")
    assert "not the key" in sordino("key", "revoke", key["key"])
    rotated = sordino("key", "rotate", key["id"], "--grace", "10m").strip()
    assert asked("key", "revoke", key["id"])["state"] == "revoked"
    assert sorted(each["state"] for each in asked("key", "list", name)) == ["active", "revoked"]
    assert asked("tenant", "suspend", name)["state"] == "suspended"
    assert f"{name}  suspended" in sordino("tenant", "list")
    assert asked("tenant", "resume", name)["state"] == "active"
    assert name in sordino("status", "--tenant", name)
    assert "is removed" in sordino("tenant", "remove", name)
    assert "No tenant is named" in sordino("tenant", "show", name)
    assert "queries: Input should be greater" in sordino("tenant", "add", "t", "--queries", -1)
    assert "must be one of the config's: none" in sordino("tenant", "add", "t", "--template", "x")
    log = sordino("log", "export", "--tenant", name)
    assert [json.loads(line).get("action") for line in log.splitlines()[:-1]] == [
        *("tenant_add", "tenant_set", "grant", "key_create", "key_rotate", "key_revoke"),
        *("tenant_suspend", "tenant_resume", "tenant_remove"),
    ]
    assert ['"reason":"why"' in each for each in (sordino("log", "export"), log)] == [True, False]
    assert not any(each in log + sordino("key", "list") for each in (key["key"], rotated))


@pytest.mark.parametrize(("tight", "limit"), [(0, "own prompt clock"), (9, "short of replicas")])
def test_status_says_whether_lanes_or_replicas_limit_a_tenant(
    sordino, tmp_path, redis_url, tight, limit
):
    async def queue_prompts():
        async with connect(redis_url) as redis:
            work = PromptWork(tokens=1000, token_us=10_000, lanes=1, max_wait_s=60, block_tokens=16)
            await Ledger(redis).admit(claim(make_plan().tenants["a"].account, prompt=work))
            engine = {"waiting": 0, "cached_blocks": 0, "free_blocks": 0}
            notice = {"pool": "shared", "host": "h", "streams": 1, "jobs": 10, "tight": tight}
            await live_board(redis).post("replica-1", notice | {"engine": engine})

    write_config(tmp_path, make_config(tenants=TENANTS, redis=redis_url))
    asyncio.run(queue_prompts())
    lines = [line for line in sordino("status").splitlines() if line.startswith("Tenant ")]
    assert [(line.split()[1], limit in line) for line in lines] == [("a", True)]


def records_of(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_tenants_export_is_a_chain_of_its_own_with_nothing_of_the_operators(sordino, traffic):
    sordino("tenant", "grant", "a", "--bits", 1, "--reason", "b flooded the pool")
    lines = sordino("log", "export", "--tenant", "a").splitlines()
    *records, end = map(json.loads, lines)
    assert [record["seq"] for record in records] + [end["head_seq"]] == [1, 2, 3, 4, 5, 5]
    assert [record["previous"] for record in records] == ["", *map(line_hash, lines[:-2])]
    assert all(record["at"] == record["arrived"] for record in records[:4])
    assert records[4]["at"].endswith(":00.000+00:00")
    assert not any(word in "".join(lines) for word in ("flooded", "actor"))
    sordino("log", "rotate")
    assert sordino("log", "export", "--tenant", "a").splitlines()[:-1] == lines[:-1]


def test_an_export_takes_an_end_and_refuses_an_unknown_tenant(sordino, tmp_path, traffic):
    times = [record["at"] for record in records_of(sordino("log", "export"))]
    for only, count in [((), 8), (("--tenant", "a"), 4)]:
        before, after = (
            sordino("log", "export", option, times[4], *only) for option in ("--until", "--since")
        )
        assert f"until {times[4]}" in verified(sordino, tmp_path, before.splitlines())
        whole = sordino("log", "export", *only).splitlines()[:-1]
        assert before.splitlines()[:-1] + after.splitlines()[:-1] == whole
        assert 0 < before.count("\n") - 1 < len(whole) == count
    assert "No tenant is or was named 'A'" in sordino("log", "export", "--tenant", "A")
    assert "--until: needs an age" in sordino("log", "export", "--until", "soon")
    assert "later than --since" in sordino("log", "export", "--since", "1h", "--until", "2h")


async def test_an_export_says_when_retention_has_cut_its_own_records(redis_url):
    async def end(tenant=None, since_s=None):
        since = since_s and datetime.fromtimestamp(1_800_000_000 + since_s, UTC)
        lines = [line async for line in export(log, Keyring(b"", (LOG_KEY,)), tenant, since)]
        return verify(lines, [LOG_KEY.public_key])

    async with connect(redis_url) as redis:
        log = Log(redis, TEST_CLOCK)
        for tenant in "gone", "early", "early", "late", "early":  # at 10 s, 20 s and so on
            await wait(redis, 10)
            await log.note([{"event": "refused", "tenant": tenant}])
        await log.seal(LOG_KEY, FOR_EVER)
        assert not any([(await end(each))["trimmed"] for each in (None, "gone", "early")])
        await log.seal(LOG_KEY, Retention(retain_s=15, max_records=100))
        cut = {
            each: (await end(each))["trimmed"] for each in (None, "gone", "early", "late", "new")
        }
        assert cut == {None: True, "gone": True, "early": True, "late": False, "new": False}
        assert "Retention had already removed" in describe_export(await end("early"))
        for tenant, lost_s, whole_s in [(None, 25, 45), ("gone", 9, 11), ("early", 29, 31)]:
            assert [(await end(tenant, s))["trimmed"] for s in (lost_s, whole_s)] == [True, False]


def test_one_tenants_copy_cannot_be_put_in_anothers_place(sordino, traffic, redis_url):
    sordino("log", "export")
    with Redis.from_url(redis_url) as redis:
        entries = redis.xrange("sordino:1:log")
        first, second = (fields for _, fields in entries[:2])
        first[b"own"], second[b"own"] = second[b"own"], first[b"own"]
        redis.delete("sordino:1:log")
        for entry_id, fields in entries:
            redis.xadd("sordino:1:log", fields, entry_id)
    assert "record 1 is stored with another's copy" in sordino("log", "export", "--tenant", "a")


def test_an_export_vouches_for_no_time_to_come(sordino, tmp_path, traffic):
    end = records_of(sordino("log", "export", "--until", "2999-01-01"))[-1]
    assert end["until"] == end["at"]
    assert "in the future" in sordino("report", "--tenant", "a", "--since", "2999-01-01")
    assert "the file is empty" in verified(sordino, tmp_path, [])


def test_a_flag_that_version_0_1_counted_says_nothing_in_the_tenants_chain():
    flag = {"event": "flagged", "flag": "prefix_search", "tenant": "a", "tenant_seq": 3, "at": ""}
    own = tenants_record(flag)
    assert (own["event"], own["seq"], "flag" in own) == ("withheld", 3, False)


def test_an_export_warns_when_two_customers_have_one_id(sordino, monkeypatch):
    monkeypatch.setattr("sordino.app.cli.evidence.log.warn", (warnings := []).append)
    sordino("tenant", "add", alias("a", "trial"))
    for tenant in "ab":
        sordino("log", "export", "--tenant", tenant)
    assert [alias("a", "trial") in each for each in warnings] == [True]


def test_an_export_that_fails_leaves_the_old_file(sordino, tmp_path, traffic, redis_url):
    sordino("log", "export", "--output", path := tmp_path / "out.jsonl")
    assert verified(sordino, tmp_path, (whole := path.read_text()).splitlines()).startswith("Verif")
    with Redis.from_url(redis_url) as redis:
        redis.xdel("sordino:1:log", redis.xrange("sordino:1:log")[3][0])
    assert "The export is incomplete" in sordino("log", "export", "--output", path)
    assert path.read_text() == whole


@pytest.mark.slow
def test_an_export_of_a_running_service_waits_for_records_on_their_way(
    sordino, redis_url, monkeypatch
):
    async def is_running(*_):
        return [0]

    async def flush_late():
        async with connect(redis_url) as redis:
            started_s = await (log := Log(redis)).now_s()
            await log.note([{"event": "refused", "tenant": "a", "reason": "second"}])
            late = {"event": "refused", "tenant": "a", "reason": "first", "ended_s": started_s - 1}
            waiting.append(late)

    async def sleep(seconds):
        async with connect(redis_url) as redis:
            await Log(redis).note(waiting)
        waiting.clear()
        await asyncio.sleep(seconds)

    waiting = []
    asyncio.run(flush_late())
    monkeypatch.setattr("sordino.app.cli.evidence.log.Heartbeats.silences_s", is_running)
    monkeypatch.setattr("sordino.app.cli.evidence.log.asyncio", SimpleNamespace(sleep=sleep))
    *records, end = records_of(sordino("log", "export", "--tenant", "a"))
    assert sorted(each["reason"] for each in records) == ["first", "second"]
    assert end["at"].endswith(".000+00:00")


def test_an_export_that_is_cut_at_its_share_says_how_to_get_the_rest(
    sordino, traffic, redis_url, monkeypatch
):
    async def seal_as_a_meter():
        async with connect(redis_url) as redis:
            await Log(redis).seal(LOG_KEY, Retention(10**9, max_records=11))

    asyncio.run(seal_as_a_meter())
    monkeypatch.setattr("sordino.app.cli.evidence.log.warn", (warnings := []).append)
    for options, count in [((), 2), (("--beyond-share",), 4)]:
        assert (
            records_of(sordino("log", "export", "--tenant", "a", *options))[-1]["records"] == count
        )
    assert ["share of log.max_records is 2." in each for each in warnings] == [True]
    assert "<td>1 admitted" in sordino("report", "--tenant", "a")
    assert "<td>3 admitted" in sordino("report", "--tenant", "a", "--beyond-share")


def test_a_former_holder_can_be_exported_reported_on_and_billed(sordino):
    for _ in range(2):
        sordino("tenant", "remove", "t")
        sordino("tenant", "add", "t")
    actions = [each.get("action") for each in records_of(sordino("log", "export", "--tenant", "t"))]
    assert actions == ["tenant_add", None]
    assert "tenant_remove" in sordino("log", "export", "--tenant", "t~former-1")
    assert "Isolation report for t<" in sordino("report", "--tenant", "t~former-1")
    assert ": none." in sordino("usage", "--tenant", "t~former-1")
    assert "No tenant is or was" in sordino("usage", "--tenant", "t~former-3")
