"""The probe against the real listeners, at a tenant's default settings."""

import itertools

import pytest

from sordino.app.probe import trials
from sordino.app.probe.grpc_target import GrpcTarget
from sordino.app.probe.openai_target import OpenAiTarget
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.app.front import Front, make_plan
from tests.app.probe.sizes import OptingOutOverGrpc, OptingOutOverHttp, probe_sizes


class Words:
    def __init__(self):
        self._lengths = itertools.cycle([1, 9, 2, 40, 5, 12, 3])

    async def generate(self, request):
        for _ in range(request.sampling.max_tokens):
            yield EngineOutput(Token(1, "x" * next(self._lengths)))


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        (OpenAiTarget, "none_found"),
        (GrpcTarget, "none_found"),
        (OptingOutOverHttp, "leak"),
        (OptingOutOverGrpc, "leak"),
    ],
)
@pytest.mark.slow
async def test_the_probe_finds_token_lengths_only_if_calls_opt_out(target, verdict, monkeypatch):
    monkeypatch.setattr(trials, "REST_S", 0)
    plan = make_plan({"pace": "none"}, {"a": {}, "b": {}})
    async with Front(plan, Words()).listening() as at:
        address = at.grpc_address if issubclass(target, GrpcTarget) else f"{at.http_url}/v1"
        found = await probe_sizes(target, address, "m", ("a", "b"), samples=40)
    assert (found["verdict"], found["control"]["passed"]) == (verdict, True)
