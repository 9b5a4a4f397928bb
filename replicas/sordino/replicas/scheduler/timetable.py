"""The engine's estimate of when the gate looks for one request's next token. It errs early."""

import math

from sordino.replicas.protocol.deadlines import Deadlines, LevelChange

# As at the gate: a slip doubles a stream's gap, and a run of punctual tokens halves it.
_WIDEST_GAP = 8
_PUNCTUAL_RUN = 16
_SKEW_S = 0.03  # between the replica's idea of when a level begins and the gate's


class Timetable:
    def __init__(self, deadlines: Deadlines, received: float, is_resumed: bool = False) -> None:
        self.deadlines = deadlines
        self.due = received + deadlines.first_due_s
        self.promised = self.due  # or later, where the party's prompt clock says so
        self.first_due = -math.inf if is_resumed else self.due
        self.slipped = False
        self._cold_due: float | None = None  # set while it aims at an early look
        self._first_level, self._slowdown, self._punctual_run = deadlines.level, 1, 0
        self.level = self._old_level = deadlines.level
        self._changed_at_s = -math.inf

    @property
    def gap_s(self) -> float:
        return self.deadlines.gap_at(self.level)

    @property
    def notice_s(self) -> float:
        return self.deadlines.notice_at(self.level)

    def aim_early(self, cached_tokens: int) -> None:
        """A prompt that is not cached after all makes no haste."""
        early = self.deadlines.early
        if early and cached_tokens >= early.cached_tokens and self.first_due == self.due:
            self._cold_due = self.due
            self.due = self.promised = self.first_due = self.due - early.sooner_s

    def pass_time(self, now: float) -> None:
        """An early look that finds nothing is no slip."""
        if self._cold_due is None or not (early := self.deadlines.early):
            return
        if now > self.first_due + (early.frame_tokens - 1) * self.deadlines.gap_at(
            self._first_level
        ):
            self.due += self._cold_due - self.first_due
            self.first_due, self._cold_due = self._cold_due, None
            self.promised = max(self.promised, self.due)

    def advance(self, context_tokens: int, now: float, ends_frame: bool = True) -> None:
        """A token is made. Each keeps its own due time, but only a frame's last can slip."""
        self.pass_time(now)
        if ends_frame:
            self._cold_due = None
        if ends_frame and now > self.due:
            self.slipped, self._punctual_run = True, 0
            # Around a change of level it errs so early that the gate may not have slipped.
            widest = 1 if self.deadlines.adapts else _WIDEST_GAP
            self._slowdown, self.due = min(2 * self._slowdown, widest), now
        else:
            self._punctual_run += 1
            if self._punctual_run == _PUNCTUAL_RUN:
                self._slowdown, self._punctual_run = max(self._slowdown // 2, 1), 0
        level = self.level
        if self.due < self._changed_at_s + _SKEW_S:
            level = min(level, self._old_level)
        self.due += self._slowdown * self.deadlines.gap_at(level, context_tokens)
        self.promised = self.due

    def follow(self, change: LevelChange) -> None:
        """A rise puts off a first token, and any change rescales the slack that it has banked."""
        deadlines, old, new = self.deadlines, self.level, change.level
        if new == old or not deadlines.adapts:
            return
        self._old_level, self.level, self._changed_at_s = old, new, change.at_s
        lag_s = _SKEW_S + deadlines.gap_at(old) if new > old else -_SKEW_S
        start = max(self.first_due, change.at_s + lag_s)
        shift = max(0, self.due - start) * (deadlines.gap_at(new) / deadlines.gap_at(old) - 1)
        if new > self._first_level and self.first_due > change.at_s + _SKEW_S:
            later = deadlines.first_at(new) - deadlines.first_at(self._first_level)
            if self._cold_due is None:
                self._first_level = new
                self.first_due += later
                shift += later
        self.due += shift
        self.promised += shift

    def first_due_at(self, level: int) -> float:
        """Had the pool been at that level all along. Leeway outlasts a level, so it is kept."""
        deadlines = self.deadlines
        level = max(level, self._first_level) if deadlines.leeway_s else level
        first_due = self.first_due if self._cold_due is None else self._cold_due
        return first_due + deadlines.first_at(level) - deadlines.first_at(self._first_level)
