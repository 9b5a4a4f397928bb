"""A reservation on public traces, with estimated H100 costs and a cache of 400,000 tokens.

A tenth of the requests, drawn at random, are one tenant's, which has a `reserved_share`. Each ratio
is to the same requests on a plain engine.
"""

import argparse
import itertools
import random
from functools import cache, partial
from pathlib import Path

from sordino.app.config.tenants import Tenant
from sordino.app.planning.figures import Figures
from sordino.app.planning.scenario import Holder, Scenario
from sordino.app.planning.simulation import simulate_pool
from tests.benchmarks.levels.simulated import SHEET, at_load, half

RESERVED, RESERVED_PART = "bank", 0.1
POOLS = ("unpaced", "levels", "mixed")


def scenario_of(pool, share):
    """`mixed` has levels too, and there the reserved tenant has `pace: none`."""
    scenario = Scenario.of(SHEET)
    if pool != "unpaced":
        scenario = scenario.with_levels(2048)
    if pool == "mixed":
        scenario.config.tenants[RESERVED] = Tenant(key_env="UNUSED", pace="none")
    return scenario.with_shares({Holder("tenants", RESERVED): share})


def with_a_reserved_tenth(trace):
    deal = random.Random(0)
    return [a._replace(tenant=RESERVED) if deal.random() < RESERVED_PART else a for a in trace]


def describe(run, plain):
    own, base = Figures.of(run), Figures.of(plain)
    return (
        f"first token {own.median_first_token_s:.3f} / {own.p99_first_token_s:.2f} s "
        f"(plain {base.median_first_token_s:.3f} / {base.p99_first_token_s:.2f}), "
        f"request {own.median_request_s / base.median_request_s:.3f}x "
        f"(plain {base.median_request_s:.2f} s), "
        f"slipped {own.slipped} and refused {own.refused} of {own.requests}"
    )


def play_plain(args, name, load):
    """Return a trace at that load, and what a plain engine makes of it."""
    trace = half(args.traces, name, args.half)[: args.requests]
    trace = with_a_reserved_tenth(at_load(trace, load, args.replicas))
    return trace, simulate_pool(Scenario.of(SHEET).plain(trace, args.replicas), trace)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--requests", type=int, help="from its start. By default, all")
    parser.add_argument("--names", nargs="+", default=["chat", "servegen"], help="of traces")
    parser.add_argument("--loads", type=float, nargs="+", default=[0.3, 0.5])
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=POOLS[:2])
    parser.add_argument("--share", type=float, default=0.1)
    parser.add_argument("--replicas", type=int, default=1)
    args = parser.parse_args()
    plain_of = cache(partial(play_plain, args))
    for pool, name, load in itertools.product(args.pools, args.names, args.loads):
        trace, plain = plain_of(name, load)
        run = simulate_pool(scenario_of(pool, args.share).simulated(trace, args.replicas), trace)
        print(f"{name}, {load:.0%}, {pool}: {run.stalls} stalls in {run.seconds:.0f} s")
        print("  others  ", describe(run.without([RESERVED]), plain.without([RESERVED])))
        reserved = describe(run.of_tenants([RESERVED]), plain.of_tenants([RESERVED]))
        print("  reserved", reserved, flush=True)


if __name__ == "__main__":
    main()
