"""Learns what another server's steps cost, from when its tokens come. Times are arguments."""

from sordino.replicas.scheduler.costs import CostEstimate, StepCosts, Work

_LEAST_PASSES = 4  # in one observation, since single tokens come with the jitter of their way
_NOTHING = Work(0, 0, 0, 0, 0)


class ObservedCosts(CostEstimate):
    def __init__(self, measured: StepCosts | None = None) -> None:
        super().__init__(measured)
        self._is_disturbed = False
        self.restart(0)

    def restart(self, now: float) -> None:
        self._since, self._work = now, _NOTHING

    def discard_next(self) -> None:
        """Skips one observation, since the server may be doing work that will never be noted."""
        self._is_disturbed = True

    def note(self, work: Work) -> None:
        self._work = Work._make(map(sum, zip(self._work, work, strict=True)))

    def settle(self, now: float, at_once: bool) -> None:
        """For a moment at which all that the server has done has been noted."""
        if self._work.passes >= (1 if at_once else _LEAST_PASSES):
            if not self._is_disturbed:
                self.observe(self._work, now - self._since)
            self._is_disturbed = False
            self.restart(now)
