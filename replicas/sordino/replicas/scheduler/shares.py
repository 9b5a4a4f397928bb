"""Decides which requests lie beyond their party's fair share of decode time and of blocks."""

import math
from collections.abc import Collection, Iterator

from sordino.replicas.protocol.request import BLOCK_TOKENS
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.sequence import Party, SequenceState

# Of the time for rows in one token gap, the most that a party is sure of. Were it all, a party
# could fill the engine while alone and leave no time for a newcomer's prompt.
_MOST_DECODE_TIME = 1 / 3
# A party that wants more than all of it will slip anyway, so less is set aside for it.
_HOPELESS_DECODE_TIME = 1 / 8


def mark_shares(
    parties: Collection[Party], costs: StepCosts, pool_blocks: int, greedy: Party | None = None
) -> None:
    """Max-min fairness in each resource. A party's oldest request is within its share.

    Where there are levels, they make the time for every party but a `greedy` one. Beside others,
    even its oldest yields, or its overdue prompts would each go first in turn.
    """
    time = [list(_decode_times(party, costs)) for party in parties]
    room = [[_room(seq, pool_blocks) for seq in party.seqs] for party in parties]
    time_share = min(_water_level([sum(each) for each in time]), _MOST_DECODE_TIME)
    room_share = _water_level([sum(each) for each in room])
    for party, times, rooms in zip(parties, time, room, strict=True):
        allowed = time_share if sum(times) <= 1 else min(time_share, _HOPELESS_DECODE_TIME)
        time_used = room_used = 0.0
        for index, seq in enumerate(party.seqs):
            time_used += times[index]
            room_used += rooms[index]
            is_over = time_used > allowed or room_used > room_share or party is greedy
            seq.beyond_share = is_over and (index > 0 or (party is greedy and len(parties) > 1))


def _decode_times(party: Party, costs: StepCosts) -> Iterator[float]:
    """Each row's part of one token gap. A long context weighs more, and so does a pass alone."""
    compartments: set[str | None] = {None}
    for seq in party.seqs:
        if seq.timetable.deadlines.adapts:
            yield 0
            continue
        row_s = costs.chunk_s(len(seq.tokens), 1)
        if seq.compartment not in compartments:
            compartments.add(seq.compartment)
            row_s += costs.step_s
        yield row_s / max(seq.timetable.gap_s - costs.step_s, 1e-9)


def _room(seq: SequenceState, pool_blocks: int) -> float:
    """Its part of the pool, counting the block that it will need next."""
    return (len(seq.tokens) // BLOCK_TOKENS - seq.public_blocks + 2) / pool_blocks


def _water_level(demands: list[float]) -> float:
    """The cap at which the capped demands add up to 1. There is none if they all fit."""
    left = 1.0
    for served, demand in enumerate(sorted(demands)):
        level = left / (len(demands) - served)
        if demand > level:
            return level
        left -= demand
    return math.inf
