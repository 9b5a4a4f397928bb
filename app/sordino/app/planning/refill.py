"""Plays a trace as a pool could serve it for ever: with its levels costing no more than its refill.

A run that spends more draws on the bucket that it started with, and so looks better than the hours
after it would. A pool that has overspent keeps each level for longer, so the trace is played again
from there.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from sordino.app.planning.runs import Arrival, Run, SimulatedPool
from sordino.app.planning.simulation import Progress, simulate_pool
from sordino.app.planning.trace import repeated
from sordino.metering.bound.descent import HELD
from sordino.metering.bound.look import MICROBITS_PER_BIT

# A few seconds' refill would not pay for the first rise of the level, which no later hour repeats.
# So a shorter trace is played over again, as often as stays within this many requests.
SHORTEST_S, _MOST_REQUESTS = 240, 20_000


class Played(NamedTuple):
    """A run, with what was played to get it."""

    run: Run
    pool: SimulatedPool  # which may start more thriftily than the one given
    trace: Sequence[Arrival]  # which may be the one given, repeated

    @property
    def overspent_bits(self) -> float:
        """What its levels cost, less the refill during it."""
        refill_bits = self.pool.adapt_bits * self.run.seconds / 3600
        return self.run.pool_microbits / MICROBITS_PER_BIT - refill_bits


def simulate_within_refill(
    pool: SimulatedPool,
    trace: Sequence[Arrival],
    progress: Progress | None = None,
    is_hopeless: Callable[[Run], bool] = lambda _: False,
) -> Played:
    """Play a trace ever more thriftily, until its levels cost no more than the refill.

    The last try is from an empty bucket, which leaves nothing else to spend. A run that
    `is_hopeless` is returned whatever it spent, since fewer bits would not mend it.
    """
    played = Played(simulate_pool(pool, trace, progress=progress), pool, trace)
    while played.overspent_bits > 0 and played.pool.fullness and not is_hopeless(played.run):
        pool, longer = _thriftier(played), _long_enough(trace)
        played = Played(simulate_pool(pool, longer, progress=progress), pool, longer)
    return played


def _thriftier(played: Played) -> SimulatedPool:
    """Return the pool as the run left it, and at least a step thriftier than it began."""
    pool, most = played.pool, HELD - 1
    if pool.thrift >= most:
        return replace(pool, fullness=0)
    return replace(pool, thrift=min(max(played.run.thrift, pool.thrift + 1), most))


def _long_enough(trace: Sequence[Arrival]) -> Sequence[Arrival]:
    times = math.ceil(SHORTEST_S / (trace[-1].at_s - trace[0].at_s))
    return repeated(trace, max(1, min(times, _MOST_REQUESTS // len(trace))))
