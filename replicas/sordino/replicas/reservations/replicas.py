"""A pool's replicas as an ingress reaches them: through feeds, for those on a model clock.

Whether such a replica takes requests follows its reports, and never Ray's list. Else the instant at
which it failed would show.
"""

import asyncio
from collections.abc import Collection
from typing import Protocol

from sordino.metering.bound.clock import FrontClock
from sordino.metering.bound.reserved.allowances import Allowances
from sordino.metering.bound.reserved.reports import LedgerClock
from sordino.metering.bound.tasks import spawn
from sordino.replicas.pool.client import Frames, Replicas
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.reservations.feed import Feed, Link

_POLL_S = 0.05
_REOPEN_S = 1


class ListedReplicas(Replicas, Protocol):
    @property
    def listed(self) -> Collection[str]: ...

    @property
    def clocked(self) -> Collection[str]:
        """Those of `listed` that keep a model clock."""

    def link(self, replica: str) -> Link: ...


class FedReplicas:
    """The `Replicas` of one pool. Those that keep no model clock are called as they are."""

    def __init__(self, listed: ListedReplicas) -> None:
        self.feeds: dict[str, Feed] = {}
        self.ended_stalls = 0  # of the reports of feeds that have ended
        self._listed = listed
        self._level: tuple[LevelChange, float] | None = None  # and when it was sealed
        self._tasks: set[asyncio.Task[None]] = set()
        self.clock: FrontClock  # the pool's. Set it before `open_feeds`

    @property
    def loads(self) -> dict[str, Load]:
        return {name: feed.load for name, feed in self.feeds.items() if feed.takes_requests}

    @property
    def late_reports(self) -> int:
        running = (feed.series.stalls for feed in self.feeds.values() if feed.series)
        return self.ended_stalls + sum(running)

    def open_feeds(self, ledger: LedgerClock, allowances: Allowances) -> None:
        """Open a feed to each replica on a model clock that has none."""
        for name in self._listed.clocked:
            if name not in self.feeds:
                self.feeds[name] = Feed(self._listed.link(name), ledger, lambda: self.clock)
                spawn(self._tasks, self._run_feed(name, allowances))

    async def running(self) -> Collection[str]:
        listed = self._listed
        while True:
            if not (self.feeds or listed.clocked):
                await listed.running()
            plain = [name for name in listed.listed if name not in listed.clocked]
            if running := plain + list(self.loads):
                return running
            await asyncio.sleep(_POLL_S)

    def call(self, replica: str, request: EngineRequest) -> Frames:
        if feed := self.feeds.get(replica):
            return feed.call(request)
        return self._listed.call(replica, request)

    def follow(self, change: LevelChange, sealed_s: float) -> None:
        """Pass on the pool's latest change of level, if it is new."""
        if self._level != (change, sealed_s):
            self._level = change, sealed_s
            for name in self.loads:
                self._tell_level(name)

    def _tell_level(self, name: str) -> None:
        if self._level:
            self.feeds[name].follow(*self._level)

    async def _run_feed(self, name: str, allowances: Allowances) -> None:
        feed = self.feeds[name]
        try:
            await feed.run(allowances, on_open=lambda: self._tell_level(name))
            await asyncio.sleep(_REOPEN_S)
        finally:
            self.ended_stalls += feed.series.stalls if feed.series else 0
            del self.feeds[name]
