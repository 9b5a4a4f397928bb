import asyncio
import json

from sordino.metering.levels.board import LevelBoard
from sordino.metering.levels.ladder import level_prices
from sordino.metering.store import connect
from tests.app.front import make_config
from tests.server import write_config


def test_status_shows_a_pools_level_and_bits(sordino, tmp_path, redis_url):
    async def rise():
        async with connect(redis_url) as redis:
            await LevelBoard(redis).seal("shared", level_prices(2048), 0, 11)

    def status(pool, *options):
        path = write_config(tmp_path, make_config(pool, redis=redis_url))
        return sordino("status", path, *options, config=False)

    assert "Level 0 of 12; 2048 of 2048 adapt_bits left" in status({"adapt_bits": 2048})
    asyncio.run(rise())
    assert "Level 11 of 12, refusing 67% of requests; 2036 of" in status({"adapt_bits": 2048})
    assert json.loads(status({}, "--json"))["pools"]["shared"]["levels"] is None
