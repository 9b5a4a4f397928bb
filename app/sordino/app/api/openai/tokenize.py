"""POST /tokenize, in vLLM's shape. It is free, so it counts as a call that was never admitted."""

from functools import partial

from sordino.app.api.http.exchange import HttpExchange
from sordino.app.api.openai.chat import read_chat
from sordino.app.api.openai.completions import read_completion
from sordino.app.api.openai.replies import as_json, obfuscated
from sordino.app.api.openai.requests import read_fields
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.frames import Writer
from sordino.app.protocol.request import Request
from sordino.app.release.padding import random_text
from sordino.app.serving.handler import ReplyWriter, Route, WholeReply

_ID_BYTES, _TEMPLATE_BYTES = 7, 4096  # a byte can be a token, and a chat's template adds some


class TokenizeRoute(Route[HttpExchange]):
    def parse(self, body: bytes, most_values: int) -> Request:
        read = read_chat if "messages" in read_fields(body, most_values) else read_completion
        if (request := read(body, most_values).request).more_prompts:
            raise invalid("prompt", "must be one string")
        return request

    async def answer(self, request: Request, writer: Writer) -> None:
        """Tokenise, even if the client leaves. Else its record would show how far that had got."""
        ctx, offload = self.ctx, self.path.offload
        tokens, context_tokens = await self.path.processor.tokenize(ctx, request)
        reply = {"count": len(tokens), "max_model_len": context_tokens, "tokens": tokens}
        self._text = await offload.request(ctx, partial(as_json, reply, is_large=False))
        if ctx.padding:  # to a size that follows from the request's
            room = _ID_BYTES * min(ctx.call.size_bytes, 2 * context_tokens) + _TEMPLATE_BYTES
            filling = partial(random_text, max(0, room - len(self._text)))
            self._text = obfuscated(self._text, await offload.request(ctx, filling))

    def writer(self, request: Request) -> ReplyWriter:
        send = self.exchange.respond_with_json
        return WholeReply(self, work_bytes=lambda _: 0, render=lambda _: self._text, send=send)
