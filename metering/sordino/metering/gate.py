"""One stream's gate: when to look for the next token, and what each look costs.

The only input from a replica is the one boolean given to `look`. docs/leakage.md has the proof.
"""

from collections.abc import Iterable
from enum import Enum, auto

from sordino.metering.pace import RUNG_MICROBITS, Tariff

MAX_SLOWDOWN = 8
PUNCTUAL_TOKENS_TO_SPEED_UP = 16


class Verdict(Enum):
    RELEASE = auto()
    WAIT = auto()
    GIVE_UP = auto()


class Gate:
    def __init__(self, tariff: Tariff, first_due_s: float, max_tokens: int) -> None:
        self.spent_microbits = 0
        self.slips = 0
        self._tariff = tariff
        self._tokens_left = max_tokens
        self._due_s = first_due_s
        self._rung: int | None = None  # None until the token slips
        self._slowdown = 1
        self._punctual_run = 0

    @property
    def due_s(self) -> float:
        return self._due_s

    @property
    def look_at_s(self) -> float:
        if self._rung is None:
            return self._due_s
        return self._due_s + self._gap_s * (1 << self._rung)

    @property
    def wanted_microbits(self) -> int:
        """The hold that sees the stream to its end if the next look releases and none slips."""
        slipped = self._rung is not None
        spent = self.spent_microbits + (RUNG_MICROBITS if slipped else 0)
        tokens = self._tokens_left - slipped
        return spent + (self._tariff.hold_microbits(tokens) if tokens > 0 else 0)

    def may_look(self, held_microbits: int) -> bool:
        """A token's looks start only if all of them can be paid for, whatever they find."""
        return (
            self._rung is not None
            or held_microbits - self.spent_microbits >= self._tariff.cover_microbits
        )

    def put_off(self) -> None:
        """Moves the next token's due time by one gap, without looking."""
        self._due_s += self._gap_s

    def look(self, token_is_here: bool) -> Verdict:
        """Charges for the look due at `look_at_s`, whether or not anything is then sent."""
        if self._rung is None:
            return self._release_punctual() if token_is_here else self._slip()
        self.spent_microbits += RUNG_MICROBITS
        if token_is_here:
            return self._release(slowdown=min(2 * self._slowdown, MAX_SLOWDOWN))
        if self._rung + 1 >= self._tariff.rungs(self._gap_s):
            return Verdict.GIVE_UP
        self._rung += 1
        return Verdict.WAIT

    @property
    def _gap_s(self) -> float:
        return self._tariff.pace.token_ms / 1000 * self._slowdown

    def _slip(self) -> Verdict:
        self.spent_microbits += self._tariff.slip_microbits
        self.slips += 1
        self._rung = 0
        self._punctual_run = 0
        return Verdict.WAIT

    def _release_punctual(self) -> Verdict:
        self.spent_microbits += self._tariff.punctual_microbits
        self._punctual_run += 1
        if self._punctual_run % PUNCTUAL_TOKENS_TO_SPEED_UP == 0:
            return self._release(slowdown=max(self._slowdown // 2, 1))
        return self._release(self._slowdown)

    def _release(self, slowdown: int) -> Verdict:
        # Counted from the scheduled time: the actual one would pile up the front's jitter.
        released_at_s = self.look_at_s
        self._slowdown = slowdown
        self._due_s = released_at_s + self._gap_s
        self._rung = None
        self._tokens_left -= 1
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
