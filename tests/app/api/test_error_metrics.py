"""Every error that a caller gets adds one to `sordino_errors_total`, on both transports."""

import asyncio
import contextlib
import json
import math
from collections import Counter

import grpc
import httpx
import pytest
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status
from prometheus_client.parser import text_string_to_metric_families

from sordino.client import AsyncClient, SordinoError
from sordino.metering.bound.budget import LedgerUnavailableError
from tests.app.front import EmptyDirectory, Front, ScriptedEngine, make_plan

UNPACED = {"pace": "none"}
ASK = {"prompt": "hi", "max_tokens": 4}


def counted(front):
    """By reason, over all pools."""
    families = text_string_to_metric_families(front.recorder.metrics.scrape().decode())
    counts = Counter()
    for sample in next(each.samples for each in families if each.name == "sordino_errors"):
        counts[sample.labels["reason"]] += sample.value
    return +counts


@contextlib.asynccontextmanager
async def clients(front, key="a"):
    async with (
        front.listening() as front.at,
        AsyncClient(front.at.grpc_address, key) as over_grpc,
        httpx.AsyncClient(
            base_url=front.at.http_url, headers={"authorization": f"Bearer {key}"}
        ) as over_http,
    ):
        yield over_grpc, over_http


async def grpc_reason(call):
    with pytest.raises(SordinoError) as failure:
        await call
    rpc_status.from_call(failure.value.__context__).details[0].Unpack(info := ErrorInfo())
    return info.reason.lower()


async def streamed(responses):
    return [each async for each in responses]


async def reasons_of_generating(over_grpc, over_http, **fields):
    """Of a whole reply and of a stream, over each transport."""
    replies = [
        await over_http.post("/v1/completions", json=ASK | fields | {"stream": stream})
        for stream in (False, True)
    ]
    bodies = [
        json.loads(each.text.split("\n\n")[-3].removeprefix("data:"))
        if each.is_success
        else each.json()
        for each in replies
    ]
    return [
        *(each["error"]["code"] for each in bodies),
        await grpc_reason(over_grpc.complete(**ASK, **fields)),
        await grpc_reason(streamed(over_grpc.generate(**ASK, **fields))),
    ]


async def reasons_of_reports(over_grpc, over_http):
    routes = "/v1/budget", "/v1/isolation", "/v1/usage", "/v1/models"
    return [
        *[(await over_http.get(each)).json()["error"]["code"] for each in routes],
        await grpc_reason(over_grpc.budget()),
        await grpc_reason(over_grpc.isolation()),
    ]


async def test_errors_of_a_ledger_outage_are_counted_before_any_key_is_known():
    class Directory(EmptyDirectory):
        is_down = False

        async def run(self, script, args):
            if self.is_down:
                raise LedgerUnavailableError
            return await super().run(script, args)

    front = Front(make_plan(UNPACED), scripts=(directory := Directory()))
    async with clients(front) as both:
        directory.is_down, front.registry.directory.read_at_s = True, -math.inf
        reasons = await reasons_of_generating(*both) + await reasons_of_reports(*both)
    assert counted(front) == Counter(reasons) == {"ledger_unavailable": 10}


async def test_bad_keys_are_counted():
    async with clients(front := Front(make_plan(UNPACED)), "stranger") as both:
        reasons = await reasons_of_generating(*both) + await reasons_of_reports(*both)
    assert counted(front) == Counter(reasons) == {"invalid_api_key": 10}


@pytest.mark.parametrize("choices", [1, 3])
async def test_a_call_that_fails_is_counted_once_however_many_choices_it_has(choices):
    def ready_s(token):
        if token == 2:
            raise ConnectionError
        return 0.01

    async with clients(front := Front(make_plan(UNPACED), ScriptedEngine(ready_s))) as both:
        reasons = await reasons_of_generating(*both, n=choices)
    assert counted(front) == Counter(reasons) == {"engine_unavailable": 4}
    assert 'errors_total{pool="shared",reason="engine_unavailable"} 4' in str(
        front.recorder.metrics.scrape()
    )


async def test_a_refusal_is_counted_once_and_an_answer_not_at_all():
    async with clients(front := Front(make_plan(UNPACED))) as (over_grpc, over_http):
        (await over_http.post("/v1/completions", json=ASK)).raise_for_status()
        await over_grpc.complete(**ASK)
        assert counted(front) == {}
        reasons = await reasons_of_generating(over_grpc, over_http, n=9)
    assert counted(front) == Counter(reasons) == {"invalid_field": 4}


async def test_errors_that_no_route_raises_are_counted():
    async with clients(front := Front(make_plan(UNPACED))) as (_, over_http):
        assert (await over_http.get("/v2")).status_code == 404
        async with grpc.aio.insecure_channel(front.at.grpc_address) as channel:
            with pytest.raises(grpc.aio.AioRpcError, match="UNIMPLEMENTED"):
                await channel.unary_unary("/no.Such/Method")(b"")
        reader, writer = await asyncio.open_connection(*front.at.http_url[7:].split(":"))
        writer.write(b"not HTTP\r\n\r\n")
        assert b" 400 " in await reader.read()
        writer.close()
    assert counted(front) == {"unknown_route": 2, "invalid_field": 1}
