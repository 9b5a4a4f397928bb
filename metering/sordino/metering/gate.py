"""One stream's gate: when to look for the next frame, and what each look costs.

The only input from a replica is whether the frame is here. The pool has paid for the levels.
docs/leakage.md has the proof.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from sordino.metering.levels.history import FIXED, Levels
from sordino.metering.pace import RUNG_MICROBITS, EarlyLook, Tariff

MAX_SLOWDOWN = 8
PUNCTUAL_TOKENS_TO_SPEED_UP = 16


class Verdict(Enum):
    RELEASE = auto()
    WAIT = auto()
    GIVE_UP = auto()


class Start(NamedTuple):
    """The request's own facts that its gate follows."""

    prompt_tokens: int = 0
    arrival_s: float = 0
    level: int = 0  # of its arrival, and already part of its first due time
    early: EarlyLook | None = None
    awaited: Callable[[int], int] = lambda before: 1  # the tokens whose time a frame waits for


class Gate:
    def __init__(
        self,
        tariff: Tariff,
        first_due_s: float,
        max_tokens: int,
        start: Start = Start(),  # noqa: B008
        levels: Levels = FIXED,
    ) -> None:
        self.spent_microbits = self.early_microbits = 0
        self.slips = 0
        self.was_early: bool | None = None  # the outcome of its early look
        self.last_due_s = first_due_s  # of the frame that was last released
        self._tariff, self._start, self._levels = tariff, start, levels
        self._max_tokens, self.released = max_tokens, 0
        self._rung: int | None = None  # None until the frame slips
        self._slowdown = 1
        self._punctual_run = 0
        self._level: int  # that the next frame's due time is for
        self._schedule(start.arrival_s, start.level)
        self._due_s, self._early = first_due_s + self._rest_s(start.level), start.early
        if self._early:
            self._early = replace(self._early, due_s=self._early.due_s + self._rest_s(start.level))

    @property
    def look_at_s(self) -> float:
        if self._rung is None:
            return self._early.due_s if self._early else self._due_s
        return self._due_s + self._tariff.rung_late_s(self._gap_s, self._rung)

    @property
    def frame_tokens(self) -> int:
        """That the next look asks for, unless the answer ends sooner."""
        return min(self._awaited, self._max_tokens - self.released)

    def end_at(self, max_tokens: int) -> None:
        """Lower the answer's limit. No due time moves, so a last frame may be short."""
        self._max_tokens = min(self._max_tokens, max_tokens)

    def wanted_microbits(self, answer_tokens: int) -> int:
        """Return the hold for an answer this long, if the next look releases and none slips."""
        spent, tokens = self.spent_microbits, min(answer_tokens, self._max_tokens) - self.released
        if self._rung is not None:
            spent += RUNG_MICROBITS + (self.frame_tokens - 1) * self._tariff.punctual_microbits
            tokens -= self.frame_tokens
        return spent + (self._tariff.hold_microbits(tokens) if tokens > 0 else 0)

    @property
    def knows_level(self) -> bool:
        return self._levels.at(self.look_at_s) is not None

    def may_look(self, held_microbits: int) -> bool:
        """A frame's looks start only if all of them can be paid for, whatever they find."""
        dearest = self._tariff.hold_microbits(self.frame_tokens - 1)
        if self._early:
            dearest += max(map(self._early.microbits, (True, False)))
        return self._rung is not None or held_microbits - self.spent_microbits >= dearest

    def put_off(self) -> None:
        """Moves the next frame's due time by one gap, without looking."""
        self._due_s, self._early = self._due_s + self._gap_s, None

    def look(self, tokens: int) -> Verdict:
        """Charges for the look due at `look_at_s`, whether or not anything is then sent.

        `tokens` is how many the frame has if it is here, and else 0. A level that has yet to arrive
        is a frame that is not here. Else its lag would be unpriced.
        """
        at_s = self.look_at_s
        level = self._levels.at(at_s)
        found = level if tokens else None
        if self._early:
            return self._look_early(self._early, tokens, found)
        if self._rung is not None:
            return self._look_again(self._rung, tokens, found)
        if not self.released or self._awaited > 1:
            if (peak := self._levels.peak(self._scheduled_s, at_s)) is None:
                return self._slip()
            if peak > self._level:
                return self._follow_up(peak)
        if found is None:
            return self._slip()
        self.spent_microbits += self._tariff.punctual_microbits
        runs, self._punctual_run = divmod(self._punctual_run + tokens, PUNCTUAL_TOKENS_TO_SPEED_UP)
        self._slowdown = max(self._slowdown >> runs, 1)
        return self._release(at_s, tokens, found)

    def _look_early(self, early: EarlyLook, tokens: int, level: int | None) -> Verdict:
        self.was_early, self._early = level is not None, None
        self.early_microbits = early.microbits(self.was_early)
        self.spent_microbits += self.early_microbits
        if level is None or not early.releases:
            return Verdict.WAIT
        self._due_s = early.due_s
        return self._release(early.due_s, tokens, level)

    def _follow_up(self, level: int) -> Verdict:
        """The level has risen, so the frame waits. That takes a punctual look's place."""
        pace = self._tariff.pace
        self.spent_microbits += self._tariff.punctual_microbits
        if not self.released:
            self._due_s += pace.first_s(level) - pace.first_s(self._level)
        self._due_s += self._rest_s(level) - self._rest_s(self._level)
        self._level = level
        return Verdict.WAIT

    def _slip(self) -> Verdict:
        self.spent_microbits += self._tariff.slip_microbits
        self.slips += 1
        self._rung = 0
        self._punctual_run = 0
        return Verdict.WAIT

    def _look_again(self, rung: int, tokens: int, level: int | None) -> Verdict:
        self.spent_microbits += RUNG_MICROBITS
        if level is not None:
            self._slowdown = min(2 * self._slowdown, MAX_SLOWDOWN)
            return self._release(self.look_at_s, tokens, level)
        if rung + 1 >= self._tariff.rungs(self._gap_s):
            return Verdict.GIVE_UP
        self._rung = rung + 1
        return Verdict.WAIT

    def _release(self, at_s: float, tokens: int, level: int) -> Verdict:
        # More than the bound needs, so that a punctual answer costs the same in frames of any size.
        self.spent_microbits += (tokens - 1) * self._tariff.punctual_microbits
        self.released += tokens
        self._schedule(at_s, level)
        # Counted from the scheduled time: the actual one would pile up the front's jitter.
        self.last_due_s, self._rung = self._due_s, None
        self._due_s = at_s + self._gap_s + self._rest_s(level)
        return Verdict.RELEASE

    def _schedule(self, at_s: float, level: int) -> None:
        context_tokens = self._start.prompt_tokens + self.released
        self._gap_s = self._tariff.pace.gap_s(context_tokens, level) * self._slowdown
        self._scheduled_s, self._level = at_s, level
        self._awaited = self._start.awaited(self.released)

    def _rest_s(self, level: int) -> float:
        """From a frame's first token to its last: the sum of the gaps between them."""
        if self._awaited <= 1:
            return 0
        middle = self._start.prompt_tokens + self.released + self._awaited / 2
        return (self._awaited - 1) * self._tariff.pace.gap_s(middle, level) * self._slowdown


def wait_in_vain(gate: Gate, until_s: float) -> bool:
    """Takes the looks due by then, for a frame that never came. True if the gate gave up."""
    while gate.look_at_s <= until_s:
        if gate.look(0) is Verdict.GIVE_UP:
            return True
    return False


def replay(gate: Gate, ready_times_s: Sequence[float]) -> list[float]:
    """When tokens that were ready at these times would have been released, bits permitting."""
    released_s: list[float] = []
    while frame := ready_times_s[len(released_s) : len(released_s) + gate.frame_tokens]:
        verdict = Verdict.WAIT
        while verdict is Verdict.WAIT:
            look_at_s = gate.look_at_s
            verdict = gate.look(len(frame) * (frame[-1] <= look_at_s))
        if verdict is Verdict.GIVE_UP:
            break
        released_s += [look_at_s] * len(frame)
    return released_s
