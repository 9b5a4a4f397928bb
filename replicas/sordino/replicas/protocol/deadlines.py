"""When the gate will look for a request's tokens, and what a replica answers about its load."""

from dataclasses import dataclass
from typing import NamedTuple


class EarlyDue(NamedTuple):
    sooner_s: float  # than the first due time
    cached_tokens: int  # that it takes to be ready by then
    frame_tokens: int = 1  # that it looks for


@dataclass(frozen=True)
class Deadlines:
    first_due_s: float  # counted from when the replica receives the request
    # The pace, at level 0.
    token_s: float
    first_s: float
    prompt_token_s: float
    prompt_lanes: float  # the speed of its party's prompt clock
    prompt_pair_s: float = 0
    context_token_s: float = 0
    burst_s: float = 0  # how far its prompt clock may run ahead before it delays anything
    early: EarlyDue | None = None
    level: int = 0  # of its arrival
    levels: tuple[tuple[float, float], ...] = ((1, 1),)  # times `first_s`, and times the gap
    leeway_s: float = 0  # more for its first token, which levels widen like a gap
    pool_gaps: tuple[float, ...] = ()  # the default tier's factors for the gap, if not its own
    cached_tokens: int = 0  # of its prompt, as the front hopes

    @property
    def adapts(self) -> bool:
        return len(self.levels) > 1

    def first_at(self, level: int) -> float:
        return self.notice_at(level) + self.leeway_s * self._factors(level)[1]

    def notice_at(self, level: int) -> float:
        """The time that a new request gives the engine, if it has no leeway."""
        return self.first_s * self._factors(level)[0]

    def gap_at(self, level: int, context_tokens: int = 0) -> float:
        gap_s = self.token_s + self.context_token_s * context_tokens
        return gap_s * self._factors(level)[1]

    def pool_gap_at(self, level: int) -> float:
        return self.pool_gaps[level] if self.pool_gaps else self._factors(level)[1]

    def work_s(self, tokens: int, cached_tokens: int) -> float:
        pairs = (tokens**2 - cached_tokens**2) / 2
        return self.prompt_token_s * (tokens - cached_tokens) + self.prompt_pair_s * pairs

    def _factors(self, level: int) -> tuple[float, float]:
        return self.levels[min(level, len(self.levels) - 1)]


class LevelChange(NamedTuple):
    """The pool's latest, on the replica's clock. It may lie a little ahead."""

    level: int
    at_s: float


class Load(NamedTuple):
    need: int = 0  # the lowest level at which none of its tokens would slip
    busy_s: float = 0  # work that a new request would compete with
