"""Turns released frames into what the caller asked for. All of it follows from its own tokens."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.protocol.frames import Frame, Writer
from sordino.app.protocol.limits import SMALL_BYTES
from sordino.app.release.carry_over import CarryOver
from sordino.app.serving.context import RequestContext
from sordino.app.serving.offload import Offload
from sordino.replicas.model.text import Detokenizer, Vocabulary
from sordino.replicas.protocol.tokens import Logprob, Token

_TOKEN_BYTES = 16  # parsing or echoing a token takes as long as writing these
_CALL_NAME_BYTES = 80  # with its id


class AnswerWriter:
    def __init__(
        self,
        writer: Writer,
        ctx: RequestContext,
        processed: ProcessedRequest,
        vocabulary: Vocabulary,
        offload: Offload,
    ) -> None:
        self._writer, self._ctx, self._offload, self._vocabulary = writer, ctx, offload, vocabulary
        make = processed.structure.parser
        has_one_size = processed.tenant.sensitive and not processed.framing.is_unary
        self._parser, self._request = make and make(has_one_size), processed.request
        if has_one_size and ctx.padding and processed.request.may_call:
            # What looked like a call may turn out to be text, and more than a frame can hold.
            room_bytes = ctx.padding.text_bytes - _CALL_NAME_BYTES
            self._writer = CarryOver(writer, room_bytes)
        self._unechoed = processed.prompt if processed.request.echo else ()

    @property
    def withheld_tokens(self) -> int:
        """Count the last tokens that it took, of which the client has had nothing yet."""
        return self._parser.withheld_tokens if self._parser else 0

    async def begin(self) -> None:
        await self._writer.begin()

    async def write(self, frame: Frame) -> None:
        unparsed = self._parser.reader.unparsed if self._parser else 0
        tokens = len(frame.tokens) + len(self._unechoed) + unparsed
        size_bytes = _TOKEN_BYTES * tokens + len(frame.tokens[0].prompt_scores)
        if self._parser and self._parser.checks(frame):
            size_bytes += SMALL_BYTES  # so that it leaves the loop
        await self._writer.write(
            await self._offload.answer(self._ctx, size_bytes, partial(self._shaped, frame))
        )

    def _shaped(self, frame: Frame) -> Frame:
        if self._parser and self._request.max_tokens != 0:
            frame = self._parser.parsed(frame)
        if not (prompt := self._unechoed):
            return frame
        self._unechoed = ()
        tokens = _echoed(prompt, frame.tokens[0].prompt_scores, self._vocabulary)
        if self._request.messages:
            return replace(frame, prompt=tokens)
        text = self._request.prompt or "".join(each.text for each in tokens)
        return replace(frame, text=text + frame.text, prompt=tokens)


def _echoed(prompt: tuple[int, ...], scores: bytes, vocabulary: Vocabulary) -> tuple[Token, ...]:
    """Return a prompt's tokens with their text and logprobs.

    The first has no logprob, since nothing comes before it.
    """
    rows = np.frombuffer(scores).reshape(len(prompt) - 1, -1, 2) if scores else None
    text, tokens = Detokenizer(vocabulary, (), ()), []
    for at, token in enumerate(prompt):
        row = rows[at - 1].tolist() if at and rows is not None else [(token, math.nan)]
        own, *others = (Logprob(vocabulary.token_bytes(int(each)), value) for each, value in row)
        tokens.append(Token(token, text.push(token), None, own, tuple(others)))
    return tuple(tokens)
