from sordino.metering.presence import live_board
from sordino.metering.store import KEY_PREFIX, connect


async def test_notices_keep_their_order_whichever_was_posted_last(redis_url):
    async with connect(redis_url) as redis:
        board = live_board(redis)
        for name in "ab":
            await board.post(name, {"name": name})
        await redis.zincrby(f"{KEY_PREFIX}live", 2, "a")  # as a later heartbeat would
        assert await redis.zrange(f"{KEY_PREFIX}live", 0, -1) == ["b", "a"]
        assert list(await board.read()) == ["a", "b"]
