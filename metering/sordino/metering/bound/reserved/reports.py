"""Holds a replica's reports in an ingress until their stamps.

A replica sends every ingress one report for each step, even an empty one. So the number of looks,
and their times, never follow what a reserved party sends. Nothing is acted on when it comes: not a
report, and not the link's end.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Generic, Protocol, TypeVar

from sordino.metering.bound.clock import FrontClock
from sordino.metering.bound.reserved.allowances import Allowance
from sordino.metering.bound.reserved.stalls import RUNGS_S, Series

TRANSIT_S = 0.01  # for a message's way over a link, and the error of the two clocks

PATIENCE_S = 2  # for bits, after which requests are sent elsewhere

_COVER_POLL_S = 0.25


class Stamped(Protocol):
    @property
    def stamp_s(self) -> float:
        """When it may leave its replica, on the ledger's clock."""


class LedgerClock(Protocol):
    offset_s: float  # of the ledger's clock from this process's


Report = TypeVar("Report", bound=Stamped)


class HeldReports(Generic[Report]):
    def __init__(
        self,
        purse: Allowance,
        ledger: LedgerClock,
        clock: Callable[[], FrontClock],
        on_starved: Callable[[], None],
    ) -> None:
        """Call `on_starved` while it has long had no cover. Reports of that time are never read."""
        self._on_starved, self._unread_until_s = on_starved, -math.inf
        self.series = Series(purse)
        self._purse, self._ledger, self._clock = purse, ledger, clock
        self._came: asyncio.Queue[tuple[Report | None, float]] = asyncio.Queue()
        self._now = asyncio.get_running_loop().time

    async def run(
        self, first: Report, later: AsyncGenerator[Report, None], deliver: Callable[[Report], None]
    ) -> None:
        """Deliver each report at its time. Return at the time when the replica counts as gone."""
        self._note(first)
        receiving = asyncio.create_task(self._receive(later))
        try:
            await self._release_all(first.stamp_s + TRANSIT_S, deliver)
        finally:
            receiving.cancel()

    async def _release_all(self, public_s: float, deliver: Callable[[Report], None]) -> None:
        series, reached_s = self.series, public_s  # the latest public time that it has waited for
        while True:
            reached_s = await self._wait_for_cover(reached_s)
            public_s = max(public_s, self._unread_until_s)
            report, came_s = await self._next(dead_s=series.due_s(public_s) + RUNGS_S[-1])
            if report and report.stamp_s < self._unread_until_s:
                continue
            if report:
                public_s = report.stamp_s + TRANSIT_S
            # A link's end has no stamp, so its rungs count from the report before it.
            at_s = series.count_from(public_s, came_s, is_end=report is None)
            if at_s is None:
                return
            reached_s = max(reached_s, at_s)
            self._purse.show_spending(reached_s)
            await self._sleep_until(at_s + self._clock().dither())
            if report is None:
                return
            deliver(report)

    async def _wait_for_cover(self, from_s: float) -> float:
        """Return the first of some public times at which the next event's looks are covered."""
        self._purse.take_in(at_s := from_s)
        while not self.series.is_covered:
            at_s += _COVER_POLL_S
            await self._sleep_until(at_s)
            self._purse.take_in(at_s)
            if at_s > from_s + PATIENCE_S:
                self._unread_until_s = at_s
                self._drop_unread()
                self._on_starved()
        return at_s

    def _drop_unread(self) -> None:
        for report, came_s in [self._came.get_nowait() for _ in range(self._came.qsize())]:
            if report is None or report.stamp_s >= self._unread_until_s:
                self._came.put_nowait((report, came_s))

    async def _next(self, dead_s: float) -> tuple[Report | None, float]:
        """Wait for the next report, and return it with when it came. Silence is the link's end."""
        if not self._came.empty():
            return self._came.get_nowait()
        try:
            async with asyncio.timeout_at(dead_s - self._ledger.offset_s):
                return await self._came.get()
        except TimeoutError:
            return None, math.inf

    async def _receive(self, reports: AsyncGenerator[Report, None]) -> None:
        with suppress(Exception):  # whatever broke the link, it is only the link's end
            async with aclosing(reports):
                async for report in reports:
                    self._note(report)
        self._note(None)

    def _note(self, report: Report | None) -> None:
        self._came.put_nowait((report, self._now() + self._ledger.offset_s))

    async def _sleep_until(self, ledger_s: float) -> None:
        await self._clock().sleep_until(ledger_s - self._ledger.offset_s)
