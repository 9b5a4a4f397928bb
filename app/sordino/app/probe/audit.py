"""A whole audit: of a live server, or of timings gathered elsewhere."""

import asyncio
import itertools
import math
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial

from sordino.app.probe.channels import Channel, Question
from sordino.app.probe.errors import ProbeError, StoppedError
from sordino.app.probe.findings import FALSE_ALARM_RATE, Json, judge, suggested_query_bits
from sordino.app.probe.recovery import recover
from sordino.app.probe.targets import Standing
from sordino.app.probe.trials import Bench, Sample, run_trials

REPORT_FORMAT = 1
MOST_OPENING_REQUESTS = 12  # two keys, each with five ways to ask, and the isolation report
_INTERRUPTED = "The probe was interrupted."


async def audit_server(
    bench: Bench,
    channels: Mapping[str, Channel],
    advance: Callable[[str, int], None],
    queries_per_hour: float | None = None,
) -> Json:
    """Run each channel's trials against a live server, and return the report.

    A failure or a cancellation after the first trial still gives a report.
    """
    now = asyncio.get_running_loop().time
    notes: list[str] = []
    standing = await _open(bench, notes)
    source = "--quota" if queries_per_hour else "the probe's own rate, since no quota is known"
    if queries_per_hour is None and standing:
        queries_per_hour, source = standing.queries_per_hour, "the observer's budget"
    # First, since a channel's bursts may leave a level raised, or the victim's prompt clock ahead.
    recovery, halted = await _recovery(bench)
    results = {}
    for name, channel in channels.items():
        samples: list[Sample] = []
        started_s, stopped = now(), halted
        try:
            if not halted:
                await run_trials(bench, channel.trials, samples, partial(advance, name))
        except StoppedError as reason:
            stopped = str(reason)
        except ProbeError as failure:
            stopped = halted = str(failure)
        except asyncio.CancelledError:
            stopped = halted = _INTERRUPTED
        rate = queries_per_hour
        if rate is None and not stopped:
            trials = sum(trial.count for trial in channel.trials)
            rate = 3600 * trials / (now() - started_s)
        results[name] = judge(channel, samples, rate, stopped)
    is_bounded = bool(standing and standing.bounded)
    return _report(results, notes, recovery) | {
        "quota": {"queries_per_hour": queries_per_hour, "source": source},
        "bounded": standing.bounded if standing else None,
        "suggested_query_bits": None if is_bounded else suggested_query_bits(results),
    }


def audit_timings(samples: list[Sample], queries_per_hour: float | None) -> Json:
    """Judge timings that were gathered elsewhere, and return the report."""
    one, other = dict.fromkeys(sample.arm for sample in samples)
    question = Question("Do the times tell the two arms apart?", (one, other), ("seconds",))
    notes = ["The file has no control: the probe cannot tell whether its test could see a leak."]
    if _is_grouped([sample.arm == one for sample in samples]):
        notes.append(
            "The rows are grouped by arm. If they were measured in this order, drift looks like "
            "a leak: shuffle the arms when measuring."
        )
    result = judge(Channel("Timings from a file", [question]), samples, queries_per_hour)
    return _report({"timings": result}, notes) | {
        "quota": {"queries_per_hour": queries_per_hour, "source": "--quota"},
        "bounded": None,
        "suggested_query_bits": None,
    }


def exit_code(report: Json) -> int:
    return {"none_found": 0, "leak": 1, "inconclusive": 2}[report["verdict"]]


async def _open(bench: Bench, notes: list[str]) -> Standing | None:
    """Connect both tenants, check that they differ, and return the observer's standing."""
    for target in (bench.victim, bench.observer):
        await bench.patiently(target.negotiate)
    victim, observer = await bench.victim.standing(), await bench.observer.standing()
    if victim and observer and victim.tenant == observer.tenant:
        raise ProbeError("Both keys belong to one tenant. The probe needs two.")
    if victim and observer and victim.pool != observer.pool:
        notes.append(
            "The two tenants are in different pools, so they share no engine. "
            "They may share a machine, and the front."
        )
    bench.frame_tokens = max(each.frame_tokens if each else 1 for each in (victim, observer))
    return observer


async def _recovery(bench: Bench) -> tuple[Json | None, str | None]:
    """Make the recovery run, if asked to. Return its result, and any reason to halt the audit."""
    if not bench.settings.recover_requests:
        return None, None
    halted = None
    try:
        return await recover(bench), None
    except StoppedError as reason:
        stopped = str(reason)
    except ProbeError as failure:
        stopped = halted = str(failure)
    except asyncio.CancelledError:
        stopped = halted = _INTERRUPTED
    return {"verdict": "inconclusive", "notes": [stopped]}, halted


def _report(results: Mapping[str, Json], notes: list[str], recovery: Json | None = None) -> Json:
    verdicts = {result["verdict"] for result in (*results.values(), recovery) if result}
    return {
        "format": REPORT_FORMAT,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "verdict": next(
            each for each in ("leak", "inconclusive", "none_found") if each in verdicts
        ),
        "false_alarm_rate": FALSE_ALARM_RATE,
        "notes": notes,
        "channels": results,
        "recovery": recovery,
    }


def _is_grouped(arms: list[bool]) -> bool:
    """Say whether the arm changes far less often than it would in a shuffled order."""
    expected = 2 * sum(arms) * (len(arms) - sum(arms)) / len(arms)
    changes = sum(one != other for one, other in itertools.pairwise(arms))
    return changes < expected - 3 * math.sqrt(expected / 2)
