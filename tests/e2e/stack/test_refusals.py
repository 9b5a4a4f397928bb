import json

import grpc
import pytest

from sordino.client import Client, SordinoError
from sordino.v1 import inference_pb2 as pb
from sordino.v1.inference_pb2_grpc import InferenceServiceStub
from tests.e2e.helpers import http
from tests.e2e.stack.routes import ask, bearer, grpc_client

CANARY = "A canary prompt"
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": CANARY}]

BAD_BODIES = [
    (TEXT, b'{"prompt": "A canary prompt', 400, "body"),
    (TEXT, b'{"prompt": "\xff"}', 400, "body"),
    (TEXT, b"[" * 100_000, 400, "body"),
    (TEXT, [CANARY], 400, "body"),
    (TEXT, {"prompt": CANARY * 300_000}, 413, "body"),
    (TEXT, {}, 400, "prompt"),
    (TEXT, {"prompt": ""}, 400, "prompt"),
    (TEXT, {"prompt": []}, 400, "prompt"),
    (TEXT, {"prompt": CANARY * 5000, "stream": True}, 400, "prompt"),
    (TEXT, {"prompt": CANARY, "model": "gpt-4"}, 404, "model"),
    *(
        (TEXT, {"prompt": CANARY, field: value}, 400, field)
        for field, value in [
            ("max_tokens", -1),
            ("max_tokens", 9000),
            ("max_tokens", "5"),
            ("max_tokens", True),
            ("temperature", -1),
            ("temperature", float("nan")),
            ("top_p", -0.1),
            ("top_k", 1.5),
            ("min_p", 1.5),
            ("seed", 2**70),
            ("logprobs", 99),
            ("n", 9),
            ("best_of", 2),
            ("logit_bias", {"five": 1}),
            ("presence_penalty", 3),
            ("tool_choice", "required"),
            ("stream", "yes"),
            ("messages", MESSAGES),
            ("max_token", 5),
        ]
    ),
    (TEXT, {"prompt": CANARY, "stop": [5]}, 400, "stop.0"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": [{"role": CANARY, "content": ""}]}, 400, "messages.0.role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages"),
    (CHAT, {"messages": MESSAGES, "max_completion_tokens": -1}, 400, "max_completion_tokens"),
    (CHAT, {"messages": MESSAGES, "top_logprobs": 2}, 400, "top_logprobs"),
]
BAD_CALLS = [
    ("", {}, "prompt"),
    (CANARY * 5000, {}, "prompt"),
    (CANARY, {"model": "gpt-4"}, "model"),
    (CANARY, {"max_tokens": -1}, "sampling.max_tokens"),
    (CANARY, {"temperature": float("inf")}, "sampling.temperature"),
    (CANARY, {"min_p": -1}, "sampling.min_p"),
    ([{"role": "wizard", "content": CANARY}], {}, "messages.0.role"),
]


def test_each_bad_request_names_its_cause_costs_nothing_and_disturbs_nobody(service):
    options = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}
    with grpc_client(service, "refused") as sender, grpc_client(service, "open-a") as other:
        before = sender.budget()
        stream = other.generate("Once", **options)
        text = next(stream).text
        for route, body, status, field in BAD_BODIES:
            content = body if isinstance(body, bytes) else json.dumps(body)
            response = http.post(
                service.http_url + route, content=content, headers=bearer("refused")
            )
            assert response.status_code == status, (field, response.text)
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (status, field), error
            assert error["message"].startswith(f"{field}: ")
            assert "canary" not in response.text
        for prompt, fields, field in BAD_CALLS:
            for call in (sender.complete, lambda *a, **k: list(sender.generate(*a, **k))):
                with pytest.raises(SordinoError, match=field) as refusal:
                    call(prompt, **fields)
                code = "NOT_FOUND" if field == "model" else "INVALID_ARGUMENT"
                assert (refusal.value.code.name, refusal.value.field) == (code, field)
                assert "canary" not in refusal.value.message
        assert sender.budget() == before
        text += "".join(response.text for response in stream)
        assert text == other.complete("Once", **options).text


@pytest.mark.parametrize("route", [TEXT, CHAT, "/v1/models", "/v1/budget", "/v1/isolation"])
def test_every_http_route_needs_a_key(service, route):
    method = "POST" if "completions" in route else "GET"
    for value in (None, "Bearer sk-canary-wrong", "Basic sk-canary-open-a", b"Bearer \xe9"):
        headers = {"authorization": value} if value else {}
        response = http.request(method, service.http_url + route, headers=headers)
        assert (response.status_code, "canary" in response.text) == (401, False)
    response = http.request(method, service.http_url + route, headers=bearer("open-a"))
    assert response.status_code == (400 if method == "POST" else 200)


def test_every_grpc_method_needs_a_key_and_no_tenant_header(service):
    with Client(service.grpc_address, "sk-canary-wrong") as stranger:
        for call in (
            lambda: list(stranger.generate("Hi")),
            lambda: stranger.complete("Hi"),
            stranger.budget,
            stranger.isolation,
        ):
            with pytest.raises(SordinoError, match="UNAUTHENTICATED: The API key is not valid"):
                call()
    with grpc.insecure_channel(service.grpc_address) as channel:
        metadata = [*bearer("open-b").items(), ("sordino-tenant", "open-a")]
        with pytest.raises(grpc.RpcError) as refusal:
            InferenceServiceStub(channel).Complete(
                pb.GenerateRequest(prompt="Hi"), metadata=metadata
            )
    assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_no_prompt_output_or_key_is_in_any_log_or_in_the_ledger(service, folder):
    state_dir = folder / ".sordino"
    text = "Repeat after me: the canary sings. The canary sings. The"
    for pool in ("open", "paced"):
        answer = ask(
            service, "http prompt stream", f"{pool}-a", text, max_tokens=4, cache_salt=text
        )
        assert "canary" in answer.text
    files = [*(state_dir / "logs").resolve().rglob("*"), *(state_dir / "ledger").iterdir()]
    stored = b"".join(path.read_bytes() for path in files if path.is_file())
    assert b"tenant:paced-a:history" in stored
    assert b"Finished initializing replica" in stored  # replicas do not hold their lines back
    assert b"canary" not in stored
