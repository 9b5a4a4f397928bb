"""Pace levels on the real model, with the chat trace: prompts divided by 8, and answers by 4."""

import argparse
import asyncio
import json
import time
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from sordino.app.planning.figures import Figures
from sordino.app.planning.runs import SimulatedPool
from sordino.app.planning.simulation import simulate_pool
from sordino.app.planning.trace import retimed
from sordino.metering.levels.board import LevelBoard
from sordino.metering.store import connect, redis_key
from sordino.replicas.engine.worker import EngineWorker
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from tests.benchmarks.harness import MODEL, UNLIMITED, Users, Words, running
from tests.benchmarks.levels.simulated import half
from tests.replicas.models import download

POOLS = {"paced": {"pace": "auto", "adapt_bits": 2048}, "unpaced": {"pace": "none"}}
TENANTS = {f"tenant-{n + 1}": {"budget": {"concurrent": 64, "bits": 4096}} for n in range(8)}
OTHERS = {name: {"guaranteed_cache_tokens": 0, "budget": {}} for name in ("chatter", "copier")}
OTHERS |= {"trial": {"budget": UNLIMITED | {"concurrent": 16}}}
PARTS = ("loads", "overload", "floods", "turns", "idle")
TRIALS = {f"trial-{n}": {"budget": {}} for n in range(4)}
SMALL_CACHE_TOKENS = 8192
CLIENTS = 48


