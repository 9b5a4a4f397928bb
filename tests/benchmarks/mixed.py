"""Paced trials beside unpaced tenants, on public traces with estimated H100 costs.

A tenth of the requests, drawn at random, are trials'. Each ratio is to the same requests in an
unpaced pool. In a flood, trials also ask for twice what the engine can do, and each ratio is to the
same pool without that.
"""

import argparse
import itertools
import random
from pathlib import Path

from sordino.app.config.schema import Config
from sordino.app.planning.figures import Figures
from sordino.app.planning.runs import Arrival
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.simulation import simulate_pool
from tests.benchmarks.levels.simulated import SHEET, at_load, half

TRIAL_PART, TRIALS = 0.1, [f"trial-{n}" for n in range(8)]
FLOODERS = [f"flooder-{n}" for n in range(16)]
FLOODS = {"prompts": (8000, 16), "streams": (64, 1000)}  # the tokens of a prompt and of an answer


def scenario_of(unpaced, *, weight=1, adapt_bits=2048, has_server=False, sheet=SHEET, **tenants):
    """The unpaced tenants together weigh `weight` times what the paced template does."""
    key = {"key_env": "UNUSED"}
    engine = sheet.engine.model_dump(exclude_unset=True)
    if has_server:
        engine["backend"] = "vllm"
    config = Config(
        model="unused",
        pools={"shared": {"adapt_bits": adapt_bits, "engine": engine}},
        templates={"trial": {"weight": len(unpaced)}},
        tenants={name: key | {"pace": "none", "weight": weight} for name in unpaced}
        | {name: key | settings for name, settings in tenants.items()},
    )
    return Scenario(config, "shared", sheet)


def with_trials(trace):
    deal = random.Random(0)
    return [
        each._replace(tenant=deal.choice(TRIALS)) if deal.random() < TRIAL_PART else each
        for each in trace
    ]


def flood(name, tenants, until_s, sheet=SHEET, load=2):
    like = Arrival(0, *FLOODS[name], "")
    apart_s, turns = sheet.work_s(like) / load, itertools.cycle(tenants)
    count = int(until_s / apart_s)
    return [like._replace(at_s=n * apart_s, tenant=next(turns)) for n in range(count)]


def merged(*traces):
    return sorted(itertools.chain(*traces), key=lambda each: each.at_s)


def describe(run, base):
    own, other = Figures.of(run), Figures.of(base)
    return (
        f"request {own.median_request_s / other.median_request_s:.3f}x, "
        f"first token {own.median_first_token_s:.3f} / {own.p99_first_token_s:.2f} s "
        f"({other.median_first_token_s:.3f} / {other.p99_first_token_s:.2f}), "
        f"slipped {own.slipped} and refused {own.refused} of {own.requests}"
    )


def play(args, name, load):
    trace = with_trials(at_load(half(args.traces, name, args.half)[: args.requests], load))
    rest = {each.tenant for each in trace}.difference(TRIALS)
    scenario = scenario_of(rest, weight=args.weight, has_server=args.server)
    pool = scenario.simulated(trace)
    run = simulate_pool(pool, trace)
    levels = sorted({level for _, level in run.levels})
    print(f"{name}, {load:.0%}, a paced share of {pool.paced_share}: levels {levels}")
    if not args.floods:
        plain = simulate_pool(scenario.plain(trace), trace)
        print("  the rest", describe(run.of_tenants(rest), plain.of_tenants(rest)))
        print("  trials  ", describe(run.of_tenants(TRIALS), plain.of_tenants(TRIALS)), flush=True)
    for kind in args.floods:
        flooded = simulate_pool(pool, merged(trace, flood(kind, FLOODERS, trace[-1].at_s)))
        figures = describe(flooded.of_tenants(rest), run.of_tenants(rest))
        print(f"  the rest, in a flood of {kind}: {figures}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--requests", type=int, default=6000, help="from its start")
    parser.add_argument("--names", nargs="+", default=["chat", "servegen"], help="of traces")
    parser.add_argument("--loads", type=float, nargs="+", default=[0.3, 0.5])
    parser.add_argument("--weight", type=int, default=1, help="3 leaves trials a quarter")
    parser.add_argument("--server", action="store_true", help="play vLLM behind its queue")
    parser.add_argument("--floods", nargs="+", choices=FLOODS, default=[])
    args = parser.parse_args()
    for name, load in itertools.product(args.names, args.loads):
        play(args, name, load)


if __name__ == "__main__":
    main()
