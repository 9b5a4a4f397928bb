"""What OpenAI's routes that generate share: one answer, or a stream of events."""

from abc import abstractmethod
from functools import partial

from sordino.app.api.http.exchange import HttpExchange
from sordino.app.api.openai.field_names import WireNames, respell
from sordino.app.api.openai.replies import Reply
from sordino.app.api.openai.requests import Body
from sordino.app.protocol.errors import ApiError, ClientGoneError, as_api_error
from sordino.app.protocol.frames import Frame
from sordino.app.protocol.request import Request
from sordino.app.release.outbox import ReaderBlockedError
from sordino.app.release.padding import Padding
from sordino.app.serving.context import RequestContext
from sordino.app.serving.handler import ReplyWriter, Route, WholeReply
from sordino.app.serving.path import RequestPath


class Dialect(Route[HttpExchange]):
    """A route whose body and reply are in one of OpenAI's shapes."""

    def __init__(self, path: RequestPath, ctx: RequestContext, exchange: HttpExchange) -> None:
        super().__init__(path, ctx, exchange)
        self.wire_names: WireNames = {}  # for errors, once the body has been translated

    @abstractmethod
    def read(self, body: bytes, most_values: int) -> Body:
        """Read a body, which may hold that many values."""

    @abstractmethod
    def reply(self, asked: Body, request_id: str, model: str, padding: Padding | None) -> Reply:
        """Make what turns the answer's frames into text."""

    def parse(self, body: bytes, most_values: int) -> Request:
        self._body = self.read(body, most_values)
        return self._body.request

    def writer(self, request: Request) -> ReplyWriter:
        model = request.model or self.model_name
        reply = self.reply(self._body, self.ctx.request_id, model, self.ctx.padding)
        if self._body.stream:
            return _EventStream(self, reply)
        send = self.exchange.respond_with_json
        return WholeReply(self, work_bytes=reply.work_bytes, render=reply.whole, send=send)

    def rename_fields(self, error: ApiError) -> None:
        respell(error, self.wire_names)


class _EventStream:
    def __init__(self, route: Dialect, reply: Reply) -> None:
        self._path, self._ctx, self._exchange = route.path, route.ctx, route.exchange
        self._reply, self._has_begun = reply, False

    async def begin(self) -> None:
        self._has_begun = True
        own = {"content-type": "text/event-stream", "cache-control": "no-cache"}
        own |= {"x-accel-buffering": "no"} | self._exchange.reply_headers()
        headers = [(name.encode(), value.encode()) for name, value in own.items()]
        await self._exchange.send(
            {"type": "http.response.start", "status": 200, "headers": headers}
        )
        if opening := self._reply.opening():
            await self._exchange.send(_part(opening))

    async def write(self, frame: Frame) -> None:
        events = partial(self._reply.events, frame, self._ctx.facts["prompt_tokens"])
        text = await self._path.offload.answer(self._ctx, self._reply.work_bytes([frame]), events)
        await self._exchange.send(_part(text))

    async def fail(self, failure: Exception) -> bool:
        if not self._has_begun or isinstance(failure, ClientGoneError | ReaderBlockedError):
            return False
        error = as_api_error(failure)
        self._path.intake.count_error(error.reason, self._ctx.call)
        await self._exchange.send(_part(self._reply.failure(error)))
        return True

    async def end(self) -> None:
        await self._exchange.send(_part(self._reply.closing) | {"more_body": False})


def _part(text: str) -> dict[str, object]:
    return {"type": "http.response.body", "body": text.encode(), "more_body": True}
