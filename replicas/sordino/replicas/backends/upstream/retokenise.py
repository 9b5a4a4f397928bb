"""Cuts an upstream's text into tokens, in a way that does not depend on how it arrived."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace

from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.engine.output_processor import detokenizer_for
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.tokens import FinishReason, Token

Chunks = AsyncIterator[tuple[str, FinishReason | None]]


class Retokeniser:
    """Takes the longest token each time. That is nearly always the cut that the model made."""

    def __init__(self, vocabulary: Vocabulary, end_id: int) -> None:
        self._vocabulary, self._end_id = vocabulary, end_id
        self._ids = {vocabulary.token_bytes(token): token for token in vocabulary.ordinary_ids()}
        self._longer = {piece[:n] for piece in self._ids for n in range(1, len(piece))}
        self._longest = max(map(len, self._ids))

    async def tokens(self, request: EngineRequest, chunks: Chunks) -> AsyncGenerator[Token, None]:
        """Cut the text into tokens.

        If that needs more tokens than the request may have, the last takes the rest.
        """
        text = detokenizer_for(request, self._vocabulary)
        for token in request.produced:
            text.push(token)
        left = request.sampling.max_tokens - len(request.produced)
        pending, held, room = b"", "", left * self._longest
        async for chunk, finish_reason in chunks:
            pending += (arrived := chunk.encode())
            if (room := room - len(arrived)) < 0:
                raise ValueError("more text came than max_tokens can hold")
            while piece := self._first(pending, is_all=finish_reason is not None):
                token, pending = self._ids[piece], pending[len(piece) :]
                held += text.push(token)
                is_full = left == 1 and request.sensitive  # its frames must keep to one size
                if text.stopped or is_full or (finish_reason == "length" and not pending):
                    held += text.flush()
                    yield Token(token, held, "stop" if text.stopped else "length")
                    return
                if left > 1:
                    yield Token(token, held)
                    held, left = "", left - 1
            if finish_reason:
                held += text.flush()
                yield Token(self._end_id, held, "stop" if text.stopped else finish_reason)
                return

    async def replayed_tokens(
        self, request: EngineRequest, chunks: Chunks
    ) -> AsyncGenerator[Token, None]:
        """Give the new tokens of a text that begins with the request's `produced` ones again."""
        repeated = iter(request.produced)
        async with aclosing(self.tokens(replace(request, produced=()), chunks)) as tokens:
            async for token in tokens:
                if (earlier := next(repeated, None)) is None:
                    yield token
                elif token.id != earlier or token.finish_reason:
                    raise UpstreamError("it did not repeat the answer so far")

    def _first(self, data: bytes, is_all: bool) -> bytes:
        """Return the first token's bytes.

        They are empty while more text could change that token, or show that it is the last.
        """
        longest = b""
        for end in range(1, len(data) + 1):
            if data[:end] in self._ids:
                longest = data[:end]
            if data[:end] not in self._longer:
                break
        else:
            if not (is_all and data):
                return b""
        if not longest:
            raise ValueError("the text has a byte that is in no token")
        return longest if is_all or longest != data else b""
