"""How far a busy neighbour moves an observer's timing, paced and unpaced."""

import argparse
import asyncio
import itertools
import random

import numpy as np
import psutil

from tests.benchmarks.harness import Users, running

BLOCK = 5  # samples taken each time the neighbour is switched on or off
LEAD_S = 2
OBSERVER_PROMPT, OBSERVER_TOKENS = 16, 5
FEATURES = {
    "first token": lambda call: call.first_token_s,
    "total": lambda call: call.total_s,
    "longest gap": lambda call: max(b - a for a, b in itertools.pairwise(call.token_times_s)),
}


async def be_busy(users, per_s):
    while True:
        users.start(users.call("neighbour"))
        await asyncio.sleep(1 / per_s)


async def sample(service, pool, samples, per_s):
    blocks, cpu = {False: [], True: []}, {False: [], True: []}
    async with Users(service, pool) as users:
        await users.call("observer", OBSERVER_PROMPT, OBSERVER_TOKENS)
        for _ in range(samples // BLOCK):
            for busy in random.sample([False, True], 2):
                if busy:
                    users.start(be_busy(users, per_s))
                await asyncio.sleep(LEAD_S)
                psutil.cpu_percent()
                blocks[busy].append(
                    [
                        await users.call("observer", OBSERVER_PROMPT, OBSERVER_TOKENS)
                        for _ in range(BLOCK)
                    ]
                )
                cpu[busy].append(psutil.cpu_percent())
                await users.stop()
    return blocks, cpu


def report(pool, blocks, cpu):
    slips = [sum(c.usage.leakage.slips for b in blocks[busy] for c in b) for busy in (False, True)]
    print(
        f"\n{pool}: {len(blocks[True]) * BLOCK} samples an arm; CPU {np.mean(cpu[False]):.0f}% "
        f"idle arm, {np.mean(cpu[True]):.0f}% busy arm; slips {slips[0]} and {slips[1]}"
    )
    rng = np.random.default_rng(0)
    for name, feature in FEATURES.items():
        idle, busy = (
            1000 * np.array([[feature(call) for call in block] for block in blocks[arm]])
            for arm in (False, True)
        )
        # Whole blocks are resampled, since samples within one share the machine's mood.
        shifts = [
            np.median(rng.choice(busy, len(busy))) - np.median(rng.choice(idle, len(idle)))
            for _ in range(10_000)
        ]
        low, high = np.percentile(shifts, [2.5, 97.5])
        print(
            f"  {name:<12} idle median {np.median(idle):8.1f} ms, shift "
            f"{np.median(busy) - np.median(idle):+8.2f} ms (95%: {low:+.2f} to {high:+.2f})",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100, help="in each arm")
    parser.add_argument("--rate", type=float, default=0.6, help="the neighbour's requests a second")
    args = parser.parse_args()
    with running({"observer": {}, "neighbour": {"prompt_lanes": 4}}) as service:

        async def both_pools():
            for pool in service.pools:
                report(pool, *await sample(service, pool, args.samples, args.rate))

        asyncio.run(both_pools())


if __name__ == "__main__":
    main()
