import pytest
from redis import Redis

import sordino.replicas  # noqa: F401  # before any test loads torch, or its threads spin
from sordino.app.launch.embedded_redis import embedded_redis


def pytest_addoption(parser):
    parser.addoption("--vllm", help="a real vLLM's program, for tests/e2e/test_vllm.py")


@pytest.fixture(scope="session")
def _redis_server(tmp_path_factory):
    with embedded_redis(tmp_path_factory.mktemp("ledger")) as url:
        with Redis.from_url(url) as redis:
            redis.config_set("appendonly", "no")  # durability has tests of its own
        yield url


@pytest.fixture
def redis_url(_redis_server):
    with Redis.from_url(_redis_server) as redis:
        redis.flushall()
    return _redis_server
