"""POST /v1/embeddings"""

import base64
import json
from functools import partial
from typing import Literal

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
from sordino.app.protocol.frames import Collector, Frame
from sordino.app.protocol.request import EmbedRequest, Strict, parse
from sordino.app.serving.choices import generate_choices
from sordino.app.serving.path import RequestPath

_FIELDS = ("model", "dimensions", "truncate_prompt_tokens", "service_tier")
_WIRE_NAMES = {"input_texts": "input", "input_ids": "input"}
_BASE64_FLOATS = 32  # take as long to write as one float in decimal, or a byte of another reply


class _Delivery(Strict):
    encoding_format: Literal["float", "base64"] = "float"


async def route(path: RequestPath, request: Request, send: Send) -> None:
    async with path.open(headers_of(request), timer_of(request), "embd-") as ctx:
        request.scope["sordino.ctx"] = ctx
        ctx.kept_waiting = request.scope["sordino.kept_waiting"]
        read = partial(_read, await receive_body(request, ctx.permit))
        asked, in_base64 = await path.read(ctx, read)
        path.route(ctx, asked)
        model, collector = asked.model or path.pools[ctx.tenant.pool].model, Collector()
        await while_connected(request, generate_choices(path, ctx, asked, collector))
    (frame,), head = collector.frames, {"id": ctx.request_id, "object": "list", "model": model}
    work = len(frame.tokens[0].vectors) // 4 // (_BASE64_FLOATS if in_base64 else 1)
    text = await path.reply(ctx, work, partial(_write, head, frame, len(asked.inputs), in_base64))
    response = Response(text, headers=reply_headers(ctx), media_type="application/json")
    await response(request.scope, request.receive, send)


def _read(body: bytes, most_values: int) -> tuple[EmbedRequest, bool]:
    fields = read_fields(body, most_values)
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
    return parse(EmbedRequest, own, _WIRE_NAMES), delivery.encoding_format == "base64"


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
