import asyncio
import json
import re
from dataclasses import asdict

import pytest

from sordino.metering.levels.prices import level_prices
from sordino.metering.presence import live_board
from sordino.metering.store import connect
from sordino.replicas.pool.scaling import Demand
from sordino.replicas.scheduler.request_queue import EngineStats
from tests.app.front import make_config
from tests.metering.levels import set_level
from tests.server import write_config


def test_status_shows_a_pools_level_and_bits(sordino, tmp_path, redis_url):
    async def rise():
        async with connect(redis_url) as redis:
            await set_level(redis, "shared", level_prices(2048), 11)

    def status(pool, *options):
        path = write_config(tmp_path, make_config(pool, redis=redis_url))
        return sordino("status", path, *options, config=False)

    assert "Level 0 of 12; 2032 of 2048 adapt_bits left" in status({"adapt_bits": 2048})
    asyncio.run(rise())
    assert re.search(r"Level \d+ of 12.*; 20[012]\d of", status({"adapt_bits": 2048}))
    assert json.loads(status({}, "--json"))["pools"]["shared"]["levels"] is None


@pytest.fixture
def status(sordino, tmp_path, redis_url):
    """With one replica that reports these."""

    async def post(notice):
        async with connect(redis_url) as redis:
            await live_board(redis).post("r1", notice)

    def status(**more):
        notice = Demand().figures(0) | {"pool": "shared", "host": "h", "tenants": {}}
        asyncio.run(post(notice | {"engine": asdict(EngineStats(*[0] * 8))} | more))
        path = write_config(tmp_path, make_config(redis=redis_url))
        return sordino("status", path, config=False)

    return status


def test_status_says_why_a_replica_serves_nothing(status):
    assert "r1 serves nothing. http://[::1]/v1 is down." in status(fault="http://[::1]/v1 is down")
    assert "serves nothing" not in status(fault="") + status()


def test_status_shows_blocks_only_where_they_are_known(status):
    full = asdict(EngineStats(*[0] * 8)) | {"used_blocks": 64}
    assert "free blocks" in status(engine=full)
    assert "free blocks" not in status()


def test_status_says_that_it_leaves_idle_tenants_out(status):
    assert "name one with --tenant" in status()
