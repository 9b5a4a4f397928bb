"""Divides an engine between paced work and unpaced work, in a pool that has both.

Paced work is planned as if it had a slower engine to itself: its part of this one. The pace and the
level follow from that engine alone. Each queue then sees to it that paced work gets at least as
much, and no more while unpaced work waits: see mixed_steps.py and mixed_server.py.
"""

import math
from collections.abc import Iterable, Mapping

from sordino.metering.bound.schedule import Pace
from sordino.replicas.protocol.deadlines import PacedShare
from sordino.replicas.scheduler.forecast import Capacity, Pending
from sordino.replicas.scheduler.policy import KEPT_SLACK
from sordino.replicas.scheduler.sequence import SequenceState, Tenure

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


def slowed(
    pending: Mapping[SequenceState, Pending], capacity: Capacity, part: float
) -> tuple[dict[SequenceState, Pending], Capacity]:
    """Return the work and the engine as they look from this part of that engine."""
    longer = {
        seq: each._replace(prompt_s=each.prompt_s / part, row_s=each.row_s / part)
        for seq, each in pending.items()
    }
    rows = max(1, int(capacity.max_rows * part))
    return longer, capacity._replace(step_s=capacity.step_s / part, max_rows=rows)


def spare_lead_s(paced: Iterable[SequenceState], share: PacedShare, now_s: float) -> float:
    """Return the time that unpaced work may take before any of these is down to its least lead."""
    due_s = min((seq.timetable.promised_s for seq in paced), default=math.inf)
    return due_s - now_s - KEPT_SLACK * share.notice_s


def mark_tenures(rooms: Mapping[SequenceState, float], part: float) -> None:
    """Mark the requests that lie beyond their kind's part of the room, if not all of them fit."""
    is_crowded, left = sum(rooms.values()) > 1, {True: part, False: 1 - part}
    for seq in sorted(rooms, key=lambda each: (each.standing, not each.computed, each.arrival)):
        is_paced = seq.party.is_paced
        left[is_paced] -= rooms[seq]
        if is_crowded and left[is_paced] < 0:
            seq.tenure = Tenure.PACED_BORROWED if is_paced else Tenure.UNPACED_BORROWED
        else:
            seq.tenure = Tenure.FIRM if is_paced else Tenure.UNPACED


class Credit:
    """The engine time that one kind of work may take at once. Below zero, it is ahead."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def add(self, seconds: float, most_s: float) -> None:
        """Add what it has earned, less what it has used. No more than `most_s` is saved up."""
        self.seconds = min(self.seconds + seconds, most_s)
