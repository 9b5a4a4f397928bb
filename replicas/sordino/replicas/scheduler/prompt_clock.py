"""The engine's own prompt clock for each party.

The front's clock is per tenant and counts the tokens that it expects to be uncached. This one is
per party and counts those that truly are, so a party's prompts can claim no more than its lanes.
"""

from sordino.replicas.scheduler.sequence import SequenceState

# The front starts its clock before tokenising and transit. Ours may lag by this part of `first_ms`
# without pushing an honest prompt back.
_TOLERANCE_PART = 0.25


def charge_prompt(seq: SequenceState, uncached_tokens: int, now_s: float) -> bool:
    """Charge the tokens that are not charged yet. Return whether that pushed the request back."""
    deadlines = seq.request.deadlines
    if deadlines is None or uncached_tokens <= seq.charged_tokens:
        return False
    schedule, clock, party = deadlines.schedule, deadlines.prompt_clock, seq.party
    tokens = len(seq.tokens)
    work_s = schedule.work_s(tokens - seq.charged_tokens, tokens - uncached_tokens)
    seq.charged_tokens = uncached_tokens
    start_s = now_s + clock.delay_s(party.prompt_clock_s, now_s)
    party.prompt_clock_s = clock.advanced(party.prompt_clock_s, now_s, work_s)
    earned_s = start_s + schedule.first_s(deadlines.level, work_s)
    earned_s -= _TOLERANCE_PART * deadlines.notice_s()
    if earned_s <= seq.timetable.promised_s:
        return False
    seq.timetable.promised_s = earned_s
    return True
