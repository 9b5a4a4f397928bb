"""This file runs last, since the failure leaves the pool at a slow level for a minute."""

import psutil
from google.protobuf.json_format import ParseDict

from sordino.v1.inference_pb2 import Isolation
from tests.e2e.helpers import http
from tests.e2e.stack.routes import ask, bearer, grpc_client
from tests.server import titled


def replica_process(pool):
    (process,) = titled(f"pool-{pool}", psutil.Process().children(recursive=True))
    return process


def at_any_level(isolation):
    """Takes out what follows the pool's level, which is paid for and may move at any time."""
    for name in ("level", "first_factor", "prompt_factor", "gap_factor", "refusal_chance"):
        isolation.levels.ClearField(name)
    for tier in isolation.tiers:
        for name in ("first_ms", "token_ms", "refusal_chance"):
            tier.ClearField(name)
    return isolation


def test_a_dead_replica_shows_only_as_slips(service):
    def public_state():
        routes = ("/health", "/v1/models", "/v1/isolation")
        *others, isolation = (
            http.get(service.http_url + route, headers=bearer("paced-a")).json() for route in routes
        )
        return [*others, at_any_level(ParseDict(isolation, Isolation()))]

    def slips_of_a_stream_whose_replica_dies(max_tokens):
        options = {"max_tokens": max_tokens, "ignore_eos": True, "seed": 1}
        undisturbed = ask(service, "grpc prompt unary", "open-a", "Hi", temperature=1, **options)
        client.complete("Hi", max_tokens=1)  # which waits for a replica
        replica, stream = replica_process("paced"), client.generate("Hi", **options)
        responses = [next(stream)]
        replica.kill()
        assert public_state() == before
        responses += stream  # from the pool's next replica, since it had only one
        assert "".join(response.text for response in responses) == undisturbed.text
        return responses[-1].usage.leakage.slips

    before = public_state()
    with grpc_client(service, "paced-a") as client:
        assert before[2] == at_any_level(client.isolation())
        # The engine runs ahead of the pace, and may finish a short answer before it is killed.
        assert any(slips_of_a_stream_whose_replica_dies(n) >= 1 for n in (36, 144, 576, 1152))
