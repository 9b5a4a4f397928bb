import os

import httpx
import psutil
import pytest
from google.protobuf.json_format import ParseDict

from sordino.client import SordinoError
from sordino.v1.inference_pb2 import Isolation
from tests.e2e.stack.routes import ask, bearer, grpc_client
from tests.server import eventually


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
    busiest = max(process.threads(), key=lambda thread: thread.user_time)
    assert os.sched_getscheduler(busiest.id) == os.SCHED_IDLE
    assert os.sched_getscheduler(process.pid) == os.SCHED_OTHER


def test_a_dead_replica_shows_only_as_a_token_that_never_comes(service):
    def public_state():
        routes = ("/health", "/v1/models", "/v1/isolation")
        return [httpx.get(service.http_url + r, headers=bearer("paced-a")).json() for r in routes]

    before = public_state()
    with grpc_client(service, "paced-a") as client:
        assert ParseDict(before[2], Isolation()) == client.isolation()
        stream = client.generate("Hi", max_tokens=4000, ignore_eos=True)
        next(stream)
        replica_process("paced").kill()
        assert public_state() == before
        with pytest.raises(SordinoError, match="UNAVAILABLE: The next token was not") as ending:
            list(stream)
    assert ending.value.usage.leakage.slips >= 1
    assert ending.value.usage.leakage.bits_charged > 20

    def is_replaced():
        try:
            return ask(service, "grpc prompt unary", "paced-a", "Hi")
        except SordinoError:
            return False

    eventually(is_replaced)
