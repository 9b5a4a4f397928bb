"""Fits StepCosts to timed calls. A call's own way to the server and back counts as a step's."""

import asyncio
import math
from dataclasses import replace
from statistics import median

from sordino.replicas.backends.upstream.synthetic import GREEDY, SyntheticCalls
from sordino.replicas.scheduler.costs import StepCosts, Work, fit_costs

_STREAM_TOKENS = 12


async def measure_costs(
    calls: SyntheticCalls, step_tokens: int, rows: int, lengths: tuple[int, int], rounds: int
) -> StepCosts:
    """Measure what the server's steps cost.

    It sends prompts of a usual and a great length, and `rows` short streams at once.
    """
    stream = replace(GREEDY, max_tokens=_STREAM_TOKENS)
    seconds: dict[Work, list[float]] = {}

    def note(work: Work, taken_s: float) -> None:
        seconds.setdefault(work, []).append(max(taken_s, 1e-6))

    for _ in range(rounds):
        for length in (min(each, calls.context_tokens - _STREAM_TOKENS) for each in (2, *lengths)):
            answer = await calls.ask(calls.prompt(length), stream)
            note(Work.of([(0, length, 1)], math.ceil(length / step_tokens)), answer.first_s)
            note(
                Work.of([(length, 1, 1)]),
                (answer.times_s[-1] - answer.first_s) / (_STREAM_TOKENS - 1),
            )
        answers = await asyncio.gather(*(calls.ask(calls.prompt(2), stream) for _ in range(rows)))
        note(Work.of([(2, 1, 1)] * rows), max(a.times_s[-1] for a in answers) / _STREAM_TOKENS)
    return fit_costs(list(seconds), [median(each) for each in seconds.values()])
