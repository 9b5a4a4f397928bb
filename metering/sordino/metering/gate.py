"""One stream's gate: when to look for the next token, and what each look costs.

The only input from a replica is the one boolean given to `look`. The pool has paid for the levels.
docs/leakage.md has the proof.
"""

from collections.abc import Iterable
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
        self.last_due_s = first_due_s  # of the token that was last released
        self._tariff, self._start, self._levels = tariff, start, levels
        self._max_tokens, self._released = max_tokens, 0
        self._due_s, self._early, self._first_level = first_due_s, start.early, start.level
        self._rung: int | None = None  # None until the token slips
        self._slowdown = 1
        self._gap_s = tariff.pace.gap_s(start.prompt_tokens, start.level)
        self._punctual_run = 0

    @property
    def look_at_s(self) -> float:
        if self._rung is None:
            return self._early.due_s if self._early else self._due_s
        return self._due_s + self._gap_s * (1 << self._rung)

    @property
    def wanted_microbits(self) -> int:
        """The hold that sees the stream to its end if the next look releases and none slips."""
        slipped = self._rung is not None
        spent = self.spent_microbits + (RUNG_MICROBITS if slipped else 0)
        tokens = self._max_tokens - self._released - slipped
        return spent + (self._tariff.hold_microbits(tokens) if tokens > 0 else 0)

    @property
    def knows_level(self) -> bool:
        return self._levels.at(self.look_at_s) is not None

    def may_look(self, held_microbits: int) -> bool:
        """A token's looks start only if all of them can be paid for, whatever they find."""
        dearest = self._tariff.cover_microbits
        if self._early:
            dearest += max(map(self._early.microbits, (True, False)))
        return self._rung is not None or held_microbits - self.spent_microbits >= dearest

    def put_off(self) -> None:
        """Moves the next token's due time by one gap, without looking."""
        self._due_s, self._early = self._due_s + self._gap_s, None

    def look(self, token_is_here: bool) -> Verdict:
        """Charges for the look due at `look_at_s`, whether or not anything is then sent.

        A level that has yet to arrive is a token that is not here. Else its lag would be unpriced.
        """
        at_s = self.look_at_s
        level = self._levels.at(at_s)
        found = level if token_is_here else None
        if self._early:
            return self._look_early(self._early, found)
        if self._rung is not None:
            return self._look_again(self._rung, found)
        if not self._released:
            if (peak := self._levels.peak(self._start.arrival_s, at_s)) is None:
                return self._slip()
            if peak > self._first_level:
                return self._follow_up(peak)
        if found is None:
            return self._slip()
        self.spent_microbits += self._tariff.punctual_microbits
        self._punctual_run += 1
        if self._punctual_run % PUNCTUAL_TOKENS_TO_SPEED_UP == 0:
            self._slowdown = max(self._slowdown // 2, 1)
        return self._release(at_s, found)

    def _look_early(self, early: EarlyLook, level: int | None) -> Verdict:
        self.was_early, self._early = level is not None, None
        self.early_microbits = early.microbits(self.was_early)
        self.spent_microbits += self.early_microbits
        if level is None:
            return Verdict.WAIT
        self._due_s = early.due_s
        return self._release(early.due_s, level)

    def _follow_up(self, level: int) -> Verdict:
        """The level has risen, so the first token waits. That takes a punctual token's place."""
        pace = self._tariff.pace
        self.spent_microbits += self._tariff.punctual_microbits
        self._due_s += pace.first_s(level) - pace.first_s(self._first_level)
        self._first_level = level
        return Verdict.WAIT

    def _slip(self) -> Verdict:
        self.spent_microbits += self._tariff.slip_microbits
        self.slips += 1
        self._rung = 0
        self._punctual_run = 0
        return Verdict.WAIT

    def _look_again(self, rung: int, level: int | None) -> Verdict:
        self.spent_microbits += RUNG_MICROBITS
        if level is not None:
            self._slowdown = min(2 * self._slowdown, MAX_SLOWDOWN)
            return self._release(self.look_at_s, level)
        if rung + 1 >= self._tariff.rungs(self._gap_s):
            return Verdict.GIVE_UP
        self._rung = rung + 1
        return Verdict.WAIT

    def _release(self, at_s: float, level: int) -> Verdict:
        self._released += 1
        context_tokens = self._start.prompt_tokens + self._released
        self._gap_s = self._tariff.pace.gap_s(context_tokens, level) * self._slowdown
        # Counted from the scheduled time: the actual one would pile up the front's jitter.
        self.last_due_s, self._due_s, self._rung = self._due_s, at_s + self._gap_s, None
        return Verdict.RELEASE


def wait_in_vain(gate: Gate, until_s: float) -> bool:
    """Takes the looks due by then, for a token that never came. True if the gate gave up."""
    while gate.look_at_s <= until_s:
        if gate.look(token_is_here=False) is Verdict.GIVE_UP:
            return True
    return False


def replay(gate: Gate, ready_times_s: Iterable[float]) -> list[float]:
    """When tokens that were ready at these times would have been released, bits permitting."""
    released_s: list[float] = []
    for ready_s in ready_times_s:
        verdict = Verdict.WAIT
        while verdict is Verdict.WAIT:
            look_at_s = gate.look_at_s
            verdict = gate.look(ready_s <= look_at_s)
        if verdict is Verdict.GIVE_UP:
            break
        released_s.append(look_at_s)
    return released_s
