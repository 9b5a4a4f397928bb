"""One stream's gate: when to look for the next frame, and which look that is.

It reads no clock. Its only input from a replica is whether the frame is here, which it asks inside
`Purse.take`. The pool has paid for the levels. So the outcomes so far fix the next look's time and
prices, which is step 1 of the proof. Only the hold can change them, by `put_off` and `end_at`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Protocol

from sordino.metering.bound.levels import FIXED, Levels
from sordino.metering.bound.look import RUNG_LOOK, Look, Purse, due_look
from sordino.metering.bound.pacing import EarlyLook, Pacing
from sordino.metering.bound.schedule import (
    MAX_SLOWDOWN,
    PUNCTUAL_TOKENS_TO_SPEED_UP,
    Pace,
    Schedule,
    Tier,
)


@dataclass(frozen=True)
class Tariff:
    """What a stream's looks can cost in one tier of a pool."""

    pace: Pace  # the pool's
    late_bits: int = 16
    give_up_s: float = 120.0
    tier: Tier = "default"
    adapts: bool = False

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.pace, self.tier, self.adapts)

    @cached_property
    def due_look(self) -> Look[bool]:
        return due_look(self.late_bits)

    @cached_property
    def punctual_microbits(self) -> int:
        return self.due_look.prices[True]

    @property
    def slip_microbits(self) -> int:
        return self.due_look.prices[False]

    def rung_late_s(self, gap_s: float, rung: int) -> float:
        """Return how long after a slip this rung is: 1, 2, 4, ... gaps, cut to `give_up_s`."""
        return min(gap_s * (1 << rung), self.give_up_s)

    def rungs(self, gap_s: float) -> int:
        """Count the looks that can follow a slip. The last is at `give_up_s`."""
        last = 0
        while self.rung_late_s(gap_s, last) < self.give_up_s:
            last += 1
        return last + 1

    @cached_property
    def cover_microbits(self) -> int:
        """The most that one frame's looks can cost. The shortest gap has the most rungs."""
        return self.due_look.dearest + self.rungs(self.schedule.gap_s()) * RUNG_LOOK.dearest

    def hold_microbits(self, tokens: int) -> int:
        """Return the price of this many punctual tokens, with the cover for one more frame."""
        return tokens * self.punctual_microbits + self.cover_microbits


class Ending(Enum):
    FINISHED = auto()
    GAVE_UP = auto()
    OUT_OF_BITS = auto()
    LEASE_ENDED = auto()


class Answer(Protocol):
    """The tokens that wait behind a gate."""

    def tokens_here(self, wanted: int) -> int:
        """Return the size of the next frame if all of it is here, and else 0. This is the secret.

        The size is `wanted`, unless the answer ends sooner.
        """

    def let_through(self, tokens: int) -> bool:
        """Release the next frame. Return whether it was the last."""


