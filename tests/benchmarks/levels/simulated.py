"""Pace levels on public traces, with estimated H100 costs. Settings were tuned on first halves."""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path

from sordino.app.planning.calibration import Target, choose_pace
from sordino.app.planning.figures import Figures
from sordino.app.planning.options import lanes_for, try_pool
from sordino.app.planning.runs import SimulatedPool
from sordino.app.planning.targets import LatencyTargets
from sordino.app.planning.trace import CostSheet, busy_replicas, fitted, read_trace, retimed
from sordino.metering.bound.gate import Tariff

SHEET = CostSheet.read(Path(__file__).parents[3] / "cluster/h100-8b-estimate.json")
FILES = {
    "chat": "azure2023_conv",
    "servegen": "servegen_mlarge",
    "code": "azure2023_code",
    "mooncake": "mooncake_conv",
}
CASES = ["0.55x1", "0.6x8", "0.3x1"]  # the mean load, and the replicas
# MLPerf's limits for Llama-3.1-8B, on the first token and on each later one.
LIMITS = {"server": LatencyTargets(2, 0.1), "interactive": LatencyTargets(0.5, 0.03)}


def half(folder, name, which, tenants=8):
    trace = read_trace(folder / f"{FILES[name]}.csv", tenants)
    return trace[len(trace) // 2 :] if which == "second" else trace[: len(trace) // 2]


def at_load(trace, load, replicas=1):
    trace = fitted(trace, SHEET.engine.kv_cache_tokens)
    return retimed(trace, busy_replicas(trace, SHEET, replicas) / load / replicas)


def pool(trace, adapt_bits, replicas=1):
    """None is unpaced. Tenants have the lanes that `sordino plan` suggests."""
    target = Target(adapts=bool(adapt_bits), step_tokens=SHEET.engine.max_step_tokens)
    tariff = None if adapt_bits is None else Tariff(choose_pace(SHEET.costs, target))
    terms = SHEET.costs, SHEET.settings, tariff, adapt_bits or 0
    return SimulatedPool(*terms, replicas, lanes_for(trace, SHEET))


def play(args, job):
    """As `sordino plan` does: a run that spends more than the refill is played again."""
    name, case = job
    load, replicas = float(case.split("x")[0]), int(case.split("x")[1])
    trace = half(args.traces, name, args.half)
    if args.uncached:
        trace = [each._replace(cached_tokens=0, session="") for each in trace]
    trace = at_load(trace, load, replicas)
    option = try_pool(pool(trace, args.adapt_bits, replicas), SHEET, trace)
    for kind, run in (("unpaced", option.unpaced_run), ("paced", option.run)):
        inside = {limit: each.part_inside(run) for limit, each in LIMITS.items()}
        figures = inside | asdict(Figures.of(run)) | {"seconds": run.seconds}
        print(name, case, kind, json.dumps(figures), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--names", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--cases", nargs="+", default=CASES, help="each is LOADxREPLICAS")
    parser.add_argument("--adapt-bits", type=float, default=2048)
    parser.add_argument("--uncached", action="store_true", help="ignore a trace's cached tokens")
    args = parser.parse_args()
    with ProcessPoolExecutor() as workers:
        list(workers.map(partial(play, args), product(args.names, args.cases)))


if __name__ == "__main__":
    main()
