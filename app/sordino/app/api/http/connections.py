"""Limits on HTTP connections that uvicorn lacks: their number, their time and their parsing.

Idle connections are counted by whose they are. With one count for all, a caller that opened them
until it lost one would learn how many the others have.
"""

import asyncio
import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar

import h11
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from sordino.app.api.http.errors import error_body
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError, Kind, invalid
from sordino.metering.directory.keys import ISSUED_PREFIX

_SLICE_BYTES = limits.HEADER_BYTES
_FREE_PIECES, _BYTES_A_PIECE = 512, 256
_PIPELINED_BYTES = 1024 * 1024
_DISCARDED_BYTES_A_SECOND = 16 * 1024 * 1024

# A connection is new until its first request, or for this long. Then it is a key's, or keyless.
_NEW_FOR_S = 1
_NEW, _KEYLESS = object(), object()

_FULL = ApiError(
    Kind.UNAVAILABLE, "too_many_connections", "This server has all the connections that it takes."
)
_CLOSE = {"connection": "close"}
_MALFORMED = invalid(
    "request",
    f"is not HTTP/1.1, has more than {limits.HEADERS} headers or {limits.HEADER_BYTES} bytes of "
    "them, or comes in pieces that are too small",
)


class _Parser(h11.Connection):
    """h11's parser, with limits on the number of headers and of pieces of a body.

    Parsing costs by the header and by the chunk, and it runs on the gate's loop.
    """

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
        if isinstance(event, h11.Data):
            self._pieces_left -= 1
        if self._pieces_left < 0:
            raise h11.RemoteProtocolError("too many pieces")
        return event


