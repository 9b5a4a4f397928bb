"""Finds how much longer a service takes over synthetic requests than `sordino plan` would predict.

Costs are fitted to bare passes. In a service, the scheduler, the detokeniser, the ingress, the
Meter, Redis and Ray need the same cores.
"""

import asyncio
import random
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self

from sordino.app.launch.console import progress
from sordino.app.planning.calibration import Target
from sordino.app.planning.runs import Arrival, SimulatedPool
from sordino.app.planning.simulation import simulate_pool
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts

# Sends a prompt, and waits for an answer of that many tokens.
Send = Callable[[list[int], int], Awaitable[object]]

_BUDGET_S = 20.0  # no new round starts after this
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 9


@dataclass(frozen=True)
class Round:
    """Requests that are sent together, and the time that they should take."""

    requests: tuple[Arrival, ...]
    predicted_s: float

    @classmethod
    def of(cls, costs: StepCosts, settings: EngineSettings, context_tokens: int) -> Self:
        """Make up requests that end one by one, so that steps of every size are timed."""
        load = Target().within(context_tokens, settings)
        rows = load.concurrency
        answers = [max(1, load.answer_tokens * (n + 1) // rows) for n in range(rows)]
        requests = tuple(Arrival(0, load.prompt_tokens, each, "calibration") for each in answers)
        run = simulate_pool(SimulatedPool(costs, settings, tariff=None), requests)
        return cls(requests, max(each.request_s for each in run.served))

    @property
    def is_worth_timing(self) -> bool:
        """Whether the engine is quick enough for anything beside its passes to count."""
        return self.predicted_s < _BUDGET_S

    async def slowdown(self, send: Send, vocab_size: int) -> float:
        """Send it several times, and return the usual ratio of its time to the predicted one."""
        now = asyncio.get_running_loop().time
        stop_s, ratios = now() + _BUDGET_S, list[float]()
        while len(ratios) < _LEAST_ROUNDS or (len(ratios) < _MOST_ROUNDS and now() < stop_s):
            started_s = now()
            await self._send(send, vocab_size)
            ratios.append((taken_s := now() - started_s) / self.predicted_s)
            progress(f"Round {len(ratios)}: {len(self.requests)} requests took {taken_s:.2f} s")
        # A round is long enough to hold its part of the short pauses, but not of a rare stall.
        return statistics.median(ratios)

    async def _send(self, send: Send, vocab_size: int) -> None:
        """Send each request with a new prompt, which no cache holds."""
        ids = range(vocab_size)
        await asyncio.gather(
            *(send(random.choices(ids, k=r.prompt_tokens), r.output_tokens) for r in self.requests)
        )
