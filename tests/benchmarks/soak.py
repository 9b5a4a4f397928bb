"""`sordino serve` under mixed traffic and a reload a minute: its memory, and what is left.

./run bench soak [MINUTES]

The model is tiny, so that enough requests pass for a small leak to show.
"""

import asyncio
import contextlib
import json
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp
import psutil

from sordino.app.launch.embedded_redis import running_url
from sordino.evidence.records import line_hash
from sordino.metering.directory.keys import hash_key
from sordino.metering.ledger import Ledger
from sordino.metering.presence import live_board
from sordino.metering.store import KEY_PREFIX, connect, redis_key
from tests.app.api.test_agents import CALLS, model_with
from tests.benchmarks.soak_traffic import TIERS, Traffic
from tests.server import config_of, eventually, key_of, output_of, serving, write_config

# So slow a refill that the buckets still hold nearly all that was charged.
PER_S, LIMITS = 366 * 86_400, {"queries": 20_000, "tokens": 4_000_000}
BUDGET = LIMITS | {"bits": 10**6, "per": f"{PER_S}s", "concurrent": 4}
ENGINE = {"threads": 1, "kv_cache_tokens": 8192, "low_priority": False}
PACE = {"first_ms": 300, "prompt_token_ms": 0.5, "token_ms": 30}
PACED = {"pace": PACE, "adapt_bits": 2048, "replicas": {"min": 2}, "speculation": "ngram"}
POOLS = {"paced": PACED | {"engine": ENGINE}, "open": {"pace": "none", "engine": ENGINE}}
USUAL = {"pool": "paced", "budget": BUDGET, "tiers": TIERS}
TENANTS = dict.fromkeys(["steady", "resized", "rekeyed", "visitor"], USUAL)
TENANTS |= {f"open-{n}": USUAL | {"pool": "open"} for n in range(3)}
TENANTS["spent"] = USUAL | {"pool": "open", "budget": BUDGET | {"queries": 5}}
MAX_RECORDS = 4000  # about seven minutes' worth
SHOWN_MINUTES = 10, 30, 45


