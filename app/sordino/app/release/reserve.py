"""How many of an answer's tokens are held in the ledger, as the answer grows."""

from dataclasses import dataclass
from typing import Self

FIRST_TOKENS = 1024
STEP_TOKENS = 256  # it must exceed a frame, and leave the ledger time to answer

_FIRST_PART_OF_BUDGET = 4


@dataclass(frozen=True)
class Reserve:
    """It follows from the request, the config and the number of tokens released."""

    first_tokens: int  # held by Admit
    max_tokens: int

    @classmethod
    def whole(cls, max_tokens: int) -> Self:
        """Hold all that the request asked for, so that it is refused rather than cut short."""
        return cls(max_tokens, max_tokens)

    @classmethod
    def growing(cls, max_tokens: int, budget_tokens: int) -> Self:
        """Hold the start of an answer whose length the request left open.

        `budget_tokens` is what a full bucket would leave for it. A small budget is not held whole,
        or no request could start until the bucket was full again.
        """
        affordable = max(1, budget_tokens // _FIRST_PART_OF_BUDGET)
        return cls(min(FIRST_TOKENS, affordable, max_tokens), max_tokens)

    def wanted_tokens(self, released_tokens: int) -> int:
        """Return how many to hold: whole steps more than at first, and at least a step ahead."""
        missing = max(0, released_tokens + STEP_TOKENS - self.first_tokens)
        steps = -(-missing // STEP_TOKENS)
        return min(self.first_tokens + steps * STEP_TOKENS, self.max_tokens)
