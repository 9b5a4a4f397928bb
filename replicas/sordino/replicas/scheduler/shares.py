"""Decides which requests lie beyond their party's fair share of decode time and of blocks."""

import math
from collections.abc import Collection, Iterator, Mapping

from sordino.replicas.scheduler.block_pool import BlockPool
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.sequence import Party, SequenceState

# Of the time for rows in one token gap, the most that a party is sure of. Were it all, a party
# could fill the engine while alone and leave no time for a newcomer's prompt.
_MOST_DECODE_TIME = 1 / 3
# A party that wants more than all of it will slip anyway, so less is set aside for it.
_HOPELESS_DECODE_TIME = 1 / 8


def mark_shares(
    parties: Collection[Party], costs: StepCosts, rooms: Mapping[SequenceState, float]
) -> None:
    """Mark the requests beyond their party's weighted max-min share of each resource.

    A party's oldest request always has the time for its row. It has no such claim to the cache,
    since one request can fill that. Where there are levels, they make the time for rows.
    """
    time = [list(_decode_times(party, costs)) for party in parties]
    total_weight = sum(party.weight for party in parties)
    weights = [party.weight * len(parties) / total_weight for party in parties]
    time_level = _water_level([sum(each) for each in time], weights)
    room_level = _water_level([sum(rooms[seq] for seq in party.seqs) for party in parties], weights)
    for party, weight, times in zip(parties, weights, time, strict=True):
        most = _MOST_DECODE_TIME if sum(times) <= 1 else _HOPELESS_DECODE_TIME
        allowed = min(time_level, most / min(1, weight))
        time_used = room_used = 0.0
        for index, seq in enumerate(party.seqs):
            time_used += times[index] / weight
            room_used += rooms[seq] / weight
            seq.beyond_share = room_used > room_level or (time_used > allowed and index > 0)


def rooms_of(parties: Collection[Party], pool: BlockPool) -> dict[SequenceState, float]:
    """Return each request's part of the blocks that are open to all, counting its next block.

    An owner first uses the cached blocks that only it may take.
    """
    own_blocks, rooms = pool.guaranteed(), {}
    open_blocks = max(1, pool.size - sum(own_blocks.values()))
    for party in parties:
        for seq in party.seqs:
            blocks = len(seq.tokens) // pool.block_tokens - seq.public_blocks + 2
            if own_blocks and seq.request.owner in own_blocks:
                own = min(blocks, own_blocks[seq.request.owner])
                own_blocks[seq.request.owner] -= own
                blocks -= own
            rooms[seq] = blocks / open_blocks
    return rooms


def _decode_times(party: Party, costs: StepCosts) -> Iterator[float]:
    """Yield each row's part of a token gap. A long context weighs more, as does its own pass."""
    compartments: set[str | None] = {None}
    for seq in party.seqs:
        if seq.timetable.schedule.adapts:
            yield 0
            continue
        row_s = costs.chunk_s(len(seq.tokens), 1)
        if seq.compartment not in compartments:
            compartments.add(seq.compartment)
            row_s += costs.step_s
        yield row_s / max(seq.timetable.gap_s - costs.step_s, 1e-9)


def _water_level(demands: list[float], weights: list[float]) -> float:
    """Return the cap for each unit of weight at which the demands add up to 1.

    It is infinite if they all fit.
    """
    left, weight_left = 1.0, sum(weights)
    for demand, weight in sorted(zip(demands, weights, strict=True), key=lambda p: p[0] / p[1]):
        if demand / weight > (level := left / weight_left):
            return level
        left, weight_left = left - demand, weight_left - weight
    return math.inf
