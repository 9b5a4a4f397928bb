"""Fills frames to sizes that follow the request's options, so that they show no token's length.

A frame has a small, fixed room for text, and `carry_over.py` keeps what does not fit for the next.
A sensitive tenant's frames have room for the worst case instead, so that all are one size. The
filling is random, so that compression on the way cannot take it out.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from sordino.app.protocol.frames import Frame
from sordino.app.protocol.request import Request
from sordino.v1 import inference_pb2 as pb

# The usual rooms, for each token. The first two are in bytes of JSON.
_STREAMED_TOKEN_BYTES = 32
_WHOLE_REPLY_TOKEN_BYTES = 8
_LOGPROB_TOKEN_BYTES, _LOGPROBS_SPARE_BYTES = 16, 32

_SPLIT_CHARACTERS_BYTES = 64  # text held back while token after token ends inside a character
_CALL_HEAD_BYTES = 256  # text that might have been a call's start, or a call's id and name

JSON_LOGPROB_BYTES = 80  # one entry, without its token
_JSON_ESCAPE = len(r"\u0000")  # the most that one byte can become
_JSON_LISTED_BYTE = len("255,")


class Layout(NamedTuple):
    """The most that a wire format spends on all but text."""

    frame_bytes: int
    landmark_bytes: int  # more, in a frame that starts or ends an answer, a call or an item
    logprob_bytes: int = JSON_LOGPROB_BYTES
    text_copies: int = 1
    is_json: bool = True


_PROTO = Layout(frame_bytes=20, landmark_bytes=192, logprob_bytes=24, is_json=False)


@dataclass(frozen=True)
class Padding:
    frame_tokens: int
    logprobs: int  # entries in a frame
    text_bytes: int  # the room in a frame
    token_bytes: int  # more, for each token of a whole reply or of an echoed prompt
    logprob_text_bytes: int  # the room for the tokens that a frame's logprobs name
    is_worst_case: bool

    @classmethod
    def usual(cls, request: Request, frame_tokens: int) -> Self:
        frame_tokens, logprobs = _tokens_and_logprobs(request, frame_tokens)
        spare_bytes = _LOGPROBS_SPARE_BYTES if logprobs else 0
        return cls(
            frame_tokens,
            logprobs,
            text_bytes=frame_tokens * _STREAMED_TOKEN_BYTES,
            token_bytes=_WHOLE_REPLY_TOKEN_BYTES,
            logprob_text_bytes=logprobs * _LOGPROB_TOKEN_BYTES + spare_bytes,
            is_worst_case=False,
        )

    @classmethod
    def worst_case(cls, request: Request, frame_tokens: int, longest_token_bytes: int) -> Self:
        frame_tokens, logprobs = _tokens_and_logprobs(request, frame_tokens)
        held_bytes = max((len(stop.encode()) for stop in request.stop), default=0)
        held_bytes += _SPLIT_CHARACTERS_BYTES + (_CALL_HEAD_BYTES if request.may_call else 0)
        return cls(
            frame_tokens,
            logprobs,
            text_bytes=frame_tokens * longest_token_bytes + held_bytes,
            token_bytes=longest_token_bytes,
            logprob_text_bytes=logprobs * longest_token_bytes,
            is_worst_case=True,
        )

    def json_filling(
        self, used_bytes: int, layout: Layout, landmarks: int, whole: Sequence[Frame] = ()
    ) -> str:
        """Return the random text that fills a piece of JSON to its size.

        `whole` is the answer of a unary call, or a frame that carries other tokens' text.
        """
        return random_text(self._room(used_bytes, layout, landmarks, whole) - used_bytes)

    def fill_proto(
        self, response: pb.GenerateResponse, landmarks: int, whole: Sequence[Frame] = ()
    ) -> None:
        used_bytes = response.ByteSize()
        room = self._room(used_bytes, _PROTO, landmarks, whole)
        # The field's length is a varint, which must be equally long whatever is left.
        least = 1
        while least + room >= least * 128:
            least *= 128
        response.padding = secrets.token_bytes(least + room - used_bytes)

    def _room(self, used_bytes: int, layout: Layout, landmarks: int, whole: Sequence[Frame]) -> int:
        """Return the size to fill to. It doubles until what is used fits.

        Room for the worst case of a unary call's logprobs would be tens of megabytes, and stall
        every tenant's stream.
        """
        text_factor, logprob_factor = layout.text_copies, 1
        if layout.is_json:
            escape = _JSON_ESCAPE if self.is_worst_case else 1
            text_factor, logprob_factor = max(text_factor, escape), escape + _JSON_LISTED_BYTE
        if self.is_worst_case:
            landmarks = max(1, landmarks)
        tokens = sum(len(f.prompt) + (f.held_tokens or len(f.tokens)) for f in whole)
        room = layout.frame_bytes + landmarks * layout.landmark_bytes
        room += text_factor * (self.text_bytes + tokens * self.token_bytes)
        room += self.logprobs * layout.logprob_bytes + logprob_factor * self.logprob_text_bytes
        while room < used_bytes:
            room *= 2
        return room


def random_text(length: int) -> str:
    """Return characters that need no escape in JSON."""
    return secrets.token_urlsafe(length * 3 // 4 + 1)[:length]


def writing_bytes(frames: Sequence[Frame], padding: Padding | None) -> int:
    """Estimate the size of frames once written, as a measure of the work to write them."""
    first, tokens = frames[0].tokens[0], sum(len(frame.tokens) for frame in frames)
    tokens += sum(len(frame.prompt) + frame.held_tokens for frame in frames)
    first = frames[0].prompt[-1] if frames[0].prompt else first
    logprobs = len(first.alternatives) + bool(first.logprob)
    if padding is None:
        return tokens * (4 + 64 * logprobs)
    filled = max(tokens, padding.frame_tokens) * (1 + logprobs) * padding.token_bytes
    return tokens * (4 + 64 * logprobs) + filled // 4  # filling is quick


def _tokens_and_logprobs(request: Request, frame_tokens: int) -> tuple[int, int]:
    """Return the most of each that one frame of this request can have."""
    tokens = min(frame_tokens, request.max_tokens or frame_tokens)
    return tokens, 0 if request.logprobs is None else tokens * (request.logprobs + 1)
