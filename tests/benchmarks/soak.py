"""Mixed traffic, bad requests and killed replicas, and then a count of what is left.

./run bench soak [MINUTES]

The model is tiny, so that enough requests pass for a small leak to show.
"""

import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp
from redis import Redis

from sordino.app.config.schema import Config
from sordino.app.launch.local import local_service
from sordino.client import AsyncClient, SordinoError
from sordino.metering.keys import hash_key
from sordino.metering.ledger import Ledger
from sordino.metering.store import KEY_PREFIX, connect, redis_key
from tests.app.api.test_agents import CALLS, SCHEMA, TOOLS, model_with
from tests.benchmarks.harness import processes
from tests.server import config_of, key_of, sordino, write_config

# So slow a refill that the buckets still hold nearly all that was charged.
PER_S, LIMITS = 366 * 86_400, {"queries": 20_000, "tokens": 2_000_000}
BUDGET = LIMITS | {"bits": 10**5, "per": f"{PER_S}s", "concurrent": 4}
ENGINE = {"threads": 1, "kv_cache_tokens": 4096}
PACE = {"first_ms": 300, "prompt_token_ms": 0.5, "token_ms": 30}
POOLS = {
    "paced": {"pace": PACE, "replicas": {"min": 2}, "engine": ENGINE, "speculation": "ngram"},
    "open": {"pace": "none", "engine": ENGINE},
}
TENANTS = {f"{pool}-{n}": {"pool": pool, "budget": BUDGET} for pool in POOLS for n in range(4)}
TENANTS["spent"] = {"pool": "open", "budget": BUDGET | {"queries": 5}}
TRIALS = [f"trial-{n}" for n in range(200)]
WATCHED = ["sordino:ingress", "sordino:meter", "pool-paced", "pool-open", "valkey-server"]
BAD_BODIES = [b"{", b"[" * 99, b'{"prompt": 1}', json.dumps({"prompt": "x " * 10**5}).encode()]
USERS = 16


def make_config(folder):
    return config_of(
        model_with(folder / "model", CALLS["tagged"]),
        TENANTS,
        pools=POOLS,
        budget_groups={"trials": {"concurrent": 8, "per": f"{PER_S}s"}},
        templates={"trial": {"pool": "paced", "budget": BUDGET, "budget_group": "trials"}},
        service_keys={"b": {"key_sha256": hash_key(key_of("b")), "templates": ["trial"]}},
        state_dir=str(folder / "state"),
    )


class Traffic:
    def __init__(self, service, clients, session):
        self.outcomes = Counter()
        self._url, self._clients, self._session = service.http_url, clients, session

    async def user(self, ends_s):
        while time.monotonic() < ends_s:
            call = random.choices([self._grpc, self._http, self._bad], [5, 4, 1])[0]
            tenant = random.choice(TRIALS if random.random() < 0.2 else list(TENANTS))
            patience_s = random.uniform(0, 0.6) if random.random() < 0.2 else None
            try:
                outcome = await asyncio.wait_for(call(tenant), patience_s)
            except TimeoutError:
                outcome = "left"
            self.outcomes[outcome] += 1
            await asyncio.sleep(random.uniform(0, 0.3))

    async def _grpc(self, tenant):
        extra = random.choice([{}, {}, {"n": 2}, {"json_schema": SCHEMA}, {"tools": TOOLS}])
        try:
            async for _ in self._clients[tenant].generate(**self._ask(tenant, "prompt"), **extra):
                pass
        except SordinoError as error:
            return error.code.name
        return "OK"

    async def _http(self, tenant):
        body = self._ask(tenant, "messages") | {"stream": random.random() < 0.5}
        return await self._post("chat/completions", tenant, json.dumps(body))

    async def _bad(self, tenant):
        return await self._post(
            "completions", random.choice([tenant, "nobody"]), random.choice(BAD_BODIES)
        )

    async def _post(self, route, tenant, body):
        headers = {"authorization": f"Bearer {key_of('b' if tenant in TRIALS else tenant)}"}
        headers |= {"sordino-tenant": tenant} if tenant in TRIALS else {}
        async with self._session.post(f"{self._url}/v1/{route}", data=body, headers=headers) as got:
            await got.read()
        return str(got.status)

    def _ask(self, tenant, field):
        text = tenant * 8 + random.randbytes(random.randrange(60)).hex()
        return {field: [{"role": "user", "content": text}], "max_tokens": random.randint(1, 24)}


