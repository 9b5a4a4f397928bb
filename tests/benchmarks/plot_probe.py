"""Draws the reports of `./run bench probe`, or with --hidden those of `./run bench activity`.

./run bench plot_probe FOLDER PICTURE [--hidden]
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from sordino.app.probe.page import draw_arms, draw_recovery
from sordino.app.probe.wording import VERDICTS, figure

SERVERS = {
    "llama.cpp's server": ["peer"],
    "Sordino, unpaced": ["unpaced"],
    "Sordino, paced": ["paced", "paced-cache"],
}
SHOWN = {
    "cache": ("Did the victim send\nthis prompt?", "first_token_s"),
    "load": ("Is the victim\nactive?", "first_token_s"),
    "speculation": ("Does its text\nrepeat?", "mean_gap_s"),
}
VICTIMS = {"unreserved": "An ordinary tenant", "reserved": "With a reserved share"}
POOLS = {"unpaced": ("Unpaced pool", "total_s"), "levels": ("Paced, with levels", "level_rise")}
RECOVERY_SHOWN_S = 30


def titled(axes, text, result):
    axes.set_title(text, fontsize=10, color="#b42318" if result["verdict"] == "leak" else "black")


def headed(axes, text):
    axes.text(0.5, 1.22, text, transform=axes.transAxes, ha="center", weight="bold")


def hidden(folder):
    """A row for each victim, and a column for each kind of pool and for a recovery run."""
    reports = {
        (kind, victim): json.loads(path.read_text())
        for kind in POOLS
        for victim in VICTIMS
        if (path := Path(folder, f"{kind}-{victim}.json")).exists()
    }
    kinds = [kind for kind in POOLS if all((kind, victim) in reports for victim in VICTIMS)]
    if not kinds:
        raise SystemExit(f"{folder} has no pair of reports from `./run bench activity`.")
    recovered = [
        kind
        for kind in kinds
        if all("times" in (reports[kind, victim]["recovery"] or {}) for victim in VICTIMS)
    ][:1]
    canvas = Figure(figsize=(10, 5), layout="constrained")
    canvas.suptitle("What a neighbour measures when a tenant is idle (blue) and busy (orange)")
    widths = [1] * len(kinds) + [1.7] * len(recovered)
    panels = canvas.subplots(len(VICTIMS), len(widths), width_ratios=widths, squeeze=False)
    for column, kind in enumerate(kinds):
        heading, feature = POOLS[kind]
        for axes, (victim, name) in zip(panels[:, column], VICTIMS.items(), strict=True):
            result = reports[kind, victim]["channels"]["activity"]
            draw_arms(axes, result["samples"], result["arms"], feature)
            count = min(result["counts"])
            titled(axes, f"{VERDICTS[result['verdict']]}: {count} of each", result)
            axes.set(yticks=[], ylabel="" if column else name)
        headed(panels[0, column], heading)
    for kind in recovered:
        for axes, victim in zip(panels[:, -1], VICTIMS, strict=True):
            recovery = reports[kind, victim]["recovery"]
            draw_recovery(axes, recovery, RECOVERY_SHOWN_S)
            times = recovery["times"]
            found = f"{times['recovered']} of {times['of']} found"
            titled(axes, f"{found}, and guessing finds {times['by_guessing']:.0f}", recovery)
        top = max(axes.get_ylim()[1] for axes in panels[:, -1])
        for axes in panels[:, -1]:
            axes.set_ylim(0, top)
        headed(panels[0, -1], f"{POOLS[kind][0]}: when did it send?")
    return canvas


def servers(folder):
    canvas = Figure(figsize=(10, 6.2), layout="constrained")
    canvas.suptitle("What an observer measures when the answer is no (blue) and yes (orange)")
    panels = canvas.subplots(len(SHOWN), len(SERVERS))
    for column, (server, runs) in enumerate(SERVERS.items()):
        results = {}
        for run in runs:
            results |= json.loads(Path(folder, f"{run}.json").read_text())["channels"]
        for row, (channel, (question, feature)) in enumerate(SHOWN.items()):
            axes, result = panels[row][column], results[channel]
            draw_arms(axes, result["samples"], result["experiments"][0]["arms"], feature)
            verdict = (
                f"{VERDICTS[result['verdict']]}: {figure(result['bits_per_query'])} bits a query"
            )
            titled(axes, verdict, result)
            axes.set(yticks=[], ylabel="" if column else question)
        headed(panels[0][column], server)
    return canvas


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--hidden", action="store_true", help="a hidden tenant, and another")
    args = parser.parse_args()
    draw = hidden if args.hidden else servers
    draw(args.folder).savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
