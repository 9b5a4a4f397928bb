import asyncio
import contextlib
import json
from collections import Counter
from http.client import HTTPConnection

import grpc
import httpx
import openai
import pytest

from sordino.client import AsyncClient, SordinoError
from tests.e2e.helpers import http
from tests.e2e.stack.routes import ask, bearer, grpc_client
from tests.replicas.models import SMOLLM
from tests.server import PATIENCE_S, eventually, key_of

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


async def test_a_quota_of_five_serves_five_of_fifty_over_two_meters(service):
    from ray import serve

    meter = serve.status().applications["sordino"].deployments["meter"]
    assert meter.replica_states == {"RUNNING": 2}

    async def over_grpc():
        try:
            await client.complete("Hi", max_tokens=1)
        except SordinoError as error:
            return {grpc.StatusCode.RESOURCE_EXHAUSTED: 429}.get(error.code, error)
        return 200

    async def over_http():
        body = {"prompt": "Hi", "max_tokens": 1}
        return (await session.post("/v1/completions", json=body)).status_code

    async with (
        AsyncClient(service.grpc_address, key_of("five")) as client,
        httpx.AsyncClient(
            base_url=service.http_url, headers=bearer("five"), timeout=PATIENCE_S
        ) as session,
    ):
        statuses = await asyncio.gather(*(call() for call in [over_grpc, over_http] * 25))
        assert Counter(statuses) == {200: 5, 429: 45}
        assert (await client.budget()).queries.remaining == 0


def test_a_refusal_says_which_budget_and_when_to_return(service):
    ask(service, "grpc prompt unary", "spent", "Hi")
    with pytest.raises(SordinoError, match="budget of queries is spent") as over_grpc:
        ask(service, "grpc prompt stream", "spent", "Hi")
    assert (over_grpc.value.resource, over_grpc.value.retry_after_s > 80_000) == ("queries", True)
    with pytest.raises(openai.RateLimitError, match="budget of queries is spent") as over_http:
        ask(service, "http chat stream", "spent", "Hi")
    assert int(over_http.value.response.headers["retry-after"]) > 80_000


def test_a_group_is_one_budget_and_its_members_see_only_their_own(service):
    for member in ("trial-0", "trial-1"):
        ask(service, "grpc prompt unary", member, "Hi")
    with pytest.raises(SordinoError, match="budget group's budget of bits") as refusal:
        ask(service, "grpc prompt unary", "trial-2", "Hi")
    assert refusal.value.retry_after_s == 60
    with grpc_client(service, "trial-2") as client:
        assert client.budget().bits.remaining == 1024


@pytest.mark.parametrize("pool", ["open", "paced"])
def test_the_ledger_charges_what_usage_reports(service, pool):
    def remaining():
        budget = http.get(f"{service.http_url}/v1/budget", headers=bearer(tenant)).json()
        return [budget[name]["remaining"] for name in ("queries", "tokens", "bits")]

    tenant = f"{pool}-counted"
    before = remaining()
    with grpc_client(service, tenant) as client:
        usage = client.complete("Hi", max_tokens=500, stop=list("etao "), seed=1).usage
    spent = [a - b for a, b in zip(before, remaining(), strict=True)]
    # A year's budget refills by a little meanwhile.
    assert spent == pytest.approx([1, usage.total_tokens, usage.leakage.bits_charged], abs=1.01)
    assert spent[1] < 500


# Each of these starts a call, waits until `is_at_work` holds, and leaves.


def grpc_stream(service, tenant, is_at_work):
    with (
        grpc_client(service, tenant) as client,
        contextlib.closing(client.generate("Hi", **ENDLESS)) as stream,
    ):
        next(stream)
        eventually(is_at_work)


def grpc_deadline(service, tenant, is_at_work):
    """A deadline that passes before the work has been seen is tried again, twice as long."""
    for timeout_s in (2**n for n in range(9)):
        was_at_work = False
        with (
            grpc_client(service, tenant) as client,
            pytest.raises(SordinoError, match="DEADLINE_EXCEEDED"),
        ):
            for _ in client.generate("Hi", timeout_s=timeout_s, **ENDLESS):
                was_at_work = was_at_work or is_at_work()
        if was_at_work:
            return
        eventually(lambda: is_served(service, tenant))
    pytest.fail("the call was never seen at work")


def http_call(stream):
    def call(service, tenant, is_at_work):
        connection = HTTPConnection(service.http_url.removeprefix("http://"))
        body = json.dumps({"prompt": "Hi", "stream": stream} | ENDLESS)
        with contextlib.closing(connection):
            connection.request("POST", "/v1/completions", body, bearer(tenant))
            eventually(is_at_work)

    return call


def is_served(service, tenant):
    try:
        return ask(service, "grpc prompt unary", tenant, "Hi")
    except SordinoError as error:
        assert error.resource == "slots"


@pytest.mark.parametrize("pool", ["open", "paced"])
@pytest.mark.parametrize("call", [grpc_stream, grpc_deadline, http_call(True), http_call(False)])
def test_leaving_cancels_the_work_and_frees_its_blocks_and_slot(service, call, pool):
    def used_blocks():
        return service.pools[pool].stats.remote().result().used_blocks

    def holds_blocks_and_the_slot():
        return used_blocks() and not is_served(service, tenant)

    tenant = f"{pool}-single"
    with grpc_client(service, tenant) as client:
        before = client.budget().tokens.remaining
        call(service, tenant, holds_blocks_and_the_slot)
        eventually(lambda: used_blocks() == 0)
        eventually(lambda: is_served(service, tenant))
        assert before - client.budget().tokens.remaining < 1000


def test_a_pace_that_cannot_be_met_spends_the_budget_but_never_overdraws_it(service):
    charged, slips = 0, 0
    with grpc_client(service, "poor") as poor:
        for _ in range(20):
            try:
                usage = poor.complete("Hello", max_tokens=8, ignore_eos=True).usage
            except SordinoError as error:
                refusal, usage = error, error.usage
            if usage is None:
                break
            charged, slips = charged + usage.leakage.bits_charged, slips + usage.leakage.slips
        remaining = poor.budget().bits.remaining
    assert slips >= 2
    assert 16 * slips < charged <= 90
    assert remaining == pytest.approx(90 - charged, abs=0.01)
    assert (refusal.usage, refusal.resource) == (None, "bits")
    assert f"budget of bits is spent. Retry in {refusal.retry_after_s:.0f} s" in refusal.message
    for other, model in [("small", "./tiny"), ("paced-a", SMOLLM)]:
        answer = ask(service, "http prompt stream", other, "Hello", model=model)
        assert answer.completion_tokens == 1