class _Connection(H11Protocol):
    """One HTTP connection, which is counted against its owner's share.

    It counts as idle, and may be dropped for another, until its request's body is asked for. It
    also counts as idle while a flex request waits to be admitted, since that wait is free.

    The class variables are shared by all the connections of one server.
    """

    most: ClassVar[int]
    key_of: ClassVar[Callable[[str], str | None]]  # finds the key in an authorization header
    count_error: ClassVar[Callable[[str], None]]  # takes the error's reason
    idle: ClassVar[dict["_Connection", asyncio.TimerHandle]]  # the longest idle first
    idle_of: ClassVar[dict[Hashable, dict["_Connection", None]]]  # the same, by owner
    keyed: ClassVar[set["_Connection"]]
    discarding_until_s: ClassVar[dict[Hashable, float]]  # by owner, so that none slows another

    conn: _Parser
    _owner: Hashable = _NEW
    _authorization, _is_new = "", True
    _blocked: asyncio.TimerHandle | None = None
    _awaiting_permit: asyncio.Task[Any] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.conn, self._app, self.app = _Parser(), self.app, self._serve
        super().connection_made(transport)
        self.loop.call_later(_NEW_FOR_S, self._stop_being_new)
        self._idle_for(limits.SEND_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_idling()
        self.keyed.discard(self)
        self._unblock()
        if self._awaiting_permit:
            self._awaiting_permit.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if len(self.conn.unread) > _PIPELINED_BYTES:
            self._drop()
        elif self.conn.our_state is h11.DONE and self.conn.their_state is h11.SEND_BODY:
            # Discard the rest of a refused body, at a limited rate. Many clients read no answer
            # until they have sent it all.
            start_s = max(self.discarding_until_s.get(self._owner, 0), self.loop.time())
            until_s = start_s + len(data) / _DISCARDED_BYTES_A_SECOND
            self.discarding_until_s[self._owner] = until_s
            self.flow.pause_reading()
            self.loop.call_at(until_s, self._read_on, self._owner, until_s)

    def on_response_complete(self) -> None:
        # uvicorn's own timer stops at any byte, and its close waits for the client to read.
        if self in self.connections:
            self._take_owner()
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
            type(self).count_error(_MALFORMED.reason)
            reply = JSONResponse(error_body(_MALFORMED), headers=_CLOSE)
            head = h11.Response(status_code=400, headers=reply.raw_headers)
            self.transport.write(self.conn.send(head) + reply.body)
        self.transport.close()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the app for one request, or answer 503 if there is no room for this connection."""

        async def reading() -> Message:
            if self._awaiting_permit is task:
                self._awaiting_permit = None
                self._end_idling()
                # A key that this ingress had not seen lately is known only now.
                if self not in self.keyed and not self._take_owner():
                    raise ApiError(_FULL.kind, _FULL.reason, _FULL.message)
            return await receive()

        if self.transport.is_closing():
            self.cycle.disconnected = True
            return
        self._authorization = Headers(scope=scope).get("authorization", "")
        app = self._app
        if not self._take_owner():
            type(self).count_error(_FULL.reason)
            app = JSONResponse(error_body(_FULL), 503, _CLOSE)
        self._idle_for(limits.SEND_S)
        scope["sordino.kept_waiting"] = self._kept_waiting
        self._awaiting_permit = task = asyncio.current_task()
        try:
            await app(scope, reading, send)
        except asyncio.CancelledError:
            if not self.transport.is_closing():
                raise
        finally:
            if self._awaiting_permit is task:
                self._awaiting_permit = None

    @contextlib.contextmanager
    def _kept_waiting(self, most_s: float) -> Iterator[None]:
        """Count the connection as idle while the server makes its request wait."""
        if self in self.connections:
            self._idle_for(most_s + limits.SEND_S)
        try:
            yield
        finally:
            self._end_idling()

    def _read_on(self, owner: Hashable, until_s: float) -> None:
        """Resume reading a refused body, after the pause that limits its rate."""
        if self.discarding_until_s.get(owner) == until_s:
            del self.discarding_until_s[owner]
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _stop_being_new(self) -> None:
        self._is_new = False
        if self._owner is _NEW and self in self.idle:
            self._take_owner()
            self._idle_for(limits.SEND_S - _NEW_FOR_S)

    def _take_owner(self) -> bool:
        """Work out whose connection this is, and drop a spare one if room is needed.

        Return False if it has a key, and the connections of all keys together leave it no room.
        """
        self._end_idling()
        key = type(self).key_of(self._authorization)
        if self not in self.keyed:  # a key that may have to be looked up is not yet a stranger's
            self._owner = (
                _NEW if self._is_new and ISSUED_PREFIX in self._authorization else _KEYLESS
            )
        if key is None:
            return True
        if self not in self.keyed and len(self.keyed) >= self.most:
            if not (spare := next((e for e in self.idle if e in self.keyed and e._is_spare), None)):
                return False
            spare._drop()
        self._owner = key
        self.keyed.add(self)
        return True

    @property
    def _is_spare(self) -> bool:
        """Whether this connection may be dropped to make room for another.

        An answer that is still on its way to a key's holder is never cut off for another.
        """
        return self not in self.keyed or not self.transport.get_write_buffer_size()

    def _idle_for(self, seconds: float) -> None:
        """Mark the connection idle, and drop it after `seconds` unless the idling ends.

        If its owner has its full share of idle connections, the oldest spare one is dropped.
        """
        self._end_idling()
        own = self.idle_of.get(self._owner, {})
        most = self.most // {_NEW: 1, _KEYLESS: 4}.get(self._owner, 2)
        if len(own) >= most and (spare := next((each for each in own if each._is_spare), None)):
            spare._drop()
        self.idle_of.setdefault(self._owner, {})[self] = None
        self.idle[self] = self.loop.call_later(seconds, self._drop)

    def _end_idling(self) -> None:
        if timer := self.idle.pop(self, None):
            timer.cancel()
            del self.idle_of[self._owner][self]
            if not self.idle_of[self._owner]:
                del self.idle_of[self._owner]

    def _unblock(self) -> None:
        if self._blocked:
            self._blocked.cancel()

    def _drop(self) -> None:
        self._end_idling()
        self.connections.discard(self)
        self.keyed.discard(self)
        self.transport.abort()


def connection_class(
    most: int,
    key_of: Callable[[str], str | None],
    count_error: Callable[[str], None] = lambda _: None,
) -> type[H11Protocol]:
    """Build the connection class for one server.

    The state that its connections share lives on the class, because uvicorn takes a class and not a
    factory. `most` is the limit on connections.
    """
    shared = {"most": most, "key_of": key_of, "idle": {}, "idle_of": {}, "keyed": set()}
    shared |= {"count_error": staticmethod(count_error), "discarding_until_s": {}}
    return type("Connection", (_Connection,), shared)
