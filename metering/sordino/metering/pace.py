"""A pool's public schedule, and the price of each look at it."""

import math
from dataclasses import dataclass
from functools import cached_property

from sordino.metering.budget import MICROBITS_PER_BIT, Admission

RUNG_MICROBITS = MICROBITS_PER_BIT  # the same for both outcomes: 1/2 + 1/2
# A look at a budget group finds room, or a lack of one of four things: 4 / 2**12 + (1 - 2**-10).
GROUP_REFUSAL_MICROBITS = 12 * MICROBITS_PER_BIT
GROUP_ROOM_MICROBITS = math.ceil(-math.log2(1 - 2**-10) * MICROBITS_PER_BIT)


@dataclass(frozen=True)
class Pace:
    first_ms: float
    prompt_token_ms: float
    token_ms: float

    def first_due_s(self, arrival_s: float, prompt_tokens: int, admission: Admission) -> float:
        work_ms = self.prompt_token_ms * (prompt_tokens - admission.expected_cached_tokens)
        return arrival_s + admission.delay_s + (work_ms + self.first_ms) / 1000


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

    def rungs(self, gap_s: float) -> int:
        """Rung j is `gap_s * 2 ** j` late. The last is the first at or past `give_up_s`."""
        last = 0
        while gap_s * 2**last < self.give_up_s:
            last += 1
        return last + 1

    @cached_property
    def cover_microbits(self) -> int:
        """The most that one token's looks can cost. The shortest gap has the most rungs."""
        return self.slip_microbits + self.rungs(self.pace.token_ms / 1000) * RUNG_MICROBITS

    def hold_microbits(self, tokens: int) -> int:
        return tokens * self.punctual_microbits + self.cover_microbits
