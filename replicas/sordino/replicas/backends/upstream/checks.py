"""Finds out, on random tokens, what a server does with a salt, a batch, a schema and a grammar."""

import asyncio
import hashlib
import json
import secrets
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from sordino.replicas.backends.base import PrefixCache
from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.upstream.synthetic import GREEDY, Answer, Prompt, SyntheticCalls
from sordino.replicas.backends.upstream.token_ids import choices_of
from sordino.replicas.protocol.sampling_params import SamplingParams

# A cache shows only in a prompt that is longer than its block, and dear beside a call's own cost.
_CACHE_LENGTHS = (160, 640, 2560, 10_240)
_ROUNDS = 5
_QUICKER, _NO_QUICKER = 0.75, 0.9  # a repeat's time, over the first call's
_INVARIANCE_LENGTHS = (200, 300, 700)  # short prompts pass falsely
_MATES = (5, 17, 40, 3, 9, 64, 2)
_LISTED = replace(GREEDY, max_tokens=8, logprobs=5)
_SAMPLED = replace(_LISTED, temperature=0.7, top_p=0.9)
_ANSWER = '{"k":7}'
_SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"k": {"const": 7}},
        "required": ["k"],
        "additionalProperties": False,
    }
)
# It has what the front's grammars use: options, a schema, a token by its id, and a negation.
_GRAMMAR = f"""%llguidance {{"no_forcing": true}}
start: LETTER body <[TOKEN]>
LETTER: /[xy]/ & ~/x/
body: %json {_SCHEMA[:-1]}, "x-guidance": {{"whitespace_flexible": false}}}}"""


class Cache(NamedTuple):
    kind: PrefixCache
    block_tokens: int = 0  # if it reports its hits


async def check_cache(calls: SyntheticCalls) -> Cache:
    """By the counts that it reports, and by the clock, which it cannot misreport."""
    lengths = sorted({min(length, calls.context_tokens - 2) for length in _CACHE_LENGTHS})
    for length in lengths:
        rounds: list[list[Answer]] = []
        while len(rounds) < _ROUNDS:
            prompt, own = calls.prompt(length), secrets.token_bytes(32)
            rounds.append([await calls.ask(prompt, salt=salt) for salt in (own, own, None)])
            cold, repeat, crossed = rounds[-1]
            if _hits(crossed, length):
                return Cache("shared")
            # One round will do to move on, and to believe a server that reports no hit.
            is_unseen = not _hits(repeat, length) and repeat.first_s > _QUICKER * cold.first_s
            if is_unseen and (length < lengths[-1] or repeat.cached_tokens == 0):
                break
        cold_s, repeat_s, crossed_s = (
            [a.first_s for a in arm] for arm in zip(*rounds, strict=True)
        )
        is_quicker = median(repeat_s) < _QUICKER * median(cold_s) and max(repeat_s) < min(cold_s)
        if is_quicker and median(crossed_s) < (median(cold_s) + median(repeat_s)) / 2:
            return Cache("shared")
        if all(_hits(each[1], length) for each in rounds):
            # A prompt's last token is always computed, so one of whole blocks misses one block.
            whole = _hits(repeat, length)
            again = await calls.ask(prompt[:whole], salt=own)
            return Cache("salted", whole - min(again.cached_tokens or 0, whole - 1))
        if is_quicker:
            return Cache("salted")
    # With no reports, only a prompt that takes time shows that nothing of it was kept.
    call_s = median([(await calls.ask(calls.prompt(1))).first_s for _ in range(_ROUNDS)])
    is_timed = median(cold_s) > 2 * call_s and median(repeat_s) > _NO_QUICKER * median(cold_s)
    return Cache("off" if is_timed or repeat.cached_tokens == 0 else "shared")


