import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from transformers import AutoTokenizer

from sordino.client import AsyncClient
from tests.e2e.helpers import http
from tests.e2e.stack.routes import ROUTES, ask, bearer, grpc_client, openai_client
from tests.replicas.models import SMOLLM, download, reference_greedy, reference_model
from tests.server import key_of

QUESTION = "What is the capital of France?"
CHAT = [{"role": "user", "content": QUESTION}]
MULTI_BYTE = "🎻音楽🎻音楽🎻音楽🎻音楽"


@pytest.fixture(scope="module")
def reference():
    model, tokenizer = reference_model(download(SMOLLM)), AutoTokenizer.from_pretrained(SMOLLM)
    prompts = {
        "prompt": tokenizer.encode(QUESTION),
        "chat": tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"],
    }
    answers = {form: reference_greedy(model, ids, 10) for form, ids in prompts.items()}
    return {
        form: (tokenizer.decode(ids, skip_special_tokens=True), len(ids))
        for form, ids in answers.items()
    }


@pytest.mark.parametrize("pool", ["open", "paced"])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_greedy_text_of_transformers(service, reference, route, pool):
    answer = ask(service, route, f"{pool}-a", QUESTION, max_tokens=10)
    assert (answer.text, answer.completion_tokens) == reference[route.split()[1]]
    assert len(answer.pieces) == (answer.completion_tokens if "stream" in route else 1)
    assert not answer.leakage["bounded"]  # the paced pool shares its machine with an unpaced one
    assert answer.leakage["bits_charged"] > 0


