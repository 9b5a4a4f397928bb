"""One connection that carries all of an ingress's calls to a replica, or to a Meter.

Whatever either side sends in one turn of its loop goes as one message. Serve's handles would cost
a millisecond of CPU for each call, and a fifth of that for each token.

Messages are pickles, so each side first shows a secret that only Serve's controller hands out.
"""

import asyncio
import hmac
import itertools
import os
import pickle
import secrets
import socket
import ssl
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from enum import IntEnum
from typing import Any, NamedTuple

from sordino.app.protocol.errors import log_failure
from sordino.app.serving.tasks import spawn
from sordino.metering.budget import LedgerUnavailableError

# From a request to its answers, each with whether it can wait `_UNHURRIED_S` for company.
Handler = Callable[[Any], AsyncGenerator[tuple[Any, bool], None]]

_SECRET_BYTES, _LENGTH_BYTES = 32, 4
_HANDSHAKE_S = 5
_UNHURRIED_S = 0.2
_DRAIN_POLL_S = 0.1


class _Kind(IntEnum):
    CALL, CANCEL, ANSWER, END, FAILURE = range(5)


class Endpoint(NamedTuple):
    host: str
    port: int
    callers_secret: str
    servers_secret: str


class RemoteError(Exception):
    """It names only the type of the other side's error, whose text may quote a prompt."""


class _Link(asyncio.Protocol):
    def __init__(self, their_secret: str) -> None:
        self._loop = asyncio.get_running_loop()
        self.is_trusted = self.is_closed = False
        self.heard_s = self._loop.time()
        self._their_secret = bytes.fromhex(their_secret)
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._unsent: list[tuple[int, int, Any]] = []
        self._flush_soon: asyncio.Handle | None = None
        self._flush_later: asyncio.Handle | None = None
        self._handshake = self._loop.call_later(_HANDSHAKE_S, self.close)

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
        if not self.is_trusted:
            if len(unread) < _SECRET_BYTES:
                return
            if not hmac.compare_digest(unread[:_SECRET_BYTES], self._their_secret):
                self.close()
                return
            del unread[:_SECRET_BYTES]
            self.is_trusted = True
            self._handshake.cancel()
            self._trusted()
        while len(unread) >= (end := _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES])):
            items = pickle.loads(unread[_LENGTH_BYTES:end])
            del unread[:end]
            for item in items:
                self._receive(*item)

    def close(self) -> None:
        self.is_closed = True
        self._handshake.cancel()
        if self._transport:
            self._transport.abort()

    def _send(self, number: int, kind: _Kind, value: Any = None, can_wait: bool = False) -> None:
        self._unsent.append((number, kind.value, value))
        if not (can_wait or self._flush_soon):
            self._flush_soon = self._loop.call_soon(self._flush)
        elif not (self._flush_soon or self._flush_later):
            self._flush_later = self._loop.call_later(_UNHURRIED_S, self._flush)

    def _flush(self) -> None:
        for each in filter(None, (self._flush_soon, self._flush_later)):
            each.cancel()
        self._flush_soon = self._flush_later = None
        if self.is_trusted and self._unsent:
            message, self._unsent = pickle.dumps(self._unsent), []
            self._write(len(message).to_bytes(_LENGTH_BYTES) + message)

    def _write(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def _trusted(self) -> None:
        raise NotImplementedError

    def _receive(self, number: int, kind: int, value: Any) -> None:
        raise NotImplementedError


class _Inbox(deque[tuple[int, Any]]):
    waiter: asyncio.Future[None] | None = None

    def put(self, kind: int, value: Any) -> None:
        self.append((kind, value))
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)