def _hits(answer: Answer, length: int) -> int:
    """A random prompt may begin as an earlier one did."""
    cached = answer.cached_tokens or 0
    return cached if cached > min(length // 4, 8) else 0


async def gives_token_ids(calls: SyntheticCalls) -> bool:
    """And with them, logprobs by id."""
    try:
        answer = await calls.ask(calls.prompt(8), replace(GREEDY, logprobs=1))
        return any(choices_of(event, 1) for event in answer.events)
    except UpstreamError:
        return False


async def invariant_fingerprint(calls: SyntheticCalls, adapter: str = "") -> str:
    """With an adapter, also of that, and each has the other among its batch mates."""
    found = ""
    for own in dict.fromkeys(("", adapter)):
        if not (fingerprint := await _fingerprint(calls.with_adapter(own), adapter)):
            return ""
        found += fingerprint
    return found


async def _fingerprint(calls: SyntheticCalls, adapter: str) -> str:
    """Of logprobs that were the same alone, cached, in a batch and resumed. Or else nothing."""
    found, most = [], calls.context_tokens - 2 * _LISTED.max_tokens
    cases = [(n, _LISTED) for n in sorted({min(length, most) for length in _INVARIANCE_LENGTHS})]
    # Only a short prompt is sampled: on a CPU, vLLM 0.32 dies if it cuts a seeded one into chunks.
    for length, sampling in (*cases, (8, _SAMPLED)):
        prompt, salt = calls.prompt(length, seed=length), secrets.token_bytes(32)
        first = await calls.ask(prompt, sampling, salt)
        alone, cached = _logprobs(first), _logprobs(await calls.ask(prompt, sampling, salt))
        if (
            not alone
            or cached != alone
            or await _in_a_batch(calls, prompt, sampling, adapter) != alone
        ):
            return ""
        # After a failover, a pre-emption or an eviction, an answer is computed as a prompt.
        sent = (choice for event in first.events for choice in event["choices"])
        made = [token for choice in sent for token in choice.get("token_ids") or ()][:4]
        if made and not sampling.temperature:
            rest = replace(sampling, max_tokens=sampling.max_tokens - len(made))
            if _logprobs(await calls.ask((*prompt, *made), rest)) != alone[len(made) :]:
                return ""
        found.append(alone)
    return hashlib.sha256(repr(found).encode()).hexdigest()


async def _in_a_batch(
    calls: SyntheticCalls, prompt: Prompt, sampling: SamplingParams, adapter: str
) -> list[object]:
    longer = replace(GREEDY, max_tokens=2 * sampling.max_tokens)
    mates = [
        calls.ask(calls.prompt(min(n, len(prompt))), longer, adapter=adapter * (place % 2))
        for place, n in enumerate(_MATES)
    ]
    answers = await asyncio.gather(*mates[:4], calls.ask(prompt, sampling), *mates[4:])
    return _logprobs(answers[4])


def _logprobs(answer: Answer) -> list[object]:
    """In vLLM's form or llama.cpp's, and the same however they were cut into events."""
    found: list[object] = []
    for listed in (c.get("logprobs") or {} for event in answer.events for c in event["choices"]):
        tops = listed.get("top_logprobs") or [None] * len(listed.get("token_logprobs") or ())
        found += zip(listed.get("token_logprobs") or (), tops, strict=False)
        found += (each["logprob"] for each in listed.get("content") or ())
    return found


async def follows_schemas(calls: SyntheticCalls) -> bool:
    """A schema may allow any white space, and a model may pad with it until it is cut off."""
    sampling = SamplingParams(16, temperature=0, json_schema=_SCHEMA)
    try:
        answers = await asyncio.gather(*(calls.ask(calls.prompt(8), sampling) for _ in range(3)))
    except UpstreamError:
        return False
    texts = ["".join(answer.text.split()) for answer in answers]
    return any(texts) and all(map(_ANSWER.startswith, texts))


async def follows_grammars(calls: SyntheticCalls) -> bool:
    prompt = calls.prompt(8)
    grammar = _GRAMMAR.replace("TOKEN", str(prompt[0]))
    try:
        answer = await calls.ask(prompt, SamplingParams(16, temperature=0, grammar=grammar))
        tokens = [choice.token for event in answer.events for choice in choices_of(event, None)]
    except UpstreamError:
        return False
    return answer.text.lstrip().startswith(f"y{_ANSWER}") and prompt[0] in tokens[-2:]
