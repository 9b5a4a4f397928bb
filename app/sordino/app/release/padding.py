"""Fills a sensitive tenant's frames to one size, so that their lengths say nothing of the text.

The size follows from the request's options and the vocabulary. It has room for a frame of the
longest token, the text held back for a stop string, the logprobs and the usage. The filling is
random, so that compression on the way cannot take it out.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from sordino.app.protocol.frames import Frame
from sordino.app.protocol.request import Request
from sordino.v1 import inference_pb2 as pb

_SPLIT_CHARACTERS_BYTES = 64  # text held back while token after token ends inside a character
_CALL_HEAD_BYTES = 256  # text that might have been a call's start, or a call's id and name
_PROTO_FRAME_BYTES, _PROTO_LOGPROB_BYTES = 160, 24  # all but the text
_JSON_FRAME_BYTES, _JSON_LOGPROB_BYTES = 480, 72
_JSON_ESCAPE = len(r"\u0000")  # the most that one byte can become
_JSON_LISTED_BYTE = len("255,")


@dataclass(frozen=True)
class Padding:
    token_bytes: int
    held_bytes: int  # text of earlier tokens that a frame may carry
    logprobs: int  # entries for each token
    frame_tokens: int = 1

    @classmethod
    def of(cls, request: Request, longest_token_bytes: int, frame_tokens: int) -> Self:
        held = max((len(stop.encode()) for stop in request.stop), default=0)
        held += _CALL_HEAD_BYTES * bool(request.may_call)
        return cls(
            token_bytes=longest_token_bytes,
            held_bytes=held + _SPLIT_CHARACTERS_BYTES,
            logprobs=0 if request.logprobs is None else request.logprobs + 1,
            frame_tokens=min(frame_tokens, request.max_tokens or frame_tokens),
        )

    def fill_proto(self, response: pb.GenerateResponse, whole: Sequence[Frame] = ()) -> None:
        """`whole` is the answer of a unary call, or a frame that carries earlier tokens' text."""
        logprobs = self.frame_tokens * self.logprobs * (_PROTO_LOGPROB_BYTES + self.token_bytes)
        used = response.ByteSize()
        room = _room(used, _PROTO_FRAME_BYTES + self._text_bytes(whole) + logprobs)
        # The field's length is a varint, which must be equally long whatever is left.
        least = 128
        while least + room >= least * 128:
            least *= 128
        response.padding = secrets.token_bytes(least + room - used)

    def json_filling(self, used: int, whole: Sequence[Frame], head_bytes: int) -> str:
        token = self.token_bytes * (_JSON_ESCAPE + _JSON_LISTED_BYTE)
        logprobs = self.frame_tokens * self.logprobs * (_JSON_LOGPROB_BYTES + token)
        text = _JSON_ESCAPE * self._text_bytes(whole)
        left = _room(used, head_bytes + _JSON_FRAME_BYTES + text + logprobs) - used
        return secrets.token_urlsafe(left * 3 // 4 + 1)[:left]

    def _text_bytes(self, whole: Sequence[Frame]) -> int:
        tokens = (
            sum(len(f.prompt) + (f.held_tokens or len(f.tokens)) for f in whole)
            or self.frame_tokens
        )
        return tokens * self.token_bytes + self.held_bytes


def writing_bytes(frames: Sequence[Frame], padding: Padding | None) -> int:
    """Roughly, as a measure of the work to write them."""
    first, tokens = frames[0].tokens[0], sum(len(frame.tokens) for frame in frames)
    tokens += sum(len(frame.prompt) + frame.held_tokens for frame in frames)
    first = frames[0].prompt[-1] if frames[0].prompt else first
    logprobs = len(first.alternatives) + bool(first.logprob)
    if padding is None:
        return tokens * (4 + 64 * logprobs)
    filled = max(tokens, padding.frame_tokens) * (1 + logprobs) * padding.token_bytes
    return tokens * (4 + 64 * logprobs) + filled // 4  # filling is quick


def _room(used: int, usual: int) -> int:
    """More than the usual is for a long run of broken characters, or a unary call's logprobs.

    The worst case of all those would be tens of megabytes, and stall every tenant's stream.
    """
    return usual * max(1, -(-used // usual))
