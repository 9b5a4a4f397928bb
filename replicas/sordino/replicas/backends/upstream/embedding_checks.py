"""Finds out, on random tokens, whether a server embeds with the pool's model and keeps nothing."""

import asyncio
import random
from collections.abc import Sequence

import numpy as np

from sordino.replicas.backends.upstream.cache_check import private_cache
from sordino.replicas.backends.upstream.dispatch import now
from sordino.replicas.backends.upstream.embedding_server import EmbeddingServer, Vector
from sordino.replicas.backends.upstream.server import RefusedError, UpstreamError
from sordino.replicas.backends.upstream.synthetic import GREEDY, Answer, Prompt, SyntheticCalls
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.sampling_params import SamplingParams

_SHORT_TOKENS, _WORDS, _TIMINGS = 8, 12, 3
_NEAR = 0.05  # of a vector's length. It leaves room for a server that rounds to 16 bits
_UNIT = 0.01  # how far from 1 the length of a normalised vector may be
# The check of the cache needs calls whose time is mostly work.
_MOST_TIMED_TOKENS, _LEAST_TIMED_S, _LEAST_TIMED_CALLS = 10_240, 0.005, 4
_REPEATED_TOKENS, _MATES = 700, (5, 17, 40, 3, 9, 64, 2)


class SyntheticInputs(SyntheticCalls):
    """Puts the generators' check of the cache, and their watch, to a server that embeds."""

    server: EmbeddingServer

    def __init__(self, server: EmbeddingServer, vocabulary: Vocabulary) -> None:
        super().__init__(server, vocabulary, server.embedder.input_tokens, max_rows=1)

    def input(self, length: int, seed: int | None = None) -> list[int]:
        return list(self.prompt(min(length, self.server.embedder.input_tokens), seed))

    async def ask(
        self,
        prompt: Prompt | str,
        sampling: SamplingParams = GREEDY,
        salt: bytes | None = None,
        adapter: str | None = None,
    ) -> Answer:
        """Time the embedding of a prompt, which is cut into as many inputs as it needs."""
        most, started_s = self.server.embedder.input_tokens, now()
        inputs = [prompt[start : start + most] for start in range(0, len(prompt), most)]
        await self.server.vectors(inputs, salt)
        return Answer([{"choices": []}], [now() - started_s])


async def check_model(calls: SyntheticInputs, vocabulary: Vocabulary) -> None:
    """Raise if the server's dimension, normalising, context or tokenizer is not the model's."""
    server = calls.server
    try:
        vectors = await server.vectors([calls.input(n + 1, seed=n) for n in range(_SHORT_TOKENS)])
    except RefusedError as refusal:
        raise UpstreamError(
            f"it refuses even short inputs that are lists of the model's token ids: {refusal}"
        ) from None
    is_normalised = all(abs(np.linalg.norm(each) - 1) < _UNIT for each in vectors)
    if is_normalised and not server.embedder.normalises:
        raise UpstreamError(
            "it normalises its vectors, and the pool's `model` does not. If you want them so, give "
            "that model's modules.json a Normalize"
        )
    await _check_context(calls)
    await _check_tokenizer(server, vocabulary)


async def _check_context(calls: SyntheticInputs) -> None:
    """Raise unless the server embeds the whole of the longest input that the front lets in."""
    most = calls.server.embedder.input_tokens
    stated = await calls.server.context_tokens()
    if stated and stated < most:
        raise UpstreamError(
            f"its context holds {stated} tokens, and the model's inputs may have {most}. Raise "
            f"it, or set `upstream.context_tokens: {stated}`"
        )
    try:
        await calls.server.vectors([calls.input(most)])
    except UpstreamError as error:
        raise UpstreamError(
            f"it did not embed an input of {most} tokens: {error}. Raise its context (llama.cpp: "
            "--ubatch-size too), or set a lower `upstream.context_tokens`"
        ) from None


async def _check_tokenizer(server: EmbeddingServer, vocabulary: Vocabulary) -> None:
    """Raise unless a text and our ids for it have the same vector.

    A server may leave out the special tokens at either end of a text. Ours always come with ids.
    """
    pieces = map(vocabulary.token_bytes, vocabulary.ordinary_ids())
    words = [each.strip().decode() for each in pieces if each.strip().islower() and each.isascii()]
    words = [each for each in words if each.isalpha()]
    text = " ".join(random.Random(0).sample(words, min(len(words), _WORDS)))
    encoded = vocabulary.tokenizer.encode(text)
    ids, added = encoded.ids, encoded.special_tokens_mask
    first, end = added.index(0), len(added) - added[::-1].index(0)
    (theirs,) = await server.vectors([text])
    forms = ids, ids[first:], ids[:end], ids[first:end]
    ours = [(await server.vectors([each]))[0] for each in forms]  # alone, as the text was
    if not any(_is_near(theirs, each) for each in ours):
        raise UpstreamError(
            "its tokenizer is not that of the pool's `model`: a text and the model's ids for it "
            "have different vectors. Set `model` to the one that it serves"
        )


def _is_near(one: Vector, other: Vector) -> bool:
    return bool(np.linalg.norm(one - other) <= _NEAR * np.linalg.norm(one))


async def check_cache(calls: SyntheticInputs) -> None:
    """Raise unless the server is shown to keep nothing from one call for the next.

    No server reports the hits of an embedding, so the clock must show it. A small model takes
    hardly longer for one input than for none, so it is timed on several.
    """

    async def seconds(tokens: int) -> float:
        return min([(await calls.ask(calls.prompt(tokens))).first_s for _ in range(_TIMINGS)])

    enough_s = max(_LEAST_TIMED_S, _LEAST_TIMED_CALLS * await seconds(1))
    tokens = calls.server.embedder.input_tokens
    while tokens < _MOST_TIMED_TOKENS and await seconds(tokens) < enough_s:
        tokens *= 2
    calls.context_tokens = tokens
    await private_cache(calls)


async def ignores_other_calls(calls: SyntheticInputs) -> bool:
    """Say whether a vector is the same beside other calls, and beside a repeat in its own call.

    That repeat may come from the cache, and load decides which inputs go in one call.
    """

    async def bits(inputs: Sequence[list[int]]) -> list[bytes]:
        return [each.tobytes() for each in await calls.server.vectors(inputs)]

    long = calls.input(_REPEATED_TOKENS, seed=0)
    inputs = [long, *(calls.input(length, seed=length) for length in _MATES)]
    alone = [await bits([each]) for each in inputs]
    at_once = await asyncio.gather(*(bits([each]) for each in inputs))
    return at_once == alone and await bits([long, long]) == 2 * alone[0]
