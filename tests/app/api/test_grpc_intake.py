"""What gRPC does to a call whose client has left.

A real call meets each of these only by a race, about once in a thousand.
"""

import asyncio
from unittest.mock import AsyncMock, Mock

import grpc
import pytest

from sordino.app.api.grpc import intake
from sordino.app.api.grpc.inference import InferenceService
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
    context.read.return_value = pb.GenerateRequest(prompt="Hi").SerializeToString()
    getattr(context, send).side_effect = failure
    intake.add_service(server := Mock(), "S", InferenceService(front.path).methods, front.path)
    [service] = server.add_generic_rpc_handlers.call_args.args[0]

    await service.service(Mock(method=f"/S/{name}")).stream_stream(None, context)

    is_control = failure is RuntimeError
    assert context.abort_with_status.called == is_control
    assert not front.ledger.holds


async def test_a_read_is_never_cancelled_since_grpc_would_keep_its_message_for_ever():
    message = asyncio.Future()
    receiving = asyncio.create_task(intake.receive(Mock(read=lambda: message)))
    await asyncio.sleep(0)
    receiving.cancel()
    await asyncio.wait([receiving])
    assert receiving.cancelled() and not message.cancelled()
