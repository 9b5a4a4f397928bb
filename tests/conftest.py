import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest
from redis import Redis

import sordino.replicas  # noqa: F401  # before any test loads torch, or its threads spin
from sordino.app.launch.embedded_redis import embedded_redis
from tests import built_once
from tests.quick_stop import stop_uvicorn_at_once

ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
MANY_MODULES = 100
PATIENCE_S = 30  # only so that a hang fails


def pytest_addoption(parser):
    parser.addoption("--vllm", help="a real vLLM's program, for the tests that can use one")


def pytest_configure(config):
    """Give each of several workers one thread, since a second would wait for a busy core.

    The end-to-end tests' servers get the environment that a user's would.
    """
    is_end_to_end = any("e2e" in Path(each).parts for each in config.args)
    if config.getoption("numprocesses", None) and not is_end_to_end:
        os.environ.update(ONE_THREAD)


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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Keep what a test imports, and the threads that it gives torch, from slowing later tests."""
    modules = len(sys.modules)
    try:
        return (yield)
    finally:
        if len(sys.modules) > modules + MANY_MODULES:
            gc.collect()
            gc.freeze()
        if os.environ.get("OMP_NUM_THREADS") == "1" and "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _shortcuts():
    with pytest.MonkeyPatch.context() as patch:
        built_once.share_authorities(patch)
        built_once.share_commands(patch)
        built_once.share_tokenizers(patch)
        stop_uvicorn_at_once(patch)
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
def redis_url(_redis_server, monkeypatch):
    """Return an empty server, which its clients never take for dead because the machine is slow."""
    monkeypatch.setattr("sordino.metering.store._TIMEOUT_S", PATIENCE_S)
    monkeypatch.setattr("sordino.metering.directory.directory._TIMEOUT_S", PATIENCE_S)
    with Redis.from_url(_redis_server) as redis:
        redis.flushall()
    return _redis_server
