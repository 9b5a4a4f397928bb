"""Keeps an ingress's feeds open to those replicas of a pool that hold reservations."""

import asyncio
from contextlib import suppress

from redis.asyncio import Redis

from sordino.app.config.schema import Pool
from sordino.app.hosting.peers import Peers
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.clock import FrontClock
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.stall_ledger import StallLedger
from sordino.replicas.pool.client import PoolClient
from sordino.replicas.reservations.replicas import FedReplicas

_POLL_S = 0.25


class PoolLinks:
    """All of an ingress's ways to one deployment's replicas."""

    def __init__(self, peers: Peers, redis: Redis, pool: str) -> None:
        self.replicas = FedReplicas(peers)
        self.client = PoolClient(self.replicas)
        self._peers, self._ledger = peers, StallLedger(redis, pool)
        self._keeping: asyncio.Task[None] | None = None

    def follow(self, pool: Pool, clock: FrontClock) -> asyncio.Task[None]:
        """Take on a config. Return the task that keeps the feeds open."""
        self.replicas.clock = clock
        self._ledger.size_microbits = int(pool.all_stall_bits * MICROBITS_PER_BIT)
        self._keeping = self._keeping or asyncio.create_task(self._keep_feeds())
        return self._keeping

    async def _keep_feeds(self) -> None:
        has_clock = False
        while not has_clock:
            await asyncio.sleep(_POLL_S)
            with suppress(LedgerUnavailableError):
                if self._peers.clocked:  # most pools never have any, and ask nothing of Redis
                    await self._ledger.set_clock()
                    has_clock = True
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._ledger.keep_up())
            while True:
                self.replicas.open_feeds(self._ledger, self._ledger.allowances)
                await asyncio.sleep(_POLL_S)
