"""One connection that carries all of an ingress's calls to a replica, or to a Meter.

Whatever either side sends in one pass of its event loop goes as one message. Serve's handles would
cost a millisecond of CPU for each call, and a fifth of that for each token.

It runs over TLS 1.3, in which each side shows a certificate that the other has from Ray.
"""

import asyncio
import itertools
import socket
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from msgspec import msgpack

from sordino.app.hosting.identity import Identity
from sordino.app.hosting.wire import Encoded, decode, encode
from sordino.app.protocol.errors import log_failure
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.tasks import spawn

# From a request to its answers, each with whether it can wait `_UNHURRIED_S` for company.
Handler = Callable[[Any], AsyncGenerator[tuple[Any, bool], None]]

# A call's number, a `_Kind`, and a value. Each value is encoded apart, so that one which does not
# fit its type fails only its own call.
_Item = tuple[int, int, Encoded]
_decode_message = msgpack.Decoder(list[_Item]).decode
_NOTHING = encode(None)

_LENGTH_BYTES = 4
_HANDSHAKE_S = 5
_UNHURRIED_S = 0.2
_DRAIN_POLL_S = _ACCEPT_AGAIN_S = 0.1


class _Kind(IntEnum):
    CALL, CANCEL, ANSWER, END, FAILURE, POST = range(6)


class Endpoint(NamedTuple):
    host: str
    port: int
    certificate: str


class Roster(Protocol):
    """The certificates of those who may call. Neither method raises, or waits for long."""

    async def add(self, certificate: str) -> None: ...

    async def read(self) -> list[str]:
        """Return them all, or none if they cannot be read just now."""


class RemoteError(Exception):
    """An error on the other side. It names only the type, since the text may quote a prompt."""


class _Link(asyncio.Protocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.is_closed = False
        self.heard_s = self._loop.time()
        self._is_admitted = False  # the server has accepted the caller's certificate
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._unsent: list[_Item] = []
        self._flush_soon: asyncio.Handle | None = None
        self._flush_later: asyncio.Handle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        if self.is_closed:
            transport.abort()
        else:
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        self._unread += data
        unread, self.heard_s = self._unread, self._loop.time()
        while len(unread) >= (end := _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES])):
            items = _decode_message(unread[_LENGTH_BYTES:end])
            del unread[:end]
            for number, kind, value in items:
                self._receive(number, kind, value)

    def close(self) -> None:
        self.is_closed = True
        if self._transport:
            self._transport.abort()

    def _send(
        self, number: int, kind: _Kind, value: Encoded = _NOTHING, can_wait: bool = False
    ) -> None:
        self._unsent.append((number, kind.value, value))
        if not (can_wait or self._flush_soon):
            self._flush_soon = self._loop.call_soon(self._flush)
        elif not (self._flush_soon or self._flush_later):
            self._flush_later = self._loop.call_later(_UNHURRIED_S, self._flush)

    def _flush(self) -> None:
        for each in filter(None, (self._flush_soon, self._flush_later)):
            each.cancel()
        self._flush_soon = self._flush_later = None
        if self._is_admitted and self._unsent:
            message, self._unsent = msgpack.encode(self._unsent), []
            if self._transport and not self._transport.is_closing():
                self._transport.write(len(message).to_bytes(_LENGTH_BYTES) + message)

    def _receive(self, number: int, kind: int, value: Encoded) -> None:
        raise NotImplementedError


class _Inbox(deque[tuple[int, Encoded]]):
    waiter: asyncio.Future[None] | None = None

    def put(self, kind: int, value: Encoded) -> None:
        self.append((kind, value))
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)


