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
    parties: Collection[Party], costs: StepCosts, pool_blocks: int, greedy: str | None = None
) -> None:
    """Weighted max-min fairness in each resource. A party's oldest request is within its share.

    Where there are levels, they make the time for every party but a `greedy` one. Beside others,
    even its oldest yields, or its overdue prompts would each go first in turn.
    """
    time = [list(_decode_times(party, costs)) for party in parties]
    room = [[_room(seq, pool_blocks) for seq in party.seqs] for party in parties]
    has_others = any(party.name != greedy for party in parties)
    total_weight = sum(party.weight for party in parties)
    weights = [party.weight * len(parties) / total_weight for party in parties]
    time_level = _water_level([sum(each) for each in time], weights)
    room_level = _water_level([sum(each) for each in room], weights)
    for party, weight, times, rooms in zip(parties, weights, time, room, strict=True):
        most = _MOST_DECODE_TIME if sum(times) <= 1 else _HOPELESS_DECODE_TIME
        allowed, is_greedy = min(time_level, most / min(1, weight)), party.name == greedy
        time_used = room_used = 0.0
        for index, seq in enumerate(party.seqs):
            time_used += times[index] / weight
            room_used += rooms[index] / weight
            is_over = time_used > allowed or room_used > room_level or is_greedy
            seq.beyond_share = is_over and (index > 0 or (is_greedy and has_others))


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


def _water_level(demands: list[float], weights: list[float]) -> float:
    """The cap for each unit of weight at which the demands add up to 1. None if they all fit."""
    left, weight_left = 1.0, sum(weights)
    for demand, weight in sorted(zip(demands, weights, strict=True), key=lambda p: p[0] / p[1]):
        if demand / weight > (level := left / weight_left):
            return level
        left, weight_left = left - demand, weight_left - weight
    return math.inf
