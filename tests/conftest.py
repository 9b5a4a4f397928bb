import gc
import sys
import tempfile
from pathlib import Path

import pytest
from redis import Redis

import sordino.replicas  # noqa: F401  # before any test loads torch, or its threads spin
from sordino.app.launch.embedded_redis import embedded_redis
from tests import built_once


def pytest_addoption(parser):
    parser.addoption("--vllm", help="a real vLLM's program, for tests/e2e/test_vllm.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the million objects that the imports make.

    Each full collection would walk them all, and stop every thread for most of a second.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _built_once():
    with pytest.MonkeyPatch.context() as patch:
        built_once.share_authorities(patch)
        built_once.share_real_tokenizers(patch)
        yield


@pytest.fixture(scope="session")
def _redis_server():
    # In memory where that can be had, since it syncs every write.
    in_memory = "/dev/shm" if sys.platform == "linux" else None
    with (
        tempfile.TemporaryDirectory(prefix="sordino-", dir=in_memory) as folder,
        embedded_redis(Path(folder)) as url,
    ):
        with Redis.from_url(url) as redis:
            redis.config_set("auto-aof-rewrite-min-size", "8mb")  # a container has 64 MB there
        yield url


@pytest.fixture
def redis_url(_redis_server):
    with Redis.from_url(_redis_server) as redis:
        redis.flushall()
    return _redis_server
