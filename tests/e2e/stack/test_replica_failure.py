import os

import httpx
import psutil
import pytest
from google.protobuf.json_format import ParseDict

from sordino.v1.inference_pb2 import Isolation
from tests.e2e.stack.routes import ask, bearer, grpc_client


def replica_process(pool):
    (process,) = (
        child
        for child in psutil.Process().children(recursive=True)
        if f"pool-{pool}" in " ".join(child.cmdline())
    )
    return process


@pytest.mark.skipif(not hasattr(os, "SCHED_IDLE"), reason="Linux only")
def test_the_engine_runs_below_the_fronts_priority(service):
    process = replica_process("paced")
    before = {thread.id: thread.user_time for thread in process.threads()}
    with grpc_client(service, "paced-a") as client:
        client.complete("Hello", max_tokens=20, ignore_eos=True)
    busiest = max(process.threads(), key=lambda thread: thread.user_time - before.get(thread.id, 0))
    assert os.sched_getscheduler(busiest.id) == os.SCHED_IDLE
    assert os.sched_getscheduler(process.pid) == os.SCHED_OTHER


def at_any_level(isolation):
    """Takes out what follows the pool's level, which is paid for and may move at any time."""
    for name in ("level", "first_factor", "gap_factor", "refusal_chance"):
        isolation.levels.ClearField(name)
    for tier in isolation.tiers:
        for name in ("first_ms", "token_ms", "refusal_chance"):
            tier.ClearField(name)
    return isolation


def test_a_dead_replica_shows_only_as_slips(service):
    def public_state():
        routes = ("/health", "/v1/models", "/v1/isolation")
        *others, isolation = (
            httpx.get(service.http_url + route, headers=bearer("paced-a")).json()
            for route in routes
        )
        return [*others, at_any_level(ParseDict(isolation, Isolation()))]

    before, options = public_state(), {"max_tokens": 60, "ignore_eos": True, "seed": 1}
    with grpc_client(service, "paced-a") as client:
        assert before[2] == at_any_level(client.isolation())
        undisturbed = ask(service, "grpc prompt unary", "open-a", "Hi", temperature=1, **options)
        stream = client.generate("Hi", **options)
        responses = [next(stream)]
        replica_process("paced").kill()
        assert public_state() == before
        responses += stream  # from the pool's next replica, since it had only one
    assert "".join(response.text for response in responses) == undisturbed.text
    assert responses[-1].usage.leakage.slips >= 1
