"""What the directory's tests and its benchmark share."""

from collections import Counter

from sordino.metering.directory.entries import stored
from sordino.metering.store import KEY_PREFIX, Scripts

# What version 0.1's change.lua does to the directory.
_OLD_WRITE = """
local time = redis.call('TIME')
local revision = tonumber(redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2] or 0)
for i = 1, #ARGV, 2 do
  revision = math.max(revision + 1, time[1] * 1000000 + time[2])
  redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
  redis.call('ZADD', KEYS[2], revision, ARGV[i])
end
"""
ENTRIES = f"{KEY_PREFIX}directory"


async def write_the_old_way(redis, entries):
    """`entries` are by row name, such as `tenant:acme`."""
    flat = [part for name, entry in entries.items() for part in (name, stored(entry))]
    await redis.eval(_OLD_WRITE, 2, ENTRIES, f"{ENTRIES}:revisions", *flat)


class Counting(Scripts):
    """Counts round trips by script. `before` maps a script to what happens ahead of each run."""

    def __init__(self, redis):
        super().__init__(redis)
        self.runs, self.before = Counter(), {}

    async def run(self, script, args):
        self.runs[script] += 1
        if script in self.before:
            await self.before[script]()
        return await super().run(script, args)
