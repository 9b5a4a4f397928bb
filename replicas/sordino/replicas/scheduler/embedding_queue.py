"""Chooses the inputs of an embedding model's next step. Times are arguments."""

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from typing import NamedTuple

from sordino.replicas.protocol.deadlines import Load
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.costs import CostEstimate
from sordino.replicas.scheduler.forecast import Capacity, Pending
from sordino.replicas.scheduler.policy import rank_by_due
from sordino.replicas.scheduler.prompt_clock import charge_prompt
from sordino.replicas.scheduler.request_table import FORECAST_STANDS_S, RequestTable
from sordino.replicas.scheduler.sequence import SequenceState


class Part(NamedTuple):
    seq: SequenceState
    inputs: list[list[int]]


class EmbeddingQueue(RequestTable):
    def __init__(self, step_tokens: int) -> None:
        super().__init__()
        self.estimate, self._step_tokens = CostEstimate(), step_tokens
        self._edges: dict[SequenceState, list[int]] = {}  # of its inputs, within its tokens
        self._served: dict[object, float] = {}  # tokens for each unit of weight, by party

    def add(self, request: EngineRequest, now: float) -> SequenceState:
        seq = self.insert(request, now)
        self._edges[seq] = [0, *accumulate(request.input_tokens)]
        self._served.setdefault(seq.party, min(self._served.values(), default=0))
        charge_prompt(seq, seq.pending, now)
        self.catch_up(seq)
        return seq

    def remove(self, seq: SequenceState) -> None:
        self.delete(seq)
        del self._edges[seq]
        if not seq.party.seqs:
            del self._served[seq.party]

    def take_step(self, now: float) -> list[Part]:
        """At least one input, if any waits. A sensitive tenant's step holds nobody else's."""
        parts, room = list[Part](), self._step_tokens
        for seq in self._in_order(now):
            edges = self._edges[seq]
            first = bisect_left(edges, seq.computed)
            last = max(bisect_right(edges, seq.computed + room) - 1, first + (not parts))
            if last <= first or (parts and seq.compartment != parts[0].seq.compartment):
                break
            parts.append(Part(seq, [seq.tokens[a:b] for a, b in pairwise(edges[first : last + 1])]))
            room -= (tokens := edges[last] - seq.computed)
            self._served[seq.party] += tokens / seq.party.weight
            self.accrue(seq, self.estimate.costs.token_s * tokens, now)
            seq.computed, seq.charged_tokens = edges[last], len(seq.tokens) - edges[last]
        return parts

    def load(self, now: float) -> Load:
        costs, pending = self.estimate.costs, {}
        for seq in (each for each in self.seqs if each.pending):
            work_s = seq.prefill_s(costs) + costs.step_s * seq.pending / self._step_tokens
            pending[seq] = Pending(seq.request, seq.timetable, 0, 0, work_s, 0)
        capacity = Capacity(costs.step_s, len(pending) or 1, 0, self.estimate.noise)
        return self.forecast(pending, {}, capacity, now)

    def _in_order(self, now: float) -> list[SequenceState]:
        """Paced, the earliest due goes first. Unpaced, the party that has had least does."""
        if now - self.forecast_at_s >= FORECAST_STANDS_S:
            self.load(now)
        waiting = [seq for seq in self.seqs if seq.pending]
        paced = [seq for seq in waiting if seq.request.deadlines]
        for seq in paced:
            seq.timetable.pass_time(now)
        rank, _ = rank_by_due(paced, self.estimate.costs, now)
        return sorted(
            waiting,
            key=lambda s: (
                s.standing,
                s.party.greed,
                rank.get(s, self._served[s.party]),
                s.request.tier != "priority",
            ),
        )
