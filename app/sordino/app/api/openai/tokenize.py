"""POST /tokenize, in vLLM's shape. It is free, so it counts as a call that was never admitted."""

from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from sordino.app.api.http.exchange import headers_of, receive_body, timer_of
from sordino.app.api.openai.chat import read_chat
from sordino.app.api.openai.completions import read_completion
from sordino.app.api.openai.replies import as_json, obfuscated
from sordino.app.api.openai.requests import Body, read_fields
from sordino.app.protocol.errors import invalid
from sordino.app.release.padding import random_text
from sordino.app.serving.path import RequestPath

_ID_BYTES, _TEMPLATE_BYTES = 7, 4096  # a byte can be a token, and a chat's template adds some


async def route(path: RequestPath, request: Request, send: Send) -> None:
    async with path.open(headers_of(request), timer_of(request)) as ctx:
        body = await path.read(ctx, partial(_read, await receive_body(request, ctx.permit)))
        padding = path.route(ctx, body.request)
        tokens, context_tokens = await path.tokenize(ctx, body.request)
        reply: dict[str, Any] = {
            "count": len(tokens),
            "max_model_len": context_tokens,
            "tokens": tokens,
        }
        text = await path.offload.request(ctx, partial(as_json, reply, is_large=False))
        if padding:  # to a size that follows from the request's
            room = _ID_BYTES * min(ctx.permit.size_bytes, 2 * context_tokens) + _TEMPLATE_BYTES
            filling = partial(random_text, max(0, room - len(text)))
            text = obfuscated(text, await path.offload.request(ctx, filling))
    await Response(text, media_type="application/json")(request.scope, request.receive, send)


def _read(body: bytes, most_values: int) -> Body:
    read = read_chat if "messages" in read_fields(body, most_values) else read_completion
    if (found := read(body, most_values)).request.more_prompts:
        raise invalid("prompt", "must be one string")
    return found