async def soak(service, minutes):
    ends_s, keys = time.monotonic() + 60 * minutes, [*TENANTS, "b"]
    async with aiohttp.ClientSession() as session, contextlib.AsyncExitStack() as stack:
        clients = {
            name: await stack.enter_async_context(AsyncClient(service.grpc_address, key_of(name)))
            for name in keys
        }
        clients |= {name: clients["b"].for_tenant(name) for name in TRIALS}
        traffic = Traffic(service, clients, session)
        users = asyncio.gather(*(traffic.user(ends_s) for _ in range(USERS)))
        for minute in range(1, minutes + 1):
            await asyncio.sleep(60)
            sizes = {
                t: [round(p.memory_info().rss / 1e6, 1) for p in processes(t)] for t in WATCHED
            }
            print(minute, traffic.outcomes.total(), sizes, flush=True)
            if pool := {minutes // 4: "pool-paced", minutes // 2: "pool-open"}.get(minute):
                processes(pool)[-1].kill()
                print(f"killed a replica of {pool}")
        await users
    print(dict(traffic.outcomes))


def left_over(service, redis):
    stats = [s for pool in service.pools.values() for s in pool.broadcast("stats").results()]
    accounts = [redis_key("tenant", name) for name in (*TENANTS, *TRIALS)]
    accounts.append(redis_key("group", "trials"))

    def total(*fields):
        return sum(float(value or 0) for key in accounts for value in redis.hmget(key, fields))

    return {
        "jobs": sum(each.running + each.waiting for each in stats),
        "blocks": sum(each.used_blocks for each in stats),
        "holds": redis.zcard(f"{KEY_PREFIX}leases"),
        "held": total("queries:held", "tokens:held", "microbits:held"),
        "slots": total("slots_used"),
    }


def logged(config_path):
    export, key = config_path.with_name("log.jsonl"), config_path.with_name("key.pem")
    export.write_text(sordino("log", "export", "--config", config_path).stdout)
    key.write_text(sordino("log", "key", "--config", config_path).stdout)
    print((verified := sordino("log", "verify", export, "--public-key", key)).stdout)
    verified.check_returncode()
    charges, events = defaultdict(Counter), Counter()
    for record in map(json.loads, export.read_text().splitlines()[:-1]):
        events[record["event"]] += record.get("count", 1)
        if charged := record.get("charged"):
            charges[record["tenant"]].update(charged | {"bits": round(charged["bits"] * 10**6)})
    print(dict(events))
    return charges


async def disagreements(service, redis, charges, seconds):
    """A bucket may be short of the log by its refill. The bits' own tally never drains."""
    found, totals, ledger = [], Counter(), Ledger(connect(service.redis_url))
    for tenant in (*TENANTS, *TRIALS):
        own = {"bits": (await ledger.causes(tenant)).total()}
        own |= {n: int(redis.hget(redis_key("tenant", tenant), f"{n}:spent") or 0) for n in LIMITS}
        for name, spent in own.items():
            totals.update({f"{name}, ledger": spent, f"{name}, log": charges[tenant][name]})
            if not 0 <= charges[tenant][name] - spent <= LIMITS.get(name, 0) * seconds / PER_S:
                found.append((tenant, name, spent, charges[tenant][name]))
    print(dict(totals))
    await ledger._redis.aclose()
    return found


def main(minutes="16"):
    with tempfile.TemporaryDirectory() as folder:
        path = write_config(Path(folder), config := make_config(Path(folder)))
        with local_service(Config.model_validate(config), Path(), print) as service:
            started_s, redis = time.monotonic(), Redis.from_url(service.redis_url)
            asyncio.run(soak(service, int(minutes)))
            time.sleep(3)  # far less than a lease, so that none lapses unseen
            print("left over:", left := left_over(service, redis))
            charges, seconds = logged(path), time.monotonic() - started_s
            wrong = asyncio.run(disagreements(service, redis, charges, seconds))
            print("disagreements:", wrong)
    sys.exit(any(left.values()) or bool(wrong))


if __name__ == "__main__":
    main(*sys.argv[1:])