class Gate:
    """One stream's looks. It has no clock, so whoever runs `looks` waits for each."""

    def __init__(
        self,
        tariff: Tariff,
        pacing: Pacing,
        max_tokens: int,
        levels: Levels = FIXED,
        purse: Purse | None = None,
    ) -> None:
        """Plan the first look. Without a purse there is no limit, which is for estimates alone."""
        self.purse = purse or Purse(math.inf)
        self.released_tokens = self.slips = self.early_microbits = 0
        self.was_early: bool | None = None  # the outcome of its early look
        self.ending: Ending | None = None
        self.last_due_s = pacing.first_due_s  # of the frame that was last released
        self._tariff, self._pacing, self._levels = tariff, pacing, levels
        self._max_tokens = self._limit_tokens = max_tokens  # `end_at` lowers only the second
        self._rung: int | None = None  # None until the frame slips
        self._slowdown, self._punctual_run = 1, 0
        self.frame_tokens = self._frame_microbits = 0  # what the next look asks for, and may cost
        self._found_tokens = 0  # by the latest look
        self._level = pacing.level  # that the next frame's due time is for
        self._plan_frame(pacing.arrival_s, pacing.level)
        rest_s = self._rest_s(pacing.level)
        self._due_s = pacing.first_due_s + rest_s
        early = pacing.early_look()
        self._early = early._replace(due_s=early.due_s + rest_s) if early else None

    def looks(self, answer: Answer) -> Iterator[float]:
        """Yield the time of each look, and take it when resumed. This loop alone drives a gate.

        The caller owns the clock. It may stop between looks, and go on later with a new loop.
        """
        while self.ending is None:
            yield self.look_at_s
            if not self.is_covered:
                self.ending = Ending.OUT_OF_BITS
            elif self._look(answer) and answer.let_through(self._found_tokens):
                self.ending = Ending.FINISHED

    @property
    def look_at_s(self) -> float:
        if self._rung is None:
            return self._early.due_s if self._early else self._due_s
        return self._due_s + self._tariff.rung_late_s(self._gap_s, self._rung)

    @property
    def knows_level(self) -> bool:
        return self._levels.at(self.look_at_s) is not None

    @property
    def is_covered(self) -> bool:
        """Whether the purse can pay for all of this frame's looks, whatever they find."""
        if self._rung is not None:
            return True
        if self._early:
            return self.purse.covers(self._frame_microbits + self._early.look.dearest)
        return self.purse.covers(self._frame_microbits)

    def wanted_microbits(self, answer_tokens: int) -> int:
        """Return the hold for an answer this long, if the next look releases and none slips."""
        spent, tariff = self.purse.spent_microbits, self._tariff
        tokens = min(answer_tokens, self._limit_tokens) - self.released_tokens
        if self._rung is not None:
            spent += RUNG_LOOK.dearest + (self.frame_tokens - 1) * tariff.punctual_microbits
            tokens -= self.frame_tokens
        return spent + (tariff.hold_microbits(tokens) if tokens > 0 else 0)

    def put_off(self) -> None:
        """Move the next frame's due time by one gap, without looking."""
        self._due_s, self._early = self._due_s + self._gap_s, None

    def end_at(self, max_tokens: int) -> None:
        """Lower the answer's limit. No due time moves, so a last frame may be short."""
        self._limit_tokens = min(self._limit_tokens, max_tokens)
        self._size_frame()

    def _look(self, answer: Answer) -> bool:
        """Take the look that is due at `look_at_s`. Return whether it releases the frame."""
        if self._early:
            return self._look_early(self._early, answer)
        if self._rung is not None:
            return self._look_again(self._rung, answer)
        return self._look_when_due(answer)

    def _is_here(self, answer: Answer, at_s: float) -> bool:
        """Read the secret. A frame is not here before its level is, or that lag would be free."""
        self._found_tokens = answer.tokens_here(self.frame_tokens)
        return self._found_tokens > 0 and self._levels.at(at_s) is not None

    def _look_early(self, early: EarlyLook, answer: Answer) -> bool:
        self.was_early = self.purse.take(early.look, lambda: self._is_here(answer, early.due_s))
        self.early_microbits, self._early = early.look.prices[self.was_early], None
        if not (self.was_early and early.releases):
            return False
        self._due_s = early.due_s
        return self._release(early.due_s)

    def _look_when_due(self, answer: Answer) -> bool:
        """Find the frame on time, or slip. A frame that a higher level puts off is on time too."""
        level = self._level

        def is_on_time() -> bool:
            nonlocal level
            is_here = self._is_here(answer, self._due_s)
            if self.released_tokens and self._awaited_tokens == 1:
                return is_here  # a single gap is too short to follow a level
            if (peak := self._levels.peak(self._planned_s, self._due_s)) is None:
                return False
            level = max(level, peak)
            return is_here or level > self._level

        if not self.purse.take(self._tariff.due_look, is_on_time):
            self.slips, self._rung, self._punctual_run = self.slips + 1, 0, 0
            return False
        if level > self._level:
            self._follow_rise(level)
            return False
        if self._slowdown > 1:
            run = self._punctual_run + self._found_tokens
            halvings, self._punctual_run = divmod(run, PUNCTUAL_TOKENS_TO_SPEED_UP)
            self._slowdown = max(self._slowdown >> halvings, 1)
        return self._release(self._due_s)

    def _look_again(self, rung: int, answer: Answer) -> bool:
        at_s = self.look_at_s
        if self.purse.take(RUNG_LOOK, lambda: self._is_here(answer, at_s)):
            self._slowdown = min(2 * self._slowdown, MAX_SLOWDOWN)
            return self._release(at_s)
        if rung + 1 < self._tariff.rungs(self._gap_s):
            self._rung = rung + 1
        else:
            self.ending = Ending.GAVE_UP
        return False

    def _follow_rise(self, level: int) -> None:
        schedule, work_s = self._tariff.schedule, self._pacing.backed_work_s
        if not self.released_tokens:
            self._due_s += schedule.first_s(level, work_s) - schedule.first_s(self._level, work_s)
        self._due_s += self._rest_s(level) - self._rest_s(self._level)
        self._level = level

    def _release(self, at_s: float) -> bool:
        """Count the frame that was found, and set the next one's due time. Return True."""
        # So that a punctual answer costs the same in frames of any size.
        if self._found_tokens > 1:
            self.purse.pay_extra((self._found_tokens - 1) * self._tariff.punctual_microbits)
        self.released_tokens += self._found_tokens
        self._plan_frame(at_s, level := self._levels.at(at_s) or 0)
        # Counted from the scheduled time: the actual one would pile up the front's jitter.
        self.last_due_s, self._rung = self._due_s, None
        self._due_s = at_s + self._gap_s
        if self._awaited_tokens > 1:
            self._due_s += self._rest_s(level)
        return True

    def _plan_frame(self, at_s: float, level: int) -> None:
        context_tokens = self._pacing.prompt_tokens + self.released_tokens
        self._gap_s = self._tariff.schedule.gap_s(context_tokens, level) * self._slowdown
        self._planned_s, self._level = at_s, level
        self._awaited_tokens = self._pacing.framing.awaited(self._max_tokens, self.released_tokens)
        self._size_frame()

    def _size_frame(self) -> None:
        """Set how many tokens the next look asks for, and the most that its frame can cost."""
        tokens = min(self._awaited_tokens, self._limit_tokens - self.released_tokens)
        if tokens != self.frame_tokens:
            self.frame_tokens = tokens
            self._frame_microbits = self._tariff.hold_microbits(tokens - 1)

    def _rest_s(self, level: int) -> float:
        """Return the time from a frame's first token to its last: the sum of the gaps between."""
        if (tokens := self._awaited_tokens) <= 1:
            return 0
        middle = self._pacing.prompt_tokens + self.released_tokens + tokens / 2
        return (tokens - 1) * self._tariff.schedule.gap_s(middle, level) * self._slowdown
