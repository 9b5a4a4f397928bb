"""Divides an engine between paced work and unpaced work, in a pool that has both."""

from sordino.metering.bound.schedule import Pace

_FIRST_TOKEN_GAPS = 7  # of level 0's time for a first token, about this many gaps are the engine's


def pace_within(pace: Pace, share: float, *, adapts: bool) -> Pace:
    """Slow a calibrated pace to one that this share of the engine can keep."""
    if share == 1:
        return pace
    # With levels, the rest of that time is for a rise, which takes no longer than before.
    engine_ms = min(pace.first_ms, _FIRST_TOKEN_GAPS * pace.token_ms) if adapts else pace.first_ms
    return Pace(
        first_ms=round(pace.first_ms + engine_ms * (1 / share - 1), 3),
        prompt_token_ms=round(pace.prompt_token_ms / share, 6),
        token_ms=round(pace.token_ms / share, 3),
        prompt_pair_us=round(pace.prompt_pair_us / share, 9),
        context_token_us=round(pace.context_token_us / share, 6),
    )
