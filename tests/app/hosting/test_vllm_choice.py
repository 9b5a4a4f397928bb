"""Whether a replica's vLLM gets the scheduler class, and whether it may do without."""

from unittest.mock import AsyncMock, Mock

import pytest

from sordino.app.config.schema import Pool
from sordino.app.hosting.backends import starting
from sordino.app.hosting.specs import PoolSpec
from sordino.replicas.backends.base import Capabilities
from sordino.replicas.backends.vllm import start
from sordino.replicas.protocol.settings import EngineSettings

WITH_THE_CLASS, QUEUED = Capabilities(False), Capabilities(False, prefix_cache="salted")


@pytest.mark.parametrize(
    ("args", "promised", "has_class", "is_needed"),
    [
        ([], None, True, False),
        (["--async-scheduling"], None, False, False),
        ([], WITH_THE_CLASS, True, True),
    ],
)
async def test_a_replica_does_as_its_pools_first_did(
    monkeypatch, args, promised, has_class, is_needed
):
    launch, needs = await launched(monkeypatch, args, promised)
    assert (launch.has_class, bool(needs)) == (has_class, is_needed)


async def test_a_pool_that_fell_back_to_the_queue_stays_there(monkeypatch):
    launch, _ = await launched(monkeypatch, [], QUEUED)
    assert not launch.has_class


async def launched(monkeypatch, args, promised):
    monkeypatch.setattr(start, "start_vllm", start_vllm := AsyncMock())
    pool = Pool(engine={"backend": "vllm", "args": args})
    spec = PoolSpec("shared", pool, Mock(embedder=None), 0, (), 2048, 1, "")
    async with starting(spec, EngineSettings("model"), 0, promised):
        launch, _, needs = start_vllm.call_args.args
    return launch, needs
