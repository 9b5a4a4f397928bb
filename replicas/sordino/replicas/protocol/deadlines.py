"""When the gate will look for a request's tokens, and what a replica answers about its load."""

from dataclasses import dataclass
from typing import NamedTuple

from sordino.metering.bound.schedule import PromptClock, Schedule


class EarlyDue(NamedTuple):
    """A look that comes before the first due time, in case the prompt is still cached."""

    sooner_s: float  # than the first due time
    cached_tokens: int  # that it takes to be ready by then
    frame_tokens: int = 1  # that it looks for


@dataclass(frozen=True, kw_only=True)
class Deadlines:
    """One request's first due time, and the schedule that its gate follows from then on."""

    first_due_s: float  # counted from when the replica receives the request
    schedule: Schedule
    prompt_lanes: int = 1  # of its party
    level: int = 0  # of its arrival
    work_s: float = 0  # that level 0 allows its prompt
    early: EarlyDue | None = None
    cached_tokens: int = 0  # of its prompt, as far as the front can tell

    @property
    def prompt_clock(self) -> PromptClock:
        return self.schedule.prompt_clock(self.prompt_lanes, self.level)

    def level_in(self, pool_level: int) -> int:
        """Return the level that the request keeps to. At a fixed pace, that is always 0."""
        return pool_level if self.schedule.adapts else 0

    def put_off_s(self, from_level: int, to_level: int) -> float:
        """Return how much later its first token is due at one level than at another."""
        first_s = self.schedule.first_s
        return first_s(to_level, self.work_s) - first_s(from_level, self.work_s)

    def notice_s(self, level: int = 0) -> float:
        """Return the time that a new request gives the engine, leaving out its tier's leeway."""
        schedule = self.schedule
        return schedule.first_s(level) - schedule.leeway_s * schedule.ladder[level].gap


class PacedShare(NamedTuple):
    """What a replica keeps for paced requests, in a pool that has unpaced ones too.

    The times are those of level 0. A paced request may come at any moment, and expect them.
    """

    part: float  # of the engine's time, rows and cache
    notice_s: float  # for a first token
    gap_s: float


class LevelChange(NamedTuple):
    """The pool's latest change of level, on the replica's clock. It may lie a little ahead."""

    level: int
    at_s: float
    set_s: float = 0  # of the paid change that it follows from, which overrules any earlier one's


class Load(NamedTuple):
    """What a replica posts, for the choice of the level and for routing."""

    need: int = 0  # the lowest level at which none of its tokens would slip, had it held all along
    busy_s: float = 0  # work that a new request would compete with
    need_now: int = 0  # which may be lower, since its requests keep the time that they were given