@pytest.mark.parametrize("pool", ["open", "paced"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_repeat_hits_for_its_own_tenant_and_salt_alone(service, route, pool):
    text, salt = "A canary prompt that is longer than one block of sixteen tokens, by a few.", route

    def cached(tenant, salt):
        return ask(service, route, f"{pool}-{tenant}", text, cache_salt=salt).cached_tokens

    assert cached("a", salt) == 0
    assert cached("a", salt) >= 16
    assert cached("b", salt) == 0
    assert cached("a", salt + " narrowed") == 0


def test_no_salt_or_header_reaches_another_tenants_cache(service):
    text = "Another canary prompt that is longer than one block of sixteen tokens, by a few."

    def post(tenant, salt="", **headers):
        body = {"prompt": text, "max_tokens": 1, "cache_salt": salt, "user": "open-a"}
        url = f"{service.http_url}/v1/completions"
        return http.post(url, json=body, headers=bearer(tenant) | headers)

    def cached(response):
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    post("open-a")
    assert cached(post("open-a")) == 16
    assert cached(post("open-b", **{"x-tenant": "open-a", "openai-organization": "open-a"})) == 0
    for salt in ("open-a", '["open-a", ""]', "../open-a", "\0"):
        assert cached(post("open-b", salt)) == 0
    assert post("open-b", **{"sordino-tenant": "open-a"}).status_code == 403


@pytest.mark.parametrize("transport", ["grpc", "http"])
@pytest.mark.parametrize("text", ["one, two, three, four,", MULTI_BYTE])
def test_frames_joined_equal_the_unary_text_wherever_a_stop_string_falls(service, transport, text):
    def both(**options):
        stream, unary = (
            ask(service, f"{transport} prompt {delivery}", "open-a", text, max_tokens=7, **options)
            for delivery in ("stream", "unary")
        )
        assert (stream.text, stream.finish_reason) == (unary.text, unary.finish_reason)
        assert len(stream.pieces) == stream.completion_tokens
        return stream

    whole = both()
    assert ("" in whole.pieces) == (text == MULTI_BYTE)
    clean = whole.text.rstrip("\ufffd")
    assert len(clean) >= 2
    stops = [clean[start : start + 4] for start in range(len(clean) - 1)]
    with ThreadPoolExecutor(12) as threads:
        cuts = list(threads.map(lambda stop: both(stop=[stop]), stops))
    for stop, cut in zip(stops, cuts, strict=True):
        assert (cut.text, cut.finish_reason) == (clean[: clean.index(stop)], "stop")
    assert both(stop=[clean[-2:] + "never"]).text == whole.text


def test_sampling_options(service):
    def text(route="grpc prompt unary", **options):
        options = {"max_tokens": 6, "temperature": 1.5} | options
        return ask(service, route, "open-a", "My favourite", **options).text

    assert text(seed=1) == text("http prompt stream", seed=1) != text(seed=2)
    assert text() != text()
    assert text(min_p=1) == text("http prompt unary", min_p=1) == text(temperature=0)
    assert text(top_k=1) == text(top_p=1e-6) == text(temperature=0) != text(seed=1)


def test_ignore_eos(service):
    stopped = ask(service, "grpc chat unary", "open-a", QUESTION, max_tokens=12)
    endless = ask(service, "http chat unary", "open-a", QUESTION, max_tokens=12, ignore_eos=True)
    assert (stopped.finish_reason, stopped.completion_tokens < 12) == ("stop", True)
    assert (endless.finish_reason, endless.completion_tokens) == ("length", 12)


def test_logprobs_agree_across_transports(service):
    options = {"max_tokens": 3, "temperature": 0}
    with grpc_client(service, "open-a") as client, openai_client(service, "open-a") as sdk:
        chat = client.complete(CHAT, logprobs=2, **options).logprobs
        raw = client.complete(QUESTION, logprobs=2, **options).logprobs
        http_chat = sdk.chat.completions.create(
            model=SMOLLM, messages=CHAT, logprobs=True, top_logprobs=2, **options
        ).choices[0]
        http_raw = sdk.completions.create(model=SMOLLM, prompt=QUESTION, logprobs=2, **options)
    assert [
        (bytes(t.bytes), t.logprob, len(t.top_logprobs)) for t in http_chat.logprobs.content
    ] == [(t.chosen.token, t.chosen.logprob, 2) for t in chat]
    assert http_raw.choices[0].logprobs.token_logprobs == [t.chosen.logprob for t in raw]
    assert all(0 < sum(math.exp(a.logprob) for a in t.alternatives) <= 1 for t in chat)
    assert b"".join(t.chosen.token for t in chat).decode() == http_chat.message.content


def test_usage_comes_once_in_a_chunk_of_its_own_when_asked_for(service):
    with openai_client(service, "open-a") as sdk:
        stream = sdk.chat.completions.create(
            model=SMOLLM,
            messages=[{"role": "user", "content": [{"type": "text", "text": QUESTION}]}],
            max_completion_tokens=2,
            stream=True,
            stream_options={"include_usage": True},
            n=1,
            seed=None,
            presence_penalty=0,
        )
        first, last, usage = stream
        assert [model.id for model in sdk.models.list()] == [SMOLLM]
    assert (first.choices[0].delta.role, last.choices[0].finish_reason) == ("assistant", "length")
    assert (last.usage, usage.choices, usage.usage.completion_tokens) == (None, [], 2)


async def test_the_async_client_runs_tenants_together_without_changing_their_text(service):
    async def stream(tenant):
        async with AsyncClient(service.grpc_address, key_of(tenant)) as client:
            assert (await client.isolation()).tenant == tenant
            responses = client.generate(CHAT, max_tokens=8, seed=5)
            return "".join([response.text async for response in responses])

    alone = await stream("open-a")
    assert await asyncio.gather(*map(stream, ["open-a", "open-b"] * 2)) == [alone] * 4


def test_health_and_reflection_need_no_key(service):
    name = "sordino.v1.InferenceService"
    assert http.get(f"{service.http_url}/health").status_code == 200
    with grpc.insecure_channel(service.grpc_address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=name)
        )
        described = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(name)
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    methods = [method.name for method in described.service[0].method]
    assert methods == ["Generate", "Complete", "Embed", "GetBudget", "GetIsolation"]
