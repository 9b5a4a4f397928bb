"""The report as one HTML page, with no script and nothing to fetch."""

import base64
import io
import math
from importlib.resources import files

import numpy as np
from jinja2 import Environment, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sordino.app.probe import wording
from sordino.app.probe.findings import Json

# Arms are named in the page's own text, so that no picture holds words from outside.
_COLOURS = ("#0072b2", "#d55e00")
_BINS = 36
_TIMELINES = 12  # for each arm
_RECOVERY_SHOWN_S = 60


def render(report: Json) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    return template.render(
        report=report,
        say=wording,
        colours=_COLOURS,
        overlay=_overlay,
        timelines=_timelines,
        recovery_picture=_recovery_picture,
    )


def _overlay(samples: list[Json], experiment: Json) -> str:
    """Draw each feature's histograms, and return the picture as a data URL."""
    features = list(experiment["features"])
    rows = math.ceil(len(features) / 3)
    figure = Figure(figsize=(9.6, 2.3 * rows), layout="constrained")
    panels = figure.subplots(rows, 2 if len(features) < 3 else 3, squeeze=False).flatten()
    for axes, feature in zip(panels, features, strict=False):
        draw_arms(axes, samples, experiment["arms"], feature)
    for unused in panels[len(features) :]:
        unused.set_axis_off()
    return _data_url(figure)


def draw_arms(axes: Axes, samples: list[Json], arms: list[str], feature: str) -> None:
    """Draw the two arms' histograms over each other. Outliers go in the end bins."""
    scale, unit = (1000, " (ms)") if wording.is_time(feature) else (1, "")
    values = [
        np.array([s["values"].get(feature) for s in samples if s["arm"] == arm], float) * scale
        for arm in arms
    ]
    values = [each[np.isfinite(each)] for each in values]
    low, high = np.quantile(np.concatenate(values), [0.01, 0.99], method="nearest")
    margin = (high - low) / _BINS / 2 or 1
    edges = np.linspace(low - margin, high + margin, _BINS + 2).tolist()
    for each, colour in zip(values, _COLOURS, strict=True):
        shares = np.full(len(each), 100 / len(each))
        axes.hist(each.clip(low, high), edges, weights=shares, color=colour, alpha=0.55)
    axes.set(xlabel=wording.FEATURES[feature] + unit, ylabel="% of samples")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.spines[["top", "right"]].set_visible(False)


def _timelines(samples: list[Json], experiment: Json) -> str | None:
    """Draw when the frames of some streams arrived. Return None if there are no streams."""
    streams = [
        [np.array(s["token_times_s"]) * 1000 for s in samples if s["arm"] == arm][:_TIMELINES]
        for arm in experiment["arms"]
    ]
    rows = [(each, colour) for arm, colour in zip(streams, _COLOURS, strict=True) for each in arm]
    if not any(len(times) for times, _ in rows):
        return None
    figure = Figure(figsize=(9.6, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.eventplot([times for times, _ in rows], colors=[c for _, c in rows], linelengths=0.8)
    axes.set(xlabel="ms after the request was sent", xlim=(0, None), yticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    return _data_url(figure)


def _recovery_picture(recovery: Json) -> str:
    figure = Figure(figsize=(9.6, 2.8), layout="constrained")
    draw_recovery(figure.subplots(), recovery)
    return _data_url(figure)


def draw_recovery(axes: Axes, recovery: Json, shown_s: float = _RECOVERY_SHOWN_S) -> None:
    """Draw the first of the observer's delays, under the victim's requests and its guesses."""
    delays_ms = 1000 * np.array(recovery["delays_s"][: round(shown_s / recovery["tick_s"])])
    times_s = np.arange(len(delays_ms)) * recovery["tick_s"]
    axes.plot(times_s, delays_ms, color="#57606a", linewidth=0.8)
    rows = [("sent", 0.93, _COLOURS[1]), ("guessed", 0.8, _COLOURS[0])]
    for name, height, colour in rows:
        events = [each for each in recovery[name] if each["at_s"] <= times_s[-1]]
        axes.scatter(
            [each["at_s"] for each in events],
            [height] * len(events),
            s=[10 + 70 * each["words"] / recovery["prompt_words"][-1] for each in events],
            color=colour,
            transform=axes.get_xaxis_transform(),
        )
        axes.text(1.01, height, name, color=colour, va="center", transform=axes.transAxes)
    top_ms = 1.45 * max(delays_ms.max(), 1)  # which leaves room for those rows
    axes.set(xlabel="seconds", ylabel="observer's delay (ms)")
    axes.set(xlim=(0, times_s[-1]), ylim=(0, top_ms))
    axes.spines[["top", "right"]].set_visible(False)


def _data_url(figure: Figure) -> str:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Creator": None, "Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
