"""Replicas on a virtual clock: the real queues, before an engine whose steps are modelled.

Every request runs to its `max_tokens`, and each step takes what the costs say, times some noise.
Requests with equal scopes and prompts share blocks. Nothing is drafted, since there is no text.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.request import BLOCK_TOKENS, EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts
from sordino.replicas.scheduler.forecast import LOAD_EVERY_S
from sordino.replicas.scheduler.observed_costs import ObservedCosts
from sordino.replicas.scheduler.request_queue import RequestQueue
from sordino.replicas.scheduler.scheduler import Scheduler
from sordino.replicas.scheduler.sequence import ScheduledChunk, SequenceState, work_of
from sordino.replicas.scheduler.server_queue import RELEASE_EVERY_S, ServerLimits, ServerQueue

Noise = Callable[[], float]  # draws the factor by which a step's time differs from its costs

TOKEN_ID = 0  # the only one that a simulated engine makes


class ModelledEngine:
    """The built-in scheduler, with steps that only take time."""

    def __init__(self, costs: StepCosts, settings: EngineSettings, noise: Noise) -> None:
        settings = replace(settings, speculation=False)
        self.scheduler = Scheduler(settings, b"simulation", CostEstimate(costs))
        self.step_ends_s = math.inf  # while no step is under way
        self._costs, self._noise = costs, noise
        self._plan: list[ScheduledChunk] = []
        self._started_s = 0.0

    def start_step(self, now_s: float) -> None:
        self._plan, self._started_s = self.scheduler.plan(now_s), now_s
        if not self._plan:
            raise RuntimeError("the scheduler is stuck")
        self.step_ends_s = now_s + self._costs.work_s(work_of(self._plan)) * self._noise()

    def finish_step(self) -> list[SequenceState]:
        """Apply the step, and return the requests that got a token. Those that are done leave."""
        sampled = {chunk.seq: (TOKEN_ID,) for chunk in self._plan if chunk.samples}
        self.scheduler.apply(self._plan, sampled, self._started_s, self.step_ends_s)
        self.step_ends_s = math.inf
        for seq in sampled:
            if _is_done(seq):
                self.scheduler.remove(seq)
        return list(sampled)


class SimulatedReplica(ABC):
    """One replica, as a simulation of its pool sees it."""

    def __init__(self, queue: RequestQueue) -> None:
        self.queue = queue
        self.ready_s: dict[str, list[float]] = {}  # of each token, by request id
        self._coming: deque[tuple[float, EngineRequest]] = deque()
        self._now_s = -math.inf
        self._unheard: LevelChange | None = None

    @property
    def stalls(self) -> int:
        """How many of its steps were late on a model clock."""
        return 0

    @property
    def idle(self) -> bool:
        return self.queue.idle and not self._coming

    def send(self, received_s: float, request: EngineRequest) -> None:
        """Have a request arrive at that time. Send requests in order of time."""
        self._coming.append((received_s, request))
        self.ready_s[request.request_id] = []

    def note_tick(self, tick_s: float, change: LevelChange | None) -> None:
        """Tell it of the change of level that a tick chose, if any. It hears a tick later."""
        if self._unheard:
            self.queue.follow(self._unheard)
        self._unheard = change

    @abstractmethod
    def load(self, at_s: float) -> Load:
        """Return the load that it posts at that time, up to which it must have run."""

    @abstractmethod
    def run(self, until_s: float = math.inf) -> None:
        """Make every token that is ready before then."""


class SimulatedBuiltin(SimulatedReplica):
    """A replica with the built-in engine, which takes requests and posts loads between steps."""

    def __init__(self, costs: StepCosts, settings: EngineSettings, noise: Noise) -> None:
        self._engine = ModelledEngine(costs, settings, noise)
        super().__init__(self._engine.scheduler)
        self._loads = deque([(-math.inf, Load())], maxlen=8)

    def load(self, at_s: float) -> Load:
        return next((load for s, load in reversed(self._loads) if s <= at_s), self._loads[0][1])

    def run(self, until_s: float = math.inf) -> None:
        queue, coming = self.queue, self._coming
        while not self.idle:
            if queue.idle:
                self._now_s = max(self._now_s, coming[0][0])
            if self._now_s >= until_s:
                return
            while coming and coming[0][0] <= self._now_s:
                received_s, request = coming.popleft()
                queue.add(request, received_s)
            if self._now_s - self._loads[-1][0] >= LOAD_EVERY_S:
                self._loads.append((self._now_s, queue.load(self._now_s)))
            self._engine.start_step(self._now_s)
            self._now_s = self._engine.step_ends_s
            for seq in self._engine.finish_step():
                self.ready_s[seq.request.request_id].append(self._now_s)
            if queue.idle:
                self._loads.append((self._now_s, Load()))


class SimulatedServer(SimulatedReplica):
    """A replica whose `ServerQueue` feeds a server that works in order of arrival, as vLLM does.

    It drives the queue as `Dispatcher` does. The time that a call takes to reach the server is part
    of the measured cost of a step.
    """

    queue: ServerQueue

    def __init__(self, costs: StepCosts, settings: EngineSettings, noise: Noise) -> None:
        limits = ServerLimits(
            max_rows=settings.max_rows,
            max_step_tokens=settings.max_step_tokens,
            kv_cache_tokens=settings.kv_cache_tokens,
            block_tokens=BLOCK_TOKENS,
        )
        super().__init__(ServerQueue(limits))
        self.queue.estimate = ObservedCosts(costs)
        self._server = ModelledEngine(costs, settings, noise)
        # The server takes new calls, and drops those that were closed, between its steps.
        self._unsent: dict[SequenceState, EngineRequest] = {}
        self._callers: dict[SequenceState, SequenceState] = {}  # of each call that is still open
        self._release_at_s = math.inf

    def load(self, at_s: float) -> Load:
        return Load() if self.queue.idle else self.queue.load(max(at_s, self._now_s))

    def run(self, until_s: float = math.inf) -> None:
        while not self.idle:
            comes_s = self._coming[0][0] if self._coming else math.inf
            next_s = min(comes_s, self._server.step_ends_s, self._release_at_s)
            if next_s == math.inf:
                raise RuntimeError("the queue is stuck")
            if next_s >= until_s:
                return
            self._now_s = next_s
            if next_s == self._server.step_ends_s:
                for call in self._server.finish_step():
                    self._note_token(call)
            elif next_s == comes_s:
                self.queue.add(self._coming.popleft()[1], next_s)
                self._release_in(0)
            else:
                self._release()
            if self._server.step_ends_s == math.inf:
                self._start_step()

    def _release_in(self, delay_s: float) -> None:
        self._release_at_s = self._now_s + delay_s if self.queue.needs_release else math.inf

    def _release(self) -> None:
        for seq, end in self.queue.release(self._now_s):
            is_whole = end == len(seq.tokens)
            sampling = SamplingParams(1)
            if is_whole:
                sampling = SamplingParams(seq.request.sampling.max_tokens - seq.generated)
            self._unsent[seq] = first_come_request(seq.tokens[:end], sampling, seq.request.scope)
        self._release_in(RELEASE_EVERY_S)
        for seq in list(self.queue.preempted):
            self._unsent.pop(seq, None)
            self._callers = {call: each for call, each in self._callers.items() if each is not seq}
            self.queue.requeue(seq)
            self._release_in(0)

    def _start_step(self) -> None:
        scheduler = self._server.scheduler
        for call in [each for each in scheduler.seqs if each not in self._callers]:
            scheduler.remove(call)
        for seq, request in self._unsent.items():
            self._callers[scheduler.add(request, self._now_s)] = seq
        self._unsent.clear()
        if not scheduler.idle:
            self._server.start_step(self._now_s)

    def _note_token(self, call: SequenceState) -> None:
        if (seq := self._callers.get(call)) is None:
            return
        if _is_done(call):
            del self._callers[call]
        if call.generated == 1:
            self.queue.part_done(seq, self._now_s)
            self._release_in(0)
        if len(call.tokens) <= len(seq.tokens):  # the call was for a slice. Its token is dropped
            return
        self.queue.note_token(seq, TOKEN_ID, self._now_s)
        self.ready_s[seq.request.request_id].append(self._now_s)
        if _is_done(seq):
            self.queue.remove(seq)
            self._release_in(0)


def first_come_request(
    prompt: Sequence[int], sampling: SamplingParams, scope: bytes
) -> EngineRequest:
    """Build a call to a server that knows no tenants and no due times.

    Given only such requests, the built-in scheduler works as vLLM does: in order of arrival, with a
    salted prefix cache and a limit on its blocks.
    """
    return EngineRequest(
        request_id="", prompt=tuple(prompt), sampling=sampling, tenant="", scope=scope, party=""
    )


def simulate(
    costs: StepCosts,
    settings: EngineSettings,
    arrivals: Sequence[tuple[float, EngineRequest]],
    *,
    noise: Noise = lambda: 1.0,
) -> dict[str, list[float]]:
    """Play requests on one built-in engine. Return when each token was ready, by request id."""
    replica = SimulatedBuiltin(costs, settings, noise)
    for received_s, request in sorted(arrivals, key=lambda arrival: arrival[0]):
        replica.send(received_s, request)
    replica.run()
    return replica.ready_s


def _is_done(seq: SequenceState) -> bool:
    return seq.generated == seq.request.sampling.max_tokens
