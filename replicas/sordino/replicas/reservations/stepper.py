"""One step of a replica on a model clock: its inputs, its plan, its look and its reports.

It reads no clock. Its driver waits until `start_s`, calls `run_step`, and tells `end_step` when
that really ended. Unreserved work is planned first and alone, so nothing about it follows a slice.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from sordino.metering.bound.reserved.allowances import Allowances
from sordino.metering.bound.reserved.model_clock import ModelClock
from sordino.metering.bound.reserved.reports import PATIENCE_S
from sordino.replicas.engine.ticket import EngineError
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.reservations.jobs import StartLoad
from sordino.replicas.reservations.lanes import Executor, Lane
from sordino.replicas.reservations.messages import (
    Cancellation,
    Input,
    LevelNotice,
    StepReport,
)
from sordino.replicas.reservations.slices import SlicedScheduler, entry_s
from sordino.replicas.reservations.status import ClockStatus, status_of
from sordino.replicas.reservations.terms import ClockTerms, unreserved_part
from sordino.replicas.scheduler.forecast import LOAD_EVERY_S
from sordino.replicas.scheduler.sequence import Filler, ScheduledChunk, SequenceState

_STATUS_EVERY_S = 0.5


class Stepped(NamedTuple):
    """What one step has for the event loop."""

    stamp_s: float
    reports: dict[str, StepReport]  # by feed
    status: ClockStatus | None  # now and then
    is_last: bool  # it has drained


class Stepper:
    def __init__(
        self,
        engine: Executor,
        scheduler: SlicedScheduler,
        terms: ClockTerms,
        allowances: Allowances,
        *,
        start_s: float,
        accepts: Callable[[EngineRequest], bool],
        adapter_slots: int,
        start_load: StartLoad,
    ) -> None:
        self._engine, self._scheduler, self._terms = engine, scheduler, terms
        self._allowances, self._accepts = allowances, accepts
        self._clock = ModelClock(
            allowances.new_purse("step"),
            start_s=start_s,
            margin=terms.margin,
            slack_s=terms.slack_s,
            reserved_share=terms.reserved_share,
        )
        lane = partial(Lane, engine=engine, allowances=allowances, start_load=start_load)
        common_slots = unreserved_part(terms.reservations, adapter_slots)
        self._common = lane("", adapter_slots=common_slots)
        self._reserved = {
            each.party: lane(each.party, adapter_slots=each.part_of(adapter_slots))
            for each in terms.reservations
        }
        self._lanes = {"": self._common} | self._reserved
        self._feeds: dict[str, None] = {}
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._timer_numbers = itertools.count()
        self._planned_s = -math.inf  # the start of the latest step that took inputs
        self._ends_s: float | None = None  # of the step under way. None while the clock pauses
        self._worked_s = start_s  # when the latest step that was no pause ended
        self._load, self._load_at_s, self._status_at_s = Load(), -math.inf, -math.inf
        self._latest_level_s = -math.inf, -math.inf
        self._is_draining = False

    @property
    def start_s(self) -> float:
        return self._clock.start_s

    # What may be called between steps

    def open(self, feed: str) -> None:
        self._feeds[feed] = None
        for lane in self._lanes.values():
            lane.inputs.open(feed)

    def close(self, feed: str) -> None:
        if feed in self._feeds:
            del self._feeds[feed]
            for lane in self._lanes.values():
                lane.inputs.close(feed)
                lane.give_back(feed)

    def receive(self, input: Input) -> None:
        if lane := self._lanes.get(input.entry.party):
            lane.inputs.receive(input, self._planned_s)

    def drain(self) -> None:
        """Take no more requests, and end once the unreserved ones have."""
        self._is_draining = True

    def purge(self, owner: str) -> int:
        return self._engine.purge(owner)

    def call_at(self, at_s: float, action: Callable[[], object]) -> None:
        """Do something before the first step that starts after this time."""
        heapq.heappush(self._timers, (at_s, next(self._timer_numbers), action))

    # A step

    def run_step(self) -> None:
        now_s = self._clock.start_s
        self._allowances.take_in(now_s)
        for lane in self._lanes.values():
            lane.now_s = now_s
            for starved in lane.inputs.shut_starved(now_s):
                lane.give_back(starved)
        while self._timers and self._timers[0][0] <= now_s:
            heapq.heappop(self._timers)[-1]()
        if self._clock.steps.is_covered:
            self._worked_s = now_s
            self._work(now_s)
        elif self._has_given_up:
            self._take_inputs(now_s)
            for lane in self._lanes.values():
                lane.give_back()

    def end_step(self, really_ended_s: float) -> Stepped:
        """Take the step's look, and make its reports. Raise if it was later than the last rung."""
        for ticket, result in self._engine.take_results():
            ticket.deliver(result)
        takes_requests, began_s = not (self._is_draining or self._has_given_up), self.start_s
        if self._ends_s is None:
            stamp_s: float | None = self._clock.pause()
        else:
            stamp_s, self._ends_s = self._clock.end_step(self._ends_s, really_ended_s), None
            self._worked_s = self._clock.start_s
        if stamp_s is None:
            raise EngineError("a step ended later than the model clock's last rung")
        self._allowances.show_spending(stamp_s)
        common = self._common.take_answers()
        reserved = [lane.take_answers() for lane in self._reserved.values()]
        reports = {
            feed: StepReport(
                stamp_s=stamp_s,
                answers=common.get(feed, []),
                reserved_answers=[answer for each in reserved for answer in each.get(feed, ())],
                load=self._load,
                takes_requests=takes_requests,
                open_lanes=[
                    party
                    for party, lane in self._lanes.items()
                    if lane.inputs.is_open(feed, began_s)
                ],
            )
            for feed in self._feeds
        }
        is_last = self._is_draining and self._common.is_empty
        return Stepped(stamp_s, reports, self._status_if_due(), is_last)

    @property
    def _has_given_up(self) -> bool:
        return self._clock.start_s - self._worked_s > PATIENCE_S

    def _work(self, now_s: float) -> None:
        scheduler, clock = self._scheduler, self._clock
        self._take_inputs(now_s)
        entries_s = self._let_unreserved_in()
        self._follow_load(now_s)
        plan = scheduler.plan_unreserved(
            now_s, self._common.masks.unready(now_s), stretch=clock.stretch, entries_s=entries_s
        )
        self._ends_s = ends_s = now_s + plan.duration_s
        chunks, fillers = {"": plan.chunks}, [plan.filler]
        for party, own in scheduler.slices.items():
            lane = self._reserved[party]
            own.earn(clock.slice_s(own.terms.reservation.share, plan.duration_s / clock.stretch))
            while own.may_enter and lane.let_in(most=math.inf):
                pass
            lane.start_adapted()
            chunks[party], filler = own.take_turn(now_s, lane.masks.unready(now_s))
            fillers.append(filler)
        self._run(chunks, [each for each in fillers if each], now_s, ends_s)

    def _run(
        self,
        chunks: dict[str, list[ScheduledChunk]],
        fillers: list[Filler],
        now_s: float,
        ends_s: float,
    ) -> None:
        @cache
        def late_masks() -> set[SequenceState]:
            return {
                seq
                for party, own in chunks.items()
                for seq in self._lanes[party].masks.look(own, ends_s, self._engine.has_mask)
            }

        plan = [chunk for own in chunks.values() for chunk in own]
        self._engine.run(plan, now_s, lambda: ends_s, fillers, late_masks)

    def _take_inputs(self, now_s: float) -> None:
        """Act on the inputs that count by now. A request only joins its lane's queue."""
        for dead in list(self._common.inputs.look()):
            self.close(dead)
        for lane in self._reserved.values():
            lane.inputs.look()  # an input past its last rung is lost, and closes no feed
        self._planned_s = now_s
        for lane in self._lanes.values():
            while input := lane.inputs.take(now_s):
                self._enter(lane, input)

    def _let_unreserved_in(self) -> float:
        """Start queued requests, and return the modelled cost. A burst takes several steps."""
        entries_s, most = 0.0, self._scheduler.most_requests
        while entries_s < self._terms.costs.step_s and (request := self._common.let_in(most)):
            entries_s += entry_s(request)
        self._common.start_adapted()
        return entries_s

    def _enter(self, lane: Lane, input: Input) -> None:
        if isinstance(input, LevelNotice):
            self._follow_level(input.change)
        elif isinstance(input, Cancellation):
            lane.cancel(input.entry)
        elif self._is_draining or not self._accepts(input.request):
            lane.decline(input.entry)
        else:
            lane.enter(input, self._clock.lag_s)

    def _follow_level(self, change: LevelChange) -> None:
        """Take up a change of level. Every ingress tells of each, and one may be behind."""
        if (change.set_s, change.at_s) > self._latest_level_s:
            self._latest_level_s = change.set_s, change.at_s
            self._scheduler.follow(LevelChange(change.level, change.at_s - self._clock.lag_s))
            self._common.demand.follow(change.level)

    def _follow_load(self, now_s: float) -> None:
        if self._scheduler.idle:
            self._load = Load()
        elif now_s - self._load_at_s >= LOAD_EVERY_S:
            self._load_at_s, self._load = now_s, self._scheduler.load(now_s)
        self._common.demand.need = self._load.need

    def _status_if_due(self) -> ClockStatus | None:
        if self._clock.start_s - self._status_at_s < _STATUS_EVERY_S:
            return None
        self._status_at_s = self._clock.start_s
        return status_of(self._clock, self._lanes, self._scheduler, is_paused=self._has_given_up)
