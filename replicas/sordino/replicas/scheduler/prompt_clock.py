"""The engine's own prompt clock for each party.

The front's clock is per tenant and counts the tokens that it expects to be uncached. This one is
per party and counts those that truly are, so a party's prompts can claim no more than its lanes.
"""

from sordino.replicas.scheduler.sequence import SequenceState

# The front starts its clock before tokenising and transit. Ours may lag by this part of `first_s`
# without pushing an honest prompt back.
_TOLERANCE = 0.25


def charge_prompt(seq: SequenceState, uncached_tokens: int, now: float) -> bool:
    """Charges the tokens that are not charged yet. Returns whether that pushed the request back."""
    deadlines = seq.request.deadlines
    if deadlines is None or uncached_tokens <= seq.charged_tokens:
        return False
    tokens, timetable = len(seq.tokens), seq.timetable
    work_s = deadlines.work_s(tokens - seq.charged_tokens, tokens - uncached_tokens)
    seq.charged_tokens = uncached_tokens
    start = max(now, seq.party.prompt_clock - deadlines.burst_s)
    seq.party.prompt_clock = max(now, seq.party.prompt_clock) + work_s / deadlines.prompt_lanes
    earned = start + work_s + deadlines.first_at(deadlines.level) - deadlines.first_s * _TOLERANCE
    if earned <= timetable.promised:
        return False
    timetable.promised = earned
    return True
