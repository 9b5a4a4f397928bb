"""What pacing costs in bits, latency and throughput, against an unpaced pool in the same run."""

import argparse
import asyncio
import json
import random
import statistics
import time
from dataclasses import asdict
from pathlib import Path

import psutil

from tests.benchmarks import floods
from tests.benchmarks.harness import ANSWER_TOKENS, PROMPT_TOKENS, Users, running

HONEST = [f"honest-{n}" for n in range(8)]
WIDE = [f"wide-{n}" for n in range(8)]
# Enough to keep the engine busy even while slipped streams wait in the gate at their widest gap.
SATURATING_CLIENTS = 128
WARM_UP_S = 45
FLOOD_LOAD = 0.3


async def saturated_requests_per_s(service, pool, seconds):
    """Answer lengths vary around the usual one, or all the clients would move in one wave.

    Prompt tokens count too, when the first token comes, so that a window rich in prompts and one
    rich in answers weigh alike.
    """
    log, rng = [], random.Random(0)
    async with Users(service, pool) as users:
        for name in WIDE * (SATURATING_CLIENTS // len(WIDE)):

            def call(name=name):
                tokens = rng.randint(ANSWER_TOKENS // 2, ANSWER_TOKENS * 3 // 2)
                return users.call(name, max_tokens=tokens, log=log)

            users.start(floods.repeat(call))
            await asyncio.sleep(0.1)
        await asyncio.sleep(WARM_UP_S)
        opened_s = time.monotonic()
        await asyncio.sleep(seconds)
        tokens = sum(
            1 + PROMPT_TOKENS * (index == 0)
            for call in log
            for index, at_s in enumerate(call.token_times_s)
            if at_s > opened_s
        )
        return tokens / (PROMPT_TOKENS + ANSWER_TOKENS) / seconds


async def honest_traffic(service, pool, per_s, seconds, flood=None):
    """A Poisson process, given its count: sorted uniform times. Both pools get the same one."""
    rng, flood_log = random.Random(0), []
    times_s = sorted(rng.uniform(0, seconds) for _ in range(round(per_s * seconds)))
    async with Users(service, pool) as users:
        for worker in flood(users, flood_log) if flood else ():
            users.start(worker)
        psutil.cpu_percent()
        started_s, tasks = time.monotonic(), []
        for at_s in times_s:
            await asyncio.sleep(started_s + at_s - time.monotonic())
            tasks.append(users.start(users.call(rng.choice(HONEST))))
        calls = await asyncio.gather(*tasks)
        cpu_percent = psutil.cpu_percent()
    leakages = [call.usage.leakage for call in calls if call.usage]
    tokens = sum(len(call.token_times_s) for call in calls)
    served = [call for call in calls if not call.error]
    return {
        "requests": len(calls),
        "failed": len(calls) - len(served),
        "tokens": tokens,
        "slips": sum(leakage.slips for leakage in leakages),
        "bits_per_token": sum(leakage.bits_charged for leakage in leakages) / tokens,
        "first_token_s": statistics.median(call.first_token_s for call in served),
        "request_s": statistics.median(call.total_s for call in served),
        "cpu_percent": cpu_percent,
        "flood_requests": len(flood_log),
    }


async def measure(service, args):
    results = {"pace": asdict(service.policies["paced"].pace)}

    def record(name, result):
        results[name] = result
        print(name, json.dumps(result), flush=True)
        args.json.write_text(json.dumps(results, indent=1) + "\n")

    # In this order, a steady drift in the machine's speed cancels.
    rates = {"unpaced": [], "paced": []}
    for pool in ("unpaced", "paced", "paced", "unpaced"):
        rates[pool].append(await saturated_requests_per_s(service, pool, args.seconds * 0.6))
        record(f"saturated {pool}", rates[pool])
    capacity = statistics.mean(rates["unpaced"])
    for load in args.loads:
        # The target is set at half load, where slips are rare and so need a longer look.
        seconds = args.seconds * (2 if load == 0.5 else 0.75)
        for pool in ("unpaced", "paced"):
            result = await honest_traffic(service, pool, load * capacity, seconds)
            record(f"load {load} {pool}", result)
    for name in args.floods:
        per_s, flood = FLOOD_LOAD * capacity, floods.FLOODS[name]
        record(f"flood {name}", await honest_traffic(service, "paced", per_s, args.seconds, flood))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="where to write the results")
    parser.add_argument("--seconds", type=float, default=120, help="the scale of each measurement")
    parser.add_argument("--loads", type=float, nargs="*", default=[0.5, 0.3, 0.65, 0.8])
    parser.add_argument("--floods", nargs="*", choices=floods.FLOODS, default=floods.FLOODS)
    args = parser.parse_args()
    tenants = {name: {} for name in HONEST} | {name: {"prompt_lanes": 4} for name in WIDE}
    with running(tenants | floods.TENANTS, budget_groups=floods.GROUPS) as service:
        asyncio.run(measure(service, args))


if __name__ == "__main__":
    main()
