"""What the routes that generate share: one answer, or a stream of events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from sordino.app.api.http.exchange import (
    headers_of,
    receive_body,
    reply_headers,
    timer_of,
    while_connected,
)
from sordino.app.api.openai.field_names import WireNames, respell
from sordino.app.api.openai.replies import Reply
from sordino.app.api.openai.requests import Body
from sordino.app.protocol.errors import ApiError, ClientGoneError, as_api_error
from sordino.app.protocol.frames import Collector, Frame
from sordino.app.release.outbox import ReaderBlockedError
from sordino.app.release.padding import Padding
from sordino.app.serving.choices import generate_choices
from sordino.app.serving.context import RequestContext
from sordino.app.serving.path import RequestPath


class Dialect(ABC):
    """One route's way of reading a call and answering it. Each call gets its own."""

    id_prefix: str

    def __init__(self, path: RequestPath, ctx: RequestContext) -> None:
        self.wire_names: WireNames = {}  # for errors, once the body has been translated

    @abstractmethod
    def read(self, body: bytes, most_values: int) -> Body:
        """Read a body, which may hold that many values."""

    @abstractmethod
    def reply(self, asked: Body, request_id: str, model: str, padding: Padding | None) -> Reply:
        """Make the writer of the answer to the body that was read."""

    @contextmanager
    def naming_fields(self) -> Iterator[None]:
        """Make the errors that pass through name fields as the caller did."""
        try:
            yield
        except ApiError as error:
            respell(error, self.wire_names)
            raise


async def generate(kind: type[Dialect], path: RequestPath, request: Request, send: Send) -> None:
    """Answer one call of a route that generates."""
    async with path.open(headers_of(request), timer_of(request), kind.id_prefix) as ctx:
        request.scope["sordino.ctx"] = ctx
        ctx.kept_waiting = request.scope["sordino.kept_waiting"]
        dialect = kind(path, ctx)
        with dialect.naming_fields():
            read = partial(dialect.read, await receive_body(request, ctx.permit))
            body = await path.read(ctx, read)
            padding = path.route(ctx, body.request)
        model = body.request.model or path.pools[ctx.tenant.pool].model
        reply = dialect.reply(body, ctx.request_id, model, padding)
        events, collector = _EventStream(path, send, reply, ctx), Collector()
        writer = events if body.stream else collector
        try:
            with dialect.naming_fields():
                await while_connected(request, generate_choices(path, ctx, body.request, writer))
        except Exception as failure:
            if not events.has_begun or isinstance(failure, ClientGoneError | ReaderBlockedError):
                raise
            await events.fail(as_api_error(failure))
        if body.stream:
            return await events.end()
    frames = collector.frames
    text = await path.reply(ctx, reply.work_bytes(frames), partial(reply.whole, frames))
    response = Response(text, headers=reply_headers(ctx), media_type="application/json")
    return await response(request.scope, request.receive, send)


class _EventStream:
    def __init__(self, path: RequestPath, send: Send, reply: Reply, ctx: RequestContext) -> None:
        self.has_begun = False
        self._path, self._send, self._reply, self._ctx = path, send, reply, ctx

    async def begin(self) -> None:
        self.has_begun = True
        own = {"content-type": "text/event-stream", "cache-control": "no-cache"}
        own |= {"x-accel-buffering": "no"} | reply_headers(self._ctx)
        headers = [(name.encode(), value.encode()) for name, value in own.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if opening := self._reply.opening():
            await self._send_text(opening)

    async def write(self, frame: Frame) -> None:
        events = partial(self._reply.events, frame, self._ctx.facts["prompt_tokens"])
        size_bytes = self._reply.work_bytes([frame])
        await self._send_text(await self._path.offload.answer(self._ctx, size_bytes, events))

    async def fail(self, error: ApiError) -> None:
        self._path.count_error(error.reason, self._ctx.timer)
        await self._send_text(self._reply.failure(error))

    async def _send_text(self, body: str) -> None:
        await self._send({"type": "http.response.body", "body": body.encode(), "more_body": True})

    async def end(self) -> None:
        await self._send({"type": "http.response.body", "body": self._reply.closing.encode()})
