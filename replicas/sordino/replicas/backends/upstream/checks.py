"""Finds out, on random tokens, what an upstream does with a salt, a batch and a schema."""

import asyncio
import json
import random
import secrets
import statistics
from dataclasses import dataclass, replace

from sordino.replicas.backends.base import PrefixCache
from sordino.replicas.backends.upstream.server import Server, UpstreamError, text_of
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.scheduler.costs import StepCosts

_GREEDY = SamplingParams(1, temperature=0, ignore_eos=True)
_PROMPT_TOKENS, _ROUNDS, _STREAM_TOKENS = 256, 5, 24
_SCHEMA = {
    "type": "object",
    "properties": {"k": {"const": 7}},
    "required": ["k"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class _Answer:
    seconds: float
    text: str
    logprobs: list[float]
    cached_tokens: int | None


class Checks:
    def __init__(self, server: Server, token_ids: list[int], context_tokens: int) -> None:
        self._server, self._token_ids = server, token_ids
        self._length = min(_PROMPT_TOKENS, context_tokens // 2)

    async def cache(self) -> PrefixCache:
        """By the counts that it reports, and by the clock, which it cannot misreport."""
        rounds = []
        for _ in range(_ROUNDS):
            prompt, (own, other) = self._prompt(), (secrets.token_bytes(32) for _ in range(2))
            rounds.append([await self._ask(prompt, salt=salt) for salt in (own, own, other)])
        cold, repeat, crossed = zip(*rounds, strict=True)
        cold_s, repeat_s, crossed_s = (
            statistics.median(each.seconds for each in arm) for arm in (cold, repeat, crossed)
        )
        slowest_repeat_s = max(each.seconds for each in repeat)
        is_quicker = repeat_s < cold_s / 2 and all(slowest_repeat_s < each.seconds for each in cold)
        if any(each.cached_tokens for each in crossed) or (
            is_quicker and crossed_s < (cold_s + repeat_s) / 2
        ):
            return "shared"
        if is_quicker or all(each.cached_tokens for each in repeat):
            return "salted"
        return "off" if all(each.cached_tokens == 0 for each in repeat) else "shared"

    async def is_invariant(self) -> bool:
        """Alone, in a batch and from its cache. A server that gives no logprobs cannot pass."""
        prompt, sampling = self._prompt(), replace(_GREEDY, max_tokens=8, logprobs=1)
        salt = secrets.token_bytes(32)
        mates = (self._ask(self._prompt(n), replace(sampling, max_tokens=12)) for n in (5, 17, 40))
        batched, *_ = await asyncio.gather(self._ask(prompt, sampling), *mates)
        alone, cached = [await self._ask(prompt, sampling, salt) for _ in range(2)]
        return bool(alone.logprobs) and alone.logprobs == batched.logprobs == cached.logprobs

    async def follows_schemas(self) -> bool:
        sampling = SamplingParams(48, temperature=0, json_schema=json.dumps(_SCHEMA))
        try:
            return bool(json.loads((await self._ask(self._prompt(8), sampling)).text) == {"k": 7})
        except (UpstreamError, ValueError):
            return False

    async def costs(self, concurrency: int, context_tokens: int) -> StepCosts:
        async def gap_s(streams: int) -> float:
            sampling = replace(_GREEDY, max_tokens=_STREAM_TOKENS)
            answers = await asyncio.gather(
                *(self._ask(self._prompt(2), sampling) for _ in range(streams))
            )
            return max(each.seconds for each in answers) / _STREAM_TOKENS

        length = context_tokens // 2
        prefills = [(await self._ask(self._prompt(length))).seconds for _ in range(_ROUNDS)]
        step_s, busy_step_s = await gap_s(1), await gap_s(concurrency)
        token_s = max(statistics.median(prefills) - step_s, 0) / length
        sample_s = max((busy_step_s - step_s) / concurrency - token_s, 0)
        return StepCosts(step_s, token_s, sample_s, 0, 0)

    def _prompt(self, length: int | None = None) -> tuple[int, ...]:
        return tuple(random.choices(self._token_ids, k=length or self._length))

    async def _ask(
        self, prompt: tuple[int, ...], sampling: SamplingParams = _GREEDY, salt: bytes | None = None
    ) -> _Answer:
        now = asyncio.get_running_loop().time
        started_s, salt = now(), salt or secrets.token_bytes(32)
        events = [event async for event in self._server.events(prompt, sampling, salt)]
        if not events:
            raise UpstreamError("it sent no completion")
        logprobs: list[float] = []
        for listed in (each.get("logprobs") or {} for event in events for each in event["choices"]):
            logprobs += listed.get("token_logprobs") or ()
            logprobs += (each["logprob"] for each in listed.get("content") or ())
        details = (events[-1].get("usage") or {}).get("prompt_tokens_details") or {}
        cached = details.get("cached_tokens")
        # A random prompt may begin as an earlier one did.
        hits = None if cached is None else cached * (cached > len(prompt) // 4)
        return _Answer(now() - started_s, "".join(map(text_of, events)), logprobs, hits)
