"""The interface of a replica's queue, and all that its kinds share.

There are three kinds: `Scheduler` for the built-in engine, `ServerQueue` for another server, and
`EmbeddingQueue`. A backend calls `add`, `remove`, `load`, `follow` and `stats` alike on each. They
differ in how work is handed out, so each has methods of its own for that.

A new kind fills in the four abstract methods. It reads no clock, since times are arguments.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sordino.metering.bound.schedule import Pace, Schedule, Tier
from sordino.replicas.protocol.deadlines import Deadlines, LevelChange, Load, PacedShare
from sordino.replicas.protocol.request import BLOCK_TOKENS, EngineRequest
from sordino.replicas.scheduler.costs import CostEstimate
from sordino.replicas.scheduler.forecast import Capacity, Pending, TypicalAnswer, forecast
from sordino.replicas.scheduler.paced_share import mark_tenures, slowed
from sordino.replicas.scheduler.prompt_clock import charge_prompt
from sordino.replicas.scheduler.sequence import Party, SequenceState, Tenure
from sordino.replicas.scheduler.shares import mark_shares
from sordino.replicas.scheduler.timetable import Timetable
from sordino.replicas.scheduler.usage import Backlog, Usage

_FORECAST_STANDS_S = 0.15  # a queue makes its own forecast, if nobody has asked for one this long
_SHARES_STAND_S = 0.1
_UNPACED_BACKLOG_STEPS = 100  # with less work than this waiting, heavy parties hold nobody up
_NEVER_DUE = Deadlines(
    first_due_s=math.inf, schedule=Schedule(Pace(first_ms=0, prompt_token_ms=0, token_ms=math.inf))
)


@dataclass(frozen=True, slots=True)
class EngineStats:
    """A queue's counts, for the operator. Only the built-in engine has more than the first two."""

    running: int  # requests that hold blocks or a row
    waiting: int
    free_blocks: int = 0
    cached_blocks: int = 0
    used_blocks: int = 0
    preemptions: int = 0  # this and the next two since the start
    guesses: int = 0  # draft tokens, under the name that `sordino status --json` gives them
    right_guesses: int = 0
    block_tokens: int = BLOCK_TOKENS


class Workload(NamedTuple):
    """The work that a queue has left, and the engine that must do it."""

    pending: Mapping[SequenceState, Pending]
    capacity: Capacity
    blocked_s: float = 0  # for which the engine is busy with work that cannot be stopped