class CallerLink(_Link):
    """It connects at once. Calls reach the other side in the order in which they began."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint.servers_secret)
        self.calls: dict[int, _Inbox] = {}
        self._numbers = itertools.count()
        self._connecting = self._loop.create_task(self._connect(endpoint))

    async def call(self, request: object) -> AsyncGenerator[Any, None]:
        """Closing it cancels the call. ConnectionRefusedError: the request was never sent."""
        if self.is_closed:
            raise ConnectionRefusedError
        inbox = self.calls[number := next(self._numbers)] = _Inbox()
        self._send(number, _Kind.CALL, request)
        try:
            while True:
                if not inbox:
                    inbox.waiter = self._loop.create_future()
                    await inbox.waiter
                kind, value = inbox.popleft()
                if kind == _Kind.END:
                    return
                if kind == _Kind.FAILURE:
                    raise value
                yield value
        finally:
            if self.calls.pop(number, None) is not None:
                self._send(number, _Kind.CANCEL)

    def close(self) -> None:
        super().close()
        calls, self.calls = self.calls, {}
        error = ConnectionResetError if self.is_trusted else ConnectionRefusedError
        for inbox in calls.values():
            inbox.put(_Kind.FAILURE, error)

    async def _connect(self, endpoint: Endpoint) -> None:
        try:
            async with asyncio.timeout(_HANDSHAKE_S):
                tls = _rays_tls(ssl.PROTOCOL_TLS_CLIENT)
                await self._loop.create_connection(lambda: self, *endpoint[:2], ssl=tls)
        except OSError:
            self.close()
        self._write(bytes.fromhex(endpoint.callers_secret))

    def _trusted(self) -> None:
        self._flush()

    def _receive(self, number: int, kind: int, value: Any) -> None:
        inbox = self.calls.get(number) if kind == _Kind.ANSWER else self.calls.pop(number, None)
        if inbox is not None:
            inbox.put(kind, value)


class LinkServer:
    endpoint: Endpoint

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self.tasks: set[asyncio.Task[None]] = set()
        self.links: set[_ServerLink] = set()

    async def start(self, host: str) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _ServerLink(self), host, 0, ssl=_rays_tls(ssl.PROTOCOL_TLS_SERVER)
        )
        port = self._server.sockets[0].getsockname()[1]
        self.endpoint = Endpoint(host, port, *(secrets.token_hex(_SECRET_BYTES) for _ in range(2)))

    async def drain(self) -> None:
        """Until all is sent. Callers hear from it meanwhile, so they know it has not vanished."""
        self._server.close()
        while self.tasks or any(link.has_unsent for link in self.links):
            for link in self.links:
                link.show_life()
            await asyncio.sleep(_DRAIN_POLL_S)


class _ServerLink(_Link):
    def __init__(self, server: LinkServer) -> None:
        super().__init__(server.endpoint.callers_secret)
        self._server = server
        self._calls: dict[int, asyncio.Task[None]] = {}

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

    def _trusted(self) -> None:
        self._server.links.add(self)
        self._write(bytes.fromhex(self._server.endpoint.servers_secret))

    def _receive(self, number: int, kind: int, value: Any) -> None:
        if kind == _Kind.CALL:
            task = self._calls[number] = spawn(self._server.tasks, self._serve(number, value))
            task.add_done_callback(lambda _: self._calls.pop(number))
        elif number in self._calls:
            self._calls[number].cancel()

    async def _serve(self, number: int, request: object) -> None:
        can_wait = False
        try:
            async with aclosing(self._server.handler(request)) as answers:
                async for answer, can_wait in answers:
                    self._send(number, _Kind.ANSWER, answer, can_wait)
        except Exception as error:
            if not isinstance(error, LedgerUnavailableError):  # an outage would fill the log
                log_failure("A call failed", error)
            self._send(number, _Kind.FAILURE, RemoteError(type(error).__name__))
        else:
            self._send(number, _Kind.END, can_wait=can_wait)


def _rays_tls(protocol: ssl._SSLMethod) -> ssl.SSLContext | None:
    """A cluster that encrypts Ray's own traffic gets the same here."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(protocol)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    return context
