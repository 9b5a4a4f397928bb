"""The public schedule: the pace, its levels and tiers, a prompt's work, and the sizes of frames.

It follows from the config and the level. The gate keeps to it, and replicas read what is due.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

Tier = Literal["priority", "default", "flex"]

# A slip doubles a stream's gap, up to this many times, and a run of punctual tokens halves it.
MAX_SLOWDOWN = 8
PUNCTUAL_TOKENS_TO_SPEED_UP = 16

MOST_FRAME_TOKENS = 64
PROMPT_HEADROOM = 2.0  # a calibrated level 0 allows a prompt this many times what it costs

_MOST_STRETCHED_S = 1.5  # of a prompt's work. A longer one has slack enough in its headroom
_UNARY_FRAME_PART = 8  # of the tokens before it
_LEAST_FIRST_MS = 100  # no tier's factor takes a first token below this
# With levels, a lane is this part of a replica, and narrows as the pool gets busier.
_LANE_PART, _NARROWEST_LANE_PART = 0.33, 0.125
_BURST_IN_FIRST_TOKENS = 32
_BURST_IN_LEEWAYS = 0.5


class Level(NamedTuple):
    first: float  # times the pace's first_ms
    prompt: float  # times its time for a prompt's work
    gap: float  # times its gap between tokens
    refusal: float = 0  # the chance that a request is refused


# A pool spends its time at the bottom. There a level gives each prompt time by its work, so that
# short ones pass long ones in a burst. Only a backlog delays every first token alike.
LEVELS = (
    Level(1, 1, 1),
    Level(1, 1.15, 1.3),
    Level(1, 1.4, 1.55),
    Level(1.05, 1.85, 1.75),
    Level(1.1, 2.7, 1.95),
    Level(1.15, 3.7, 2.25),
    Level(1.35, 4.6, 2.9),
    Level(1.9, 5, 4.6),
    Level(6, 5, 6.5),
    Level(72, 5, 8),
    Level(110, 5, 10, 1 / 3),
    Level(155, 5, 10, 2 / 3),
    Level(220, 5, 10, 0.95),
)
SLOWEST_SERVING = max(n for n, level in enumerate(LEVELS) if not level.refusal)


class TierTerms(NamedTuple):
    """How a tier's schedule follows from its pool's. The factors multiply the pool's pace."""

    ladder: tuple[Level, ...]
    prompt_factor: float = 1
    gap_factor: float = 1
    # At a fixed pace only. With levels, level 0 leaves no more than the time that a rise takes.
    fixed_first_factor: float = 1
    leeway_s: float = 0  # more time for a first token, which levels widen like a gap


# Its first tokens lag two levels behind. Its gaps lag by one alone, since the shortest gap limits
# every step of its replica.
_PRIORITY_LADDER = tuple(
    Level(*LEVELS[max(0, n - 2)][:2], *LEVELS[max(0, n - 1)][2:]) for n in range(len(LEVELS))
)
_FLEX_GAPS = (1, 1.3, 1.55, 1.9, 2.4, 3, 3.8, 5, 7, 10, 13, 16, 20)
_FLEX_LADDER = tuple(
    Level(level.first, 1, gap, refusal=float(level.refusal > 0))
    for level, gap in zip(LEVELS, _FLEX_GAPS, strict=True)
)
TIERS: dict[Tier, TierTerms] = {
    "priority": TierTerms(_PRIORITY_LADDER, fixed_first_factor=0.75),
    "default": TierTerms(LEVELS),
    "flex": TierTerms(_FLEX_LADDER, prompt_factor=2, gap_factor=3, leeway_s=15),
}


@dataclass(frozen=True)
class Pace:
    """The times at level 0. Attention makes a token dearer for each one before it.

    Redis and the signed log hold these fields by their names.
    """

    first_ms: float
    prompt_token_ms: float
    token_ms: float
    prompt_pair_us: float = 0  # for each pair of a prompt's token and one before it
    context_token_us: float = 0  # added to a gap, for each token so far


