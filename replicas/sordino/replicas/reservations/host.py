"""A replica's end of its feeds. It passes messages between the links and the stepping thread."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from queue import SimpleQueue

from sordino.metering.bound.reserved.reports import LedgerClock
from sordino.replicas.reservations.messages import Input, StepReport
from sordino.replicas.reservations.status import ClockStatus
from sordino.replicas.reservations.stepper import Stepped, Stepper

Command = Callable[[Stepper], object]


class FeedHost:
    def __init__(self, ledger: LedgerClock) -> None:
        self.status = ClockStatus()  # the latest whose stamp has passed
        self.commands: SimpleQueue[Command] = SimpleQueue()  # which the driver runs between steps
        self._ledger, self._loop = ledger, asyncio.get_running_loop()
        self._feeds: dict[str, asyncio.Queue[StepReport | None]] = {}
        self.has_drained = self._has_ended = False

    async def serve(self, feed: str) -> AsyncGenerator[StepReport, None]:
        """Yield an ingress's reports, until the replica has drained or died."""
        if self._has_ended:
            return
        reports = self._feeds[feed] = asyncio.Queue()
        self.commands.put(lambda stepper: stepper.open(feed))
        try:
            while report := await reports.get():
                yield report
        finally:
            del self._feeds[feed]
            self.soon(lambda stepper: stepper.close(feed))

    def receive(self, input: Input) -> None:
        self.commands.put(lambda stepper: stepper.receive(input))

    def soon(self, command: Command) -> None:
        """Run a command at the next whole second, so that the engine's lag cannot move it."""
        at_s = math.floor(self._loop.time() + self._ledger.offset_s) + 1
        self.commands.put(lambda stepper: stepper.call_at(at_s, lambda: command(stepper)))

    def publish(self, stepped: Stepped) -> None:
        """Send a step's reports. Call it on the loop."""
        for feed, report in stepped.reports.items():
            if feed in self._feeds:
                self._feeds[feed].put_nowait(report)
        at_s = stepped.stamp_s - self._ledger.offset_s
        if stepped.status:
            self._loop.call_at(at_s, self._set_status, stepped.status)
        if stepped.is_last:
            self._loop.call_at(at_s, self._end_drained)

    def end(self) -> None:
        self._has_ended = True
        for reports in self._feeds.values():
            reports.put_nowait(None)

    def _end_drained(self) -> None:
        self.has_drained = True
        self.end()

    def _set_status(self, status: ClockStatus) -> None:
        self.status = status
