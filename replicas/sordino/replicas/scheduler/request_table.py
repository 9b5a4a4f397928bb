"""The requests that a replica has, their parties' use of it, and the level that they follow."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from sordino.metering.bound.schedule import Tier
from sordino.replicas.protocol.deadlines import Deadlines, LevelChange, Load
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.forecast import Capacity, Pending, TypicalAnswer, forecast
from sordino.replicas.scheduler.sequence import Party, SequenceState
from sordino.replicas.scheduler.shares import mark_shares
from sordino.replicas.scheduler.timetable import Timetable
from sordino.replicas.scheduler.usage import Backlog, Usage

FORECAST_STANDS_S = 0.15  # a queue makes its own forecast, if nobody has asked for one this long

_SHARES_STAND_S = 0.1
_NEVER = Deadlines(math.inf, math.inf, 0, 0, 1)
_UNPACED_BACKLOG_STEPS = 100  # with less work than this waiting, heavy parties hold nobody up


class RequestTable:
    def __init__(self) -> None:
        self.seqs: dict[SequenceState, None] = {}
        self.answers = TypicalAnswer()
        self.forecast_at_s = self.shares_stand_until_s = -math.inf
        self._usage = Usage()
        self._parties: dict[tuple[str, Tier], Party] = {}
        self._arrivals = 0
        self._change: LevelChange | None = None

    def insert(self, request: EngineRequest, received: float, turn: int = 0) -> SequenceState:
        sharer = request.party, request.tier
        party = self._parties.setdefault(sharer, Party(*sharer, last_turn=turn))
        party.weight = request.weight
        timetable = Timetable(request.deadlines or _NEVER, received, bool(request.produced))
        self._arrivals += 1
        tokens = [*request.prompt, *request.produced]
        seq = SequenceState(request, party, self._arrivals, tokens, timetable)
        self.seqs[seq] = party.seqs[seq] = None
        self.accrue(seq, 0, received)
        self.shares_stand_until_s = -math.inf
        return seq

    def accrue(self, seq: SequenceState, work_s: float, now: float) -> None:
        """Counts modelled engine time against the request's party. Flex takes only what is left."""
        if not seq.is_flex:
            self._usage.accrue(seq.party.name, seq.party.weight, work_s, now)

    def mark_shares(
        self, costs: StepCosts, rooms: Mapping[SequenceState, float], now: float
    ) -> None:
        """Requests grow slowly, so the marks stand for a while, unless one comes or goes."""
        mark_shares(self.sharing_parties(), costs, rooms)
        self.shares_stand_until_s = now + _SHARES_STAND_S

    def forecast(
        self,
        pending: Mapping[SequenceState, Pending],
        rooms: Mapping[SequenceState, float],
        capacity: Capacity,
        now: float,
    ) -> Load:
        """Works out the load, and which parties must make do with what the others leave."""
        self.forecast_at_s = now
        backlogs = _backlogs(pending, rooms, capacity.answer_tokens)
        ranking = self._usage.rank(backlogs, now)
        for seq, each in pending.items():
            # Its old due time would put it before everyone, and no level could mend that.
            is_late = each.prompt_s > 0 and seq.timetable.due < now + each.prompt_s
            seq.is_lost_cause = seq.has_yielded and is_late and not seq.is_flex
        if paced := [seq for seq in pending if seq.request.deadlines]:
            counted = [pending[seq] for seq in paced if not seq.is_lost_cause]
            load, greedy = forecast(counted, ranking, capacity, now)
        else:
            work_s = sum(backlogs[name].work_s for name in ranking.very_heavy)
            is_flooded = work_s > _UNPACED_BACKLOG_STEPS * capacity.step_s
            load, greedy = Load(), ranking.very_heavy if is_flooded else ()
        self._mark_greedy(greedy)
        return load

    def catch_up(self, seq: SequenceState) -> None:
        """The level may have changed since the request arrived."""
        if self._change:
            seq.timetable.follow(self._change)

    def follow(self, change: LevelChange | None) -> None:
        """None: the pool's level is no longer known, so each new request's own stands."""
        self._change = change
        for seq in self.seqs:
            self.catch_up(seq)

    def delete(self, seq: SequenceState) -> None:
        if not seq.has_yielded:  # a flood's answers are not typical
            self.answers.note(seq.generated)
        self.shares_stand_until_s = -math.inf
        del self.seqs[seq], seq.party.seqs[seq]
        if not seq.party.seqs:
            del self._parties[seq.party.name, seq.party.tier]

    def sharing_parties(self) -> list[Party]:
        return [each for each in self._parties.values() if each.tier != "flex"]

    def _mark_greedy(self, heaviest_first: Sequence[str]) -> None:
        places = {name: place for place, name in enumerate(reversed(heaviest_first), start=1)}
        for party in self.sharing_parties():
            party.greed = places.get(party.name, 0)
            if party.greed:
                for seq in party.seqs:
                    seq.has_yielded = True


def _backlogs(
    pending: Mapping[SequenceState, Pending],
    rooms: Mapping[SequenceState, float],
    answer_tokens: float,
) -> dict[str, Backlog]:
    is_crowded = sum(rooms.values()) > 1
    backlogs: defaultdict[str, Backlog] = defaultdict(lambda: Backlog(largest_s=0))
    for seq, each in pending.items():
        if not seq.is_flex:
            tokens = min(seq.request.sampling.max_tokens - seq.generated, answer_tokens)
            own_s = each.prompt_s + each.row_s * tokens
            work_s, room, largest_s = backlogs[seq.party.name]
            if is_crowded and seq.beyond_share:
                room += rooms[seq]
            backlogs[seq.party.name] = Backlog(work_s + own_s, room, max(largest_s, own_s))
    return backlogs
