"""Finds out what a server would refuse, so that the front can refuse it before admission."""

from dataclasses import replace
from typing import Any

from sordino.replicas.backends.base import OptionRange
from sordino.replicas.backends.upstream.server import RefusedError, StalledError, UpstreamError
from sordino.replicas.backends.upstream.synthetic import GREEDY, SyntheticCalls
from sordino.replicas.protocol.request import LEAST_UPSTREAM_CONTEXT

_USUAL = replace(GREEDY, temperature=1)
# The lowest and the highest values to try, from the most that a client may send to the neutral one.
_TRIALS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "temperature": ((0,), (2, 1)),
    "top_k": ((-1,), (2**31 - 1, 1000, 100, 0)),
    "min_p": ((0,), (1, 0.5, 0)),
    "frequency_penalty": ((-2, 0), (2, 1, 0)),
    "presence_penalty": ((-2, 0), (2, 1, 0)),
    "repetition_penalty": ((0.01, 1), (100, 2, 1)),
}


async def context_tokens(calls: SyntheticCalls) -> int:
    """Return the config's context, or a shorter one that the server states.

    Tenants see this number, so it never comes from a refusal, which could follow the server's
    load. What refusals show goes to the operator alone, as advice.
    """
    configured = calls.context_tokens
    if stated := await calls.server.context_tokens():
        return min(stated, configured)
    if await _takes(calls, configured):
        return configured
    taken, refused = LEAST_UPSTREAM_CONTEXT - 1, configured
    while refused - taken > 1:
        tokens = (taken + refused) // 2
        taken, refused = (tokens, refused) if await _takes(calls, tokens) else (taken, tokens)
    if taken < LEAST_UPSTREAM_CONTEXT:
        raise UpstreamError("it refuses even a short call, whose prompt is a list of token ids")
    raise UpstreamError(
        f"it does not state its context, and refused a call of {configured} tokens. The longest "
        f"that it took had {taken}. If that is its context, set `upstream.context_tokens: {taken}`"
    )


async def _takes(calls: SyntheticCalls, tokens: int) -> bool:
    try:
        await calls.ask(calls.prompt(tokens - GREEDY.max_tokens))
    except RefusedError:
        return False
    except StalledError:
        pass  # it is still working on the prompt, and a refusal would have come at once
    return True


async def most_answer_tokens(calls: SyntheticCalls) -> int | None:
    """Return a `max_tokens` that it takes, if it refuses one that fills its context.

    A request with no limit asks for that much. Its answer will end with `length` at this one.
    """
    whole = tokens = calls.context_tokens - 1
    while tokens > 1 and not await calls.may_ask_for(tokens):
        tokens = 2 ** ((tokens - 1).bit_length() - 1)  # the next power of two below
    return None if tokens == whole else tokens


async def option_ranges(calls: SyntheticCalls) -> tuple[OptionRange, ...]:
    """Return the ranges of the sampling options of which it takes less than clients may send."""
    lowest = {name: lows[0] for name, (lows, _) in _TRIALS.items()}
    highest = {name: highs[0] for name, (_, highs) in _TRIALS.items()}
    if await _takes_options(calls, lowest) and await _takes_options(calls, highest):
        return ()
    ranges = []
    for name, (lows, highs) in _TRIALS.items():
        least, most = await _furthest(calls, name, lows), await _furthest(calls, name, highs)
        if (least, most) != (lowest[name], highest[name]):
            ranges.append(OptionRange(name, least, most))
    return tuple(ranges)


async def _furthest(calls: SyntheticCalls, name: str, values: tuple[float, ...]) -> float:
    for value in values[:-1]:
        if await _takes_options(calls, {name: value}):
            return value
    return values[-1]


async def _takes_options(calls: SyntheticCalls, options: dict[str, Any]) -> bool:
    return await calls.ask_if_able(replace(_USUAL, **options)) is not None
