"""Serves gRPC methods so that each reads its own request, once it knows who is calling.

gRPC would wait for ever for a unary request, and parse it on the gate's loop, whoever sent it.
A method that is served as a stream looks the same on the wire.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from operator import methodcaller

import grpc
from google.protobuf.message import Message

from sordino.app.api.grpc.batches import free_every_batch
from sordino.app.api.grpc.errors import Rpc, abort
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ClientGoneError, as_api_error, invalid, too_slow
from sordino.app.release.front_clock import AnswerTimer
from sordino.app.serving.path import RequestPath
from sordino.app.tenancy.access import single_headers

Headers = dict[str, str]
# Given the call's metadata, it returns its one response, or None if it has written them itself.
Method = Callable[[Headers, Rpc, AnswerTimer], Awaitable[Message | None]]


def add_service(
    server: grpc.aio.Server, name: str, methods: Mapping[str, Method], path: RequestPath
) -> None:
    free_every_batch()
    handlers = {each: _handler(method, path) for each, method in methods.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])


async def receive(rpc: Rpc) -> bytes:
    try:
        async with asyncio.timeout(limits.SEND_S):
            data = await rpc.read()
    except TimeoutError:
        raise too_slow("request") from None
    if not isinstance(data, bytes):
        raise invalid("request", "was not sent")
    return data


async def send_request_id(rpc: Rpc, request_id: str) -> None:
    try:
        await rpc.send_initial_metadata((("x-request-id", request_id),))
    except grpc.aio.InternalError:
        raise ClientGoneError from None


async def send(rpc: Rpc, response: Message) -> None:
    try:
        await rpc.write(response)
    except Exception as failure:
        if _has_gone(rpc, failure):
            raise ClientGoneError from None
        raise


def _has_gone(rpc: Rpc, failure: Exception) -> bool:
    return rpc.done() or isinstance(failure, ClientGoneError | grpc.aio.InternalError)


def _handler(method: Method, path: RequestPath) -> "grpc.RpcMethodHandler[bytes, Message]":
    async def handle(_: object, rpc: Rpc) -> None:
        timer = path.timer()
        metadata = [(name, str(value)) for name, value in rpc.invocation_metadata() or ()]
        try:
            response = await method(single_headers(metadata), rpc, timer)
            await timer.wait()
            if response is not None:
                await rpc.write(response)  # with no time limit, since no status could pass it
        except Exception as failure:
            if _has_gone(rpc, failure):
                # After a return, gRPC would send headers that had failed a second time, and it
                # never frees a batch that it refuses to start.
                raise asyncio.CancelledError from None
            await path.before_refusing(error := as_api_error(failure), metadata, timer)
            await abort(rpc, error)

    return grpc.stream_stream_rpc_method_handler(handle, None, methodcaller("SerializeToString"))
