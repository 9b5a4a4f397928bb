"""What gRPC does to a call whose client has left.

A real call meets each of these only by a race, about once in a thousand.
"""

import asyncio
import contextlib
from collections import Counter
from unittest.mock import AsyncMock, Mock

import grpc
import pytest
from grpc._cython import cygrpc

from sordino.app.api.grpc import intake
from sordino.app.api.grpc.inference import inference_methods
from sordino.app.protocol.errors import invalid
from sordino.v1 import inference_pb2 as pb
from tests.app.front import Front, make_plan


@pytest.mark.parametrize("name", ["Generate", "Complete"])
@pytest.mark.parametrize("send", ["send_initial_metadata", "write"])
@pytest.mark.parametrize("failure", [grpc.aio.InternalError, RuntimeError])
async def test_a_send_that_fails_before_the_call_is_over_is_no_failure_of_the_server(
    name, send, failure
):
    front = Front(make_plan({"pace": "none"}))
    context = AsyncMock(
        done=lambda: False, invocation_metadata=lambda: [("authorization", "Bearer a")]
    )
    context.read.return_value = pb.GenerateRequest(
        prompt="Hi", sampling={"max_tokens": 9}
    ).SerializeToString()
    getattr(context, send).side_effect = failure
    intake.add_service(server := Mock(), "S", inference_methods(front.path), front.path)
    [service] = server.add_generic_rpc_handlers.call_args.args[0]

    is_control = failure is RuntimeError
    with contextlib.nullcontext() if is_control else pytest.raises(asyncio.CancelledError):
        await service.service(Mock(method=f"/S/{name}")).stream_stream(None, context)

    assert context.abort_with_status.called == is_control
    assert not front.ledger.holds


async def until_cancelled():
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.Future()


async def leaves_in_a_read(exchange):
    reading = asyncio.ensure_future(exchange.read())
    await asyncio.sleep(0)
    reading.cancel()  # as its time limit does
    await asyncio.Future()


async def leaves_in_a_write(exchange):
    await exchange.send(pb.GenerateResponse(text="x" * 10**7))  # more than the client's window
    await asyncio.Future()


async def leaves_before_headers(exchange):
    await until_cancelled()
    exchange.ctx = Mock(request_id="id")
    await exchange.send_request_id()


async def leaves_before_a_write(exchange):
    await until_cancelled()
    return pb.GenerateResponse()


async def leaves_before_a_refusal(exchange):
    await until_cancelled()
    raise invalid("request", "is wrong")


async def leaves_before_the_status(exchange):
    await until_cancelled()


STAGES = [leaves_in_a_read, leaves_in_a_write, leaves_before_headers, leaves_before_a_write]
STAGES += [leaves_before_a_refusal, leaves_before_the_status]


@pytest.mark.parametrize("is_mended", [True, False])
@pytest.mark.parametrize("stage", STAGES)
async def test_grpc_frees_every_batch_of_a_call_whose_client_leaves(stage, is_mended, monkeypatch):
    """gRPC frees a batch just before its `execute_batch` returns, and at no other time."""

    async def counted(call, *args):
        if not isinstance(call, cygrpc.RPCState):
            return await grpcs_own(call, *args)
        batches.update(begun=1)
        try:
            await grpcs_own(call, *args)
            batches.update(freed=1)
        finally:
            batches.update(ended=1)

    async def method(exchange):
        asyncio.get_running_loop().call_soon(handling.set_result, asyncio.current_task())
        return await stage(exchange)

    batches, handling = Counter(), asyncio.Future()
    grpcs_own = getattr(cygrpc.execute_batch, "args", [cygrpc.execute_batch])[0]
    monkeypatch.setattr(cygrpc, "execute_batch", counted)
    if not is_mended:
        monkeypatch.setattr(intake, "free_every_batch", lambda: None)
    server, front = grpc.aio.server(), Front(make_plan({"pace": "none"}))
    intake.add_service(server, "S", {"M": method}, front.path)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.stream_stream("/S/M")()
        handler = await handling
        call.cancel()
        await handler
        while batches["ended"] < batches["begun"]:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    await server.stop(None)

    assert (batches["freed"] == batches["begun"]) == is_mended
