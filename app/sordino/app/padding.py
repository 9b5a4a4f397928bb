"""Fills a sensitive tenant's frames to one size, so that their lengths say nothing of the text.

The size follows from the request's options and the vocabulary. It has room for the longest token,
the text held back for a stop string, the logprobs and the usage. The filling is random, so that
compression on the way cannot take it out.
"""

import json
import secrets
from dataclasses import dataclass
from typing import Any, Self

from sordino.app.request import Request
from sordino.v1 import inference_pb2 as pb

_SPLIT_CHARACTERS_BYTES = 64  # text held back while token after token ends inside a character
_PROTO_FRAME_BYTES, _PROTO_LOGPROB_BYTES = 96, 24  # all but the text
_JSON_FRAME_BYTES, _JSON_LOGPROB_BYTES = 448, 72
_JSON_ESCAPE = len(r"\u0000")  # the most that one byte can become
_JSON_LISTED_BYTE = len("255,")


@dataclass(frozen=True)
class Padding:
    text_bytes: int
    token_bytes: int
    logprobs: int  # entries in a frame

    @classmethod
    def of(cls, request: Request, longest_token_bytes: int) -> Self:
        held = max((len(stop.encode()) for stop in request.stop), default=0)
        return cls(
            text_bytes=longest_token_bytes + held + _SPLIT_CHARACTERS_BYTES,
            token_bytes=longest_token_bytes,
            logprobs=0 if request.logprobs is None else request.logprobs + 1,
        )

    def fill_proto(self, response: pb.GenerateResponse, frames: int) -> None:
        logprobs = self.logprobs * (_PROTO_LOGPROB_BYTES + self.token_bytes)
        used = response.ByteSize()
        room = _room(used, frames * (_PROTO_FRAME_BYTES + self.text_bytes + logprobs))
        # The field's length is a varint, which must be equally long whatever is left.
        least = 128
        while least + room >= least * 128:
            least *= 128
        response.padding = secrets.token_bytes(least + room - used)

    def filled_json(self, body: dict[str, Any], frames: int, head_bytes: int) -> dict[str, Any]:
        token = self.token_bytes * (_JSON_ESCAPE + _JSON_LISTED_BYTE)
        logprobs = self.logprobs * (_JSON_LOGPROB_BYTES + token)
        frame = _JSON_FRAME_BYTES + _JSON_ESCAPE * self.text_bytes + logprobs
        used = len(compact_json(body))
        left = _room(used, head_bytes + frames * frame) - used
        return body | {"obfuscation": secrets.token_urlsafe(left)[:left]}


def compact_json(body: dict[str, Any]) -> str:
    """In ASCII, with every kind of line break escaped, so a model's text cannot end an event."""
    return json.dumps(body, separators=(",", ":"))


def _room(used: int, usual: int) -> int:
    """Only a long run of bytes that never form a character needs more than the usual."""
    return usual * max(1, -(-used // usual))
