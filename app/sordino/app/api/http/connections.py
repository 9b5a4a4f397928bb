"""Limits on HTTP connections that uvicorn lacks: their number, their time and their parsing."""

import asyncio
from typing import Any, ClassVar

import h11
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from sordino.app.api.http.errors import error_body
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError, Kind, invalid

_SLICE_BYTES = limits.HEADER_BYTES
_FREE_PIECES, _BYTES_A_PIECE = 512, 256
_PIPELINED_BYTES = 1024 * 1024
_DISCARDED_BYTES_A_SECOND = 16 * 1024 * 1024

_FULL = ApiError(
    Kind.UNAVAILABLE, "too_many_connections", "This server has all the connections that it takes."
)
_MALFORMED = invalid(
    "request",
    f"is not HTTP/1.1, has more than {limits.HEADERS} headers or {limits.HEADER_BYTES} bytes of "
    "them, or comes in pieces that are too small",
)


class _Parser(h11.Connection):
    """Parsing costs by the header and by the chunk, and it runs on the gate's loop."""

    def __init__(self) -> None:
        super().__init__(h11.SERVER, limits.HEADER_BYTES)
        self.unread = bytearray()
        self._pieces_left = _FREE_PIECES

    def receive_data(self, data: bytes) -> None:
        self.unread += data
        self._pieces_left = min(self._pieces_left, _FREE_PIECES) + len(data) // _BYTES_A_PIECE

    def next_event(self) -> Any:
        # h11 limits only an event that is incomplete, so it never gets a large one whole.
        while (event := super().next_event()) is h11.NEED_DATA and self.unread:
            super().receive_data(bytes(self.unread[:_SLICE_BYTES]))
            del self.unread[:_SLICE_BYTES]
        if isinstance(event, h11.Request):
            self._pieces_left = _FREE_PIECES + len(self.unread) // _BYTES_A_PIECE
            if len(event.headers) > limits.HEADERS:
                raise h11.RemoteProtocolError("too many headers")
        self._pieces_left -= isinstance(event, h11.Data)
        if self._pieces_left < 0:
            raise h11.RemoteProtocolError("too many pieces")
        return event


class _Connection(H11Protocol):
    """It counts as idle, and may be dropped for another, until its request's body is asked for."""

    most: ClassVar[int]
    idle: ClassVar[dict["_Connection", asyncio.TimerHandle]]  # the longest idle first
    discarding_until_s: ClassVar[float] = 0

    conn: _Parser
    _blocked: asyncio.TimerHandle | None = None
    _awaiting_permit: asyncio.Task[Any] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.conn, self._app, self.app = _Parser(), self.app, self._serve
        super().connection_made(transport)
        if len(self.connections) > self.most:
            spare = (each for each in self.idle if not each.transport.get_write_buffer_size())
            if oldest := next(spare, None):
                oldest._drop()
            else:
                self.app = JSONResponse(error_body(_FULL), 503, {"connection": "close"})
        self._idle_for(limits.SEND_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_idling()
        self._unblock()
        if self._awaiting_permit:
            self._awaiting_permit.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if len(self.conn.unread) > _PIPELINED_BYTES:
            self._drop()
        elif self.conn.our_state is h11.DONE and self.conn.their_state is h11.SEND_BODY:
            # The rest of a refused body. Many clients read no answer until they have sent it all.
            start_s = max(self.discarding_until_s, self.loop.time())
            type(self).discarding_until_s = start_s + len(data) / _DISCARDED_BYTES_A_SECOND
            self.flow.pause_reading()
            self.loop.call_at(self.discarding_until_s, self._read_on)

    def on_response_complete(self) -> None:
        # uvicorn's own timer stops at any byte, and its close waits for the client to read.
        if self in self.connections:
            self._idle_for(limits.IDLE_S + limits.SEND_S)
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._blocked = self.loop.call_later(limits.BLOCKED_READER_S, self._drop)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._unblock()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        if self.cycle:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            reply = JSONResponse(error_body(_MALFORMED), headers={"connection": "close"})
            head = h11.Response(status_code=400, headers=reply.raw_headers)
            self.transport.write(self.conn.send(head) + reply.body)
        self.transport.close()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def reading() -> Message:
            self._awaiting_permit = None
            self._end_idling()
            return await receive()

        if self.transport.is_closing():
            self.cycle.disconnected = True
            return
        self._idle_for(limits.SEND_S)
        self._awaiting_permit = task = asyncio.current_task()
        try:
            await self._app(scope, reading, send)
        except asyncio.CancelledError:
            if not self.transport.is_closing():
                raise
        finally:
            if self._awaiting_permit is task:
                self._awaiting_permit = None

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _idle_for(self, seconds: float) -> None:
        self._end_idling()
        self.idle[self] = self.loop.call_later(seconds, self._drop)

    def _end_idling(self) -> None:
        if timer := self.idle.pop(self, None):
            timer.cancel()

    def _unblock(self) -> None:
        if self._blocked:
            self._blocked.cancel()

    def _drop(self) -> None:
        self._end_idling()
        self.connections.discard(self)
        self.transport.abort()


def connection_class(most: int) -> type[H11Protocol]:
    """For one server, since uvicorn takes a class."""
    return type("Connection", (_Connection,), {"most": most, "idle": {}})
