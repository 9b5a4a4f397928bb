"""Any request or config is served or refused: no crash, no 500, no charge for a refusal."""

import asyncio
import contextlib
import copy
import json
import threading
from collections import Counter

import grpc
import httpx
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sordino.app.cli.service.check import check
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound import permits
from sordino.metering.directory.keys import hash_key
from sordino.v1 import inference_pb2 as pb
from tests.app.api.test_agents import CALLS, model_with
from tests.app.front import Front, make_plan
from tests.benchmarks.harness import UNLIMITED
from tests.replicas.models import EOS, VOCAB_SIZE, start

pytestmark = pytest.mark.slow

EXAMPLES = 400
seeded = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

EDGES = [0, -1, 1, 2, 2**31, 2**63, 2**64, 10**30, 1e-320, 1e308, "", "</s>", "\0", "auto", "none"]
EDGES += ["~nobody-here/x", "x" * 300]
SCALARS = st.one_of(
    st.sampled_from([None, True, False, *EDGES]),
    st.integers(-9, 30),
    st.floats(),
    st.text(max_size=9),
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)

SCHEMA = {"type": "object", "properties": {"k": {"type": "integer"}}, "required": ["k"]}
SAMPLING = {"max_tokens": 3, "temperature": 1, "top_p": 0.9, "top_k": 5, "seed": 1, "n": 1}
SAMPLING |= {"frequency_penalty": 0.1, "presence_penalty": 0, "ignore_eos": False, "min_tokens": 1}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "n"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_call_id": "c"},
]
TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": SCHEMA}}
CONSTRAINTS = [
    {"regex": "a+"},
    {"choice": ["a", "b"]},
    {"grammar": 'root ::= "a"'},
    {"json": json.dumps(SCHEMA), "disable_additional_properties": True, "whitespace_pattern": " ?"},
]
BODIES = [
    {"prompt": "Hi", "stop": ["x"], "logprobs": 2, "model": "m", "cache_salt": "s", **SAMPLING},
    {"prompt": [1, 2], "stream": True, "stream_options": {"include_usage": True}, **SAMPLING},
    {"messages": CHAT, "tools": [TOOL], "tool_choice": "required", "logprobs": True, **SAMPLING},
    {
        "messages": CHAT[:1],
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "max_completion_tokens": 3,
        "stream": True,
    },
    {"prompt": "Hi", "logit_bias": {"1": 5}, "stop_token_ids": [1], "max_tokens": 3},
    *({"prompt": "Hi", "structured_outputs": each, "max_tokens": 3} for each in CONSTRAINTS),
]
MESSAGES = [
    {"prompt": "Hi", "sampling": {"max_tokens": 3, "logit_bias": {1: 5}, "stop_token_ids": [1]}},
    *({"prompt": "Hi", "structured_outputs": each, "sampling": SAMPLING} for each in CONSTRAINTS),
    {"prompt": "Hi", "model": "m", "sampling": SAMPLING | {"stop": ["x"], "logprobs": 2}},
    {"prompt_token_ids": [1, 2], "cache_salt": "s", "sampling": SAMPLING},
    {
        "messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{}"}]}],
        "tools": [{"name": "f", "parameters": json.dumps(SCHEMA)}],
        "tool_choice": "f",
        "response_format": {"json_schema": json.dumps(SCHEMA)},
        "sampling": SAMPLING,
    },
]
BUDGET = {"queries": 9, "tokens": 9999, "bits": 99, "per": "1h", "concurrent": 2}
CONFIG = {
    "model": "some/model",
    "listen": {"host": "::1", "grpc_port": 1, "http_port": 2, "max_connections": 9},
    "redis": "redis://ledger/0",
    "state_dir": "state",
    "log": {"retain": "1d"},
    "pools": {
        "shared": {
            "pace": {"first_ms": 1, "prompt_token_ms": 1, "token_ms": 1},
            "late_bits": 16,
            "give_up_s": 9,
            "max_exposure_bits": 9999,
            "replicas": {"min": 1, "max": 2},
            "engine": {"kv_cache_tokens": 4096, "gpus": 1},
            "public_prefixes": ["Hi"],
        },
        "relayed": {"upstream": {"urls": ["http://h:1"], "context_tokens": 999}, "nodes": "n"},
    },
    "budget_groups": {"g": BUDGET | {"member_share": 0.5}},
    "templates": {"t": {"budget_group": "g", "budget": BUDGET}},
    "service_keys": {"s": {"key_sha256": hash_key("s"), "templates": ["t"]}},
    "tenants": {
        "a": {"key_sha256": hash_key("a"), "budget": BUDGET, "guaranteed_cache_tokens": 64},
        "b": {"key_sha256": hash_key("b"), "pool": "dedicated", "dedicated": {"pace": "none"}},
    },
}


