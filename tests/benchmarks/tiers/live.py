"""Flex work on the real model: one tenant's batch beside its own chats, and beside the trace."""

import argparse
import asyncio
import time
from pathlib import Path

import numpy as np

from tests.benchmarks.harness import Users, running
from tests.benchmarks.levels.live import POOLS, TENANTS, Bench, report

FIXED = {"fixed": {"pace": "auto"}}
BATCHERS = {name: {"budget": {}} for name in ("acme", "batch-0", "batch-1")}


async def batch(service, pool, requests):
    """One tenant, on the default budget. It chats throughout, one call at a time."""

    async def chat(calls, is_done):
        while not is_done():
            calls.append(await users.call("acme", 32, 16))
            await asyncio.sleep(1)

    async with Users(service, pool) as users:
        idle, beside = [], []
        await chat(idle, lambda: len(idle) == 10)
        started_s = time.monotonic()
        sent = asyncio.gather(*(users.call("acme", tier="flex") for _ in range(requests)))
        await asyncio.sleep(0.1)
        await chat(beside, sent.done)
        seconds, flex = time.monotonic() - started_s, await sent
    idle_s = np.median([call.first_token_s for call in idle])
    ratios = [call.first_token_s / idle_s for call in beside]
    report(
        f"batch, {pool}",
        served=sum(not call.error for call in flex),
        seconds=seconds,
        bits=sum(call.usage.leakage.bits_charged for call in flex + beside if call.usage),
        chats=len(beside),
        idle_first_token_s=idle_s,
        times_idle=np.percentile(ratios, [50, 99, 100]).tolist(),
        over=[(n, round(ratio, 2)) for n, ratio in enumerate(ratios) if ratio > 1.5],
    )


async def fill(bench, number):
    """The chat trace at 40% load, alone and beside two tenants with flex work always waiting."""

    async def always(users, name):
        while True:
            _, prompt, output, *_ = next(waiting)
            await users.call(name, prompt, output, flex, tier="flex")

    def flood(users):
        return [always(users, f"batch-{n % 2}") for n in range(48)]

    trace = bench.window(number, 0.4)
    for workers in (None, flood):
        waiting, flex, started_s = iter(bench.trace[5000:]), [], time.monotonic()
        figures = await bench.replay("paced", trace, workers)
        usages = [call.usage for call in flex if call.ended_s and not call.error]
        tokens = sum(each[1] + each[2] for each in trace) + sum(u.total_tokens for u in usages)
        report(
            f"window {number}, {'with' if workers else 'no'} flex",
            **figures,
            work=tokens / (time.monotonic() - started_s) / bench.tokens_per_s,
            flex_served=len(usages),
            flex_bits=sum(each.leakage.bits_charged for each in usages),
        )


async def measure(service, args):
    for pool in args.pools:
        await batch(service, pool, args.batch)
    if args.windows:
        await (bench := Bench(service, args)).measure_capacity()
        for number in args.windows:
            await fill(bench, number)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--pools", nargs="*", choices=[*POOLS, *FIXED], default=["paced", "fixed"])
    parser.add_argument("--batch", type=int, default=200)
    parser.add_argument("--windows", type=int, nargs="*", default=[0])
    parser.add_argument("--requests", type=int, default=250)
    parser.set_defaults(half="second", fullness=1)
    args = parser.parse_args()
    with running(TENANTS | BATCHERS, POOLS | FIXED) as service:
        asyncio.run(measure(service, args))


if __name__ == "__main__":
    main()
