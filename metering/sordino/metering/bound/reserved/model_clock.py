"""The time of a replica that holds a reservation.

A step's length follows from the modelled cost of its unreserved work, and never from how long
anything took. The step's real end is read once, inside a look.
"""

from sordino.metering.bound.look import Purse
from sordino.metering.bound.reserved.stalls import ROOMS, Series

PAUSE_S = 0.25  # the length of a step that does no work, since no look at it could be paid for


class ModelClock:
    def __init__(
        self, purse: Purse, *, start_s: float, margin: float, slack_s: float, reserved_share: float
    ) -> None:
        """Take the least `margin` and `slack_s`. Stalls widen both for a while."""
        self.start_s = start_s  # of the coming step, or of the one under way
        self.steps = Series(purse)
        self._margin, self._slack_s, self._reserved_share = margin, slack_s, reserved_share

    @property
    def stretch(self) -> float:
        """How many seconds a step lasts for each second of its unreserved work."""
        factor = ROOMS[self.steps.caution_at(self.start_s)].margin_factor
        return self._margin * factor / (1 - self._reserved_share)

    @property
    def lag_s(self) -> float:
        """How long after a step's end its outputs leave."""
        return self._slack_s + ROOMS[self.steps.caution_at(self.start_s)].extra_s

    def slice_s(self, share: float, unreserved_s: float) -> float:
        """Return the work that a party may do in a step that has this much unreserved work."""
        return unreserved_s * share / (1 - self._reserved_share)

    def end_step(self, ends_s: float, really_ended_s: float) -> float | None:
        """Look at whether a step was in time. Return its outputs' stamp, or None if it is dead.

        After a stall the next step starts at the rung, so the engine has all its slack again.
        """
        stalls = self.steps.stalls
        stamp_s = self.steps.count_from(ends_s + self._slack_s, really_ended_s)
        self.start_s = ends_s if stamp_s is None or self.steps.stalls == stalls else stamp_s
        return stamp_s

    def pause(self) -> float:
        """Let a step pass with no work and no look. Return its stamp."""
        self.start_s += PAUSE_S
        return self.start_s + self.lag_s
