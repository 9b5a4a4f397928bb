"""Runs the production scheduler and block pool on a virtual clock, with no model."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from sordino.replicas.costs import CostEstimate, StepCosts
from sordino.replicas.job import Job
from sordino.replicas.requests import work_of
from sordino.replicas.scheduler import Scheduler
from sordino.replicas.settings import EngineSettings


def simulate(
    costs: StepCosts,
    settings: EngineSettings,
    arrivals: Sequence[tuple[float, Job]],
    *,
    noise: Callable[[], float] = lambda: 1.0,
) -> dict[str, list[float]]:
    """When each token was ready, by request id. Every job runs to its `max_tokens`.

    Each step takes what `costs` says, times a fresh `noise()`. Jobs with equal scopes and prompts
    share blocks, as they would in the engine. Nothing is guessed, since there is no text.
    """
    scheduler = Scheduler(replace(settings, speculation=False), b"simulation", CostEstimate(costs))
    coming = deque(sorted(arrivals, key=lambda arrival: arrival[0]))
    ready: dict[str, list[float]] = {job.request_id: [] for _, job in arrivals}
    now = coming[0][0] if coming else 0.0
    while coming or not scheduler.idle:
        if scheduler.idle:
            now = max(now, coming[0][0])
        while coming and coming[0][0] <= now:
            received, job = coming.popleft()
            scheduler.add(job, received)
        plan = scheduler.plan(now)
        if not plan:
            raise RuntimeError("the scheduler is stuck")
        started, now = now, now + costs.work_s(work_of(plan)) * noise()
        sampled = {span.request: [0] for span in plan if span.samples}
        scheduler.apply(plan, sampled, started, now)
        for request in sampled:
            ready[request.job.request_id].append(now)
            if request.generated == request.job.sampling.max_tokens:
                scheduler.remove(request)
    return ready
