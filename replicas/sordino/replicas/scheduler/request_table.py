"""The requests that a replica has, their parties, and the level that their timetables follow."""

import math

from sordino.replicas.protocol.deadlines import Deadlines, LevelChange
from sordino.replicas.protocol.request import EngineRequest, Tier
from sordino.replicas.scheduler.forecast import TypicalAnswer
from sordino.replicas.scheduler.sequence import Party, SequenceState
from sordino.replicas.scheduler.timetable import Timetable

_NEVER = Deadlines(math.inf, math.inf, 0, 0, 1)


class RequestTable:
    def __init__(self) -> None:
        self.seqs: dict[SequenceState, None] = {}
        self.answers = TypicalAnswer()
        self.greedy_party: str | None = None  # as the latest forecast found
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
        return seq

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
        self.answers.note(seq.generated)
        del self.seqs[seq], seq.party.seqs[seq]
        if not seq.party.seqs:
            del self._parties[seq.party.name, seq.party.tier]

    def sharing_parties(self) -> list[Party]:
        return [each for each in self._parties.values() if each.tier != "flex"]
