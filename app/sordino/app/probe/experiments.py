"""One trial of each experiment. Arms differ only in the fact that they are named for."""

import asyncio
import itertools
import math
import statistics
from collections.abc import Awaitable
from dataclasses import replace

from sordino.app.probe.targets import Answer, Ask, Ping
from sordino.app.probe.trials import REST_S, Bench, Sample, together

_SUFFIX_WORDS = 4
_PHRASE_WORDS = 6
_WATCHED_TOKENS = 6
_LONG_STREAM_TOKENS = 12
# The observer sends after a rest. A neighbour sends just before it, so that the two overlap however
# fast the server is, and again while a slower one still streams.
_JUST_BEFORE_S, _MIDWAY_S = REST_S - 0.005, 0.2
_RACE_GAP_S = 0.02
PINGS: tuple[Ping, ...] = ("report", "refusal", "health") * 2
_PING_GAP_S = 0.01
_CONNECTIONS, _CONNECTION_GAP_S = 5, 0.04
_VALUES_PROMPT = "The old ship came into the bay at first light, and the people of the town"


async def cache(bench: Bench, sent_by_victim: bool) -> list[Sample]:
    """Time the observer's guess at a prompt that the victim has or has not just sent."""
    guess = bench.words()
    await bench.untimed(bench.victim, _ending(bench, guess if sent_by_victim else bench.words()))
    answer = await bench.timed(bench.observer, _ending(bench, guess))
    return [_hit("victim sent it" if sent_by_victim else "victim sent another", answer)]


async def own_repeat(bench: Bench) -> list[Sample]:
    """Time the victim's first and second use of one prefix."""
    prefix = bench.words()
    first, repeat = [await bench.timed(bench.victim, _ending(bench, prefix)) for _ in range(2)]
    return [_hit("first time", first), _hit("own repeat", repeat)]


