"""Sets a pool's level as a test or a benchmark wants it."""

from sordino.metering.bound.descent import HELD, TICK_S, Change, dwell_ticks
from sordino.metering.bound.levels import LEAD_TICKS
from sordino.metering.levels.board import LevelBoard
from sordino.metering.levels.prices import level_prices
from sordino.metering.store import redis_key


def held(*levels):
    """Changes to levels that do not come down, from pairs of a time in seconds and a level.

    One that refuses requests always does, so if it is the last it is set anew for ten minutes.
    """
    changes = [Change(round(at_s / TICK_S), level) for at_s, level in levels]
    tick, level, _ = changes[-1]
    if dwell := dwell_ticks(level, HELD):
        changes += [Change(tick + n, level) for n in range(dwell, round(600 / TICK_S), dwell)]
    return changes


async def set_level(redis, pool, prices, level, thrift=HELD):
    """Pays for a change, and returns the state that has it."""
    board = LevelBoard(redis)
    while True:
        state = await board.read(pool, prices)
        change = Change(state.open_tick, level, thrift)
        state = await board.change(pool, prices, state.changes[-1], change)
        if state.changes[-1][1:] == (level, thrift):
            return state


async def start_afresh(redis, pool, adapt_bits, fullness):
    """Puts a running pool at level 0 with its bucket this full, so that no run follows the last."""

    async def fill(part):
        paid_tick = (await LevelBoard(redis).read(pool)).open_tick - LEAD_TICKS
        bucket = {"balance": int(prices.size * part), "paid_tick": paid_tick}
        await redis.hset(redis_key("level", pool), mapping=bucket)

    prices = level_prices(adapt_bits)
    await fill(1)
    await set_level(redis, pool, prices, 0)
    await fill(fullness)
