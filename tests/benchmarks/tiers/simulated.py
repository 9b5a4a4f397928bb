"""Flex work that is always waiting, beside the chat trace, with estimated H100 costs."""

import argparse
import json
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from sordino.app.planning.figures import Figures
from sordino.app.planning.simulation import simulate_pool
from tests.benchmarks.levels.simulated import SHEET, at_load, half, pool

# `adapt_bits`, and the gap at level 0 if it is not the calibrated one.
PACES = {"auto": (2048, None), "30 ms": (2048, 30), "fixed 30 ms": (0, 30)}
# Tenants that send flex work, and the slots of each.
BATCHES = {
    "none": (0, 0),
    "32x16": (32, 16),
    "1x1024": (1, 1024),
}


def backlog(trace, tenants, seconds):
    """More than the engine could do in that time."""
    rng, work_s, arrivals = random.Random(0), 0, []
    while tenants and work_s < 1.2 * seconds:
        own = {"at_s": 0, "tenant": f"batch-{len(arrivals) % tenants}", "tier": "flex"}
        arrivals.append(rng.choice(trace)._replace(**own))
        work_s += SHEET.work_s(arrivals[-1])
    return arrivals


def tokens_per_s(run, seconds):
    """Of the requests that the engine finished, after a tenth of the time to fill up."""
    done = (each.arrival for each in run.served if seconds / 10 < each.made_s <= seconds)
    return sum(each.prompt_tokens + each.output_tokens for each in done) / (0.9 * seconds)


def saturated(trace):
    seconds, slots = 120, {f"batch-{n}": 64 for n in range(8)}
    unpaced = replace(pool(trace, None), flex_slots=slots, flex_wait_s=seconds)
    return tokens_per_s(simulate_pool(unpaced, backlog(trace, 8, 1.5 * seconds)), seconds)


def play(trace, most_per_s, args, job):
    (adapt_bits, token_ms), (tenants, slots) = PACES[job[0]], BATCHES[job[1]]
    paced, seconds = pool(trace, adapt_bits), trace[-1].at_s
    pace = replace(paced.tariff.pace, **{"token_ms": token_ms} if token_ms else {})
    paced = replace(
        paced,
        tariff=replace(paced.tariff, pace=pace),
        flex_slots={f"batch-{n}": slots for n in range(tenants)},
        flex_wait_s=seconds,
    )
    run = simulate_pool(paced, backlog(trace, tenants, seconds) + trace, args.seed)
    figures = {"work": tokens_per_s(run, seconds) / most_per_s}
    for tier in ("priority", "default", "flex"):
        if run.of(tier).served:
            own = Figures.of(run.of(tier))
            figures[tier] = {"slipped": own.slipped, "bits": own.bits_per_million_tokens}
            if tier != "flex":
                figures[tier] |= {
                    "first_s": own.median_first_token_s,
                    "request_s": own.median_request_s,
                }
                figures[tier] |= {"p99_s": own.p99_request_s, "refused": own.refused}
    if tenants:
        spent = sum(each.microbits for each in run.of("flex").served) / 1e6
        figures["flex"] |= {"served": len(run.of("flex").served)}
        figures["flex"] |= {"bits_a_tenant_an_hour": spent / tenants * 3600 / seconds}
    figures["pool_bits"] = own.pool_bits_an_hour
    print(
        *job, json.loads(json.dumps(figures), parse_float=lambda n: round(float(n), 2)), flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--requests", type=int, default=10**6)
    parser.add_argument("--paces", nargs="+", choices=PACES, default=PACES)
    parser.add_argument("--batches", nargs="+", choices=BATCHES, default=BATCHES)
    parser.add_argument("--priority", nargs="*", default=[], help="tenants, such as tenant-1")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    trace = at_load(half(args.traces, "chat", args.half)[: args.requests], 0.4)
    trace = [a._replace(tier="priority") if a.tenant in args.priority else a for a in trace]
    print("unpaced and saturated:", round(most_per_s := saturated(trace)), "tokens a second")
    with ProcessPoolExecutor() as workers:
        jobs = [(pace, batch) for batch in args.batches for pace in args.paces]
        list(workers.map(partial(play, trace, most_per_s, args), jobs))


if __name__ == "__main__":
    main()