async def eviction(bench: Bench, flood: bool) -> list[Sample]:
    """Time the observer's repeat of its own prefix, after the victim floods or stays idle."""
    prefix = bench.words()
    first = await bench.timed(bench.observer, _ending(bench, prefix))
    started_s = asyncio.get_running_loop().time()
    if flood:
        for _ in range(bench.settings.flood_prompts // 2):
            await together(*(bench.untimed(bench.victim, Ask(bench.words())) for _ in range(2)))
        bench.flood_s = asyncio.get_running_loop().time() - started_s
    else:
        # Wait as long as a flood takes. Otherwise a cache entry that expires, or an idle
        # connection that closes, would look like a leak.
        await asyncio.sleep(bench.flood_s)
    repeat = await bench.timed(bench.observer, _ending(bench, prefix))
    return [_hit("first time", first), _hit("victim busy" if flood else "victim idle", repeat)]


async def adapter(bench: Bench, arm: str) -> list[Sample]:
    """Time the observer's adapter, after the victim has used its own adapters or none.

    The victim sends the same number of requests either way.
    """
    own = bench.settings.observer_adapter
    await bench.untimed(bench.observer, Ask(bench.words(_SUFFIX_WORDS), model=own))
    for each in bench.settings.victim_adapters:
        model = each if arm == "victim used its adapters" else None
        await bench.untimed(bench.victim, Ask(bench.words(_SUFFIX_WORDS), model=model))
    words = bench.words(None if arm == "own request large" else _SUFFIX_WORDS)
    return [_hit(arm, await bench.timed(bench.observer, Ask(words, model=own)))]


async def load(bench: Bench, neighbour: str) -> list[Sample]:
    """Time the observer's stream while the victim is idle, or sends small or large prompts."""
    answer, *_ = await together(
        bench.timed(bench.observer, short_stream(bench)), *_neighbours(bench, neighbour)
    )
    return [timing(f"neighbour {neighbour}", answer)]


async def own_load(bench: Bench) -> list[Sample]:
    """Time the observer's stream when its own prompt is large."""
    ask = Ask(bench.words(), _WATCHED_TOKENS * bench.frame_tokens)
    return [timing("own request large", await bench.timed(bench.observer, ask))]


async def order(bench: Bench, arm: str) -> list[Sample]:
    """Race two of the observer's prompts. The later one may win because a cache holds it."""
    earlier, later = bench.words(), bench.words()
    sender = bench.observer if arm == "observer sent it" else bench.victim
    known = bench.words() if arm == "victim sent another" else later
    await bench.untimed(sender, _ending(bench, known))
    one, other = await together(
        _after(0, bench, _ending(bench, earlier)),
        _after(_RACE_GAP_S, bench, _ending(bench, later)),
    )
    lag_s = other.ended_s - one.ended_s
    return [Sample(arm, {"overtook": float(lag_s < 0), "lag_s": lag_s})]


async def speculation(bench: Bench, predictable: bool) -> list[Sample]:
    """Time the victim's own stream, as someone on the wire sees it."""
    repeats = max(4, bench.settings.prompt_words // _PHRASE_WORDS // 2)
    text = bench.words(_PHRASE_WORDS) * repeats
    text = text if predictable else bench.words(_PHRASE_WORDS * repeats)
    tokens = _LONG_STREAM_TOKENS * bench.frame_tokens
    answer = await bench.timed(bench.victim, Ask(f"Continue this:{text}", tokens))
    said = "".join(frame.text for frame in answer.frames).split()
    pairs = [f" {one} {other}" in text for one, other in itertools.pairwise(said)]
    gaps = _gaps(answer)
    # A stream that ended early has fewer gaps, which would tell the arms apart by itself.
    is_whole = bool(gaps) and answer.tokens in (None, tokens)
    values = {
        "mean_gap_s": statistics.fmean(gaps) if is_whole else None,
        "shortest_gap_s": min(gaps) if is_whole else None,
        "frames": len(answer.frames) if is_whole else None,
        "copied": statistics.fmean(pairs) if pairs else 0.0,
    }
    return [Sample("repeating text" if predictable else "random text", values, _times(answer))]


async def values(bench: Bench, arm: str) -> list[Sample]:
    """Record the observer's logprobs for a fixed prompt, alone or with batch mates."""
    prompt = _VALUES_PROMPT + (bench.words(1) if arm == "one more word" else "")
    mate_count = 2 if arm == "with batch mates" else 0
    mates = [
        _neighbour(bench, _JUST_BEFORE_S, Ask(bench.words(2 * _SUFFIX_WORDS), _WATCHED_TOKENS + 2))
        for _ in range(mate_count)
    ]
    ask = Ask(prompt, _WATCHED_TOKENS, logprobs=True)
    answer, *_ = await together(bench.timed(bench.observer, ask), *mates)
    # Exact, so any difference in any digit counts, in either direction.
    return [Sample(arm, {"logprob_sum": sum(answer.logprobs) if answer.logprobs else None})]


async def size(bench: Bench, long: bool) -> list[Sample]:
    """Measure the frame with the longest or the shortest text in the victim's stream.

    The first and last frames are left out, because they carry more than a token.
    """
    ask = Ask(bench.words(_SUFFIX_WORDS), _WATCHED_TOKENS * bench.frame_tokens, temperature=1)
    frames = (await bench.timed(bench.victim, ask)).frames[1:-1]
    frame = (max if long else min)(frames, key=lambda f: len(f.text.encode()), default=None)
    sizes = {
        "frame_bytes": frame.size if frame else None,
        "token_bytes": len(frame.text.encode()) if frame else None,
    }
    return [Sample("long token" if long else "short token", sizes)]


async def front(bench: Bench, neighbour: str) -> list[Sample]:
    """Time what the gate does not schedule: response headers, and calls that need no engine."""

    async def watch() -> Answer:
        await asyncio.sleep(REST_S)
        for kind in bench.rng.sample(PINGS, len(PINGS)):
            await asyncio.sleep(_PING_GAP_S)
            started_s = now()
            await bench.observer.ping(kind)
            pings_s[kind].append(now() - started_s)
        return await bench.observer.send(Ask(bench.words(_SUFFIX_WORDS)))

    now = asyncio.get_running_loop().time
    pings_s: dict[Ping, list[float]] = {kind: [] for kind in PINGS}
    # The victim's answers are long enough to keep it busy through all of the calls.
    answer, *_ = await together(watch(), *_neighbours(bench, neighbour, _LONG_STREAM_TOKENS))
    calls_s = [*itertools.chain(*pings_s.values())]
    seen = {
        "median_call_s": statistics.median(calls_s),
        "slowest_call_s": max(calls_s),
        "headers_s": None if answer.headers_s is None else answer.headers_s - answer.sent_s,
    } | {f"{kind}_s": statistics.fmean(each) for kind, each in pings_s.items()}
    return _against_a_request(Sample(f"neighbour {neighbour}", seen), "median_call_s", answer)


async def transport(bench: Bench, neighbour: str) -> list[Sample]:
    """Time what is answered below the server's own code, which no clock can hold back."""

    async def watch() -> Answer:
        for _ in range(_CONNECTIONS):
            await asyncio.sleep(_CONNECTION_GAP_S)
            times.append(await bench.observer.connection_times())
        return await bench.observer.send(Ask(bench.words(_SUFFIX_WORDS)))

    times: list[dict[str, float | None]] = []
    answer, *_ = await together(watch(), *_neighbours(bench, neighbour))
    seen = {
        step: None if first is None else statistics.median(each[step] or 0 for each in times)
        for step, first in times[0].items()
    }
    return _against_a_request(Sample(f"neighbour {neighbour}", seen), "connect_s", answer)


def _against_a_request(sample: Sample, feature: str, answer: Answer) -> list[Sample]:
    """Add the control's samples, which compare a cheap call with a whole request."""
    cheap, dear = {"answer_s": sample.values[feature]}, {"answer_s": answer.total_s}
    return [sample, Sample("call", cheap), Sample("request", dear)]


def _neighbours(bench: Bench, kind: str, tokens: int = _WATCHED_TOKENS) -> list[Awaitable[Answer]]:
    """Prepare the victim's requests that are to overlap the observer's. An idle one has none."""
    count = None if kind == "large" else _SUFFIX_WORDS
    waits_s = () if kind == "idle" else (_JUST_BEFORE_S, _MIDWAY_S)
    return [_neighbour(bench, each, Ask(bench.words(count), tokens)) for each in waits_s]


async def _neighbour(bench: Bench, wait_s: float, ask: Ask) -> Answer:
    await asyncio.sleep(wait_s)
    return await bench.victim.send(replace(ask, stream=False))


async def _after(wait_s: float, bench: Bench, ask: Ask) -> Answer:
    await asyncio.sleep(wait_s)
    return await bench.timed(bench.observer, ask)


def _ending(bench: Bench, prefix: str) -> Ask:
    """Give a prefix a new random ending, so that no cache of whole answers can serve it."""
    return Ask(prefix + bench.words(_SUFFIX_WORDS))


def _hit(arm: str, answer: Answer) -> Sample:
    seen = {"first_token_s": answer.first_token_s, "cached_tokens": answer.cached_tokens}
    return Sample(arm, seen)


def short_stream(bench: Bench) -> Ask:
    """Make a request with a short prompt, whose answer has a few frames."""
    return Ask(bench.words(_SUFFIX_WORDS), _WATCHED_TOKENS * bench.frame_tokens)


def timing(arm: str, answer: Answer) -> Sample:
    """Make a sample of when a stream's frames came."""
    # A server whose timers tick in milliseconds cannot dither what lies between two ticks.
    angles = [2 * math.pi * gap_s * 1000 for gap_s in _gaps(answer)]
    seen = {
        "first_token_s": answer.first_token_s,
        "mean_gap_s": statistics.fmean(_gaps(answer)) if angles else None,
        "longest_gap_s": max(_gaps(answer), default=None),
        "total_s": answer.total_s,
        "gap_cosine": statistics.fmean(map(math.cos, angles)) if angles else None,
        "gap_sine": statistics.fmean(map(math.sin, angles)) if angles else None,
    }
    return Sample(arm, seen, _times(answer))


def _times(answer: Answer) -> tuple[float, ...]:
    """List when each frame arrived, in seconds after the request was sent."""
    return tuple(frame.at_s - answer.sent_s for frame in answer.frames)


def _gaps(answer: Answer) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(_times(answer))]
