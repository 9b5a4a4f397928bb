"""Targets for a pool's latency, and which requests they are for."""

import math
from typing import NamedTuple

from sordino.app.planning.runs import Run, SimulatedPool

ENOUGH = 0.99  # of the requests must be inside the targets

_ROUNDING_S = 1e-6  # so that a pace which equals a target meets it


class LatencyTargets(NamedTuple):
    """The longest that a request's first token, and its mean gap after that, may take."""

    first_s: float = math.inf
    token_s: float = math.inf

    def part_inside(self, run: Run) -> float:
        """Return the part of a run's requests that met both. One that was cut off meets neither."""
        first_s, token_s = self.first_s + _ROUNDING_S, self.token_s + _ROUNDING_S
        finished = (each for each in run.served if not each.gave_up)
        inside = sum(each.first_s <= first_s and each.token_s <= token_s for each in finished)
        return inside / run.requests


def judged(run: Run, pool: SimulatedPool) -> Run:
    """Leave out flex requests, which may wait, and reserved ones, which follow their share."""
    reserved = (name for name, own in pool.own_terms.items() if own.seat.reserved_share)
    return run.without(reserved).of("priority", "default")
