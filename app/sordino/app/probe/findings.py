"""From a channel's samples to its verdict, in the shape of the JSON report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from sordino.app.probe.channels import PER_QUERY, Channel, Question, channels
from sordino.app.probe.trials import Sample, Settings
from sordino.metering.statistics.contrast import Contrast, contrast

Json = dict[str, Any]

FALSE_ALARM_RATE = 0.001  # for each channel
_CONTROL_LEVEL = 0.01

_NOTHING_MEASURED = dict.fromkeys(("auc", "p_value", "bits_per_query", "bits_per_query_upper"))


def judge(
    channel: Channel,
    samples: Sequence[Sample],
    queries_per_hour: float | None,
    stopped: str | None = None,
) -> Json:
    """Build a channel's part of the report from its samples.

    `stopped` says why the trials did not all run, if they did not.
    """
    contrasts = [_contrasts(question, samples) for question in channel.questions]
    tests = _tests(*contrasts)
    experiments = [
        _experiment(question, found, tests, queries_per_hour)
        for question, found in zip(channel.questions, contrasts, strict=True)
    ]
    strongest = min(experiments, key=_weakness)
    control, notes = _control(channel, samples)
    doubts = [stopped] if stopped else []
    if any(each.get("smallest_effect") is None for each in experiments):
        doubts.append("There are too few samples to be likely to find any effect.")
    elif channel.control and control and not control["passed"]:
        doubts.append(channel.control.if_it_fails)
    if channel.review:
        review = channel.review(samples)
        doubts, notes = doubts + review.doubts, notes + review.notes
    if _weakness(strongest)[0] < FALSE_ALARM_RATE:
        verdict, notes = "leak", [stopped or "", channel.remedy]
    elif doubts:
        verdict, notes = "inconclusive", doubts[:1] if stopped else doubts
    else:
        verdict, notes = "none_found", [*notes, channel.caveat]
    uppers = [each["bits_per_query_upper"] for each in experiments]
    return {
        "verdict": verdict,
        "title": channel.title,
        **{name: value for name, value in strongest.items() if name != "features"},
        "bits_per_query_upper": None if None in uppers else max(uppers),
        "notes": [note for note in notes if note],
        "experiments": experiments,
        "control": control,
        "samples": [asdict(sample) for sample in samples],
    }


def suggested_query_bits(results: Mapping[str, Json]) -> float:
    """Estimate what one query can reveal, by summing over the questions.

    Each question is worth a bit at most, and one query may answer several. A question that was not
    settled counts as a whole bit.
    """
    bits = 0.0
    for name, channel in channels(Settings()).items():
        if name in PER_QUERY:
            result = results.get(name)
            if result and result["verdict"] != "inconclusive":
                bits += sum(each["bits_per_query_upper"] or 1 for each in result["experiments"])
            else:
                bits += len(channel.questions)
    return math.ceil(10 * bits) / 10


def _contrasts(question: Question, samples: Sequence[Sample]) -> dict[str, Contrast]:
    """Compare the two arms in each feature that has at least two values in both."""
    found = {}
    for feature in question.features:
        seen = [
            (value, sample.arm == question.arms[1])
            for sample in samples
            if sample.arm in question.arms
            and (value := sample.values.get(feature)) is not None
            and math.isfinite(value)
        ]
        in_second_arm = np.array([second for _, second in seen], dtype=bool)
        if min(in_second_arm.sum(), (~in_second_arm).sum()) >= 2:
            found[feature] = contrast(np.array([value for value, _ in seen], float), in_second_arm)
    return found


def _tests(*contrasts: Mapping[str, Contrast]) -> int:
    return sum(each.tests for found in contrasts for each in found.values())


def _experiment(
    question: Question, found: Mapping[str, Contrast], tests: int, queries_per_hour: float | None
) -> Json:
    """Build a question's figures, led by those of the feature with the strongest evidence."""
    features = {name: _feature(each, tests, queries_per_hour) for name, each in found.items()}
    head = {"question": question.text, "arms": list(question.arms), "features": features}
    if not features:
        return head | _NOTHING_MEASURED
    # Where nothing shows, a feature with noise says more about the test's reach than a constant.
    best = min(features, key=lambda name: (*_weakness(features[name]), not found[name].noise))
    upper = max(each["bits_per_query_upper"] for each in features.values())
    return head | {"feature": best} | features[best] | {"bits_per_query_upper": upper}


def _weakness(figures: Json) -> tuple[float, float]:
    """Return a sort key that puts the strongest evidence first."""
    if figures["p_value"] is None:
        return math.inf, 0
    return figures["p_value"], -figures["auc"]


def _feature(found: Contrast, tests: int, queries_per_hour: float | None) -> Json:
    """Build one feature's figures, corrected for the number of `tests` in its channel."""
    p_value = min(1.0, found.p_value * tests)  # Bonferroni's correction
    smallest = found.smallest_shift(FALSE_ALARM_RATE / tests)
    # A shift that was not found is probably below the smallest, and so needs more queries.
    shift = found.shift if p_value < FALSE_ALARM_RATE else smallest or 0
    queries = found.queries_to_tell(shift)
    return {
        "counts": list(found.counts),
        "medians": list(found.medians),
        "noise": found.noise,
        "separation": found.separation,
        "auc": found.auc,
        "p_value": p_value,
        "bits_per_query": found.information.bits,
        "bits_per_query_upper": found.information.upper_bits,
        "smallest_effect": smallest,
        "queries_needed": queries,
        "hours_needed": queries / queries_per_hour if queries and queries_per_hour else None,
    }


def _control(channel: Channel, samples: Sequence[Sample]) -> tuple[Json | None, list[str]]:
    """Judge the channel's control. Return its figures, and any notes for the reader."""
    if channel.control is None:
        return None, []
    found = _contrasts(channel.control, samples)
    result = _experiment(channel.control, found, _tests(found), None)
    seen = {name for name, each in result["features"].items() if each["p_value"] < _CONTROL_LEVEL}
    notes = []
    if seen == {"cached_tokens"}:
        notes.append(f"Only cached_tokens showed the control. {channel.control.if_it_fails}")
    return result | {"passed": bool(seen)}, notes