class Bench:
    def __init__(self, service, costs, args):
        self.service, self.costs, self.args = service, costs, args
        self.redis = connect(service.redis_url)
        self.board = LevelBoard(self.redis)
        self.trace = [
            each._replace(prompt_tokens=max(1, each[1] // 8), output_tokens=max(1, each[2] // 4))
            for each in half(args.traces, "chat", args.half)
        ]

    def window(self, number, load, requests=None):
        """Windows lie a thousand requests apart. Load is by tokens, which cost about alike."""
        part = self.trace[number * 1000 :][: requests or self.args.requests]
        seconds = sum(each[1] + each[2] for each in part) / self.tokens_per_s / load
        return retimed(part, seconds / (part[-1].at_s - part[0].at_s))

    async def saturate(self):
        async def client():
            while waiting:
                _, prompt, output, tenant, _ = waiting.pop()
                await users.call(tenant, prompt, output)

        part = self.trace[: self.args.requests]
        waiting, started_s = list(part), time.monotonic()
        async with Users(self.service, "unpaced") as users:
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
        seconds = time.monotonic() - started_s
        self.tokens_per_s = sum(each[1] + each[2] for each in part) / seconds
        return part, seconds

    async def measure_capacity(self):
        part, seconds = await self.saturate()
        # Here the front and the clients take CPU from the engine, whose costs were measured alone.
        alone = SimulatedPool(self.costs, EngineSettings("", max_rows=CLIENTS), None)
        run = simulate_pool(alone, [each._replace(at_s=0) for each in part])
        self.crowding = seconds / run.seconds
        rates = {"requests_per_s": len(part) / seconds, "tokens_per_s": self.tokens_per_s}
        report("capacity", **rates, crowding=self.crowding)

    def predict(self, pool, trace, crowding):
        costs = StepCosts(*(price * crowding for price in self.costs.prices()))
        simulated = SimulatedPool(costs, EngineSettings(""), None)
        if tariff := self.service.policies[pool].tariff:
            fullness = self.args.fullness
            simulated = replace(simulated, tariff=tariff, adapt_bits=2048, fullness=fullness)
        return Figures.of(simulate_pool(simulated, trace)).median_request_s

    async def replay(self, pool, trace, flood=None):
        await self.refill()
        before = await self.board.read("paced")
        async with Users(self.service, pool) as users:
            for worker in flood(users) if flood else ():
                users.start(worker)
            started_s, tasks = time.monotonic(), []
            for at_s, prompt, output, tenant, _ in trace:
                await asyncio.sleep(started_s + at_s - time.monotonic())
                tasks.append(users.start(users.call(tenant, prompt, output)))
            self.calls = calls = await asyncio.gather(*tasks)
        after = await self.board.read("paced")
        served, bits = [call for call in calls if not call.error], Counter()
        for each, call in zip(trace, calls, strict=True):
            bits[each.tenant] += call.usage.leakage.bits_charged if call.usage else 0
        refill = 2048 * (after.now_s - before.now_s) / 3600
        return {
            "requests": len(calls),
            "errors": Counter(
                f"{c.error.resource} {c.error.retry_after_s}" for c in calls if c.error
            ),
            "slipped": sum(call.usage.leakage.slips > 0 for call in served),
            "bits_per_million": 1e6 * bits.total() / sum(len(c.token_times_s) for c in served),
            "most_bits": max(bits.values()),
            "first_token_s": np.percentile([c.first_token_s for c in served], [50, 99]).tolist(),
            "request_s": np.percentile([c.total_s for c in served], [50, 99]).tolist(),
            # At most, since a full bucket takes no refill.
            "pool_bits": (before.balance - after.balance) / 1e6 + refill,
            "pool_bits_left": after.balance / 1e6,
        }

    async def refill(self):
        """So that no run depends on those before it."""
        for fullness in (1, self.args.fullness):
            await self.redis.hset(redis_key("level", "paced"), "balance", int(2048e6 * fullness))
            await self.calm()

    async def calm(self, patience_s=20):
        """The seconds until level 0, or None."""
        started_s = time.monotonic()
        while (await self.board.read("paced")).level:
            if time.monotonic() - started_s > patience_s:
                return None
            await asyncio.sleep(0.5)
        return time.monotonic() - started_s

    async def loads(self):
        for number in self.args.windows:
            for load in self.args.loads:
                trace = self.window(number, load)
                for pool in ("unpaced", "paced"):
                    report(
                        f"window {number} load {load} {pool}",
                        **await self.replay(pool, trace),
                        predicted_s=self.predict(pool, trace, self.crowding),
                        predicted_alone_s=self.predict(pool, trace, 1),
                    )

    async def overload(self):
        trace = [each for each in self.window(4, 1.5, 600) if each.at_s < 120]
        live = await self.replay("paced", trace)
        report("overload", **live, level_0_after_s=await self.calm(600))

    async def floods(self):
        async def always(users, prompt, output):
            while True:
                if (await users.call("trial", prompt, output)).error:
                    await asyncio.sleep(1)

        async def bursts(users):
            while True:
                for n in range(16):
                    users.start(users.call("trial", *((500, 4) if n % 2 else (32, 128))))
                await asyncio.sleep(30)

        trace = self.window(5, 0.3)
        for name, flood in {
            "none": None,
            "steady": lambda u: [always(u, *each) for each in [(500, 4), (32, 128)] * 8],
            "bursts": lambda users: [bursts(users)],
        }.items():
            report(f"flood {name}", **await self.replay("paced", trace, flood))

    async def whole_cache(self):
        """Accounts with the default budget each keep one request going that fills the cache."""

        async def always(users, name):
            await asyncio.sleep(10)
            while True:
                if (await users.call(name, SMALL_CACHE_TOKENS - 192, 128)).error:
                    await asyncio.sleep(1)

        def flood(accounts, users):
            return [always(users, name) for name in list(TRIALS)[:accounts]]

        trace = self.window(5, 0.3)
        for accounts in (0, 1, 4):
            live = await self.replay("paced", trace, partial(flood, accounts))
            report(f"whole cache, {accounts} accounts", **live)

    async def turns(self):
        """Like a template's tenants, these have no guaranteed cache."""
        await self.refill()
        history = Words().prompt(1850)[0]
        async with Users(self.service, "paced") as users:
            short = await users.call("copier", 24, 16)
            turns = []
            for _ in range(6):
                history += Words().prompt(24)[0]
                turns.append(await users.call("chatter", history, 16))
            copy = await users.call("copier", history, 16)
        for name, call in [("short", short), *enumerate(turns, 1), ("copy", copy)]:
            report(f"turn {name}", first_token_s=call.first_token_s, **summary(call))

    async def idle(self):
        longest = self.service.policies["paced"].context_tokens - 64
        async with Users(self.service, "paced") as users:
            for name, tokens in zip(TENANTS, (1, 64, 512, 2048, longest), strict=False):
                await self.calm()
                call = await users.call(name, tokens, 64)
                report("idle", first_token_s=call.first_token_s, **summary(call))


def summary(call):
    usage = call.usage
    sizes = {"prompt": usage.prompt_tokens, "cached": usage.cached_tokens}
    return sizes | {"slips": usage.leakage.slips, "bits": usage.leakage.bits_charged}


def report(name, **figures):
    print(name, json.dumps(figures), flush=True)


async def measure_costs():
    worker = EngineWorker(EngineSettings(download(MODEL)))
    try:
        return await worker.measure(8, 256)
    finally:
        worker.close()


async def measure(service, costs, args):
    bench = Bench(service, costs, args)
    if {"loads", "overload", "floods", "whole_cache"} & {*args.parts}:
        await bench.measure_capacity()
    for part in args.parts:
        await getattr(bench, part)()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--windows", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--loads", type=float, nargs="+", default=[0.5, 0.3])
    parser.add_argument("--requests", type=int, default=250)
    parser.add_argument("--fullness", type=float, default=1, help="of the pool's bucket at a start")
    parser.add_argument("--whole-cache", action="store_true", help="that flood, on a small cache")
    args = parser.parse_args()
    tenants, pools = TENANTS | OTHERS, POOLS
    if args.whole_cache:
        args.parts, unbacked = ["whole_cache"], {"guaranteed_cache_tokens": 0}
        tenants = {name: each | unbacked for name, each in (TENANTS | TRIALS).items()}
        pools = POOLS | {
            "paced": POOLS["paced"] | {"engine": {"kv_cache_tokens": SMALL_CACHE_TOKENS}}
        }
    report("costs", **asdict(costs := asyncio.run(measure_costs())))
    with running(tenants, pools) as service:
        asyncio.run(measure(service, costs, args))


if __name__ == "__main__":
    main()