class CallerLink(_Link):
    """The caller's end of a link. It connects at once, and calls arrive in their order."""

    def __init__(self, endpoint: Endpoint, identity: Identity, roster: Roster) -> None:
        super().__init__()
        self.calls: dict[int, _Inbox] = {}
        self._numbers = itertools.count()
        self._handshake = self._loop.call_later(_HANDSHAKE_S, self.close)
        self._connecting = self._loop.create_task(self._connect(endpoint, identity, roster))

    async def call(self, request: object) -> AsyncGenerator[Any, None]:
        """Send a request, and yield its answers. Closing the generator cancels the call.

        ConnectionRefusedError means that the request was never sent.
        """
        if self.is_closed:
            raise ConnectionRefusedError
        self._send(number := next(self._numbers), _Kind.CALL, encode(request))
        inbox = self.calls[number] = _Inbox()
        try:
            while True:
                if not inbox:
                    inbox.waiter = self._loop.create_future()
                    await inbox.waiter
                kind, value = inbox.popleft()
                if kind == _Kind.ANSWER:
                    yield decode(value)
                elif kind == _Kind.END:
                    return
                elif kind == _Kind.FAILURE:
                    raise RemoteError(decode(value))
                else:
                    raise ConnectionResetError if self._is_admitted else ConnectionRefusedError
        finally:
            if self.calls.pop(number, None) is not None:
                self._send(number, _Kind.CANCEL)

    def post(self, message: object) -> None:
        """Send a message that has no answer. It is lost if the link has closed."""
        if not self.is_closed:
            self._send(next(self._numbers), _Kind.POST, encode(message))

    def close(self) -> None:
        super().close()
        self._handshake.cancel()
        calls, self.calls = self.calls, {}
        for inbox in calls.values():
            inbox.put(_Kind.CANCEL, _NOTHING)

    async def _connect(self, endpoint: Endpoint, identity: Identity, roster: Roster) -> None:
        try:
            async with asyncio.timeout(_HANDSHAKE_S):
                await roster.add(identity.certificate)
                tls = await asyncio.to_thread(identity.caller_context, endpoint.certificate)
                await self._loop.create_connection(
                    lambda: self, endpoint.host, endpoint.port, ssl=tls
                )
        except OSError:
            self.close()

    def _receive(self, number: int, kind: int, value: Encoded) -> None:
        # In TLS 1.3 a caller's handshake ends before the server has checked its certificate. So
        # calls wait for the server's first message, and a refusal means that none was sent.
        if not self._is_admitted:
            self._is_admitted = True
            self._handshake.cancel()
            self._flush()
        inbox = self.calls.get(number) if kind == _Kind.ANSWER else self.calls.pop(number, None)
        if inbox is not None:
            inbox.put(kind, value)


class LinkServer:
    endpoint: Endpoint

    def __init__(self, handler: Handler, identity: Identity, roster: Roster) -> None:
        self.handler = handler
        self.on_post: Callable[[Any], None] = lambda _: None
        self.tasks: set[asyncio.Task[None]] = set()
        self.links: set[_ServerLink] = set()
        self._certificate, self._tls = identity.certificate, identity.server_context()
        self._roster = roster
        self._trusted: set[str] = set()
        self._accepting: set[asyncio.Task[None]] = set()

    async def start(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self._listener.setblocking(False)
        self.endpoint = Endpoint(host, self._listener.getsockname()[1], self._certificate)
        spawn(self._accepting, self._accept_all())

    async def drain(self) -> None:
        """Wait until all is sent. Callers hear from it meanwhile, so they know that it is there."""
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        self._listener.close()
        while self.tasks or any(link.has_unsent for link in self.links):
            for link in self.links:
                link.show_life()
            await asyncio.sleep(_DRAIN_POLL_S)

    async def _accept_all(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # no file descriptor is free, or the caller has left already
                await asyncio.sleep(_ACCEPT_AGAIN_S)
            else:
                spawn(self._accepting, self._shake_hands(connection))

    async def _shake_hands(self, connection: socket.socket) -> None:
        """Accept a caller. The roster is read first, since the caller may have just joined it."""
        try:
            for certificate in set(await self._roster.read()) - self._trusted:
                self._tls.load_verify_locations(cadata=certificate)
                self._trusted.add(certificate)
        except BaseException:
            connection.close()
            raise
        with suppress(OSError):  # a stranger's attempts must not fill the log
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: _ServerLink(self),
                connection,
                ssl=self._tls,
                ssl_handshake_timeout=_HANDSHAKE_S,
            )


class _ServerLink(_Link):
    def __init__(self, server: LinkServer) -> None:
        super().__init__()
        self._server = server
        self._calls: dict[int, asyncio.Task[None]] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Greet the caller, whose certificate has been accepted by now."""
        super().connection_made(transport)
        self._is_admitted = True
        self._server.links.add(self)
        self.show_life()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent or (self._transport and self._transport.get_write_buffer_size()))

    def show_life(self) -> None:
        self._send(-1, _Kind.END)  # of no call

    def close(self) -> None:
        super().close()
        self._server.links.discard(self)
        for task in self._calls.values():
            task.cancel()

    def _receive(self, number: int, kind: int, value: Encoded) -> None:
        if kind == _Kind.CALL:
            task = self._calls[number] = spawn(self._server.tasks, self._serve(number, value))
            task.add_done_callback(lambda _: self._calls.pop(number))
        elif kind == _Kind.POST:
            self._server.on_post(decode(value))
        elif number in self._calls:
            self._calls[number].cancel()

    async def _serve(self, number: int, request: Encoded) -> None:
        can_wait = False
        try:
            async with aclosing(self._server.handler(decode(request))) as answers:
                async for answer, can_wait in answers:
                    self._send(number, _Kind.ANSWER, encode(answer), can_wait)
        except Exception as error:
            if not isinstance(error, LedgerUnavailableError):  # an outage would fill the log
                log_failure("A call failed", error)
            self._send(number, _Kind.FAILURE, encode(type(error).__name__))
        else:
            self._send(number, _Kind.END, can_wait=can_wait)