class RequestQueue(ABC):
    """A replica's requests, their due times, and their parties' use of the engine."""

    def __init__(self, estimate: CostEstimate) -> None:
        self.estimate = estimate
        self.seqs: dict[SequenceState, None] = {}  # oldest first
        self.share: PacedShare | None = None  # while its pool has both paced and unpaced tenants
        self._answers, self._paced_answers = TypicalAnswer(), TypicalAnswer()
        # Paced parties are weighed only against each other, and so are unpaced ones.
        self._usages = {is_paced: Usage() for is_paced in (True, False)}
        self._parties: dict[tuple[str, Tier, bool], Party] = {}
        self._arrivals = 0
        self._rounds = 0  # in which work was handed out. Parties take turns by this count
        self._change: LevelChange | None = None
        self._forecast_at_s = self._shares_stand_until_s = -math.inf

    # What a backend calls

    @property
    def idle(self) -> bool:
        return not self.seqs

    def add(self, request: EngineRequest, received_s: float) -> SequenceState:
        """Queue a request, and charge the uncached part of its prompt to its party's clock.

        Its due times count from `received_s`. The result names the request in every later call.
        """
        self._note_share(request)
        seq = self._insert(request, received_s)
        cached_tokens = self._take_in(seq)
        seq.timetable.aim_early(cached_tokens)
        charge_prompt(seq, len(seq.tokens) - cached_tokens, received_s)
        if self._change:  # the level may have changed since the request arrived at the front
            seq.timetable.follow(self._change)
        return seq

    def remove(self, seq: SequenceState) -> None:
        """End a request, whether it has finished or not, and free all that it holds."""
        if not seq.has_yielded:  # a flood's answers are not typical
            self._answers.note(seq.generated)
            if seq.party.is_paced:
                self._paced_answers.note(seq.generated)
        self._shares_stand_until_s = -math.inf
        del self.seqs[seq], seq.party.seqs[seq]
        if not seq.party.seqs:
            del self._parties[seq.party.name, seq.party.tier, seq.party.is_paced]
        self._let_go(seq)

    def load(self, now_s: float) -> Load:
        """Work out the lowest level at which no token would slip, and how busy the engine is.

        Only paced requests count. This also decides which parties are greedy, and so get only what
        the others leave.
        """
        load = self._paced_load(now_s)
        self._mark_unpaced_floods(now_s)
        return load

    def follow(self, change: LevelChange | None) -> None:
        """Move every request's due times to the pool's latest level.

        None says that the level is no longer known, so each new request keeps its own.
        """
        self._change = change
        if change:
            for seq in self.seqs:
                seq.timetable.follow(change)

    # What each kind of queue fills in

    @abstractmethod
    def stats(self) -> EngineStats:
        """Count the requests that run and those that wait."""

    @abstractmethod
    def _take_in(self, seq: SequenceState) -> int:
        """Make a new request wait for the engine. Return how many of its tokens count as cached."""

    @abstractmethod
    def _let_go(self, seq: SequenceState) -> None:
        """Free all that a request holds. It has just left `seqs` and its party."""

    @abstractmethod
    def _workload(self, seqs: Sequence[SequenceState], now_s: float) -> Workload:
        """Estimate the engine time that each of these requests still needs."""

    def _rooms(self, parties: Sequence[Party]) -> Mapping[SequenceState, float]:
        """Return each of their requests' part of the engine's memory or rows, if any is held."""
        return {}

    # What each kind of queue may call

    def _refresh_forecast(self, now_s: float) -> None:
        """Decide anew which parties are greedy, unless `load` was called lately."""
        if now_s - self._forecast_at_s >= _FORECAST_STANDS_S:
            self.load(now_s)

    def _refresh_shares(self, now_s: float) -> None:
        """Mark the requests that are beyond their party's share.

        Requests grow slowly, so the marks stand for a while, unless one comes or goes.
        """
        if now_s < self._shares_stand_until_s:
            return
        self._shares_stand_until_s = now_s + _SHARES_STAND_S
        for is_paced in (True, False):
            if parties := self._sharing_parties(is_paced):
                costs = self.estimate.costs.times(self._slowdown(is_paced))
                mark_shares(parties, costs, self._rooms_in_share(is_paced))
        if self.share:
            mark_tenures(self._rooms(list(self._parties.values())), self.share.part)

    def _accrue(self, seq: SequenceState, work_s: float, now_s: float) -> None:
        """Count modelled engine time against the request's party, unless the request is flex."""
        if not seq.is_flex:
            party = seq.party
            work_s *= self._slowdown(party.is_paced)
            self._usages[party.is_paced].accrue(party.name, party.weight, work_s, now_s)

    def _slowdown(self, is_paced: bool) -> float:
        """Return how many times its cost a kind's work takes, of the time that the kind has."""
        return 1 / self.share.part if self.share and is_paced else 1

    def _note_share(self, request: EngineRequest) -> None:
        """Follow the newest request's share. An old one stands until its unpaced requests end."""
        if request.paced_share:
            self.share = request.paced_share
        elif self.share and all(party.is_paced for party in self._parties.values()):
            self.share = None
            for seq in self.seqs:
                seq.tenure = Tenure.FIRM

    def _paced_load(self, now_s: float) -> Load:
        """Forecast the paced requests on their share of the engine, and mark the greedy."""
        pending, capacity, blocked_s = self._workload(self._seqs_of(is_paced=True), now_s)
        if self.share:
            capacity = capacity._replace(answer_tokens=self._paced_answers.tokens)
            pending, capacity = slowed(pending, capacity, self.share.part)
        self._forecast_at_s = from_s = now_s + blocked_s
        backlogs = _backlogs(pending, self._rooms_in_share(is_paced=True), capacity.answer_tokens)
        ranking = self._usages[True].rank(backlogs, from_s)
        for seq, each in pending.items():
            # Its old due time would put it before everyone, and no level could mend that.
            is_late = each.prompt_s > 0 and seq.timetable.due_s < from_s + each.prompt_s
            seq.is_lost_cause = seq.has_yielded and is_late and not seq.is_flex
        counted = [each for seq, each in pending.items() if not seq.is_lost_cause]
        load, greedy = forecast(counted, ranking, capacity, from_s)
        self._mark_greedy(greedy, is_paced=True)
        return load

    def _mark_unpaced_floods(self, now_s: float) -> None:
        pending, capacity, blocked_s = self._workload(self._seqs_of(is_paced=False), now_s)
        self._forecast_at_s = max(self._forecast_at_s, from_s := now_s + blocked_s)
        backlogs = _backlogs(pending, self._rooms_in_share(is_paced=False), capacity.answer_tokens)
        very_heavy = self._usages[False].rank(backlogs, from_s).very_heavy
        work_s = sum(backlogs[name].work_s for name in very_heavy)
        is_flooded = work_s > _UNPACED_BACKLOG_STEPS * capacity.step_s
        self._mark_greedy(very_heavy if is_flooded else (), is_paced=False)

    def _rooms_in_share(self, is_paced: bool) -> Mapping[SequenceState, float]:
        """Return each request's part of the room that its kind is sure of. Flex has no share."""
        rooms = self._rooms(self._sharing_parties(is_paced))
        if not self.share:
            return rooms
        part = self.share.part
        if not is_paced:
            part = 1 - min(part, sum(self._rooms(self._sharing_parties(is_paced=True)).values()))
        return {seq: room / part for seq, room in rooms.items()}

    def _seqs_of(self, is_paced: bool) -> list[SequenceState]:
        return [seq for seq in self.seqs if seq.party.is_paced == is_paced]

    def _insert(self, request: EngineRequest, received_s: float) -> SequenceState:
        is_paced = request.deadlines is not None
        key = request.party, request.tier, is_paced
        if key not in self._parties:
            self._parties[key] = Party(
                request.party, request.tier, is_paced=is_paced, last_round=self._rounds
            )
        party = self._parties[key]
        party.weight = request.weight
        self._arrivals += 1
        deadlines = request.deadlines or _NEVER_DUE
        seq = SequenceState(
            request=request,
            party=party,
            arrival=self._arrivals,
            tokens=[*request.prompt, *request.produced],
            timetable=Timetable(deadlines, received_s, is_resumed=bool(request.produced)),
        )
        self.seqs[seq] = party.seqs[seq] = None
        self._accrue(seq, 0, received_s)
        self._shares_stand_until_s = -math.inf
        return seq

    def _sharing_parties(self, is_paced: bool) -> list[Party]:
        parties = self._parties.values()
        return [each for each in parties if each.is_paced == is_paced and each.tier != "flex"]

    def _mark_greedy(self, heaviest_first: Sequence[str], is_paced: bool) -> None:
        places = {name: place for place, name in enumerate(reversed(heaviest_first), start=1)}
        for party in self._sharing_parties(is_paced):
            party.greed = places.get(party.name, 0)
            if party.greed:
                for seq in party.seqs:
                    seq.has_yielded = True


def _backlogs(
    pending: Mapping[SequenceState, Pending],
    rooms: Mapping[SequenceState, float],
    answer_tokens: float,
) -> dict[str, Backlog]:
    """Add up what each party's requests ask for. Flex requests do not count."""
    is_crowded = sum(rooms.values()) > 1
    works_s: dict[str, list[float]] = {}
    excess_rooms: dict[str, float] = {}
    for seq, each in pending.items():
        if seq.is_flex:
            continue
        name = seq.party.name
        tokens = min(seq.request.sampling.max_tokens - seq.generated, answer_tokens)
        works_s.setdefault(name, []).append(each.prompt_s + each.row_s * tokens)
        if is_crowded and seq.beyond_share:
            excess_rooms[name] = excess_rooms.get(name, 0) + rooms[seq]
    return {
        name: Backlog(sum(own_s), excess_rooms.get(name, 0), max(own_s))
        for name, own_s in works_s.items()
    }
