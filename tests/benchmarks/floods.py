"""Honest chats at 30% load beside accounts that flood the pool, on the virtual clock."""

import argparse
import statistics
from collections import Counter
from dataclasses import replace
from pathlib import Path

from sordino.app.planning.trace import CostSheet, busy_replicas, fitted, retimed
from tests.benchmarks.levels.simulated import SHEET, half
from tests.floods.floods import FLOODS, WAIT_S
from tests.floods.pool import Setting, play
from tests.floods.replicas import BuiltinReplica, QueuedReplica
from tests.replicas.scheduler.traffic import COSTS

LOAD = 0.3
# The costs, the context, and what the trace's prompts and answers are divided by.
ENGINES = {"cpu": (CostSheet(costs=COSTS), 32_768, (8, 4)), "gpu": (SHEET, 131_072, (1, 1))}
REPLICAS = {"builtin": BuiltinReplica, "queue": QueuedReplica}


def setting_of(args):
    sheet, context_tokens, (per_prompt, per_answer) = ENGINES[args.engine]
    trace = half(args.traces, "chat", args.half, args.tenants)[args.skip :][: args.requests]
    chats = [
        each._replace(
            prompt_tokens=max(1, each.prompt_tokens // per_prompt),
            output_tokens=max(1, each.output_tokens // per_answer),
        )
        for each in fitted(trace, context_tokens)
    ]
    chats = retimed(chats, busy_replicas(chats, sheet) / LOAD)
    replica = REPLICAS[args.replica]
    return Setting(sheet, context_tokens, chats, args.pace, replica, fullness=args.fullness)


def show(name, accounts, honest, trials, alone):
    print(
        f"{name:20} {accounts}  median {honest.median_s:6.2f} s "
        f"({honest.median_s / alone.median_s:5.2f}x)  "
        f"level {statistics.fmean(honest.levels):4.1f}  "
        f"slipped {honest.slipped:3}  errors {dict(Counter(honest.errors))}  |  "
        f"the flood: served {len(trials.seconds)}, of which {trials.slipped} slipped",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--engine", choices=ENGINES, default="cpu")
    parser.add_argument("--replica", choices=REPLICAS, default="builtin")
    parser.add_argument("--pace", choices=("levels", "fixed", "none"), default="levels")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--fullness", type=float, default=0.5, help="of the pool's bucket")
    parser.add_argument("--skip", type=int, default=0, help="requests at the start of the half")
    parser.add_argument("--tenants", type=int, default=8, help="honest ones")
    parser.add_argument("--accounts", type=int, nargs="+", default=[1, 2, 4], help="that flood")
    parser.add_argument("--floods", choices=FLOODS, nargs="+", default=list(FLOODS))
    args = parser.parse_args()
    setting = setting_of(args)
    alone, nobody = play(setting)
    show("none", 0, alone, nobody, alone)
    for name in args.floods:
        # This one must have done its waiting by the time that the chats begin.
        own = (
            replace(setting, chats_from_s=WAIT_S, floods_from_s=0)
            if name == "long context"
            else setting
        )
        for accounts in args.accounts:
            show(name, accounts, *play(own, FLOODS[name], accounts), alone)


if __name__ == "__main__":
    main()
