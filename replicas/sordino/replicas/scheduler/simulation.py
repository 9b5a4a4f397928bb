"""Runs the production scheduler and block pool on a virtual clock, with no model."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from sordino.replicas.protocol.deadlines import Load
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts
from sordino.replicas.scheduler.forecast import LOAD_EVERY_S
from sordino.replicas.scheduler.scheduler import Scheduler
from sordino.replicas.scheduler.sequence import work_of


class SimulatedReplica:
    """Every request runs to its `max_tokens`. Each step takes what `costs` says, times `noise()`.

    Requests with equal scopes and prompts share blocks, as in the engine. Nothing is drafted, since
    there is no text.
    """

    def __init__(
        self, costs: StepCosts, settings: EngineSettings, noise: Callable[[], float] = lambda: 1.0
    ) -> None:
        settings = replace(settings, speculation=False)
        self.scheduler = Scheduler(settings, b"simulation", CostEstimate(costs))
        self.ready_s: dict[str, list[float]] = {}  # of each token, by request id
        self._costs, self._noise, self._now = costs, noise, -math.inf
        self._coming: deque[tuple[float, EngineRequest]] = deque()
        self._loads = deque([(-math.inf, Load())], maxlen=8)

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._coming

    def send(self, received: float, request: EngineRequest) -> None:
        """In order of time."""
        self._coming.append((received, request))
        self.ready_s[request.request_id] = []

    def load(self, at_s: float) -> Load:
        """As it was last worked out by then."""
        return next((load for s, load in reversed(self._loads) if s <= at_s), self._loads[0][1])

    def run(self, until_s: float = math.inf) -> None:
        """Takes every step that starts before then."""
        scheduler, coming = self.scheduler, self._coming
        while not self.idle:
            if scheduler.idle:
                self._now = max(self._now, coming[0][0])
            if self._now >= until_s:
                return
            is_stale = self._now - self._loads[-1][0] >= LOAD_EVERY_S
            while coming and coming[0][0] <= self._now:
                received, request = coming.popleft()
                scheduler.add(request, received)
            if is_stale:
                self._loads.append((self._now, scheduler.load(self._now)))
            self._step()
            if scheduler.idle:
                self._loads.append((self._now, Load()))

    def _step(self) -> None:
        if not (plan := self.scheduler.plan(started := self._now)):
            raise RuntimeError("the scheduler is stuck")
        self._now += self._costs.work_s(work_of(plan)) * self._noise()
        sampled = {chunk.seq: (0,) for chunk in plan if chunk.samples}
        self.scheduler.apply(plan, sampled, started, self._now)
        for seq in sampled:
            self.ready_s[seq.request.request_id].append(self._now)
            if seq.generated == seq.request.sampling.max_tokens:
                self.scheduler.remove(seq)


def simulate(
    costs: StepCosts,
    settings: EngineSettings,
    arrivals: Sequence[tuple[float, EngineRequest]],
    *,
    noise: Callable[[], float] = lambda: 1.0,
) -> dict[str, list[float]]:
    """When each token was ready on one replica, by request id."""
    replica = SimulatedReplica(costs, settings, noise)
    for received, request in sorted(arrivals, key=lambda arrival: arrival[0]):
        replica.send(received, request)
    replica.run()
    return replica.ready_s
