"""A plan's picture. It holds no words from the trace."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sordino.app.planning.options import Option
from sordino.app.planning.trace import CostSheet
from sordino.metering.bound.schedule import LEVELS, SLOWEST_SERVING
from sordino.metering.files import atomic_file

_UNPACED, _PACED, _SLIP = "#0072b2", "#d55e00", "#000000"
_BINS = 90


def plot(option: Option, sheet: CostSheet, path: Path) -> None:
    """Draw a run's load, level and latency over time, and save the picture."""
    figure = Figure(figsize=(9, 7), layout="constrained")
    load, level, latency = figure.subplots(3, sharex=True)
    end = option.run.seconds / 60
    edges = np.linspace(0, end, _BINS + 1)
    arrivals = sheet.as_served(
        [each.arrival for each in option.unpaced_run.served], option.replicas
    )
    weights = [sheet.work_s(each) / (edges[1] * 60) / option.replicas * 100 for each in arrivals]
    load.hist([each.at_s / 60 for each in arrivals], edges.tolist(), weights=weights, color="grey")
    load.set(title=f"Simulated, with replicas: {option.replicas}", ylabel="Load (% of capacity)")

    times_s, levels = zip(*option.run.levels, strict=True)
    level.step([*np.divide(times_s, 60), end], [*levels, levels[-1]], where="post", color=_PACED)
    level.axhspan(SLOWEST_SERVING + 0.5, len(LEVELS), color="0.92", label="refuses some requests")
    if slips := [each.arrival.at_s / 60 for each in option.run.served if each.slips]:
        level.plot(slips, [-0.5] * len(slips), "|", color=_SLIP, label="a request that slipped")
    level.set(ylabel="Pace level", ylim=(-1, len(LEVELS) - 0.5))
    level.legend(loc="upper right", ncols=2)

    for run, colour, name in (
        (option.run, _PACED, "paced"),
        (option.unpaced_run, _UNPACED, "unpaced"),
    ):
        points = [(each.arrival.at_s / 60, each.request_s) for each in run.interactive.served]
        latency.plot(*_medians(points, edges[1]), color=colour, label=name)
    latency.set(ylabel="Median request (s)", xlabel="Minutes", xlim=(0, end), ylim=(0, None))
    latency.legend(loc="upper right", ncols=2)
    with atomic_file(path) as file:
        figure.savefig(file, format=path.suffix.removeprefix(".") or "png", dpi=110)


def _medians(
    points: Sequence[tuple[float, float]], width: float
) -> tuple[list[float], list[float]]:
    """Group points into bins of this width, and return each bin's middle and median."""
    bins: dict[float, list[float]] = {}
    for x, y in points:
        bins.setdefault((x // width + 0.5) * width, []).append(y)
    return list(bins), [float(np.median(each)) for each in bins.values()]
