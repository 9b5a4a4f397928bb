"""A run in which the observer works out when the victim sent requests, and how long they were.

The victim sends at random times. The observer streams and polls throughout, learns from the first
half of the requests, whose times and lengths it is told, and is scored on the second.
"""

import asyncio
import itertools
import random
from dataclasses import dataclass, field

import numpy as np

from sordino.app.probe.errors import ProbeError, StoppedError, ThrottledError
from sordino.app.probe.experiments import short_stream
from sordino.app.probe.findings import FALSE_ALARM_RATE, Json
from sordino.app.probe.targets import Answer, Ask
from sordino.app.probe.trials import Bench, Unawaited
from sordino.metering.statistics.events import (
    MOST_LAG_S,
    TICK_S,
    TOLERANCE_S,
    Events,
    Score,
    guess_events,
    score_guesses,
    signal,
)
from sordino.metering.statistics.information import Samples

MEAN_GAP_S, _LEAST_GAP_S = 2.5, 1.0  # between the victim's requests
_PROMPT_PARTS = (9, 3, 1)  # its prompts have these fractions of a long prompt's words
_ANSWER_TOKENS, _STREAM_TOKENS = 4, 64
_POLL_S = 0.1
_OWN_WORK_S = 0.002  # the probe's own sending for the victim may delay a timestamp this much
_USUAL_SPREADS = 1.5  # a wait this many interquartile ranges over the median is still usual
_MOST_FAILED_PART = 0.1  # of the victim's requests. One that was refused had nothing to show
_TESTS = 2  # times and lengths


@dataclass
class _Transcript:
    """All that the observer saw. Times are on the event loop's clock."""

    started_s: float
    answers: list[Answer] = field(default_factory=list)
    refusals_s: list[float] = field(default_factory=list)
    levels: list[tuple[float, int]] = field(default_factory=list)


async def recover(bench: Bench) -> Json:
    """Run the victim and the observer together, and return this run's part of the report."""
    count, words = bench.settings.recover_requests, bench.settings.prompt_words
    lengths = [max(1, words // part) for part in _PROMPT_PARTS]
    taught = _schedule(0.0, count // 2, lengths, bench.rng)
    scored = _schedule(taught.end_s, count - count // 2, lengths, bench.rng)
    transcript, failures = await _run(bench, [taught, scored])
    signals = _signals(transcript, scored.end_s + MOST_LAG_S)
    guessed = guess_events(
        signals, taught, start_s=scored.start_s, end_s=scored.end_s, count=len(scored.times_s)
    )
    rng = np.random.default_rng(bench.rng.getrandbits(64))
    times, sizes = map(_figures, score_guesses(guessed, scored, rng))
    verdict, notes = "none_found", []
    if failures:
        notes.append(f"{len(failures)} of the victim's requests failed. {failures[-1]}")
    if min(times["p_value"], sizes["p_value"]) < FALSE_ALARM_RATE:
        verdict = "leak"
    elif len(failures) > _MOST_FAILED_PART * count:
        verdict = "inconclusive"
    return {
        "verdict": verdict,
        "notes": notes,
        "calibration_requests": len(taught.times_s),
        "prompt_words": lengths,
        "tolerance_s": TOLERANCE_S,
        "times": times,
        "lengths": sizes,
        "sent": _listed(scored),
        "guessed": _listed(guessed),
        "tick_s": TICK_S,
        "delays_s": signals[round(scored.start_s / TICK_S) :, 0].round(4).tolist(),
    }


def _schedule(start_s: float, count: int, lengths: list[int], rng: random.Random) -> Events:
    """Draw the victim's requests. Any order of their gaps, or of their lengths, is as likely."""
    rate = 1 / (MEAN_GAP_S - _LEAST_GAP_S)
    times_s = start_s + np.cumsum([_LEAST_GAP_S + rng.expovariate(rate) for _ in range(count + 1)])
    sizes = list(itertools.islice(itertools.cycle(lengths), count))
    rng.shuffle(sizes)
    return Events(
        start_s=start_s, end_s=float(times_s[-1]), times_s=times_s[:-1], sizes=np.array(sizes)
    )


async def _run(bench: Bench, parts: list[Events]) -> tuple[_Transcript, list[ProbeError]]:
    """Return what the observer saw, and the failures of the victim's requests."""
    requests = [
        (float(at_s), Ask(bench.words(int(words)), _ANSWER_TOKENS, stream=False))
        for part in parts
        for at_s, words in zip(part.times_s, part.sizes, strict=True)
    ]
    has_levels = await bench.level() is not None
    transcript = _Transcript(asyncio.get_running_loop().time())
    end_s = transcript.started_s + parts[-1].end_s + MOST_LAG_S
    async with Unawaited(bench.victim) as victim:
        for at_s, ask in requests:
            victim.send(ask, after_s=at_s)
        polling = asyncio.create_task(_poll(bench, transcript)) if has_levels else None
        try:
            await _stream(bench, transcript, end_s)
        finally:
            if polling:
                polling.cancel()
                await asyncio.gather(polling, return_exceptions=True)
    return transcript, victim.failures


async def _stream(bench: Bench, transcript: _Transcript, end_s: float) -> None:
    now = asyncio.get_running_loop().time
    while now() < end_s:
        short = short_stream(bench)
        ask = Ask(short.prompt, max(short.max_tokens, _STREAM_TOKENS))
        try:
            transcript.answers.append(await bench.observer.send(ask))
        except ThrottledError as refusal:
            transcript.refusals_s.append(now())
            await bench.wait_out(refusal)
    if not transcript.answers:
        raise StoppedError("The server refused all of the observer's requests.")


async def _poll(bench: Bench, transcript: _Transcript) -> None:
    now = asyncio.get_running_loop().time
    while True:
        asked_s = now()
        if (level := await bench.level()) is not None:
            transcript.levels.append((asked_s, level))
        await asyncio.sleep(asked_s + _POLL_S - now())


def _signals(transcript: _Transcript, duration_s: float) -> Samples:
    """Return a row for each tick: the delays that began in it, the level's rise, and refusals."""
    firsts, gaps = [], []
    for answer in transcript.answers:
        firsts.append((answer.sent_s, answer.first_token_s))
        gaps += [(a.at_s, b.at_s - a.at_s) for a, b in itertools.pairwise(answer.frames)]
    rises = [
        (at_s, float(max(0, level - before)))
        for (_, before), (at_s, level) in itertools.pairwise(transcript.levels)
    ]
    refusals = [(at_s, 1.0) for at_s in transcript.refusals_s]
    columns = [
        signal([(at_s - transcript.started_s, amount) for at_s, amount in each], duration_s)
        for each in (_delays(firsts) + _delays(gaps), rises, refusals)
    ]
    return np.column_stack(columns)


def _delays(waits: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Turn waits, each a start and a length, into how much longer than usual each one took."""
    if not waits:
        return []
    low_s, median_s, high_s = np.quantile([length_s for _, length_s in waits], [0.25, 0.5, 0.75])
    usual_s = median_s + max(_OWN_WORK_S, _USUAL_SPREADS * (high_s - low_s))
    return [(start_s, max(0.0, length_s - usual_s)) for start_s, length_s in waits]


def _figures(score: Score) -> Json:
    return {
        "recovered": score.right,
        "of": score.of,
        "by_guessing": score.by_guessing,
        "p_value": min(1.0, _TESTS * score.p_value),  # Bonferroni's correction
    }


def _listed(events: Events) -> list[Json]:
    return [
        {"at_s": round(float(at_s) - events.start_s, 3), "words": int(words)}
        for at_s, words in zip(events.times_s, events.sizes, strict=True)
    ]
