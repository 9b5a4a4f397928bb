"""A pool's public schedule, and the price of each look at it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from sordino.metering.budget import MICROBITS_PER_BIT
from sordino.metering.levels.ladder import LEVELS, Level, microbits_for

RUNG_MICROBITS = MICROBITS_PER_BIT  # the same for both outcomes: 1/2 + 1/2
# A look at a budget group finds room, or a lack of one of four things: 4 / 2**12 + (1 - 2**-10).
GROUP_REFUSAL_MICROBITS = 12 * MICROBITS_PER_BIT
GROUP_ROOM_MICROBITS = microbits_for(1 - 2**-10)
EARLY_MICROBITS = 8 * MICROBITS_PER_BIT  # the most that an early look can cost


@dataclass(frozen=True)
class Pace:
    """At level 0. Attention makes a token dearer for each one before it, hence the last two."""

    first_ms: float
    prompt_token_ms: float
    token_ms: float
    prompt_pair_us: float = 0  # for each pair of a prompt's token and one before it
    context_token_us: float = 0  # added to a gap, for each token so far

    ladder: ClassVar[tuple[Level, ...]] = LEVELS
    leeway_s: ClassVar[float] = 0  # more for a first token, which levels widen like a gap

    def work_s(self, prompt_tokens: int, cached_tokens: int = 0) -> float:
        pairs = (prompt_tokens**2 - cached_tokens**2) / 2
        tokens = prompt_tokens - cached_tokens
        return (self.prompt_token_ms * tokens + self.prompt_pair_us * pairs / 1000) / 1000

    def first_s(self, level: int = 0) -> float:
        step = self.ladder[level]
        return self.first_ms * step.first / 1000 + self.leeway_s * step.gap

    def gap_s(self, context_tokens: float = 0, level: int = 0) -> float:
        gap_ms = self.token_ms + self.context_token_us * context_tokens / 1000
        return gap_ms * self.ladder[level].gap / 1000


@dataclass(frozen=True)
class EarlyLook:
    """One look at the time when a first token would be due, were its prefix still cached."""

    due_s: float
    miss_chance: float  # from the tenant's own record, as it stood at Admit
    releases: bool = True  # else only its outcome counts, and the token keeps its due time

    def microbits(self, is_hit: bool) -> int:
        return microbits_for(1 - self.miss_chance if is_hit else self.miss_chance)


@dataclass(frozen=True)
class Tariff:
    """At every look, the prices p of the two outcomes satisfy sum(2 ** -p) <= 1."""

    pace: Pace
    late_bits: int = 16
    give_up_s: float = 120.0

    @property
    def slip_microbits(self) -> int:
        return self.late_bits * MICROBITS_PER_BIT

    @cached_property
    def punctual_microbits(self) -> int:
        """Never zero, or the position of a slip would carry bits that nobody paid for."""
        return math.ceil(-math.log1p(-(2.0**-self.late_bits)) / math.log(2) * MICROBITS_PER_BIT)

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
        """The most that one token's looks can cost. The shortest gap has the most rungs."""
        return self.slip_microbits + self.rungs(self.pace.token_ms / 1000) * RUNG_MICROBITS

    def hold_microbits(self, tokens: int) -> int:
        return tokens * self.punctual_microbits + self.cover_microbits
