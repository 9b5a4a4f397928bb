"""Learns what another server's steps cost, from when its tokens come. Times are arguments."""

import operator

from sordino.replicas.scheduler.costs import CostEstimate, StepCosts, Work

_LEAST_PASSES = 4  # in one observation, since single tokens come with the jitter of their way
_NOTHING = Work(passes=0, tokens=0, samples=0, keys=0, pairs=0)


class ObservedCosts(CostEstimate):
    """An estimate that adds up the work it is told of, and learns from the time that took."""

    def __init__(self, measured: StepCosts | None = None) -> None:
        super().__init__(measured)
        self._is_disturbed = False
        self.restart(0)

    def restart(self, now_s: float) -> None:
        """Forget the work noted so far, and time the next observation from now."""
        self._since_s, self._work = now_s, _NOTHING

    def discard_next(self) -> None:
        """Skip one observation, since the server may be doing work that will never be noted."""
        self._is_disturbed = True

    def note(self, work: Work) -> None:
        self._work = Work._make(map(operator.add, self._work, work))

    def settle(self, now_s: float, at_once: bool) -> None:
        """Learn from the work noted so far, if there is enough of it.

        Call it at a moment when all that the server has done has been noted.
        """
        if self._work.passes >= (1 if at_once else _LEAST_PASSES):
            if not self._is_disturbed:
                self.observe(self._work, now_s - self._since_s)
            self._is_disturbed = False
            self.restart(now_s)
