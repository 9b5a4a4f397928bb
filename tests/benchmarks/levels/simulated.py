"""Pace levels on public traces, with estimated H100 costs. Settings were tuned on first halves."""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from sordino.app.planning.calibration import Target, choose_pace
from sordino.app.planning.figures import Figures
from sordino.app.planning.options import lanes_for
from sordino.app.planning.runs import SimulatedPool
from sordino.app.planning.simulation import simulate_pool
from sordino.app.planning.trace import CostSheet, busy_replicas, fitted, read_trace, retimed
from sordino.metering.bound.gate import Tariff

SHEET = CostSheet.read(Path(__file__).parents[3] / "cluster/h100-8b-estimate.json")
FILES = {"chat": "azure2023_conv", "code": "azure2023_code", "servegen": "servegen_mlarge"}
# The trace, its mean load and the replicas.
CASES = [
    ("chat", 0.6, 8),
    *((name, load, 1) for name in ("chat", "servegen") for load in (0.3, 0.5)),
    ("code", 0.15, 1),
]


def half(folder, name, which, tenants=8):
    trace = read_trace(folder / f"{FILES[name]}.csv", tenants)
    return trace[len(trace) // 2 :] if which == "second" else trace[: len(trace) // 2]


def at_load(trace, load, replicas=1):
    trace = fitted(trace, SHEET.engine.kv_cache_tokens)
    return retimed(trace, busy_replicas(trace, SHEET) / load / replicas)


def pool(trace, adapt_bits, replicas=1):
    """None is unpaced. Tenants have the lanes that `sordino plan` suggests."""
    target = Target(adapts=bool(adapt_bits), step_tokens=SHEET.engine.max_step_tokens)
    tariff = None if adapt_bits is None else Tariff(choose_pace(SHEET.costs, target))
    terms = SHEET.costs, SHEET.settings, tariff, adapt_bits or 0
    return SimulatedPool(*terms, replicas, lanes_for(trace, SHEET))


def play(args, job):
    (name, load, replicas), adapt_bits = job
    trace = at_load(half(args.traces, name, args.half), load, replicas)
    figures = Figures.of(simulate_pool(pool(trace, adapt_bits, replicas), trace))
    print(name, load, replicas, adapt_bits, json.dumps(asdict(figures)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    args = parser.parse_args()
    jobs = [(case, bits) for case in CASES for bits in (None, 2048, 512)]
    with ProcessPoolExecutor() as workers:
        list(workers.map(partial(play, args), jobs))


if __name__ == "__main__":
    main()
