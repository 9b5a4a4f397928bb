import json
import shutil
import subprocess

import pytest

from tests.e2e.helpers import http
from tests.e2e.stack.routes import bearer, grpc_client, openai_client
from tests.replicas.models import SMOLLM
from tests.server import key_of
from tests.upstream import WORDS, letters


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl on the PATH")
def test_grpcurl_needs_nothing_but_reflection(service):
    def call(key):
        request = {
            "prompt": "The capital of France is",
            "sampling": {"max_tokens": 1, "temperature": 0},
        }
        command = [
            "grpcurl",
            "-plaintext",
            "-H",
            f"authorization: Bearer {key}",
            "-d",
            json.dumps(request),
        ]
        method = "sordino.v1.InferenceService/Generate"
        return subprocess.run(
            [*command, service.grpc_address, method], capture_output=True, text=True
        )

    assert json.loads(call(key_of("open-b")).stdout)["text"] == " Paris"
    refusal = call("wrong").stderr
    assert "Unauthenticated" in refusal
    assert "INVALID_API_KEY" in refusal


def test_the_sdk_gets_openais_headers_and_any_json_object(service):
    with openai_client(service, "open-counted") as client:
        before, reply = (
            client.chat.completions.with_raw_response.create(
                model=SMOLLM,
                messages=[
                    {
                        "role": "user",
                        "content": [{"type": "text", "text": "Give Bob's age, 7, as JSON."}],
                    }
                ],
                response_format={"type": "json_object"},
                max_completion_tokens=80,
                temperature=0,
                stop=None,
            )
            for _ in range(2)
        )
    assert isinstance(json.loads(reply.parse().choices[0].message.content), dict)
    left = [int(each.headers["x-ratelimit-remaining-requests"]) for each in (before, reply)]
    assert (left[0] - left[1], reply.headers["x-ratelimit-limit-requests"]) == (1, "1000")
    assert reply.headers["x-ratelimit-reset-tokens"].endswith("s")
    assert reply.parse()._request_id != before.parse()._request_id


def test_an_upstream_pool_fails_over_between_its_servers_and_shows_nothing_of_them(
    service, upstreams
):
    def ask():
        body = {"prompt": "Hi", "max_tokens": 12}
        return http.post(f"{service.http_url}/v1/completions", json=body, headers=bearer("relayed"))

    for each in upstreams:
        each.bodies.clear()
    assert ask().json()["choices"][0]["text"] == letters(1, 12)
    home, other = sorted(upstreams, key=lambda each: not each.bodies)
    home.fault = "dies"
    reply = ask()
    assert (reply.json()["choices"][0]["text"], len(other.bodies)) == (letters(1, 12), 1)
    assert WORDS not in reply.text + str(reply.headers)
    with grpc_client(service, "relayed") as client:
        report = client.isolation()
    assert (report.bounded, report.cache_scope.mode) == (False, "upstream_salted")
