"""Timed calls on random tokens, for the checks and the measurement of a server."""

import asyncio
import copy
import random
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from sordino.replicas.backends.upstream.server import (
    Event,
    RefusedError,
    Server,
    UpstreamError,
    cached_tokens_of,
    text_of,
)
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.request import LEAST_UPSTREAM_CONTEXT
from sordino.replicas.protocol.sampling_params import SamplingParams

GREEDY = SamplingParams(1, temperature=0, ignore_eos=True)

Prompt = tuple[int, ...]
_T = TypeVar("_T")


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


class SyntheticCalls:
    def __init__(self, server: Server, vocabulary: Vocabulary, context_tokens: int) -> None:
        self.server, self.context_tokens = server, context_tokens
        self.adapter = ""
        # Whole characters only: some servers refuse to go on from a broken one.
        self._ids = [t for t in vocabulary.ordinary_ids() if vocabulary.token_bytes(t).isascii()]

    def with_adapter(self, adapter: str) -> "SyntheticCalls":
        (calls := copy.copy(self)).adapter = adapter
        return calls

    def prompt(self, length: int, seed: int | None = None) -> Prompt:
        return tuple(random.Random(seed).choices(self._ids, k=length))

    async def ask(
        self,
        prompt: Prompt,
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

    async def within_context(self, work: Callable[[], Awaitable[_T]]) -> _T:
        """A server that does not state its context shows it by refusing a call. Then try again."""
        try:
            return await work()
        except RefusedError as error:
            (refused,) = error.args
            taken = await self._most_tokens(refused)
            if not LEAST_UPSTREAM_CONTEXT <= taken < refused:
                raise  # it was not for the length
        self.context_tokens = taken
        return await work()

    async def _most_tokens(self, at_most: int) -> int:
        taken = LEAST_UPSTREAM_CONTEXT - 1
        while taken < at_most:
            tokens = (taken + at_most + 1) // 2
            try:
                await self.ask(self.prompt(tokens - GREEDY.max_tokens))
                taken = tokens
            except RefusedError:
                at_most = tokens - 1
        return taken
