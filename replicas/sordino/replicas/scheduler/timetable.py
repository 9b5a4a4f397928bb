"""The engine's estimate of when the gate looks for one request's next token. It errs early."""

import math

from sordino.metering.bound.schedule import MAX_SLOWDOWN, PUNCTUAL_TOKENS_TO_SPEED_UP
from sordino.replicas.protocol.deadlines import Deadlines, LevelChange

_SKEW_S = 0.03  # between the replica's idea of when a level begins and the gate's


class Timetable:
    """One request's due times, on the replica's clock."""

    def __init__(self, deadlines: Deadlines, received_s: float, is_resumed: bool = False) -> None:
        self.deadlines, self.schedule = deadlines, deadlines.schedule
        self.due_s = received_s + deadlines.first_due_s  # of its next token
        self.promised_s = self.due_s  # or later, where the party's prompt clock says so
        self.first_due_s = -math.inf if is_resumed else self.due_s
        self.slipped = False
        self._cold_due_s: float | None = None  # set while it aims at an early look
        self._first_level = self._old_level = deadlines.level
        self._slowdown, self._punctual_run = 1, 0
        self._changed_at_s = -math.inf
        self._set_level(deadlines.level)

    def aim_early(self, cached_tokens: int) -> None:
        """Aim at the request's early look, if it has one and enough of its prompt is cached."""
        early = self.deadlines.early
        if early and cached_tokens >= early.cached_tokens and self.first_due_s == self.due_s:
            self._cold_due_s = self.due_s
            self.due_s = self.promised_s = self.first_due_s = self.due_s - early.sooner_s

    def pass_time(self, now_s: float) -> None:
        """Fall back to the usual due time once an early look has passed. That is no slip."""
        if self._cold_due_s is None or not (early := self.deadlines.early):
            return
        frame_s = (early.frame_tokens - 1) * self.schedule.gap_s(level=self._first_level)
        if now_s > self.first_due_s + frame_s:
            self.due_s += self._cold_due_s - self.first_due_s
            self.first_due_s, self._cold_due_s = self._cold_due_s, None
            self.promised_s = max(self.promised_s, self.due_s)

    def advance(self, context_tokens: int, now_s: float, ends_frame: bool = True) -> None:
        """Move on to the next token's due time. Only a frame's last token can slip."""
        self.pass_time(now_s)
        if ends_frame:
            self._cold_due_s = None
        if ends_frame and now_s > self.due_s:
            self.slipped, self._punctual_run, self.due_s = True, 0, now_s
            # Around a change of level it errs so early that the gate may not have slipped.
            if not self.schedule.adapts:
                self._slowdown = min(2 * self._slowdown, MAX_SLOWDOWN)
        else:
            self._punctual_run += 1
            if self._punctual_run == PUNCTUAL_TOKENS_TO_SPEED_UP:
                self._slowdown, self._punctual_run = max(self._slowdown // 2, 1), 0
        level = self.level
        if self.due_s < self._changed_at_s + _SKEW_S:
            level = min(level, self._old_level)
        self.due_s += self._slowdown * self.schedule.gap_s(context_tokens, level)
        self.promised_s = self.due_s

    def follow(self, change: LevelChange) -> None:
        """Take up a new level. A rise puts off a first token, and any change rescales the slack."""
        old, new, old_gap_s = self.level, change.level, self.gap_s
        if new == old or not self.schedule.adapts:
            return
        self._old_level, self._changed_at_s = old, change.at_s
        self._set_level(new)
        lag_s = _SKEW_S + old_gap_s if new > old else -_SKEW_S
        start_s = max(self.first_due_s, change.at_s + lag_s)
        shift_s = max(0, self.due_s - start_s) * (self.gap_s / old_gap_s - 1)
        is_put_off = new > self._first_level and self.first_due_s > change.at_s + _SKEW_S
        if is_put_off and self._cold_due_s is None:
            later_s = self._first_later_s(new)
            self._first_level = new
            self.first_due_s += later_s
            shift_s += later_s
        self.due_s += shift_s
        self.promised_s += shift_s

    def first_due_at(self, level: int) -> float:
        """Return when its first token would be due, had the pool been at that level all along.

        Leeway outlasts a level, so a request that has any keeps the time that it was given.
        """
        first_due_s = self.first_due_s if self._cold_due_s is None else self._cold_due_s
        if level == self._first_level or (level < self._first_level and self.schedule.leeway_s):
            return first_due_s
        return first_due_s + self._first_later_s(level)

    def _first_later_s(self, level: int) -> float:
        return self.deadlines.put_off_s(self._first_level, level)

    def _set_level(self, level: int) -> None:
        """Note the level, with the two times that every step reads."""
        self.level = level
        self.gap_s = self.schedule.gap_s(level=level)
        self.notice_s = self.deadlines.notice_s(level)
