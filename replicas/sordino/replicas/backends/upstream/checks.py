"""Finds out, on random tokens, what a server does with a batch, a schema, a grammar and a regex."""

import asyncio
import hashlib
import json
import secrets
from dataclasses import replace

from sordino.replicas.backends.upstream.crowd_check import is_invariant_in_a_crowd
from sordino.replicas.backends.upstream.server import SCHEMA_FIELDS, UpstreamError
from sordino.replicas.backends.upstream.synthetic import GREEDY, Prompt, SyntheticCalls
from sordino.replicas.backends.upstream.token_ids import choices_of
from sordino.replicas.protocol.sampling_params import SamplingParams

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
# It has what the front's grammars use: options, a schema, a token by its id, a negation, and a
# grammar inside another.
_GRAMMAR = f"""%llguidance {{"no_forcing": true}}
start: letter body <[TOKEN]>
letter: %lark {{
start: LETTER
LETTER: /[xy]/ & ~/x/
}}
body: %json {_SCHEMA[:-1]}, "x-guidance": {{"whitespace_flexible": false}}}}"""


async def gives_token_ids(calls: SyntheticCalls) -> bool:
    return await _can_be_read(calls, alternatives=None)


async def gives_logprobs_by_id(calls: SyntheticCalls) -> bool:
    """Say whether its logprobs name tokens by id. SGLang's use a text, which two may share."""
    return await _can_be_read(calls, alternatives=1)


async def _can_be_read(calls: SyntheticCalls, alternatives: int | None) -> bool:
    if (answer := await calls.ask_if_able(replace(GREEDY, logprobs=alternatives))) is None:
        return False
    try:
        return any(choices_of(event, alternatives) for event in answer.events)
    except UpstreamError:
        return False


async def invariant_fingerprint(calls: SyntheticCalls, adapter: str = "") -> str:
    """Return a fingerprint of the server's outputs if they are invariant, or else nothing.

    It covers the adapter too, if there is one, with the base model among its batch mates and the
    other way round.
    """
    found = ""
    for own in dict.fromkeys(("", adapter)):
        if not (fingerprint := await _fingerprint(calls.with_adapter(own), adapter)):
            return ""
        found += fingerprint
    return found if await is_invariant_in_a_crowd(calls) else ""


async def _fingerprint(calls: SyntheticCalls, adapter: str) -> str:
    """Return a digest of logprobs that were the same alone, cached, in a batch and resumed.

    If they differed, it is empty.
    """
    found, most = [], calls.context_tokens - 2 * _LISTED.max_tokens
    cases = [(n, _LISTED) for n in sorted({min(length, most) for length in _INVARIANCE_LENGTHS})]
    # Only a short prompt is sampled: on a CPU, vLLM 0.32 dies if it cuts a seeded one into chunks.
    for length, sampling in (*cases, (8, _SAMPLED)):
        prompt, salt = calls.prompt(length, seed=length), secrets.token_bytes(32)
        first = await calls.ask(prompt, sampling, salt)
        alone, cached = first.logprobs, (await calls.ask(prompt, sampling, salt)).logprobs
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
            if (await calls.ask((*prompt, *made), rest)).logprobs != alone[len(made) :]:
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
    return answers[4].logprobs


async def follows_schemas(calls: SyntheticCalls) -> bool:
    """Try each field that may carry a schema, and leave the server set to the one that works."""
    for field in SCHEMA_FIELDS:
        calls.server.schema_field = field
        if await _keeps_to_a_schema(calls):
            return True
    return False


async def _keeps_to_a_schema(calls: SyntheticCalls) -> bool:
    """Say whether the server's answers keep to a schema.

    A schema may allow any white space, and a model may pad with it until it is cut off.
    """
    sampling = SamplingParams(16, temperature=0, json_schema=_SCHEMA)
    texts = []
    for _ in range(3):
        if (answer := await calls.ask_if_able(sampling)) is None:
            return False
        texts.append("".join(answer.text.split()))
    return any(texts) and all(map(_ANSWER.startswith, texts))


async def follows_grammars(calls: SyntheticCalls) -> bool:
    (token,) = calls.prompt(1)
    grammar = _GRAMMAR.replace("TOKEN", str(token))
    answer = await calls.ask_if_able(SamplingParams(16, temperature=0, grammar=grammar))
    if answer is None:
        return False
    try:
        tokens = [choice.token for event in answer.events for choice in choices_of(event, None)]
    except UpstreamError:
        return False
    return answer.text.lstrip().startswith(f"y{_ANSWER}") and token in tokens[-2:]


async def follows_gbnf(calls: SyntheticCalls) -> bool:
    gbnf = 'root ::= r0\nr0 ::= "k\\U0000003d" [\\U00000037-\\U00000037]{2,2}'
    return await _says(calls, SamplingParams(16, temperature=0, gbnf=gbnf), "k=77")


async def follows_regexes(calls: SyntheticCalls) -> bool:
    return await _says(calls, SamplingParams(16, temperature=0, regex="k=[7]{2}"), "k=77")


async def _says(calls: SyntheticCalls, sampling: SamplingParams, text: str) -> bool:
    answer = await calls.ask_if_able(sampling)
    return answer is not None and answer.text.strip() == text
