"""The price of protection: the most load at which 99% of requests meet both targets.

./run bench price simulated TRACES
./run bench price live TRACES

A request meets them if its first token is in time, and so is its mean gap after that. One that is
refused or fails does not. Loads are parts of the unpaced capacity. Nothing was tuned for this.
"""

import argparse
import asyncio
import bisect
import functools
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

from sordino.app.planning.figures import Figures
from sordino.app.planning.simulation import simulate_pool
from tests.benchmarks.harness import running
from tests.benchmarks.levels import live, simulated
from tests.benchmarks.levels.live import report

# Seconds to the first token, and for each one after it.
GPU_TARGETS, CPU_TARGETS = [(5, 0.05), (15, 0.1)], [(5, 0.25), (15, 0.5)]
ENOUGH = 0.99


def part_within(target, times, requests):
    """`times` has each served request's first token, its end and its tokens."""
    first_s, gap_s = target
    met = (first <= first_s and end - first <= gap_s * (n - 1) + 0.01 for first, end, n in times)
    return sum(met) / requests


def simulate(traces, case):
    @functools.cache
    def play(percent):
        trace = simulated.at_load(simulated.half(traces, name, "second"), percent / 100)
        run = simulate_pool(simulated.pool(trace, adapt_bits), trace)
        times = [(each.first_s, each.request_s, each.arrival.output_tokens) for each in run.served]
        parts = {target: part_within(target, times, len(trace)) for target in GPU_TARGETS}
        figures = asdict(Figures.of(run))
        report(f"  {name} {adapt_bits} {percent}%", within=list(parts.values()), **figures)
        return parts, figures

    (name, adapt_bits), percents = case, range(5, 100, 5)
    for target in GPU_TARGETS:
        met = bisect.bisect(percents, False, key=lambda each, t=target: play(each)[0][t] < ENOUGH)
        most = percents[met - 1] if met else 0
        report(f"{name} {adapt_bits} {target}", most=most, **(play(most)[1] if most else {}))


async def replay(service, args):
    bench = live.Bench(service, args)
    await bench.saturate()
    report("capacity", tokens_per_s=bench.tokens_per_s)
    for pool in ("unpaced", "paced"):
        for load in sorted(args.loads, reverse=True):
            figures = await bench.replay(pool, bench.window(args.window, load))
            served = [call for call in bench.calls if not call.error]
            times = [(c.first_token_s, c.total_s, len(c.token_times_s)) for c in served]
            within = [part_within(target, times, len(bench.calls)) for target in CPU_TARGETS]
            report(f"{pool} {load}", within=within, **figures)
            if min(within) >= ENOUGH:
                break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("how", choices=("simulated", "live"))
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--loads", type=float, nargs="+", default=[0.8, 0.65, 0.5, 0.35, 0.2])
    parser.add_argument("--window", type=int, default=0)
    # A fuller bucket would buy a run of a few minutes a pace that the pool could not keep up.
    parser.set_defaults(half="second", requests=400, fullness=0.25)
    if (args := parser.parse_args()).how == "simulated":
        cases = [(name, bits) for name in simulated.FILES for bits in (None, 2048, 0)]
        with ProcessPoolExecutor() as workers:
            list(workers.map(functools.partial(simulate, args.traces), cases))
    else:
        with running(live.TENANTS, live.POOLS) as service:
            asyncio.run(replay(service, args))


if __name__ == "__main__":
    main()
