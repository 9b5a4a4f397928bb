"""An executor whose steps only take time, for a model clock in a simulation.

Every request runs to its `max_tokens`, and every mask is ready at once.
"""

from collections.abc import Callable, Sequence

from sordino.replicas.engine.ticket import LateMasks, Result, Ticket
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.scheduler import InvalidRequestError, Scheduler
from sordino.replicas.scheduler.sequence import Filler, ScheduledChunk, SequenceState, work_of

_TOKEN_ID = 0


class ModelledExecutor:
    def __init__(self, scheduler: Scheduler, costs: StepCosts) -> None:
        self._scheduler, self._costs = scheduler, costs
        self._seqs: dict[Ticket, SequenceState] = {}
        self._tickets: dict[SequenceState, Ticket] = {}
        self._outbox: list[tuple[Ticket, Result]] = []
        self._worked_s = 0.0

    def submit(self, ticket: Ticket) -> SequenceState | None:
        try:
            seq = self._scheduler.add(ticket.request, ticket.received)
        except InvalidRequestError as error:
            self._outbox.append((ticket, error))
            return None
        self._seqs[ticket], self._tickets[seq] = seq, ticket
        return seq

    def cancel(self, ticket: Ticket) -> None:
        if seq := self._seqs.pop(ticket, None):
            del self._tickets[seq]
            self._scheduler.remove(seq)

    def run(
        self,
        plan: list[ScheduledChunk],
        started: float,
        now: Callable[[], float],
        fillers: Sequence[Filler],
        late_masks: LateMasks,
    ) -> None:
        own_passes = len({chunk.seq.compartment for chunk in plan} - {None})
        passes = 1 + own_passes + sum(each.has_own_pass for each in fillers)
        self._worked_s += self._costs.work_s(work_of(plan)._replace(passes=passes))
        self._worked_s += sum(self._costs.chunk_s(0, each.tokens) for each in fillers)
        late = late_masks()
        chunks = [chunk for chunk in plan if chunk.seq not in late]
        sampled = {chunk.seq: (_TOKEN_ID,) for chunk in chunks if chunk.samples}
        self._scheduler.apply(chunks, sampled, started, now())
        for seq in sampled:
            is_last = seq.generated == seq.request.sampling.max_tokens
            token = Token(_TOKEN_ID, "", "length" if is_last else None)
            self._outbox.append((self._tickets[seq], EngineOutput(token, seq.cached_tokens or 0)))

    def take_worked_s(self) -> float:
        """Return what the steps since the last call would really have taken, by their costs."""
        worked_s, self._worked_s = self._worked_s, 0
        return worked_s

    def has_mask(self, seq: SequenceState) -> bool:
        return True

    def purge(self, owner: str) -> int:
        return len(self._scheduler.purge(owner))

    def take_results(self) -> list[tuple[Ticket, Result]]:
        results, self._outbox = self._outbox, []
        return results
