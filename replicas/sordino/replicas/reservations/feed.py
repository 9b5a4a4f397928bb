"""An ingress's end of one feed. Inputs leave with public times, and reports are read at theirs."""

import asyncio
import itertools
import math
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from sordino.metering.bound.clock import FrontClock
from sordino.metering.bound.reserved.allowances import Allowances
from sordino.metering.bound.reserved.reports import TRANSIT_S, HeldReports, LedgerClock
from sordino.metering.bound.reserved.stalls import Series
from sordino.replicas.pool.client import Frames
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.reservations.messages import (
    DECLINED,
    Answer,
    Cancellation,
    Entry,
    LevelNotice,
    OpenFeed,
    StepReport,
    Submission,
)

_LEAST_TERM_S = 0.03  # for a pool whose config has yet to turn on the front's clock
# A reserved party's tokens are written this much later, so that no one else's wait behind them.
RESERVED_AFTER_S = 0.002


class Link(Protocol):
    """One connection to a replica, on which everything arrives in order."""

    def call(self, request: object) -> AsyncGenerator[Any, None]: ...

    def post(self, message: object) -> None:
        """Send a message that has no answer."""


class ReplicaError(Exception):
    """A request failed on its replica, or the replica has gone. It names only a type."""


def entry_time_s(public_s: float, *, now_s: float, front_s: float) -> float:
    """Return when an input counts: `front_s` after its public time, and then its transit.

    Like an answer, one that the front is late with waits for the next multiple.
    """
    term_s = max(front_s, _LEAST_TERM_S)
    return public_s + max(1, math.ceil((now_s - public_s) / term_s)) * term_s + TRANSIT_S


def counted_from(request: EngineRequest, entry_s: float) -> EngineRequest:
    """Return the request with deadlines that count from its entry."""
    if not (deadlines := request.deadlines):
        return request
    due_s = request.route.first_due_s + len(request.produced) * deadlines.schedule.gap_s()
    return replace(request, deadlines=replace(deadlines, first_due_s=due_s - entry_s))


class _Call(NamedTuple):
    party: str  # if it is reserved
    results: asyncio.Queue[EngineOutput | str]


class Feed:
    def __init__(self, link: Link, ledger: LedgerClock, clock: Callable[[], FrontClock]) -> None:
        self.takes_requests, self.load = False, Load()  # as its latest report said
        self.series: Series | None = None  # from its first report on
        self._link, self._ledger, self._clock = link, ledger, clock
        self._id, self._numbers = secrets.token_hex(8), itertools.count()
        self._calls: dict[int, _Call] = {}
        self._open_lanes: list[str] = []
        self._loop = asyncio.get_running_loop()

    async def run(self, allowances: Allowances, on_open: Callable[[], None]) -> None:
        """Read the replica's reports, until it counts as gone.

        `on_open` is called whenever it starts to take unreserved requests.
        """
        put_off: deque[list[Answer]] = deque()  # since timers for one instant fire in any order

        def deliver(report: StepReport) -> None:
            was_open = self._takes("")
            self.takes_requests, self.load = report.takes_requests, report.load
            self._hand_out(report.answers)
            if report.reserved_answers:
                put_off.append(report.reserved_answers)
                self._loop.call_later(RESERVED_AFTER_S, lambda: self._hand_out(put_off.popleft()))
            if report.open_lanes != self._open_lanes:
                self._keep_only(report.open_lanes)
            if self._takes("") and not was_open:
                on_open()

        def starve() -> None:
            self.takes_requests = False
            self._keep_only([])

        reports, first = self._link.call(OpenFeed(self._id)), None
        with suppress(Exception):  # it has shown nothing, so its end costs nothing
            first = await anext(reports)
        if first is None:
            return
        purse = allowances.new_purse("report")
        held = HeldReports[StepReport](purse, self._ledger, self._clock, starve)
        self.series = held.series
        try:
            await held.run(first, reports, deliver)  # which closes them
        except BaseException:
            allowances.forfeit(purse)
            raise
        finally:
            self.takes_requests = False
            self._hand_out([Answer(number, "ConnectionResetError") for number in self._calls])
        await allowances.give_back(purse)  # its end has been paid for

    async def call(self, request: EngineRequest) -> Frames:
        """Send a request, and yield its tokens. With none, the replica declined it."""
        route, number = request.route, next(self._numbers)
        party = request.party if request.is_reserved else ""
        if not self._takes(party):
            return
        entry_s, clock = self._entry_s(route.arrival_s), self._clock()
        if not route.failed and self._loop.time() > route.arrival_s + clock.front_s:
            clock.count_late("answer")
        results = asyncio.Queue[EngineOutput | str]()
        self._calls[number] = _Call(party, results)
        entry = self._entry(number, entry_s, party)
        self._link.post(Submission(entry, counted_from(request, entry_s)))
        try:
            while (result := await results.get()) != DECLINED:
                if isinstance(result, str):
                    raise ReplicaError(result)
                yield [result]
                if result.token.finish_reason:
                    return
        finally:
            if self._calls.pop(number, None):
                leaves_s = max(entry_s, clock.masked_s(self._loop.time()) + TRANSIT_S)
                self._link.post(Cancellation(self._entry(number, leaves_s, party)))

    def follow(self, change: LevelChange, sealed_s: float) -> None:
        """Tell the replica of a change of level. Both times are on the ledger's clock."""
        entry_s = self._entry_s(sealed_s - self._ledger.offset_s)
        self._link.post(LevelNotice(self._entry(next(self._numbers), entry_s), change))

    def _takes(self, party: str) -> bool:
        return self.takes_requests and party in self._open_lanes

    def _keep_only(self, lanes: list[str]) -> None:
        """Send the requests of all other lanes elsewhere. Each is cancelled as its call ends."""
        self._open_lanes = lanes
        for party, results in self._calls.values():
            if party not in lanes:
                results.put_nowait(DECLINED)

    def _entry_s(self, public_s: float) -> float:
        return entry_time_s(public_s, now_s=self._loop.time(), front_s=self._clock().front_s)

    def _entry(self, number: int, at_s: float, party: str = "") -> Entry:
        return Entry(self._id, number, at_s + self._ledger.offset_s, party)

    def _hand_out(self, answers: list[Answer]) -> None:
        for number, result in answers:
            if call := self._calls.get(number):
                call.results.put_nowait(result)
                if isinstance(result, str) or result.token.finish_reason:
                    del self._calls[number]
