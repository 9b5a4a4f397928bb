"""POST /v1/embeddings"""

import base64
import json
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from sordino.app.api.http.errors import usage_body
from sordino.app.api.http.exchange import (
    headers_of,
    receive_body,
    reply_headers,
    timer_of,
    while_connected,
)
from sordino.app.api.openai.requests import read_fields
from sordino.app.protocol.errors import ApiError, invalid
from sordino.app.protocol.frames import Collector, Frame
from sordino.app.protocol.request import EmbedRequest, Strict, parse
from sordino.app.serving.choices import generate_choices
from sordino.app.serving.path import RequestPath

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


async def route(path: RequestPath, request: Request, send: Send) -> None:
    async with path.open(headers_of(request), timer_of(request), "embd-") as ctx:
        request.scope["sordino.ctx"] = ctx
        ctx.kept_waiting = request.scope["sordino.kept_waiting"]
        read = partial(_read, await receive_body(request, ctx.permit))
        asked, in_base64, wire_names = await path.read(ctx, read)
        path.route(ctx, asked)
        model, collector = asked.model or path.pools[ctx.tenant.pool].model, Collector()
        try:
            await while_connected(request, generate_choices(path, ctx, asked, collector))
        except ApiError as error:
            if error.field in wire_names:
                name = wire_names[error.field]
                error.field, error.message = name, name + error.message.removeprefix(error.field)
            raise
    (frame,), head = collector.frames, {"id": ctx.request_id, "object": "list", "model": model}
    work = len(frame.tokens[0].vectors) // 4 // (_BASE64_FLOATS if in_base64 else 1)
    text = await path.reply(ctx, work, partial(_write, head, frame, len(asked.inputs), in_base64))
    response = Response(text, headers=reply_headers(ctx), media_type="application/json")
    await response(request.scope, request.receive, send)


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
    """Every number has the same width, so that the reply's size says nothing of the inputs."""
    rows = np.frombuffer(frame.tokens[0].vectors, "<f4").reshape(inputs, -1)
    numbers = "[" + ",".join(["% .8e"] * rows.shape[1]) + "]"
    vectors = (
        f'"{base64.b64encode(row.tobytes()).decode()}"' if in_base64 else numbers % (*row.tolist(),)
        for row in rows
    )
    data = (f'{{"object":"embedding","index":{n},"embedding":{v}}}' for n, v in enumerate(vectors))
    rest = json.dumps(head | {"usage": frame.usage and usage_body(frame.usage)})
    return f'{rest[:-1]},"data":[{",".join(data)}]}}'
