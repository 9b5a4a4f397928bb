"""A real Redis for a loop on the virtual clock. Its scripts are told that clock's time."""

import asyncio
import contextlib
from functools import partial

from redis import Redis
from redis.exceptions import ConnectionError

EPOCH_S = 1_800_000_000
SCRIPTS_CLOCK = "local now = tonumber(ARGV[2])"


def ledger_us():
    return EPOCH_S * 10**6 + round(asyncio.get_running_loop().time() * 1e6)


class Store:
    def __init__(self, url):
        self.redis, self.is_down = Redis.from_url(url, decode_responses=True), False
        self.frozen_until_s = 0.0
        self.redis.flushall()

    def client(self, delay_s=0.0):
        return _Client(self, delay_s)


class _Client:
    """Stands for redis-py's async client. A call takes `delay_s` of virtual time, and blocks."""

    def __init__(self, store, delay_s):
        self._store, self._delay_s = store, delay_s

    def __getattr__(self, name):
        return partial(self.run, getattr(self._store.redis, name))

    async def run(self, command, *args, **named):
        await asyncio.sleep(self._delay_s)
        if (frozen_s := self._store.frozen_until_s - asyncio.get_running_loop().time()) > 0:
            await asyncio.sleep(frozen_s)
        if self._store.is_down:
            raise ConnectionError("the test has cut Redis off")
        return command(*args, **named)

    async def time(self):
        return await self.run(lambda: divmod(ledger_us(), 10**6))

    def register_script(self, source):
        script = self._store.redis.register_script(source)

        async def call(args):
            return await self.run(lambda: script(args=[*args, ledger_us()]))

        call.sha = script.sha
        return call

    @contextlib.asynccontextmanager
    async def pipeline(self, transaction=True):
        with self._store.redis.pipeline(transaction) as together:
            yield _Pipeline(self, together)


class _Pipeline:
    def __init__(self, client, together):
        self._client, self._together = client, together

    def __getattr__(self, name):
        return getattr(self._together, name)

    def evalsha(self, *args):
        self._together.evalsha(*args, ledger_us())

    async def execute(self, **named):
        return await self._client.run(self._together.execute, **named)
