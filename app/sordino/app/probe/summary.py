"""The report in the terminal."""

from rich import box
from rich.table import Table

from sordino.app.launch.console import out
from sordino.app.probe import wording
from sordino.app.probe.findings import Json

_STYLES = {"leak": "bold red", "inconclusive": "yellow", "none_found": ""}


def print_summary(report: Json) -> None:
    table = Table("channel", "verdict", "AUC", "p", "bits a query", "at most", box=box.SIMPLE_HEAD)
    for name, result in report["channels"].items():
        table.add_row(
            name,
            wording.VERDICTS[result["verdict"]].lower(),
            wording.figure(result["auc"]),
            wording.p_value(result["p_value"]),
            wording.figure(result["bits_per_query"]),
            wording.figure(result["bits_per_query_upper"]),
            style=_STYLES[result["verdict"]],
        )
    out.print(table)
    for name, result in report["channels"].items():
        out.print(f"{name}: {result['question']}", style="bold")
        for line in [*_details(result), *result["notes"]]:
            out.print(f"  {line}")
    if recovery := report.get("recovery"):
        out.print(f"recovery: {wording.RECOVERY_QUESTION}", style="bold")
        for line in wording.recovered(recovery):
            out.print(f"  {line}")
    out.print()
    for note in wording.closing_notes(report):
        out.print(note)
    out.print(wording.headline(report), style="bold")


def _details(result: Json) -> list[str]:
    if not (feature := result.get("feature")):
        return []
    if result["verdict"] == "none_found":
        return _reach(result)
    return [
        _medians(result, feature, result["arms"]),
        f"Separation in noise units: {wording.separation(result)}. "
        f"Smallest shift within reach: {wording.smallest(result, feature)}. "
        f"Averaging needs: {wording.effort(result, result['verdict'] == 'leak')}.",
    ]


def _reach(result: Json) -> list[str]:
    """Describe the smallest shift that a test which found nothing was likely to show.

    It uses the first feature that has noise, because chance alone could have picked the one that
    differed most.
    """
    (asked,) = (each for each in result["experiments"] if each["question"] == result["question"])
    noisy = (name for name, each in asked["features"].items() if each["smallest_effect"])
    figures = asked["features"][feature := next(noisy, result["feature"])]
    shift = wording.smallest(figures, feature)
    lines = [
        _medians(figures, feature, result["arms"]),
        f"Smallest shift in it that these samples were likely to show: {shift}.",
    ]
    others = [
        f"{wording.smallest(asked['features'][name], name)} ({wording.FEATURES[name]})"
        for name in noisy
        if wording.is_time(name)
    ]
    if others:
        lines.append(f"The same for its other times: {', '.join(others)}.")
    return lines


def _medians(figures: Json, feature: str, arms: list[str]) -> str:
    medians = " and ".join(
        f"{wording.amount(median, feature)} ({arm!r})"
        for median, arm in zip(figures["medians"], arms, strict=True)
    )
    return f"Medians of {wording.FEATURES[feature]}: {medians}."
