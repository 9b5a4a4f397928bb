"""Chooses the inputs of an embedding model's next step. Times are arguments."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from sordino.replicas.scheduler.costs import CostEstimate
from sordino.replicas.scheduler.forecast import Capacity, Pending
from sordino.replicas.scheduler.paced_share import Credit
from sordino.replicas.scheduler.policy import rank_by_due
from sordino.replicas.scheduler.request_queue import EngineStats, RequestQueue, Workload
from sordino.replicas.scheduler.sequence import Party, SequenceState


class Part(NamedTuple):
    """The inputs of one request that one step embeds."""

    seq: SequenceState
    inputs: list[list[int]]


class EmbeddingQueue(RequestQueue):
    """The queue of an embedding model. Its backend asks for work with `take_step`."""

    def __init__(self, step_tokens: int) -> None:
        super().__init__(CostEstimate())
        self._step_tokens = step_tokens
        self._edges: dict[SequenceState, list[int]] = {}  # of its inputs, within its tokens
        self._served: dict[Party, float] = {}  # tokens for each unit of weight, by party
        self._paced_credit = Credit()

    def stats(self) -> EngineStats:
        running = sum(seq.computed > 0 for seq in self.seqs)
        return EngineStats(running=running, waiting=len(self.seqs) - running)

    def take_step(self, now_s: float) -> list[Part]:
        """Choose the next step's inputs, and count them as done.

        There is at least one, if any waits. A sensitive tenant's step holds nobody else's.
        """
        parts, room = list[Part](), self._step_tokens
        for seq in self._in_order(now_s):
            edges = self._edges[seq]
            first = bisect_left(edges, seq.computed)
            last = bisect_right(edges, seq.computed + room) - 1
            if not parts:
                last = max(last, first + 1)
            if last <= first or (parts and seq.compartment != parts[0].seq.compartment):
                break
            parts.append(Part(seq, [seq.tokens[a:b] for a, b in pairwise(edges[first : last + 1])]))
            tokens = edges[last] - seq.computed
            room -= tokens
            self._served[seq.party] += tokens / seq.party.weight
            self._accrue(seq, self.estimate.costs.token_s * tokens, now_s)
            seq.computed, seq.charged_tokens = edges[last], len(seq.tokens) - edges[last]
        self._note_turn(parts)
        return parts

    def _note_turn(self, parts: list[Part]) -> None:
        """Give paced requests their part of a step's time, and charge them for what they used."""
        if not (self.share and parts):
            return
        costs, used_s = self.estimate.costs, {True: 0.0, False: 0.0}
        used_s[parts[0].seq.party.is_paced] = costs.step_s
        for seq, inputs in parts:
            used_s[seq.party.is_paced] += sum(costs.chunk_s(0, len(each)) for each in inputs)
        step_s = sum(used_s.values())
        self._paced_credit.add(self.share.part * step_s - used_s[True], most_s=step_s)
        if all(party.is_paced for party in self._parties.values()):  # then it took from nobody
            self._paced_credit.seconds = 0

    def _take_in(self, seq: SequenceState) -> int:
        self._edges[seq] = [0, *accumulate(seq.request.input_tokens)]
        self._served.setdefault(seq.party, min(self._served_alike(seq), default=0))
        return 0

    def _served_alike(self, seq: SequenceState) -> list[float]:
        return [n for party, n in self._served.items() if party.is_paced == seq.party.is_paced]

    def _let_go(self, seq: SequenceState) -> None:
        del self._edges[seq]
        if not seq.party.seqs:
            del self._served[seq.party]

    def _workload(self, seqs: Sequence[SequenceState], now_s: float) -> Workload:
        costs, pending = self.estimate.costs, {}
        for seq in (each for each in seqs if each.pending):
            work_s = seq.prefill_s(costs) + costs.step_s * seq.pending / self._step_tokens
            pending[seq] = Pending(seq, prompt_s=work_s, row_s=0, has_context=False)
        capacity = Capacity(
            step_s=costs.step_s,
            max_rows=len(pending) or 1,
            answer_tokens=0,
            noise=self.estimate.noise,
        )
        return Workload(pending, capacity)

    def _in_order(self, now_s: float) -> list[SequenceState]:
        """Sort the requests that have inputs left.

        Paced, the earliest due goes first. Unpaced, the party that has had least does. Where a
        pool has both kinds, paced requests go first unless they are ahead of their share.
        """
        self._refresh_forecast(now_s)
        waiting = [seq for seq in self.seqs if seq.pending]
        paced = [seq for seq in waiting if seq.request.deadlines]
        for seq in paced:
            seq.timetable.pass_time(now_s)
        rank, _ = rank_by_due(paced, self.estimate.costs, now_s)
        is_paced_turn = self._paced_credit.seconds >= 0
        return sorted(
            waiting,
            key=lambda s: (
                bool(self.share) and s.party.is_paced != is_paced_turn,
                s.standing,
                s.party.greed,
                rank.get(s, self._served[s.party]),
                s.request.tier != "priority",
            ),
        )
