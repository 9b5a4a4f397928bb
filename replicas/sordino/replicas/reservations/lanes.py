"""The requests of one slice, or of all unreserved work, from their entry to their last answer.

Two lanes have nothing in common but the engine that runs their rows.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from sordino.metering.bound.reserved.allowances import Allowances
from sordino.metering.bound.reserved.stalls import Jobs
from sordino.replicas.engine.ticket import LateMasks, Result, Ticket
from sordino.replicas.pool.scaling import Demand, Stream
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.reservations.inputs import Inputs
from sordino.replicas.reservations.jobs import Adapters, Masks, StartLoad
from sordino.replicas.reservations.messages import DECLINED, Answer, Entry, Submission
from sordino.replicas.scheduler.adapter_slots import Claim
from sordino.replicas.scheduler.sequence import Filler, ScheduledChunk, SequenceState


class Executor(Protocol):
    """What runs the steps. `Engine` is one, and says what each method does."""

    def submit(self, ticket: Ticket) -> SequenceState | None: ...

    def cancel(self, ticket: Ticket) -> None: ...

    def run(
        self,
        plan: list[ScheduledChunk],
        started: float,
        now: Callable[[], float],
        fillers: Sequence[Filler],
        late_masks: LateMasks,
    ) -> None: ...

    def has_mask(self, seq: SequenceState) -> bool: ...

    def purge(self, owner: str) -> int: ...

    def take_results(self) -> list[tuple[Ticket, Result]]: ...


@dataclass(eq=False)
class _Request:
    entry: Entry
    request: EngineRequest
    stream: Stream
    is_inside: bool = False
    claim: Claim | None = None
    ticket: Ticket | None = None  # this and the next, once the engine has it
    seq: SequenceState | None = None


class Lane:
    def __init__(
        self,
        party: str,
        engine: Executor,
        allowances: Allowances,
        *,
        adapter_slots: int,
        start_load: StartLoad,
    ) -> None:
        """Take an empty `party` for unreserved work."""
        self.inputs, self.demand = Inputs(allowances, party), Demand()
        self.jobs = Jobs(allowances.new_purse("job", party))
        self.masks = Masks(self.jobs)
        self.now_s = 0.0  # on the model clock
        self.served = 0
        self._engine, self._adapters = engine, Adapters(self.jobs, adapter_slots, start_load)
        self._requests: dict[tuple[str, int], _Request] = {}  # by feed and number
        self._claimants: dict[Claim, _Request] = {}
        # By party: those that wait outside the scheduler, where they cost no step anything.
        self._outside: dict[str, dict[_Request, None]] = {}
        self._inside: Counter[str] = Counter()
        self._inside_of_kind: Counter[bool] = Counter()  # by whether they are paced
        self._answers: defaultdict[str, list[Answer]] = defaultdict(list)  # by feed

    @property
    def is_empty(self) -> bool:
        return not self._requests

    def enter(self, submission: Submission, lag_s: float) -> None:
        """Queue a request for `let_in`. Its tokens will leave `lag_s` after their steps end."""
        entry, request = submission
        stream = self.demand.open(request, entry.at_s)
        if deadlines := request.deadlines:
            sooner = replace(deadlines, first_due_s=deadlines.first_due_s - lag_s)
            request = replace(request, deadlines=sooner)
        self.served += 1
        self._requests[entry.feed, entry.number] = own = _Request(entry, request, stream)
        self._outside.setdefault(request.party, {})[own] = None

    def let_in(self, most: float) -> EngineRequest | None:
        """Start one request, of the party that has fewest, if under `most` have started."""
        if not self._outside or self._inside.total() >= most:
            return None
        firsts = (next(iter(queue)) for queue in self._outside.values())
        allowed = (each for each in firsts if self._kind_has_room(each.request, most))
        if not (own := min(allowed, key=lambda e: self._inside[e.request.party], default=None)):
            return None
        self._leave_queue(own)
        request, own.is_inside = own.request, True
        self._inside[request.party] += 1
        self._inside_of_kind[request.deadlines is not None] += 1
        if request.adapter is None:
            self._submit(own, lora=None)
            return request
        own.claim = self._adapters.claim(
            request.adapter, request.party, is_flex=request.tier == "flex", now_s=self.now_s
        )
        self._claimants[own.claim] = own
        return request

    def decline(self, entry: Entry) -> None:
        self._answers[entry.feed].append(Answer(entry.number, DECLINED))

    def cancel(self, entry: Entry) -> None:
        if own := self._requests.get((entry.feed, entry.number)):
            self._end(own)

    def give_back(self, feed: str | None = None) -> None:
        """End every request, or those of one feed, so that they can go on elsewhere."""
        for own in list(self._requests.values()):
            if feed in (None, own.entry.feed):
                self._end(own)
                self.decline(own.entry)

    def start_adapted(self) -> None:
        """Give the engine the requests whose adapters count as loaded by now."""
        loaded: list[tuple[Claim, Future[Any]]] = list(self._adapters.ready(self.now_s))
        for claim, load in loaded:
            if isinstance(error := load.exception(), Exception):
                self._answer(self._claimants[claim], error)
            else:
                self._submit(self._claimants[claim], load.result())

    def take_answers(self) -> dict[str, list[Answer]]:
        answers, self._answers = self._answers, defaultdict(list)
        return answers

    def _kind_has_room(self, request: EngineRequest, most: float) -> bool:
        """Keep paced and unpaced requests each to their part of the places, if a pool has both."""
        if not (share := request.paced_share):
            return True
        is_paced = request.deadlines is not None
        return self._inside_of_kind[is_paced] < most * (share.part if is_paced else 1 - share.part)

    def _leave_queue(self, own: _Request) -> None:
        del self._outside[own.request.party][own]
        if not self._outside[own.request.party]:
            del self._outside[own.request.party]

    def _submit(self, own: _Request, lora: Any) -> None:
        own.ticket = Ticket(own.request, own.entry.at_s, partial(self._answer, own), lora)
        own.seq = self._engine.submit(own.ticket)
        if own.seq:
            self.masks.add(own.seq, self.now_s)

    def _answer(self, own: _Request, result: Result) -> None:
        entry = own.entry
        if (entry.feed, entry.number) not in self._requests:
            return
        if not isinstance(result, EngineOutput):
            self._answers[entry.feed].append(Answer(entry.number, type(result).__name__))
            self._end(own)
            return
        self._answers[entry.feed].append(Answer(entry.number, result))
        self.demand.note_token(own.stream, bool(result.token.finish_reason), self.now_s)
        if result.token.finish_reason:
            self._end(own)

    def _end(self, own: _Request) -> None:
        del self._requests[own.entry.feed, own.entry.number]
        self.demand.close(own.stream)
        if own.is_inside:
            self._inside -= Counter([own.request.party])
            self._inside_of_kind[own.request.deadlines is not None] -= 1
        else:
            self._leave_queue(own)
        if own.ticket:
            self._engine.cancel(own.ticket)
        if own.seq:
            self.masks.remove(own.seq)
        if own.claim:
            del self._claimants[own.claim]
            self._adapters.leave(own.claim, self.now_s)
