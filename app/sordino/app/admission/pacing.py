"""A paced request's times, as its gate and its replica are told them. Public facts only."""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from sordino.app.admission.flex_window import SCOUT_AT
from sordino.app.admission.tiers import FlexPace
from sordino.metering.budget import Admission
from sordino.metering.gate import Gate, Start
from sordino.metering.levels.history import Levels
from sordino.metering.levels.ladder import LEVELS, Level
from sordino.metering.pace import EarlyLook, Pace, Tariff
from sordino.replicas.protocol.deadlines import Deadlines, EarlyDue
from sordino.replicas.protocol.framing import Framing
from sordino.replicas.protocol.request import Spill

PROMPT_HEADROOM = 2.5  # a calibrated level 0 allows a prompt this many times what it costs

# With levels, a lane is this part of a replica, and narrows as the pool gets busier.
_LANE, _NARROWEST_LANE = 0.33, 0.125
_BURST = 4  # times first_s
_PATIENCE = 0.4  # of first_s
_TYPICAL_ROWS = 0.05  # of first_s: what a new stream adds to its replica's load
_FLEX_LANE = 1.0  # at level 0, and half that in work, since its pace allows a prompt twice as long
_FLEX_BURST = 0.5  # of its leeway
_POOL_GAPS = tuple(level.gap for level in LEVELS)


class PromptClock(NamedTuple):
    speed: float  # a prompt moves it on by its work over this
    burst_s: float  # how far it may run ahead before it delays anything


def prompt_clock(pace: Pace, lanes: int, level: int | None) -> PromptClock:
    """Only levels can make the time for prompts that come at once. `level` is None without them."""
    if level is None:
        return PromptClock(lanes, _FLEX_BURST * pace.leeway_s)
    gap = pace.ladder[level].gap
    if isinstance(pace, FlexPace):
        return PromptClock(lanes * _FLEX_LANE / gap * PROMPT_HEADROOM, _FLEX_BURST * pace.leeway_s)
    lane = max(_NARROWEST_LANE, _LANE / gap**2)
    return PromptClock(lanes * lane * PROMPT_HEADROOM, _BURST * pace.first_s())


@cache
def _factors(ladder: tuple[Level, ...]) -> tuple[tuple[float, float], ...]:
    return tuple((level.first, level.gap) for level in ladder)


@dataclass(frozen=True)
class Pacing:
    pace: Pace
    arrival_s: float
    prompt_tokens: int
    admission: Admission
    public_tokens: int = 0
    level: int | None = None  # of its arrival. None: the pool has no levels
    framing: Framing = Framing()  # noqa: RUF009
    scout_chance: float = 0  # of a miss, if it scouts for its flex window
    load_s: float = 0  # for its adapter

    @property
    def first_due_s(self) -> float:
        start_s = (
            self.arrival_s + self.load_s + self.admission.delay_s + self.admission.miss_delay_s
        )
        return start_s + self._work_s(self.admission.expected_cached_tokens) + self._first_s

    def gate(self, tariff: Tariff, max_tokens: int, levels: Levels) -> Gate:
        early = None
        if due := self._early():
            early = EarlyLook(self.first_due_s - due.sooner_s, self.admission.miss_chance)
        if self.scout_chance:
            at_s = self.first_due_s - (1 - SCOUT_AT) * self._first_s
            early = EarlyLook(at_s, self.scout_chance, releases=False)
        awaited = partial(self.framing.awaited, max_tokens)
        start = Start(self.prompt_tokens, self.arrival_s, self.level or 0, early, awaited)
        return Gate(tariff, self.first_due_s, max_tokens, start, levels)

    def deadlines(self, now_s: float, lanes: int) -> Deadlines:
        pace, adapts = self.pace, self.level is not None
        clock, factors = prompt_clock(pace, lanes, self.level), _factors(pace.ladder)
        return Deadlines(
            first_due_s=self.first_due_s - now_s,
            token_s=pace.gap_s(),
            first_s=pace.first_ms / 1000,
            prompt_token_s=pace.prompt_token_ms / 1000,
            prompt_lanes=clock.speed,
            prompt_pair_s=pace.prompt_pair_us / 1e6,
            context_token_s=pace.context_token_us / 1e6,
            burst_s=clock.burst_s,
            early=self._early(),
            level=self.level or 0,
            levels=factors if adapts else factors[:1],
            leeway_s=pace.leeway_s,
            pool_gaps=() if pace.ladder is LEVELS else _POOL_GAPS,
            cached_tokens=self.prompt_tokens - self.uncached_tokens,
        )

    @property
    def uncached_tokens(self) -> int:
        return self.prompt_tokens - self.public_tokens - self._hoped_tokens

    def spill(self) -> Spill | None:
        if self.pace.leeway_s:  # it outlasts whatever a replica is busy with now
            return None
        warm_s = self._work_s(self._hoped_tokens)
        saved_s = (self._work_s(0) - warm_s) / PROMPT_HEADROOM
        work_s = warm_s / PROMPT_HEADROOM + _TYPICAL_ROWS * self._first_s
        patience_s = _PATIENCE * self.pace.first_s()
        # Its due time counts on what is guaranteed, so elsewhere it would slip however idle.
        guaranteed_s = self._work_s(0) - self._work_s(self.admission.expected_cached_tokens)
        may_move = guaranteed_s / PROMPT_HEADROOM <= patience_s
        return Spill(work_s, saved_s, patience_s if may_move else math.inf)

    @property
    def _first_s(self) -> float:
        return self.pace.first_s(self.level or 0)

    @property
    def _hoped_tokens(self) -> int:
        return self.admission.hoped_cached_tokens or self.admission.expected_cached_tokens

    def _work_s(self, own_cached_tokens: int) -> float:
        return self.pace.work_s(self.prompt_tokens, self.public_tokens + own_cached_tokens)

    def _early(self) -> EarlyDue | None:
        if not (hoped := self.admission.hoped_cached_tokens):
            return None
        sooner_s = self._work_s(self.admission.expected_cached_tokens) - self._work_s(hoped)
        sooner_s += self.admission.miss_delay_s
        return EarlyDue(sooner_s, self.public_tokens + hoped, self.framing.tokens)
