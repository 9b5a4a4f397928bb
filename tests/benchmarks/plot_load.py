"""Draws the load benchmark's results: plot_load RESULTS.json PICTURE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "bits_per_token": "Bits charged a token",
    "first_token_s": "Median first token (s)",
    "request_s": "Median request (s)",
}


def main(results_path, picture_path):
    results = json.loads(Path(results_path).read_text())
    loads = sorted({float(name.split()[1]) for name in results if name.startswith("load")})
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (measure, title) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
        is_price = measure == "bits_per_token"
        # An unpaced pool's charge is an estimate, so it has no place beside the bound.
        for pool in ("paced",) if is_price else ("paced", "unpaced"):
            values = [results[f"load {load} {pool}"][measure] for load in loads]
            axes.plot([100 * load for load in loads], values, marker="o", label=pool)
        axes.set(title=title, xlabel="Load (% of unpaced capacity)")
        axes.set(**{"yscale": "log", "ylim": (1e-5, 1)} if is_price else {"ylim": (0, None)})
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(picture_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
