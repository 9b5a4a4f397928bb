"""Draws the reports of `./run bench probe`: ./run bench plot_probe FOLDER PICTURE"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from sordino.app.probe.page import draw_arms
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


def main(folder, picture):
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
            colour = "#b42318" if result["verdict"] == "leak" else "black"
            axes.set_title(verdict, fontsize=10, color=colour)
            axes.set(yticks=[], ylabel="" if column else question)
        panels[0][column].text(
            0.5, 1.25, server, transform=panels[0][column].transAxes, ha="center", weight="bold"
        )
    canvas.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
