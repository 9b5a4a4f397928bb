"""Serves gRPC methods so that each reads its own request, once it knows who is calling.

gRPC would wait for ever for a unary request, and parse it on the gate's loop, whoever sent it.
A method that is served as a stream looks the same on the wire.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from operator import methodcaller

import grpc
from google.protobuf.message import Message

from sordino.app.api.grpc.batches import free_every_batch
from sordino.app.api.grpc.errors import Rpc, abort
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ClientGoneError, as_api_error, invalid, too_slow
from sordino.app.serving.handler import Exchange
from sordino.app.serving.path import RequestPath
from sordino.app.tenancy.access import single_headers
from sordino.metering.bound.call import Call


class GrpcExchange(Exchange):
    """One gRPC call: reading its request, and writing its reply on the front's clock."""

    def __init__(self, call: Call, rpc: Rpc) -> None:
        super().__init__(call)
        self.metadata = [(name, str(value)) for name, value in rpc.invocation_metadata() or ()]
        self.abort = call.guard(partial(abort, rpc))
        self._read, self._is_done = rpc.read, rpc.done
        self._write, self._send_metadata = (
            call.guard(rpc.write),
            call.guard(rpc.send_initial_metadata),
        )
        self._has_sent_id = False

    @cached_property
    def headers(self) -> dict[str, str]:
        return single_headers(self.metadata)

    async def read(self) -> bytes:
        """Wait for the request's one message."""
        try:
            async with asyncio.timeout(limits.SEND_S):
                data = await self._read()
        except TimeoutError:
            raise too_slow("request") from None
        if not isinstance(data, bytes):
            raise invalid("request", "was not sent")
        return data

    async def receive(self) -> bytes:
        data = await self.read()
        self.call.size_bytes = len(data)
        return data

    async def send_request_id(self) -> None:
        """Send the reply's headers, once, if the request has got as far as having an id."""
        if self.ctx is None or self._has_sent_id:
            return
        self._has_sent_id = True
        try:
            await self._send_metadata((("x-request-id", self.ctx.request_id),))
        except grpc.aio.InternalError:
            raise ClientGoneError from None

    async def send(self, response: Message) -> None:
        """Write a message. There is no time limit here, since no status could pass it."""
        try:
            await self._write(response)
        except Exception as failure:
            if self.has_gone(failure):
                raise ClientGoneError from None
            raise

    def has_gone(self, failure: Exception) -> bool:
        return self._is_done() or isinstance(failure, ClientGoneError | grpc.aio.InternalError)


# A method returns its one response, or None if it has sent its responses itself.
Method = Callable[[GrpcExchange], Awaitable[Message | None]]


def add_service(
    server: grpc.aio.Server, name: str, methods: Mapping[str, Method], path: RequestPath
) -> None:
    """Register a service's methods with the server."""
    free_every_batch()
    handlers = {each: _handler(method, path) for each, method in methods.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])


def _handler(method: Method, path: RequestPath) -> "grpc.RpcMethodHandler[bytes, Message]":
    """Wrap a method as a gRPC handler that turns its failure into a status."""

    async def handle(_: object, rpc: Rpc) -> None:
        exchange = GrpcExchange(path.intake.new_call(), rpc)
        try:
            if (response := await method(exchange)) is not None:
                await exchange.send(response)
        except Exception as failure:
            if exchange.has_gone(failure):
                # After a return, gRPC would send headers that had failed a second time, and it
                # never frees a batch that it refuses to start.
                raise asyncio.CancelledError from None
            error = as_api_error(failure)
            await path.intake.refuse(exchange.call, error, exchange.metadata)
            await exchange.abort(error)

    return grpc.stream_stream_rpc_method_handler(handle, None, methodcaller("SerializeToString"))
