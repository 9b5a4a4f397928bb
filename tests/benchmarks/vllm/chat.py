"""The live chat windows of `levels.live` on vLLM: unpaced, paced, and paced behind the queue."""

import argparse
import asyncio
import contextlib
import itertools
import os
import signal
from pathlib import Path

import psutil

from tests.benchmarks.harness import Users, running
from tests.benchmarks.levels.live import POOLS, TENANTS, Bench, report
from tests.vllm import cpu_engine, servers_among

ARMS = "unpaced", "paced", "queued"


async def warm_up(service, pool):
    """A vLLM's first requests are several times slower, and so are those after a long rest."""
    async with Users(service, pool) as users:
        calls = await asyncio.gather(*(users.call(name, 64, 8) for name in TENANTS))
    report(f"warming {pool}", slipped=sum(call.usage.leakage.slips > 0 for call in calls))


@contextlib.contextmanager
def queued_vllm_stopped():
    """Its replica sends it a call whenever it is idle, which would take the others' cores."""
    servers = servers_among(psutil.Process().children(recursive=True))
    queued = [each for each in servers if "--scheduler-cls" not in each.cmdline()]
    for server in queued:
        os.killpg(server.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for server in queued:
            os.killpg(server.pid, signal.SIGCONT)


async def measure(service, args):
    """The pools take turns at each window. Each paced one starts with a quarter of its bucket."""
    bench = Bench(service, args)
    with queued_vllm_stopped():
        await warm_up(service, "unpaced")
        await bench.measure_capacity()
    for number, pool in itertools.product(args.windows, args.arms):
        await asyncio.sleep(3)  # so that the queued one is heard from, and is not taken for hung
        with contextlib.nullcontext() if pool == "queued" else queued_vllm_stopped():
            await warm_up(service, pool)
            live = await bench.replay(pool, bench.window(number, args.load))
        report(f"window {number} {pool}", **live)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", help="its program")
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--windows", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--load", type=float, default=0.5)
    parser.add_argument("--requests", type=int, default=250)
    parser.add_argument("--no-queue", dest="arms", action="store_const", const=ARMS[:2])
    parser.set_defaults(fullness=0.25, arms=ARMS)
    args = parser.parse_args()
    pools = {name: POOLS[name] | {"engine": cpu_engine([args.vllm])} for name in POOLS}
    # A CPU ignores this flag, and so it only makes vLLM keep its own scheduler.
    pools["queued"] = POOLS["paced"] | {"engine": cpu_engine([args.vllm], "--async-scheduling")}
    with running(TENANTS, {name: pools[name] for name in args.arms}) as service:
        asyncio.run(measure(service, args))


if __name__ == "__main__":
    main()
