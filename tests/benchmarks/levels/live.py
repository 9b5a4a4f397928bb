"""Pace levels on the real model, with the chat trace: prompts divided by 8, and answers by 4."""

import argparse
import asyncio
import json
import time
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from sordino.app.cli.planning.calibrate import measured_costs
from sordino.app.config.schema import Config, PaceConfig
from sordino.app.planning.options import try_pool
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.trace import retimed
from sordino.metering.levels.board import LevelBoard
from sordino.metering.levels.prices import level_prices
from sordino.metering.store import connect
from tests.benchmarks.harness import MODEL, UNLIMITED, Users, Words, running
from tests.benchmarks.levels.simulated import half
from tests.metering.levels import start_afresh
from tests.server import config_of

POOLS = {"paced": {"pace": "auto", "adapt_bits": 2048}, "unpaced": {"pace": "none"}}
TENANTS = {f"tenant-{n + 1}": {"budget": {"concurrent": 64, "bits": 4096}} for n in range(8)}
OTHERS = {name: {"guaranteed_cache_tokens": 0, "budget": {}} for name in ("chatter", "copier")}
OTHERS |= {"trial": {"budget": UNLIMITED | {"concurrent": 16}}}
PARTS = ("loads", "overload", "frozen", "floods", "turns", "idle")
TRIALS = {f"trial-{n}": {"budget": {}} for n in range(4)}
SMALL_CACHE_TOKENS = 8192
CLIENTS = 48


class Bench:
    def __init__(self, service, args, sheet=None):
        self.service, self.args, self.sheet = service, args, sheet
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
                _, prompt, output, tenant, *_ = waiting.pop()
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
        report("capacity", requests_per_s=len(part) / seconds, tokens_per_s=self.tokens_per_s)

    def predict(self, trace):
        """What `sordino plan` says of a window, given the pace that the pool has."""
        pace = PaceConfig(**asdict(self.service.policies["paced"].pace))
        scenario = Scenario.of(self.sheet).with_pool(pace=pace, adapt_bits=2048)
        option = try_pool(scenario.simulated(trace), self.sheet, trace)
        return {"unpaced": option.unpaced, "paced": option.paced}

    async def replay(self, pool, trace, flood=None, afresh=True):
        paced = "paced" if pool == "unpaced" else pool
        if afresh:
            await self.refill(paced)
        before = await self.board.read(paced, level_prices(2048))
        async with Users(self.service, pool) as users:
            for worker in flood(users) if flood else ():
                users.start(worker)
            started_s, tasks = time.monotonic(), []
            for at_s, prompt, output, tenant, *_ in trace:
                await asyncio.sleep(started_s + at_s - time.monotonic())
                tasks.append(users.start(users.call(tenant, prompt, output)))
            self.calls = calls = await asyncio.gather(*tasks)
        after = await self.board.read(paced, level_prices(2048))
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
            "seconds": after.now_s - before.now_s,
            "latest_changes": [(each.level, each.thrift) for each in after.changes],
        }

    async def refill(self, pool="paced"):
        await start_afresh(self.redis, pool, 2048, self.args.fullness)

    async def calm(self, patience_s=20):
        """The seconds until level 0, or None."""
        started_s = time.monotonic()
        while (await self.board.read("paced")).level:
            if time.monotonic() - started_s > patience_s:
                return None
            await asyncio.sleep(0.5)
        return time.monotonic() - started_s

    async def loads(self):
        """A pool's windows follow each other at once, so no idle time pays for its levels."""
        for load in self.args.loads:
            traces = {number: self.window(number, load) for number in self.args.windows}
            for pool in ("unpaced", "paced"):
                await self.refill()
                for number, trace in traces.items():
                    live = await self.replay(pool, trace, afresh=False)
                    report(f"window {number} load {load} {pool}", **live)
            for number, trace in traces.items():
                for pool, figures in self.predict(trace).items():
                    report(f"window {number} load {load} {pool}, planned", **asdict(figures))

    async def overload(self):
        trace = [each for each in self.window(4, 1.5, 600) if each.at_s < 120]
        live = await self.replay("paced", trace)
        report("overload", **live, level_0_after_s=await self.calm(600))
        await start_afresh(self.redis, "paced", 2048, 0)
        report("overload from an empty bucket", **await self.replay("paced", trace, afresh=False))

    async def frozen(self):
        """Redis stops for a second, five times, each while eight long streams run."""
        await self.refill()
        ledger = psutil.Process((await self.redis.info("server"))["process_id"])
        async with Users(self.service, "paced") as users:
            for _ in range(5):
                calls = [users.start(users.call(name, 64, 200)) for name in TENANTS]
                await asyncio.sleep(3)
                running = sum(not call.done() for call in calls)
                ledger.suspend()
                try:
                    await asyncio.sleep(1)
                finally:
                    ledger.resume()
                slips = [call.usage.leakage.slips for call in await asyncio.gather(*calls)]
                report("frozen", running=running, slips=slips)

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


async def measure(service, sheet, args):
    bench = Bench(service, args, sheet)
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
    parser.add_argument("--loads", type=float, nargs="+", default=[0.5])
    parser.add_argument("--requests", type=int, default=250)
    parser.add_argument(
        "--fullness", type=float, default=0.25, help="of the pool's bucket at a start"
    )
    parser.add_argument("--whole-cache", action="store_true", help="that flood, on a small cache")
    args = parser.parse_args()
    tenants, pools = TENANTS | OTHERS, POOLS
    if args.whole_cache:
        args.parts, unbacked = ["whole_cache"], {"guaranteed_cache_tokens": 0}
        tenants = {name: each | unbacked for name, each in (TENANTS | TRIALS).items()}
        pools = POOLS | {
            "paced": POOLS["paced"] | {"engine": {"kv_cache_tokens": SMALL_CACHE_TOKENS}}
        }
    sheet = None
    if "loads" in args.parts:
        config = Config.model_validate(config_of(MODEL, {"any": {}}))
        report("costs", **asdict((sheet := measured_costs(config, Path(), "shared")).costs))
    with running(tenants, pools) as service:
        asyncio.run(measure(service, sheet, args))


if __name__ == "__main__":
    main()
