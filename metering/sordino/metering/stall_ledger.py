"""What a model clock needs of Redis: a pool's bucket of `stall_bits`, and one time for everyone."""

import asyncio
import secrets
from contextlib import suppress
from urllib.parse import quote

from redis.asyncio import Redis

from sordino.metering.bound.budget import Account, Amounts, LedgerUnavailableError
from sordino.metering.bound.clock import followed_offset
from sordino.metering.bound.ledger import account_args
from sordino.metering.bound.reserved.allowances import Allowances, Purchase
from sordino.metering.store import REDIS_CLOCK_US, Scripts, redis_key, unavailable_on_error

_HOUR_S = 3600
_CLOCK_TOLERANCE_S = 0.002  # two processes' errors must fit in the time allowed for transit
_FIRST_READINGS = 10
_READ_EVERY_S = 1


def bucket_key(pool: str, party: str = "") -> str:
    """Return the key of a pool's bucket, or of the one for a reserved party's own inputs."""
    key = redis_key("stalls", pool)
    return f"{key}:{quote(party, safe='')}" if party else key


class StallLedger:
    """One process's view of one pool's buckets, and of the ledger's clock."""

    def __init__(self, redis: Redis, pool: str, clock: str = REDIS_CLOCK_US) -> None:
        self.allowances = Allowances(self._buy)
        self.offset_s = 0.0  # of the ledger's clock from the loop's, once `set_clock` has run
        self.size_microbits: int | None = None  # of the bucket. Only an ingress knows it
        self._redis, self._pool, self._run = redis, pool, Scripts(redis, clock).run
        self._has_read_clock = False

    def now_s(self) -> float:
        return asyncio.get_running_loop().time() + self.offset_s

    async def set_clock(self) -> None:
        """Read the ledger's clock several times, since a slow answer leaves a large error."""
        for _ in range(_FIRST_READINGS):
            await self._read_clock()

    async def keep_up(self) -> None:
        """Follow the ledger's clock and keep the purses filled, until cancelled."""
        await asyncio.gather(self._follow_clock(), self.allowances.keep_filled(self.now_s))

    async def _follow_clock(self) -> None:
        while True:
            await asyncio.sleep(_READ_EVERY_S)
            with suppress(LedgerUnavailableError):
                await self._read_clock()

    async def _read_clock(self) -> None:
        now = asyncio.get_running_loop().time
        asked_s = now()
        with unavailable_on_error():
            seconds, microseconds = await self._redis.time()
        known_s = self.offset_s if self._has_read_clock else None
        ledger_s = seconds + microseconds / 1e6
        self.offset_s = followed_offset(known_s, ledger_s, asked_s, now(), _CLOCK_TOLERANCE_S)
        self._has_read_clock = True

    async def _buy(self, purchase: Purchase) -> int:
        pool_key = bucket_key(self._pool)
        args = purchase._asdict() | {
            "id": secrets.token_hex(16),
            "pool_key": pool_key,
            "key": bucket_key(self._pool, purchase.party),
        }
        if self.size_microbits is not None:
            size = Account(self._pool, Amounts(microbits=self.size_microbits), _HOUR_S)
            args["size"] = account_args(pool_key, size)
        return int(await self._run("stalls", args))
