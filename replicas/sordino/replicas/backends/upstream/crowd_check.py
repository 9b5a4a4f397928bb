"""Finds out whether sampled answers change in a large batch.

On a GPU, vLLM 0.32 applies `top_p` with one kernel in a step of up to 64 rows, and with another in
a larger step, whatever VLLM_BATCH_INVARIANT says. The two treat tied tokens at the cut differently.
Logprobs are taken before the cut, so only a sampled token shows it, and only if it is one of those.
So this check draws 1,024 tokens, from flat distributions whose cut keeps little. If one draw in 200
can change, it finds that out 99 times in 100.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace

from sordino.replicas.backends.upstream.server import StalledError
from sordino.replicas.backends.upstream.synthetic import GREEDY, SyntheticCalls

_log = logging.getLogger(__name__)

_CROWD_ROWS = 64
_CROWD_TOKENS = 1536  # so that it outlasts the samples, even if they go one at a time
_SAMPLES, _SAMPLE_TOKENS, _PROMPT_TOKENS = 32, 32, 4
_TOP_P = 0.1


async def is_invariant_in_a_crowd(calls: SyntheticCalls) -> bool:
    """Say whether seeded answers are the same in a small batch and beside 64 other streams.

    A server passes if it is never given so many at once, or if it does not run them at once.
    """
    if calls.max_rows <= _CROWD_ROWS:
        return True
    usual = await _samples(calls)
    async with _crowd(calls) as has_gathered:
        if has_gathered:
            with suppress(StalledError):  # the samples waited behind the crowd
                return await _samples(calls) == usual
    _log.warning(
        "%s did not run more than %d streams at once, so such batches were not checked for "
        "invariance. Set engine.max_rows to the number that it runs.",
        calls.server.address.url,
        _CROWD_ROWS,
    )
    return True


async def _samples(calls: SyntheticCalls) -> list[object]:
    """Draw the same answers each time, with no more at once than fit beside the crowd."""
    room = asyncio.Semaphore(calls.max_rows - _CROWD_ROWS)
    flat = replace(
        GREEDY, max_tokens=_SAMPLE_TOKENS, temperature=calls.hottest, top_p=_TOP_P, logprobs=0
    )

    async def sample(seed: int) -> object:
        async with room:
            answer = await calls.ask(calls.prompt(_PROMPT_TOKENS, seed), replace(flat, seed=seed))
        return answer.text, answer.logprobs

    tasks = [asyncio.create_task(sample(seed)) for seed in range(_SAMPLES)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


@asynccontextmanager
async def _crowd(calls: SyntheticCalls) -> AsyncIterator[bool]:
    """Keep 64 streams going, and say whether all had begun before any ended or failed."""
    long = replace(GREEDY, max_tokens=min(_CROWD_TOKENS, calls.context_tokens - _PROMPT_TOKENS))
    begun: set[int] = set()
    settled = asyncio.Event()

    async def stream(row: int) -> None:
        prompt, salt = calls.prompt(_PROMPT_TOKENS), secrets.token_bytes(32)
        try:
            async with aclosing(calls.server.events(prompt, long, salt, calls.adapter)) as events:
                async for _ in events:
                    begun.add(row)
                    if len(begun) == _CROWD_ROWS:
                        settled.set()
        finally:
            begun.discard(row)
            settled.set()

    tasks = [asyncio.create_task(stream(row)) for row in range(_CROWD_ROWS)]
    try:
        await settled.wait()
        yield len(begun) == _CROWD_ROWS
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
