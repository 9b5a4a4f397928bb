"""Runs the production scheduler and block pool on a virtual clock, with no model."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts
from sordino.replicas.scheduler.scheduler import Scheduler
from sordino.replicas.scheduler.sequence import work_of


def simulate(
    costs: StepCosts,
    settings: EngineSettings,
    arrivals: Sequence[tuple[float, EngineRequest]],
    *,
    noise: Callable[[], float] = lambda: 1.0,
) -> dict[str, list[float]]:
    """When each token was ready, by request id. Every request runs to its `max_tokens`.

    Each step takes what `costs` says, times a fresh `noise()`. Requests with equal scopes and
    prompts share blocks, as in the engine. Nothing is drafted, since there is no text.
    """
    scheduler = Scheduler(replace(settings, speculation=False), b"simulation", CostEstimate(costs))
    coming = deque(sorted(arrivals, key=lambda arrival: arrival[0]))
    ready: dict[str, list[float]] = {request.request_id: [] for _, request in arrivals}
    now = coming[0][0] if coming else 0.0
    while coming or not scheduler.idle:
        if scheduler.idle:
            now = max(now, coming[0][0])
        while coming and coming[0][0] <= now:
            received, request = coming.popleft()
            scheduler.add(request, received)
        plan = scheduler.plan(now)
        if not plan:
            raise RuntimeError("the scheduler is stuck")
        started, now = now, now + costs.work_s(work_of(plan)) * noise()
        sampled = {chunk.seq: [0] for chunk in plan if chunk.samples}
        scheduler.apply(plan, sampled, started, now)
        for seq in sampled:
            ready[seq.request.request_id].append(now)
            if seq.generated == seq.request.sampling.max_tokens:
                scheduler.remove(seq)
    return ready
