"""A replica on a model clock, with its feed, for a simulation of its pool.

The stepper, the schedulers and the kernel's looks are real. A step really takes what the costs say,
times some noise, so it can stall. The links are always in time, and bits never run out.
"""

import itertools
import math
from collections import deque
from dataclasses import replace
from typing import NoReturn

from sordino.metering.bound.reserved.allowances import Allowance, Allowances, Kind
from sordino.metering.bound.reserved.reports import TRANSIT_S
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.reservations.feed import RESERVED_AFTER_S, counted_from, entry_time_s
from sordino.replicas.reservations.messages import Answer, Entry, LevelNotice, Submission
from sordino.replicas.reservations.modelled import ModelledExecutor
from sordino.replicas.reservations.slices import SlicedScheduler
from sordino.replicas.reservations.stepper import Stepper
from sordino.replicas.reservations.terms import ClockTerms
from sordino.replicas.scheduler.simulation import Noise, SimulatedReplica

_FEED = "simulation"


def _not_simulated(*_: object) -> NoReturn:
    raise RuntimeError("a simulation neither buys bits nor loads adapters")


class _EndlessAllowances(Allowances):
    def new_purse(self, kind: Kind, party: str = "") -> Allowance:
        return Allowance(math.inf)


class _SkippingStepper(Stepper):
    """A stepper that can jump over steps in which nothing would happen. No real one may."""

    @property
    def stalls(self) -> int:
        return self._clock.steps.stalls

    def skip(self, seconds: float) -> None:
        self._clock.start_s += seconds


class SimulatedClocked(SimulatedReplica):
    """A replica that holds reservations. Its tokens and loads are ready when the ingress has them.

    That is a step's stamp, plus the time allowed for transit, plus the mean dither.
    """

    def __init__(
        self,
        terms: ClockTerms,
        settings: EngineSettings,
        noise: Noise,
        *,
        front_s: float,
        dither_s: float,
    ) -> None:
        scheduler = SlicedScheduler(terms, replace(settings, speculation=False), b"simulation")
        super().__init__(scheduler)
        self._executor = ModelledExecutor(scheduler, terms.costs)
        self._stepper = _SkippingStepper(
            self._executor,
            scheduler,
            terms,
            _EndlessAllowances(_not_simulated),
            start_s=0,
            accepts=lambda _: True,
            adapter_slots=0,
            start_load=_not_simulated,
        )
        self._stepper.open(_FEED)
        self._noise, self._front_s, self._read_after_s = noise, front_s, TRANSIT_S + dither_s / 2
        # After this long with no work, every party has paid back what it did ahead of its share.
        self._settling_s = terms.longest_step_s + max(
            terms.margin * each.turn_s / each.reservation.share for each in terms.slices
        )
        self._numbers = itertools.count()
        self._unfinished: dict[int, str] = {}  # each request's id, by its number
        self._loads = deque([(-math.inf, Load())])  # with when the ingress reads each
        self._really_ended_s = 0.0

    @property
    def idle(self) -> bool:
        return not self._unfinished

    @property
    def stalls(self) -> int:
        return self._stepper.stalls

    def send(self, received_s: float, request: EngineRequest) -> None:
        if self.idle:
            self._rest_until(received_s)
        at_s = entry_time_s(request.route.arrival_s, now_s=received_s, front_s=self._front_s)
        party = request.party if request.is_reserved else ""
        entry = Entry(feed=_FEED, number=next(self._numbers), at_s=at_s, party=party)
        self._stepper.receive(Submission(entry, counted_from(request, at_s)))
        self._unfinished[entry.number] = request.request_id
        self.ready_s[request.request_id] = []

    def note_tick(self, tick_s: float, change: LevelChange | None) -> None:
        if change:
            at_s = entry_time_s(tick_s, now_s=tick_s, front_s=self._front_s)
            self._stepper.receive(LevelNotice(Entry(_FEED, next(self._numbers), at_s), change))

    def load(self, at_s: float) -> Load:
        while len(self._loads) > 1 and self._loads[1][0] <= at_s:
            self._loads.popleft()
        return self._loads[0][1]

    def run(self, until_s: float = math.inf) -> None:
        # The step after the last request's end reports that there is no load.
        while (
            self._unfinished or self._loads[-1][1] != Load()
        ) and self._stepper.start_s < until_s:
            self._step()

    def _rest_until(self, until_s: float) -> None:
        """Bring an idle clock up to this time. Its steps are all alike, so most are skipped."""
        stepper = self._stepper
        settled_s = stepper.start_s + self._settling_s
        while (started_s := stepper.start_s) < until_s:
            self._step()
            if started_s > settled_s:
                step_s = stepper.start_s - started_s
                stepper.skip(step_s * max(0, (until_s - stepper.start_s) // step_s))

    def _step(self) -> None:
        really_started_s = max(self._stepper.start_s, self._really_ended_s)
        self._stepper.run_step()
        self._really_ended_s = really_started_s + self._executor.take_worked_s() * self._noise()
        report = self._stepper.end_step(self._really_ended_s).reports[_FEED]
        read_s = report.stamp_s + self._read_after_s
        self._hand_out(report.answers, read_s)
        self._hand_out(report.reserved_answers, read_s + RESERVED_AFTER_S)
        if report.load != self._loads[-1][1]:
            self._loads.append((read_s, report.load))

    def _hand_out(self, answers: list[Answer], at_s: float) -> None:
        for number, result in answers:
            if not isinstance(result, EngineOutput):
                raise RuntimeError(f"a simulated request failed: {result or 'declined'}")
            self.ready_s[self._unfinished[number]].append(at_s)
            if result.token.finish_reason:
                del self._unfinished[number]
