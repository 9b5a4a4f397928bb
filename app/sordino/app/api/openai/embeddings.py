"""POST /v1/embeddings"""

import base64
import json
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

from sordino.app.api.http.errors import usage_body
from sordino.app.api.http.exchange import HttpExchange
from sordino.app.api.openai.field_names import respell
from sordino.app.api.openai.requests import read_fields
from sordino.app.protocol.errors import ApiError, invalid
from sordino.app.protocol.frames import Frame
from sordino.app.protocol.request import EmbedRequest, Request, parse
from sordino.app.protocol.strict import Strict
from sordino.app.serving.handler import ReplyWriter, Route, WholeReply

_FIELDS = ("model", "dimensions", "truncate_prompt_tokens", "service_tier", "input_type")
# What other servers call two of those: sentence-transformers and TEI, Voyage and Cohere.
_OTHER_NAMES = {"prompt_name": "input_type", "output_dimension": "dimensions"}
_BASE64_FLOATS = 32  # take as long to write as one float in decimal, or a byte of another reply


class _Delivery(Strict):
    encoding_format: Literal["float", "base64"] = "float"
    truncate: Literal["NONE", "END"] = "NONE"  # as NVIDIA's and Cohere's clients say it


class _Body(NamedTuple):
    request: EmbedRequest
    in_base64: bool
    wire_names: dict[str, str]  # of the request's fields, where the client used another


class EmbeddingsRoute(Route[HttpExchange]):
    id_prefix = "embd-"
    _wire_names: Mapping[str, str] = MappingProxyType({})

    def parse(self, body: bytes, most_values: int) -> Request:
        self._request, self._in_base64, self._wire_names = _read(body, most_values)
        return self._request

    def writer(self, request: Request) -> ReplyWriter:
        head = {"id": self.ctx.request_id, "object": "list"}
        head["model"] = request.model or self.model_name
        inputs = len(self._request.inputs)
        return WholeReply(
            self,
            work_bytes=self._work_bytes,
            render=lambda frames: _write(head, frames[0], inputs, self._in_base64),
            send=self.exchange.respond_with_json,
        )

    def rename_fields(self, error: ApiError) -> None:
        respell(error, self._wire_names)

    def _work_bytes(self, frames: Sequence[Frame]) -> int:
        floats = len(frames[0].tokens[0].vectors) // 4
        return floats // _BASE64_FLOATS if self._in_base64 else floats


def _read(body: bytes, most_values: int) -> _Body:
    fields = read_fields(body, most_values)
    wire_names = {"input_texts": "input", "input_ids": "input"} | _rename(fields)
    own = {name: fields.pop(name) for name in _FIELDS if name in fields}
    match given := fields.pop("input", []):
        case str():
            own["input_texts"] = [given]
        case [int(), *_]:
            own["input_ids"] = [given]
        case [list(), *_]:
            own["input_ids"] = given
        case _:
            own["input_texts"] = given
    delivery = parse(_Delivery, fields)
    if delivery.truncate == "END":
        own.setdefault("truncate_prompt_tokens", -1)
    request = parse(EmbedRequest, own, wire_names)
    return _Body(request, delivery.encoding_format == "base64", wire_names)


def _rename(fields: dict[str, Any]) -> dict[str, str]:
    """Give fields their own names, and return the names that the client used."""
    wire_names = {}
    for other, name in _OTHER_NAMES.items():
        if other in fields:
            value = fields.pop(other)
            if fields.setdefault(name, value) != value:
                raise invalid(other, f"is another name for {name}, and the two differ")
            wire_names[name] = other
    return wire_names


def _write(head: dict[str, str], frame: Frame, inputs: int, in_base64: bool) -> str:
    """Write the reply's JSON.

    Every number has the same width, so that the reply's size says nothing of the inputs.
    """
    rows = np.frombuffer(frame.tokens[0].vectors, "<f4").reshape(inputs, -1)
    numbers = "[" + ",".join(["% .8e"] * rows.shape[1]) + "]"
    vectors = (
        f'"{base64.b64encode(row.tobytes()).decode()}"' if in_base64 else numbers % (*row.tolist(),)
        for row in rows
    )
    data = (f'{{"object":"embedding","index":{n},"embedding":{v}}}' for n, v in enumerate(vectors))
    rest = json.dumps(head | {"usage": frame.usage and usage_body(frame.usage)})
    return f'{rest[:-1]},"data":[{",".join(data)}]}}'