def make_config(model, minute):
    """Each minute's differs from the last in a budget, a key and a tenant."""
    tenants = dict(TENANTS)
    if minute % 2:
        tenants["resized"] = USUAL | {"budget": BUDGET | {n: LIMITS[n] // 2 for n in LIMITS}}
        tenants["rekeyed"] = USUAL | {"key_sha256": hash_key(key_of(minute))}
        del tenants["visitor"]
    return config_of(
        model,
        tenants,
        listen={"grpc_port": 0, "http_port": 0, "metrics_port": 0},
        pools=POOLS,
        budget_groups={"trials": {"concurrent": 8, "per": f"{PER_S}s"}},
        templates={"trial": USUAL | {"budget_group": "trials", "max_tenants": 10**7}},
        service_keys={"b": {"key_sha256": hash_key(key_of("b")), "templates": ["trial"]}},
        log={"max_records": MAX_RECORDS},
        state_dir="state",
    )


class Memory:
    """Each process's anonymous resident memory, which no other program's use of a file moves."""

    def __init__(self, server):
        self._server = server
        self._mb = defaultdict(dict)  # by title and pid, then by minute

    def sample(self, minute):
        now = {}
        for process in psutil.Process(self._server.process.pid), *self._server.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                memory, name = process.memory_info(), f"{title_of(process)} {process.pid}"
                now[name] = self._mb[name][minute] = round((memory.rss - memory.shared) / 1e6, 2)
        return now

    def report(self, minutes):
        shown = [*(each for each in SHOWN_MINUTES if each < minutes), minutes]
        print(f"{'MB at minute':32}", *(f"{n:8}" for n in shown), " MB an hour, last half")
        for name, sizes in sorted(self._mb.items()):
            late = {minute / 60: mb for minute, mb in sizes.items() if minute >= minutes / 2}
            fit = len(late) > 1 and statistics.linear_regression([*late], [*late.values()])
            row = (f"{sizes[n]:8.1f}" if n in sizes else f"{'-':>8}" for n in shown)
            print(f"{name:32}", *row, f"{fit.slope:+8.1f}" if fit else "")


def title_of(process):
    """Ray's processes put the method that they are running in their titles."""
    words = " ".join(process.cmdline()).split()
    if words and words[0].startswith("ray::"):
        return words[0].split(".")[0].split(":")[-1]
    scripts = [Path(word).name for word in words if word.endswith(".py")]
    return scripts[0] if scripts and process.name().startswith("python") else process.name()


class WholeLog:
    """Exported in pieces, since Redis keeps only the newest records."""

    def __init__(self, config_path):
        self.charges, self.seen = defaultdict(Counter), defaultdict(Counter)
        self._path, self._seq, self._hash, self._since = config_path, 0, None, []
        self._key = config_path.with_name("key.pem")
        self._key.write_text(output_of("log", "key", "--config", config_path))

    def read_on(self):
        piece = self._path.with_name("log.jsonl")
        piece.write_text(output_of("log", "export", "--config", self._path, *self._since))
        output_of("log", "verify", piece, "--public-key", self._key)
        for line in piece.read_text().splitlines()[:-1]:
            if (record := json.loads(line))["seq"] > self._seq:
                assert record["seq"] == self._seq + 1, "records went before they were exported"
                assert self._hash in (None, record["previous"]), "two pieces do not join"
                self._seq, self._hash = record["seq"], line_hash(line)
                self._since = ["--since", record["at"]]
                self._count(record)

    def _count(self, record):
        for field in record.keys() & {"event", "tier", "level"}:
            self.seen[field][record[field]] += record.get("count", 1)
        charged = record.get("charged") or {}
        if (bits := charged.get("bits", 0) + record.get("group_bits", 0)) or charged:
            self.charges[record["tenant"]].update(charged | {"bits": round(bits * 10**6)})


def reload(server, folder, config):
    def count():
        return len(re.findall("^Reloaded", server.output, re.M))

    before = count()
    write_config(folder, config)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: count() > before or server.process.poll() is not None)
    assert count() > before, server.output


async def keep_scraping(session, url):
    while True:
        async with session.get(url, raise_for_status=True) as response:
            await response.read()
        await asyncio.sleep(15)


async def soak(server, path, model, minutes):
    memory, log, started_s = Memory(server), WholeLog(path), time.monotonic()
    metrics_url = re.search(r"^Metrics +(\S+)", server.output, re.M)[1]
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        traffic = Traffic(server, session, list(TENANTS))
        tasks.create_task(traffic.run(started_s + 60 * minutes))
        scraping = tasks.create_task(keep_scraping(session, metrics_url))
        for minute in range(1, minutes + 1):
            await asyncio.sleep(started_s + 60 * minute - time.monotonic())
            print(minute, traffic.outcomes.total(), memory.sample(minute), flush=True)
            await asyncio.to_thread(reload, server, path.parent, make_config(model, minute))
            await asyncio.to_thread(log.read_on)
        scraping.cancel()
    memory.report(minutes)
    print(f"{len(traffic.sign_ups)} sign-ups, and calls:", dict(traffic.outcomes))

    await asyncio.sleep(5)  # far less than a lease, so that none lapses unseen
    tenants = [*TENANTS, *traffic.sign_ups]
    async with connect(running_url(path.with_name("state"))) as redis:
        print("left over:", left := await left_over(redis, tenants))
        log.read_on()
        print({field: dict(counts) for field, counts in log.seen.items()})
        wrong = await disagreements(redis, tenants, log.charges, time.monotonic() - started_s)
        print("disagreements:", wrong)
    return not (any(left.values()) or wrong)


async def left_over(redis, tenants):
    notices = (await live_board(redis).read()).values()
    engines = [each["engine"] for each in notices if "engine" in each]
    accounts = [*(redis_key("tenant", name) for name in tenants), redis_key("group", "trials")]

    async def total(*fields):
        values = [value for key in accounts for value in await redis.hmget(key, fields)]
        return sum(float(value or 0) for value in values)

    return {
        "silent pools": len(POOLS.keys() - {each.get("pool") for each in notices}),
        "streams": sum(each["streams"] for each in notices),
        "jobs": sum(each["running"] + each["waiting"] for each in engines),
        "blocks": sum(each["used_blocks"] for each in engines),
        "holds": await redis.zcard(f"{KEY_PREFIX}leases"),
        "held": await total("queries:held", "tokens:held", "microbits:held"),
        "slots": await total("slots_used"),
    }


async def disagreements(redis, tenants, charges, seconds):
    """A bucket may be short of the log by its refill. The bits' own tally never drains."""
    found, totals = [], Counter()
    for tenant in {*tenants, *charges}:
        own = {"bits": (await Ledger(redis).causes(tenant)).total()}
        for name in LIMITS:
            own[name] = int(await redis.hget(redis_key("tenant", tenant), f"{name}:spent") or 0)
        for name, spent in own.items():
            totals.update({f"{name}, ledger": spent, f"{name}, log": charges[tenant][name]})
            if not 0 <= charges[tenant][name] - spent <= LIMITS.get(name, 0) * seconds / PER_S:
                found.append((tenant, name, spent, charges[tenant][name]))
    print(dict(totals))
    return found


def main(minutes="60"):
    with tempfile.TemporaryDirectory() as folder:
        model = model_with(Path(folder, "model"), CALLS["tagged"])
        path = write_config(Path(folder), make_config(model, 0))
        with serving(path) as server:
            is_clean = asyncio.run(soak(server, path, model, int(minutes)))
    sys.exit(not is_clean)


if __name__ == "__main__":
    main(*sys.argv[1:])