class PromptClock(NamedTuple):
    """Spaces out one tenant's prompts. Its reading is the time at which their work ends.

    lua/admit.lua keeps that reading for each tenant, by the same two rules.
    """

    speed: float  # a prompt moves it on by its work over this
    burst_s: float  # how far it may run ahead before it delays anything

    def delay_s(self, reading_s: float, now_s: float) -> float:
        return max(0, reading_s - now_s - self.burst_s)

    def advanced(self, reading_s: float, now_s: float, work_s: float) -> float:
        return max(now_s, reading_s) + work_s / self.speed


@dataclass(frozen=True)
class Schedule:
    """One tier's times in one pool, at every level."""

    pool_pace: Pace
    tier: Tier = "default"
    adapts: bool = False  # the pool has levels

    @cached_property
    def ladder(self) -> tuple[Level, ...]:
        return TIERS[self.tier].ladder

    @cached_property
    def leeway_s(self) -> float:
        return TIERS[self.tier].leeway_s

    @cached_property
    def pace(self) -> Pace:
        """The tier's own pace."""
        pace, terms = self.pool_pace, TIERS[self.tier]
        first_ms = pace.first_ms
        if not self.adapts:
            first_ms = max(first_ms * terms.fixed_first_factor, min(first_ms, _LEAST_FIRST_MS))
        return replace(
            pace,
            first_ms=first_ms,
            prompt_token_ms=pace.prompt_token_ms * terms.prompt_factor,
            prompt_pair_us=pace.prompt_pair_us * terms.prompt_factor,
            token_ms=pace.token_ms * terms.gap_factor,
            context_token_us=pace.context_token_us * terms.gap_factor,
        )

    def work_s(self, prompt_tokens: int, cached_tokens: int = 0) -> float:
        """Return the time allowed for the part of a prompt that is not cached."""
        pace, tokens = self.pace, prompt_tokens - cached_tokens
        pairs = (prompt_tokens**2 - cached_tokens**2) / 2
        return (pace.prompt_token_ms * tokens + pace.prompt_pair_us * pairs / 1000) / 1000

    def first_s(self, level: int = 0, work_s: float = 0) -> float:
        """Return the time allowed for a first token, if level 0 allows its prompt `work_s`."""
        step = self.ladder[level]
        first_s = self.pace.first_ms * step.first / 1000
        stretch_s = min(work_s, _MOST_STRETCHED_S) * (step.prompt - 1)
        return first_s + work_s + stretch_s + self.leeway_s * step.gap

    def gap_s(self, context_tokens: float = 0, level: int = 0) -> float:
        """Return the time between two tokens that have this many before them."""
        gap_ms = self.pace.token_ms + self.pace.context_token_us * context_tokens / 1000
        return gap_ms * self.ladder[level].gap / 1000

    def prompt_clock(self, lanes: int, level: int) -> PromptClock:
        """Return the clock of a tenant with this many lanes.

        Only levels, or a tier's leeway, can make the time for prompts that come at once.
        """
        leeway_burst_s = _BURST_IN_LEEWAYS * self.leeway_s
        if not self.adapts:
            return PromptClock(lanes, leeway_burst_s)
        gap = self.ladder[level].gap
        if self.leeway_s:
            return PromptClock(lanes / gap * PROMPT_HEADROOM, leeway_burst_s)
        lane = max(_NARROWEST_LANE_PART, _LANE_PART / gap**2)
        return PromptClock(lanes * lane * PROMPT_HEADROOM, _BURST_IN_FIRST_TOKENS * self.first_s())


class Framing(NamedTuple):
    """How an answer is cut into frames. It follows from the config and the kind of call alone."""

    tokens: int = 1
    is_unary: bool = False

    def size(self, before: int) -> int:
        """Return the size of the frame that has this many tokens before it.

        Nobody sees a unary call's frames, so they double as it goes on. An answer that ends within
        one waits for the rest of it, so none grows past an eighth of the tokens before it.
        """
        if not self.is_unary:
            return self.tokens
        most_times = min(before // _UNARY_FRAME_PART, MOST_FRAME_TOKENS) // self.tokens
        return self.tokens << max(0, most_times.bit_length() - 1)  # doubled as often as fits

    def ends_after(self, tokens: int) -> bool:
        return tokens % self.size(tokens - 1) == 0

    def awaited(self, max_tokens: int, before: int) -> int:
        """Return how many tokens' time a frame waits for. A stream keeps its beat to the end."""
        return min(self.size(before), max_tokens - before) if self.is_unary else self.size(before)
