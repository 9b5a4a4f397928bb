"""Finds the fewest replicas that keep a trace's requests inside targets for their latency."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import NamedTuple

import numpy as np

from sordino.app.planning.runs import Arrival, Run, Served, SimulatedPool
from sordino.app.planning.targets import ENOUGH, LatencyTargets, judged
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.schedule import Schedule

MOST_REPLICAS = 256

_USUAL_LOAD = 0.5  # at which a search starts
# A search gives up after this many doublings in a row that mend less than this part of anything.
_MOST_SETBACKS, _LEAST_MENDED = 2, 0.1


class Obstacle(NamedTuple):
    """How far the pace itself is from the targets, however idle the pool."""

    most_inside: float  # the part of the requests that could be
    least: LatencyTargets  # that the pace allows for enough of them, each taken alone


class Standing(NamedTuple):
    """How one size of pool did. While any of these falls, more replicas are worth trying."""

    outside: float  # the part of the requests
    refused: float = 0  # likewise
    mean_request_s: float = 0

    @classmethod
    def of(cls, run: Run, targets: LatencyTargets) -> "Standing":
        mean_s = fmean(each.request_s for each in run.served) if run.served else math.inf
        return cls(1 - targets.part_inside(run), len(run.refused) / run.requests, mean_s)

    @property
    def will_do(self) -> bool:
        return self.outside <= 1 - ENOUGH

    def improves_on(self, other: "Standing") -> bool:
        return any(new < (1 - _LEAST_MENDED) * old for new, old in zip(self, other, strict=True))


def obstacle_to(
    targets: LatencyTargets, pool: SimulatedPool, trace: Sequence[Arrival]
) -> Obstacle | None:
    """Return what no number of replicas can mend, if anything. This simulates nothing."""
    quickest = [_at_best(each, pool) for each in trace]
    run = judged(Run(quickest, refused=[], levels=[], pool_microbits=0, seconds=0), pool)
    if not run.served:
        raise SetupError(
            "The targets leave out flex requests and reserved tenants, and this trace has no "
            "others. To size a reservation, use --reserve."
        )
    if (most_inside := targets.part_inside(run)) >= ENOUGH:
        return None
    times_s = [(each.first_s, each.token_s) for each in run.served]
    least_s = np.quantile(times_s, ENOUGH, axis=0, method="inverted_cdf")
    return Obstacle(most_inside, LatencyTargets(*map(float, least_s)))


def _at_best(arrival: Arrival, pool: SimulatedPool) -> Served:
    """Return times that no request can beat: those of level 0, with all its cached tokens found."""
    if pool.tariff is None or arrival.tenant in pool.own_terms:
        return Served(arrival, 0, 0)
    schedule = Schedule(pool.tariff.pace, arrival.tier, bool(pool.adapt_bits))
    prompt, output = arrival.prompt_tokens, arrival.output_tokens
    first_s = schedule.first_s() + schedule.work_s(prompt, arrival.cached_tokens)
    rest_s = max(0, output - pool.frame_tokens) * schedule.gap_s(prompt + output / 2)
    return Served(arrival, first_s, first_s + rest_s)


def usual_replicas(busy_replicas: float) -> int:
    return math.ceil(busy_replicas / _USUAL_LOAD)


def with_room(pool: SimulatedPool, busy_replicas: float) -> SimulatedPool:
    """Give the tenants of a larger pool than usual as many times more lanes.

    Otherwise a tenant's burst would wait for its own prompt clock, beside idle replicas.
    """
    times = max(1, pool.replicas / usual_replicas(busy_replicas))
    return replace(pool, lanes={name: math.ceil(n * times) for name, n in pool.lanes.items()})


def fewest_replicas(try_size: Callable[[int], Standing], busy_replicas: float) -> int | None:
    """Return the smallest size that keeps enough requests inside, or None if growing does not help.

    It doubles the size until one does, and then bisects. No size is tried twice, and none that
    the trace's mean load would overload.
    """
    standing, setbacks = cache(try_size), 0
    too_few, size = math.floor(busy_replicas), min(usual_replicas(busy_replicas), MOST_REPLICAS)
    while not standing(size).will_do:
        if size == MOST_REPLICAS or setbacks == _MOST_SETBACKS:
            return None
        too_few, size = size, min(2 * size, MOST_REPLICAS)
        setbacks = 0 if standing(size).improves_on(standing(too_few)) else setbacks + 1
    return bisect_left(range(size), True, min(too_few + 1, size), key=lambda n: standing(n).will_do)
