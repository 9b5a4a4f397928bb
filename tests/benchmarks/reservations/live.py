"""A reservation on the real model, with the chat trace: prompts divided by 8, and answers by 4.

One window is played against a plain unpaced pool, and then against one in which a tenth of the
requests have a reserved share. They are two servers, since a model clock never leaves its cores.
"""

import argparse
import asyncio
import time
from collections import Counter
from pathlib import Path

import numpy as np

from sordino.app.telemetry.reservations import clocks_of, count_stalls
from sordino.metering.presence import EVERY_S, live_board
from sordino.metering.store import connect
from tests.benchmarks.harness import Users, running
from tests.benchmarks.levels.live import Bench, report
from tests.benchmarks.reservations.simulated import RESERVED, with_a_reserved_tenth

POOL = "unpaced"
POOLS = {POOL: {"pace": "none"}}
TENANTS = {f"tenant-{n + 1}": {} for n in range(8)}


async def choose_window(service, args):
    """Measure the plain pool's capacity. Return a window that lasts about `seconds` at the load."""
    bench = Bench(service, args)
    part, seconds = await bench.saturate()
    await bench.redis.aclose()
    report("capacity", requests_per_s=len(part) / seconds, tokens_per_s=bench.tokens_per_s)
    requests = round(args.seconds * args.load * len(part) / seconds)
    return with_a_reserved_tenth(bench.window(args.window, args.load, requests))


async def replay(service, trace):
    """Return each request's call."""
    async with Users(service, POOL) as users:
        # No timed call should pay for its tenant's connection.
        await asyncio.gather(*(users.call(name, 8, 2) for name in (*TENANTS, RESERVED)))
        started_s, tasks = time.monotonic(), []
        for at_s, prompt, output, tenant, *_ in trace:
            await asyncio.sleep(started_s + at_s - time.monotonic())
            tasks.append(users.start(users.call(tenant, prompt, output)))
        return await asyncio.gather(*tasks)


async def read_clock(service):
    """Return the stalls so far, by what was late, and the replica's caution now."""
    await asyncio.sleep(2 * EVERY_S)  # for a notice that is up to date
    async with connect(service.redis_url) as redis:
        notices = await live_board(redis).read()
    (clock,) = clocks_of(POOL, notices).values()
    own = sum(each["stalls"] for each in clock["slices"].values())
    return count_stalls(POOL, notices) | {"reserved": own}, clock["caution"]


async def replay_on_clock(service, trace):
    before, caution_before = await read_clock(service)
    started_s = time.monotonic()
    calls = await replay(service, trace)
    seconds = time.monotonic() - started_s
    after, caution_after = await read_clock(service)
    stalls = {kind: count - before[kind] for kind, count in after.items()}
    report(
        "stalls",
        before_the_window=before,
        in_the_window=stalls,
        seconds=seconds,
        an_hour=3600 * sum(stalls.values()) / seconds,
        caution=[caution_before, caution_after],
    )
    return calls


def figures(calls):
    served = [call for call in calls if not call.error]
    found = {
        "requests": len(calls),
        "errors": Counter(str(call.error) for call in calls if call.error),
    }
    if served:
        found["first_token_s"] = np.percentile([c.first_token_s for c in served], [50, 99]).tolist()
        found["request_s"] = np.percentile([c.total_s for c in served], [50, 99]).tolist()
    return found


def compare(trace, plain_calls, calls):
    for name, is_reserved in (("others", False), ("reserved", True)):
        numbers = [n for n, each in enumerate(trace) if (each.tenant == RESERVED) == is_reserved]
        plain, own = (figures([each[n] for n in numbers]) for each in (plain_calls, calls))
        if "request_s" in plain and "request_s" in own:
            own["ratio"] = own["request_s"][0] / plain["request_s"][0]
        report(f"{name}, plain", **plain)
        report(f"{name}, with the reservation", **own)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--window", type=int, default=0)
    parser.add_argument("--load", type=float, default=0.5)
    parser.add_argument("--share", type=float, default=0.1)
    parser.add_argument("--seconds", type=float, default=130, help="that each replay lasts")
    parser.add_argument("--requests", type=int, default=150, help="that measure the capacity")
    args = parser.parse_args()
    with running(TENANTS | {RESERVED: {}}, POOLS) as service:
        trace = asyncio.run(choose_window(service, args))
        plain_calls = asyncio.run(replay(service, trace))
    with running(TENANTS | {RESERVED: {"reserved_share": args.share}}, POOLS) as service:
        calls = asyncio.run(replay_on_clock(service, trace))
    compare(trace, plain_calls, calls)


if __name__ == "__main__":
    main()
