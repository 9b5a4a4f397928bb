import asyncio
import dataclasses

import grpc
import pytest

from sordino.client import AsyncClient, Client, SordinoError
from sordino.client.clients import Options
from sordino.replicas.protocol.sampling_params import SamplingOptions
from sordino.v1.inference_pb2 import Sampling
from tests.app.front import Front


@pytest.mark.parametrize("method", ["budget", "isolation"])
async def test_a_report_that_never_comes_times_out(method):
    front = Front()
    front.path.access.identify = lambda headers: asyncio.Event().wait()
    async with front.listening() as addresses, AsyncClient(addresses.grpc_address, "a") as client:
        with pytest.raises(SordinoError) as awaited:
            await getattr(client, method)(timeout_s=0.01)
        with (
            Client(addresses.grpc_address, "a") as blocking,
            pytest.raises(SordinoError) as blocked,
        ):
            await asyncio.to_thread(getattr(blocking, method), timeout_s=0.01)
    assert awaited.value.code == blocked.value.code == grpc.StatusCode.DEADLINE_EXCEEDED


def test_every_sampling_option_is_in_the_proto_and_the_client():
    declared = {field.name for field in dataclasses.fields(SamplingOptions)}
    assert declared <= set(Sampling.DESCRIPTOR.fields_by_name) & set(Options.__annotations__)
