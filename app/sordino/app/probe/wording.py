"""The report's figures in words, for the terminal and the page alike."""

from sordino.app.probe.findings import Json

VERDICTS = {"leak": "Leak", "none_found": "None found", "inconclusive": "Inconclusive"}
RECOVERY_QUESTION = "Which of the victim's requests can the observer recover?"
FEATURES = {
    "first_token_s": "time to first token",
    "cached_tokens": "cached_tokens",
    "longest_gap_s": "longest gap between tokens",
    "mean_gap_s": "mean gap between tokens",
    "shortest_gap_s": "shortest gap between tokens",
    "total_s": "total time",
    "gap_cosine": "gaps' place within a ms, cosine",
    "gap_sine": "gaps' place within a ms, sine",
    "slips": "slips",
    "refusals": "refusals",
    "level": "pool's level",
    "level_rise": "rise in the pool's level",
    "frames": "number of frames",
    "copied": "share of the answer copied from the prompt",
    "overtook": "later request finished first",
    "lag_s": "later request's end, after the earlier one's",
    "logprob_sum": "sum of logprobs",
    "frame_bytes": "bytes in the frame",
    "token_bytes": "bytes in the token",
    "median_call_s": "median time of a call",
    "slowest_call_s": "slowest call",
    "headers_s": "time to response headers",
    "report_s": "time of a report",
    "refusal_s": "time of a refusal",
    "health_s": "time of a health check",
    "connect_s": "time to connect",
    "tls_s": "time of a TLS handshake",
    "ping_s": "time of an HTTP/2 ping",
    "answer_s": "time to answer",
    "seconds": "time",
}


def is_time(feature: str) -> bool:
    return feature.endswith("_s") or feature == "seconds"


def amount(value: float | None, feature: str) -> str:
    if value is None:
        return "n/a"
    if is_time(feature):
        return f"{value * 1000:,.{1 if abs(value) >= 0.01 else 2}f} ms"
    return f"{value:.8g}" if abs(value) >= 1 else f"{value:.3g}"


def p_value(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.2g}" if value > 1e-99 else "<1e-99"


def figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"


def separation(figures: Json) -> str:
    return "no noise" if figures["separation"] is None else f"{figures['separation']:.1f}"


def smallest(figures: Json, feature: str) -> str:
    shift = figures["smallest_effect"]
    return "any" if shift == 0 else amount(shift, feature)


def effort(figures: Json, is_leak: bool) -> str:
    """Say how many queries, and how many hours, an observer who averages would need."""
    queries, hours = figures.get("queries_needed"), figures.get("hours_needed")
    if queries is None:
        return "n/a"
    text = f"{'' if is_leak else 'over '}{queries:,} {'query' if queries == 1 else 'queries'}"
    return text if hours is None else f"{text} ({hours:.2g} h)"


def recovered(recovery: Json) -> list[str]:
    """Say how many of the victim's requests the observer recovered, and how guessing does."""
    if "times" not in recovery:
        return list(recovery["notes"])
    times, lengths = recovery["times"], recovery["lengths"]
    *shorter, longest = recovery["prompt_words"]
    return [
        f"It found the times of {times['recovered']} of {times['of']} requests, to within "
        f"{recovery['tolerance_s']:g} s. {_guessing(times)}",
        f"It told the prompt's length ({', '.join(map(str, shorter))} or {longest} words) for "
        f"{lengths['recovered']} of those {lengths['of']}. {_guessing(lengths)}",
        f"It had learnt from {recovery['calibration_requests']} earlier requests, and was told "
        "how many to look for.",
        *recovery["notes"],
    ]


def _guessing(score: Json) -> str:
    return f"Guessing gets {score['by_guessing']:.1f} (p = {p_value(score['p_value'])})."


def headline(report: Json) -> str:
    results = dict(report["channels"])
    if recovery := report.get("recovery"):
        results["the recovery run"] = recovery
    names = {
        verdict: ", ".join(name for name, each in results.items() if each["verdict"] == verdict)
        for verdict in VERDICTS
    }
    sentences = []
    if names["leak"]:
        sentences.append(f"A leak was found in: {names['leak']}.")
    if names["inconclusive"]:
        sentences.append(f"No conclusion for: {names['inconclusive']}.")
    if names["none_found"]:
        sentences.append(
            f"None was found in: {names['none_found']}. That does not show that there is none: "
            "more samples, or another test, may find one."
        )
    return " ".join(sentences)


def closing_notes(report: Json) -> list[str]:
    notes = list(report["notes"])
    if missed := report.get("not_tested"):
        notes.append(f"Not tested: {', '.join(missed)}.")
    quota = report["quota"]
    if quota["queries_per_hour"] is not None:
        notes.append(
            f"Hours are at {quota['queries_per_hour']:,.6g} queries an hour ({quota['source']}). "
            "A full bucket can be spent at once."
        )
    elif "timings" not in report["channels"]:
        notes.append(f"Hours are at {quota['source']}. Give one with --quota.")
    if (bits := report["suggested_query_bits"]) is not None:
        notes.append(
            f"For an unpaced pool, this suggests query_bits: {bits:g}, the sum of the upper bounds "
            "of the probe's six questions about a neighbour, with a whole bit for each that was "
            "not settled here. It is an estimate: a query may reveal more about other questions."
        )
    return notes
