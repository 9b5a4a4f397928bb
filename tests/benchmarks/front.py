"""What the front costs, with a tiny model so that the engine is not what is measured.

./run bench front [overhead] [meter] [tenants]
"""

import asyncio
import contextlib
import json
import random
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from sordino.app.config.schema import Config
from sordino.app.launch.local import local_service
from sordino.client import AsyncClient
from sordino.metering.bound.budget import Account, Amounts, Claim, Settlement
from sordino.metering.directory.keys import hash_key
from sordino.metering.ledger import Ledger
from sordino.metering.store import connect
from tests.benchmarks.harness import UNLIMITED, cpu_of, process
from tests.replicas.models import collect, make_request, random_prompt, save_tiny, start
from tests.server import config_of, key_of

ENGINE = {"threads": 1, "max_rows": 256}
ROOMY = UNLIMITED | {"concurrent": 10**4}


@contextlib.contextmanager
def tiny_service(model):
    with tempfile.TemporaryDirectory() as state_dir:
        config = config_of(
            model,
            {"unpaced": {"budget": ROOMY}},
            pools={"unpaced": {"pace": "none", "engine": ENGINE}},
            templates={
                "trial": {
                    "pool": "unpaced",
                    "budget": {"queries": 100, "per": "366d"},
                    "max_tenants": 10**7,
                }
            },
            service_keys={"b": {"key_sha256": hash_key(key_of("b")), "templates": ["trial"]}},
            state_dir=state_dir,
        )
        with local_service(Config.model_validate(config), Path(), print) as service:
            yield service


async def overhead(service, model):
    """An unpaced first token through the service, against the engine alone. They take turns."""
    through, alone = [], []
    with start(model, threads=1) as worker:
        async with AsyncClient(service.grpc_address, key_of("unpaced")) as client:
            for n in range(320):
                started_s = time.monotonic()
                async for _ in client.generate(secrets.token_hex(16), max_tokens=1):
                    through.append(time.monotonic() - started_s)
                await asyncio.sleep(0.01)
                started_s = time.monotonic()
                await collect(worker, make_request(random_prompt(32, n), 1))
                alone.append(time.monotonic() - started_s)
                await asyncio.sleep(0.01)
    added_ms = 1000 * (np.array(through) - alone)[20:]
    print(f"engine alone {1000 * np.median(alone):.1f} ms; the front adds a median of", end=" ")
    print(f"{np.median(added_ms):.1f} ms, and {np.quantile(added_ms, 0.99):.1f} at p99")


async def meter(service, _model):
    """Admit and Settle for each one-token request, on a ledger that syncs every write."""

    def claim(tenant):
        account = Account(tenant, Amounts(10**9, 10**12, 10**15), 3600)
        return Claim(secrets.token_hex(16), account, None, Amounts(1, 200, 10**6), 30, facts=facts)

    async def request(ledger, tenant):
        started_s = time.monotonic()
        await ledger.admit(held := claim(tenant))
        took_s = time.monotonic() - started_s
        await ledger.settle(Settlement(held.request_id, held.hold))
        return took_s

    async def user(ends_s):
        count = 0
        while time.monotonic() < ends_s:
            await client.complete("Hello", max_tokens=1)
            count += 1
        return count

    facts = json.dumps({"tenant": "t", "as long as a real one": "x" * 500})
    async with AsyncClient(service.grpc_address, key_of("unpaced")) as client:
        with cpu_of("sordino:meter", "valkey-server") as used:
            total = sum(await asyncio.gather(*(user(time.monotonic() + 15) for _ in range(32))))
    costs = {title: f"{1000 * seconds / total:.2f} ms" for title, seconds in used.items()}
    print(f"{total / 15:.0f} requests a second; CPU for each: {costs}")

    ledgers = {}
    for database, tenants in ((1, 10), (2, 10_000)):
        ledger = ledgers[tenants] = Ledger(connect(f"{service.redis_url}?db={database}"))
        for first in range(0, tenants, 50):
            await asyncio.gather(
                *(request(ledger, f"t{n % tenants}") for n in range(first, first + 50))
            )
    took_s = {tenants: [] for tenants in ledgers}
    for _ in range(1000):
        for tenants, ledger in ledgers.items():
            took_s[tenants].append(await request(ledger, f"t{random.randrange(tenants)}"))
    print({n: f"{1000 * statistics.median(each):.2f} ms an Admit" for n, each in took_s.items()})


async def tenants(service, _model):
    """One channel and one service key. Each tenant sends the same prompt in each round."""

    async def visit(name):
        async with at_once:
            client = backend.for_tenant(name)
            return (await client.complete("x" * 33, max_tokens=1)).usage.cached_tokens

    async def median_ms(names):
        took_s = []
        for name in names:
            started_s = time.monotonic()
            await visit(name)
            took_s.append(time.monotonic() - started_s)
        return f"{1000 * statistics.median(took_s):.2f} ms"

    at_once, ingress = asyncio.Semaphore(16), process("sordino:ingress")
    names = [f"{random.choice(['a:b', '{a}', 'a b', '東京'])}{n}" for n in range(5000)]
    async with AsyncClient(service.grpc_address, key_of("b")) as backend:
        print("a whole request, with 10 tenants:", await median_ms(names[:10] * 30))
        print(f"ingress memory before: {ingress.memory_info().rss / 1e6:.1f} MB")
        for round_ in range(5):
            with cpu_of("sordino:ingress") as used:
                hits = await asyncio.gather(*map(visit, names[10:]))
            print(
                f"round {round_}: {sum(map(bool, hits))} hits, "
                f"{ingress.memory_info().rss / 1e6:.1f} MB, "
                f"{1000 * used['sordino:ingress'] / len(hits):.2f} ms of ingress CPU a request"
            )
        print("a whole request, with 5,000:", await median_ms(names[:10] * 30))
        sample = names[10::50]
        budgets = [await backend.for_tenant(name).budget() for name in sample]
        print("queries left of 100:", {each.queries.remaining for each in budgets})
        repeats = [(await visit(name), await visit(name))[1] for name in sample]
        print(f"own repeats that hit: {repeats.count(32)} of {len(sample)}")


def main():
    parts = {each.__name__: each for each in (overhead, meter, tenants)}
    with (
        tempfile.TemporaryDirectory() as folder,
        tiny_service(model := save_tiny(Path(folder))) as service,
    ):
        for name in sys.argv[1:] or parts:
            print(f"\n{name}", flush=True)
            asyncio.run(parts[name](service, model))


if __name__ == "__main__":
    main()