def places(value):
    """Each container at any depth, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def damaged(draw, wholes):
    whole = json.loads(json.dumps(draw(st.sampled_from(wholes))))
    for _ in range(draw(st.integers(1, 2))):
        container, key = draw(st.sampled_from(list(places(whole))))
        match draw(st.integers(0, 9)):
            case 0 if key not in ("max_tokens", "max_completion_tokens", "sampling"):
                del container[key]
            case 1 if isinstance(container, dict):
                container[draw(st.text(max_size=4))] = copy.deepcopy(container[key])
            case _:
                container[key] = draw(SCALARS | VALUES)
    return whole


@st.composite
def spliced(draw, data):
    at = draw(st.integers(0, len(data := draw(data))))
    return data[:at] + draw(st.binary(max_size=3)) + data[at + draw(st.integers(0, 3)) :]


def as_proto(fields):
    with contextlib.suppress(TypeError, ValueError, OverflowError, AttributeError):
        return pb.GenerateRequest(**fields).SerializeToString()
    return None


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    async def serve():
        async with front.listening() as front.at:
            listening.set()
            await asyncio.to_thread(finished.wait)

    folder = model_with(tmp_path_factory.mktemp("tiny"), CALLS["tagged"])
    listening, finished = threading.Event(), threading.Event()
    with start(folder) as worker, pytest.MonkeyPatch.context() as patch:
        patch.setattr(permits, "CREDIT_S", 10**6)
        plan = make_plan({"pace": "none"}, {"a": {"budget": UNLIMITED}})
        front = Front(plan, worker, encoder=PromptEncoder(folder, VOCAB_SIZE, [EOS]))
        (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
        assert listening.wait(60)
        yield front
        finished.set()
        thread.join()


def check_each(inputs, attempt):
    """`attempt` says whether its input was accepted. Both answers must be common."""
    accepted = Counter()

    @seeded
    @given(inputs)
    def each(value):
        accepted[attempt(value)] += 1

    each()
    assert min(accepted[True], accepted[False]) > EXAMPLES / 20


def charges_follow(front, is_served, before):
    assert (front.charged() != before, len(front.ledger.holds)) == (is_served, 0)
    return is_served


def test_any_http_body(front):
    def attempt(body):
        before, route = front.charged().copy(), "chat/" * (b'"messages"' in body)
        reply = client.post(f"/v1/{route}completions", content=body)
        assert reply.status_code in (200, 400, 404), reply.text
        if reply.is_success:
            assert '{"error":' not in reply.text
        else:
            error = reply.json()["error"]
            assert error["message"].startswith(f"{error['param']}: ")
        return charges_follow(front, reply.is_success, before)

    bodies = damaged(BODIES).map(lambda body: json.dumps(body).encode())
    headers = {"authorization": "Bearer a"}
    with httpx.Client(base_url=front.at.http_url, headers=headers, timeout=60) as client:
        check_each(st.one_of(bodies, bodies, spliced(bodies)), attempt)


def test_any_grpc_message(front):
    def attempt(message):
        before, call = front.charged().copy(), calls[len(message) % 2]
        responses = call(message, metadata=[("authorization", "Bearer a")], timeout=60)
        with contextlib.suppress(grpc.RpcError):
            list(responses)
        assert responses.code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND"), responses.details()
        return charges_follow(front, responses.code().name == "OK", before)

    messages = damaged(MESSAGES).map(as_proto).filter(lambda message: message is not None)
    with grpc.insecure_channel(front.at.grpc_address) as channel:
        service = "/sordino.v1.InferenceService"
        calls = [channel.unary_stream(f"{service}/{name}") for name in ("Generate", "Complete")]
        check_each(messages | spliced(messages), attempt)


def test_any_config(tmp_path):
    def attempt(text):
        (path := tmp_path / "sordino.yaml").write_bytes(text)
        with contextlib.suppress(SetupError):
            check(path)
            return True
        return False

    texts = damaged([CONFIG]).map(lambda config: yaml.safe_dump(config, encoding="utf-8"))
    assert attempt(yaml.safe_dump(CONFIG, encoding="utf-8"))
    check_each(st.one_of(texts, texts, spliced(texts)), attempt)
