"""The live chat windows of `levels.live`, on vLLM, with the replica's queue or without."""

import argparse
import asyncio
import os
from pathlib import Path

from tests.benchmarks.harness import running
from tests.benchmarks.levels.live import POOLS, TENANTS, Bench, report
from tests.vllm import cpu_engine


async def measure(service, args):
    bench = Bench(service, args)
    if args.capacity:
        bench.tokens_per_s = args.capacity
    else:
        await bench.saturate()
        report("capacity", tokens_per_s=bench.tokens_per_s)
    for number in args.windows:
        report(f"window {number}", **await bench.replay("paced", bench.window(number, args.load)))
    if not args.capacity:
        report(
            "the first, unpaced",
            **await bench.replay("unpaced", bench.window(args.windows[0], args.load)),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", help="its program")
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--windows", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--load", type=float, default=0.5)
    parser.add_argument("--requests", type=int, default=250)
    parser.add_argument("--capacity", type=float, help="tokens a second, from an earlier run")
    parser.add_argument("--no-queue", action="store_true")
    parser.set_defaults(fullness=1)
    args = parser.parse_args()
    if args.no_queue:
        os.environ["PYTHONPATH"] = str(Path(__file__).with_name("no_queue"))
    names = ["paced"] if args.capacity else POOLS
    pools = {name: POOLS[name] | {"engine": cpu_engine([args.vllm])} for name in names}
    with running(TENANTS, pools) as service:
        asyncio.run(measure(service, args))


if __name__ == "__main__":
    main()
