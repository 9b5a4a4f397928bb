"""Service tiers. Each is a public pace of its own, which follows from the pool's."""

from dataclasses import replace

from sordino.metering.levels.ladder import LEVELS, Level
from sordino.metering.pace import Pace, Tariff
from sordino.replicas.protocol.request import Tier

_FLEX_GAPS = (1, 1.25, 1.55, 1.9, 2.4, 3, 3.8, 5, 7, 10, 13, 16, 20)
_FLEX_PROMPT, _FLEX_GAP = 2, 3  # times the pool's
# At a fixed pace. Level 0 of any other leaves no more than the time that a rise takes.
_PRIORITY_FIRST, _LEAST_FIRST_MS = 0.75, 100


class PriorityPace(Pace):
    """Its gaps lag by one level alone, since the shortest gap limits every step of its replica."""

    ladder = tuple(
        Level(LEVELS[max(0, n - 2)].first, *LEVELS[max(0, n - 1)][1:]) for n in range(len(LEVELS))
    )


class FlexPace(Pace):
    ladder = tuple(
        Level(level.first, gap, float(level.refusal > 0))
        for level, gap in zip(LEVELS, _FLEX_GAPS, strict=True)
    )
    leeway_s = 15


def tariff_of(tier: Tier, tariff: Tariff, adapts: bool) -> Tariff:
    if tier == "default":
        return tariff
    first_ms, prompt_ms, token_ms, pair_us, context_us = vars(tariff.pace).values()
    if tier == "priority":
        if not adapts:
            first_ms = max(first_ms * _PRIORITY_FIRST, min(first_ms, _LEAST_FIRST_MS))
        pace: Pace = PriorityPace(first_ms, prompt_ms, token_ms, pair_us, context_us)
    else:
        prompt, gap = _FLEX_PROMPT, _FLEX_GAP
        pace = FlexPace(
            first_ms, prompt_ms * prompt, token_ms * gap, pair_us * prompt, context_us * gap
        )
    return replace(tariff, pace=pace)
