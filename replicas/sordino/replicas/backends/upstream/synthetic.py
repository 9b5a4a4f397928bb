"""Timed calls on random tokens, for the checks and the measurement of a server."""

import asyncio
import copy
import random
import secrets
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from itertools import islice

from sordino.replicas.backends.upstream.server import (
    Event,
    RefusedError,
    Server,
    UpstreamError,
    cached_tokens_of,
    text_of,
)
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.sampling_params import SamplingParams

GREEDY = SamplingParams(1, temperature=0, ignore_eos=True)

_TRIES, _SHORT_TOKENS = 5, 8

Prompt = tuple[int, ...]


@dataclass(frozen=True)
class Answer:
    events: list[Event]
    times_s: list[float]  # of each event, from the call

    @property
    def first_s(self) -> float:
        return self.times_s[0]

    @property
    def text(self) -> str:
        return "".join(map(text_of, self.events))

    @property
    def cached_tokens(self) -> int | None:
        return cached_tokens_of(self.events[-1])

    @property
    def logprobs(self) -> list[object]:
        """Its logprobs, in vLLM's form or llama.cpp's, however they were cut into events."""
        found: list[object] = []
        for listed in (c.get("logprobs") or {} for event in self.events for c in event["choices"]):
            tops = listed.get("top_logprobs") or [None] * len(listed.get("token_logprobs") or ())
            found += zip(listed.get("token_logprobs") or (), tops, strict=False)
            found += (each["logprob"] for each in listed.get("content") or ())
        return found


class SyntheticCalls:
    def __init__(
        self, server: Server, vocabulary: Vocabulary, context_tokens: int, max_rows: int
    ) -> None:
        self.server, self.context_tokens, self.max_rows = server, context_tokens, max_rows
        self.hottest = 2.0  # a check lowers it if the server refuses that temperature
        self.adapter, self._vocabulary = "", vocabulary
        # Whole characters only: some servers refuse to go on from a broken one.
        self._ids = [t for t in vocabulary.ordinary_ids() if vocabulary.token_bytes(t).isascii()]

    def with_adapter(self, adapter: str) -> "SyntheticCalls":
        (calls := copy.copy(self)).adapter = adapter
        return calls

    def prompt(self, length: int, seed: int | None = None) -> Prompt:
        return tuple(random.Random(seed).choices(self._ids, k=length))

    def tokens(self, most: int) -> list[int]:
        """List that many different tokens, or all that there are."""
        return self._ids[:most]

    def words(self, count: int) -> list[int]:
        """List tokens that are all letters, whose text is the same wherever they come."""
        words = (token for token in self._ids if self._vocabulary.token_bytes(token).isalpha())
        return list(islice(words, count))

    def text_of(self, token: int) -> str:
        return self._vocabulary.token_bytes(token).decode()

    async def ask(
        self,
        prompt: Prompt | str,
        sampling: SamplingParams = GREEDY,
        salt: bytes | None = None,
        adapter: str | None = None,
    ) -> Answer:
        now, answer = asyncio.get_running_loop().time, Answer([], [])
        started_s = now()
        salt, adapter = (
            salt or secrets.token_bytes(32),
            self.adapter if adapter is None else adapter,
        )
        async for event in self.server.events(prompt, sampling, salt, adapter):
            answer.events.append(event)
            answer.times_s.append(now() - started_s)
        if not answer.events:
            raise UpstreamError("it sent no completion")
        return answer

    async def may_ask_for(self, max_tokens: int) -> bool:
        """Say whether the server begins an answer with that limit. It is then cancelled."""
        sampling = replace(GREEDY, max_tokens=max_tokens, ignore_eos=False)
        for _ in range(_TRIES):
            salt = secrets.token_bytes(32)
            with suppress(RefusedError):
                async with aclosing(
                    self.server.events(self.prompt(1), sampling, salt, self.adapter)
                ) as events:
                    await anext(events, None)
                    return True
            await self.ask(self.prompt(_SHORT_TOKENS))  # this raises if it refuses everything
        return False

    async def ask_if_able(self, sampling: SamplingParams, prompt: Prompt = ()) -> Answer | None:
        """Return None if the server cannot do what `sampling` asks.

        Tenants are told what it cannot do, so that must not follow its load. A failure counts only
        if it repeats while plain calls succeed. If one of those fails too, this raises.
        """
        for seed in range(sampling.seed, sampling.seed + _TRIES):
            with suppress(UpstreamError):
                asked = prompt or self.prompt(_SHORT_TOKENS)
                return await self.ask(asked, replace(sampling, seed=seed))
            await self.ask(self.prompt(_SHORT_TOKENS))
        return None
