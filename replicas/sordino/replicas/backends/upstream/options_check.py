"""Finds out which sampling options a server ignores, so that the front can refuse them.

A server may take a field that it does not know, and answer as if it had not been sent. Each check
here asks for an answer that the server could give only by honouring the option. Options that
OpenAI's own API has are taken on trust, but for `logit_bias`.
"""

from dataclasses import replace
from typing import Any

from sordino.replicas.backends.base import OptionRange
from sordino.replicas.backends.upstream.server import finish_reason_of
from sordino.replicas.backends.upstream.synthetic import GREEDY, Answer, SyntheticCalls
from sordino.replicas.backends.upstream.token_ids import choices_of
from sordino.replicas.protocol.sampling_params import (
    MOST_BIAS,
    MOST_BIASED_TOKENS,
    SamplingParams,
)

_TOKENS, _PROMPT_TOKENS = 4, 8
_PROMPTS = 3  # on one, a tie between two tokens could mislead
_MAY_END = SamplingParams(_TOKENS, temperature=0)
# The values at which each option does nothing.
_NEUTRAL = {"top_k": (-1, 0), "repetition_penalty": (1, 1)}


async def honoured_ranges(
    calls: SyntheticCalls, taken: tuple[OptionRange, ...], end_id: int | None, has_ids: bool
) -> tuple[OptionRange, ...]:
    """Narrow the ranges that it takes, so that an option that it ignores must be neutral."""
    ranges = {each.name: each for each in taken}
    honours = await _token_options(calls, end_id, has_ids)
    for name in ("top_k", "min_p"):
        if name not in ranges or ranges[name].most >= 1:
            honours[name] = await _is_greedy(calls, {"temperature": calls.hottest, name: 1})
    _, least, most = ranges.get("repetition_penalty", OptionRange("", 0.01, 100))
    honours["repetition_penalty"] = await _penalises_repeats(calls, least, most)
    for name, is_honoured in honours.items():
        if not is_honoured:
            lowest, highest = _NEUTRAL.get(name, (0, 0))
            ranges[name] = OptionRange(name, lowest, highest)
    return tuple(ranges.values())


async def _token_options(
    calls: SyntheticCalls, end_id: int | None, has_ids: bool
) -> dict[str, bool]:
    """Check `logit_bias`, and then use it to bring about the tokens that the others act on.

    Where ids come back, the replica sees a stop token itself.
    """
    word, stop = calls.words(2)
    if not await _follows_biases(calls, word):
        return {"logit_bias": False, "min_tokens": False, "stop_token_ids": has_ids}
    stopping = replace(_MAY_END, logit_bias=((stop, MOST_BIAS),), stop_token_ids=(stop,))
    stops = has_ids or _is_empty(await calls.ask_if_able(stopping))
    honours = {"stop_token_ids": stops, "min_tokens": False}
    if end_id is None:
        return honours
    ending = replace(_MAY_END, logit_bias=((end_id, MOST_BIAS),))
    if not _is_empty(await calls.ask_if_able(ending)):
        return honours
    endless = await calls.ask_if_able(replace(ending, ignore_eos=True))
    honours["ignore_eos"] = endless is not None and _finish_reason(endless) == "length"
    honours["min_tokens"] = await _holds_back(calls, ending, word, has_ids) and (
        not stops or await _holds_back(calls, stopping, word, has_ids)
    )
    return honours


async def _follows_biases(calls: SyntheticCalls, word: int) -> bool:
    """Send as many biases as a client may, with the one that shows at the end."""
    others = [(token, -1.0) for token in calls.tokens(MOST_BIASED_TOKENS - 1) if token != word]
    forced = replace(GREEDY, max_tokens=2, logit_bias=(*others, (word, MOST_BIAS)))
    answer = await calls.ask_if_able(forced)
    return answer is not None and answer.text.strip() == 2 * calls.text_of(word)


async def _holds_back(
    calls: SyntheticCalls, ending: SamplingParams, word: int, has_ids: bool
) -> bool:
    """Say whether `min_tokens` puts off a token that would otherwise end the answer at once."""
    ((end_id, _),) = ending.logit_bias
    biases = (*ending.logit_bias, (word, MOST_BIAS / 2))  # so that what comes first has a text
    answer = await calls.ask_if_able(replace(ending, logit_bias=biases, min_tokens=2))
    if answer is None or not answer.text:
        return False
    if not has_ids:
        return True
    tokens = [choice.token for event in answer.events for choice in choices_of(event, None)]
    return len(tokens) >= 2 and end_id not in tokens[:2]


async def _is_greedy(calls: SyntheticCalls, options: dict[str, Any]) -> bool:
    """Say whether these options leave the seed nothing to choose."""
    sampling = replace(GREEDY, max_tokens=_TOKENS, **options)
    for seed in range(_PROMPTS):
        one, other = await _texts(calls, seed, sampling, replace(sampling, seed=1000))
        if one is not None and one == other:
            return True
    return False


async def _penalises_repeats(calls: SyntheticCalls, least: float, most: float) -> bool:
    lenient = replace(GREEDY, max_tokens=_TOKENS, repetition_penalty=least)
    for seed in range(_PROMPTS):
        one, other = await _texts(calls, seed, lenient, replace(lenient, repetition_penalty=most))
        if None not in (one, other) and one != other:
            return True
    return False


async def _texts(calls: SyntheticCalls, seed: int, *samplings: SamplingParams) -> list[str | None]:
    """Answer one prompt in each way. It repeats itself, which a model would go on with."""
    prompt = calls.prompt(_PROMPT_TOKENS // 2, seed) * 4
    answers = [await calls.ask_if_able(sampling, prompt) for sampling in samplings]
    return [answer.text if answer else None for answer in answers]


def _is_empty(answer: Answer | None) -> bool:
    return answer is not None and not answer.text and _finish_reason(answer) == "stop"


def _finish_reason(answer: Answer) -> str | None:
    return next(filter(None, map(finish_reason_of, answer.events)), None)
