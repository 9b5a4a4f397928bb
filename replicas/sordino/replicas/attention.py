"""Attention over a paged KV cache, for a flat batch of chunks from many sequences.

A token's result must not depend on its chunk or its batch mates, so the shapes that decide the
order of its sums come from its own position alone: it attends to keys padded to the next multiple
of KEY_STEP, among query rows padded to a multiple of QUERY_STEP.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from sordino.replicas.batch import Chunk
from sordino.replicas.checkpoint import Checkpoint
from sordino.replicas.job import BLOCK_TOKENS

KEY_STEP = 64
QUERY_STEP = 4
_GROUP_KEYS = 8192  # keys gathered at once for decode rows, which bounds scratch memory


@dataclass(frozen=True, slots=True)
class _Tile:
    """Tokens that attend to the same number of keys."""

    rows: slice  # of the flat batch
    keys: int
    mask: Tensor  # [sequences, 1, padded query rows, keys]


@dataclass(frozen=True, slots=True)
class _Group:
    """Sequences whose keys are gathered together: one long chunk, or several single tokens."""

    sequences: int
    slots: Tensor
    tiles: list[_Tile]


def new_cache(
    checkpoint: Checkpoint, blocks: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """[layer, slot, key heads then value heads, head size]. No slot is read before it is set."""
    shape = (checkpoint.layers, blocks * BLOCK_TOKENS, 2 * checkpoint.kv_heads)
    return torch.empty(*shape, checkpoint.head_size, device=device, dtype=dtype)


class Batch:
    """One pass's tokens, with the indices and masks that all its layers share."""

    def __init__(self, chunks: Sequence[Chunk], cache: Tensor, heads: int) -> None:
        self._cache = cache
        self._kv_heads = cache.shape[2] // 2
        self._heads_per_key = heads // self._kv_heads
        self._groups: list[_Group] = []
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        last_rows: dict[int, int] = {}
        for indices in _grouped(chunks):
            self._groups.append(self._group([chunks[i] for i in indices], len(tokens)))
            for index in indices:
                chunk = chunks[index]
                span = range(chunk.start, chunk.end)
                tokens += chunk.tokens
                positions += span
                slots += (
                    chunk.blocks[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in span
                )
                last_rows[index] = len(tokens) - 1
        wanted = [last_rows[i] + n for i, c in enumerate(chunks) for n in range(1 - c.logits, 1)]
        self.tokens, self.positions, self._new_slots, self.logit_rows = (
            torch.tensor(values, dtype=torch.long, device=cache.device)
            for values in (tokens, positions, slots, wanted)
        )

    def attend(self, layer: int, queries: Tensor, keys_and_values: Tensor) -> Tensor:
        """Stores the new keys and values, then attends. Inputs are [token, head, head size]."""
        cache = self._cache[layer]
        cache.index_copy_(0, self._new_slots, keys_and_values)
        results = []
        for group in self._groups:
            past = cache.index_select(0, group.slots).unflatten(0, (group.sequences, -1))
            keys, values = past.transpose(1, 2).chunk(2, dim=1)
            results += [self._attend_tile(tile, queries, keys, values) for tile in group.tiles]
        return results[0] if len(results) == 1 else torch.cat(results)

    def _attend_tile(self, tile: _Tile, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        sequences, kv_heads, gathered, head_size = keys.shape
        if tile.keys < gathered:
            keys, values = keys[:, :, : tile.keys], values[:, :, : tile.keys]
        # Heads that share a key head become extra query rows, so that keys are read once.
        split = (sequences, -1, kv_heads, self._heads_per_key, head_size)
        folded = queries[tile.rows].view(split).transpose(1, 2).flatten(2, 3)
        rows = folded.shape[2]
        padded = functional.pad(folded, (0, 0, 0, tile.mask.shape[2] - rows))
        result = functional.scaled_dot_product_attention(padded, keys, values, tile.mask)
        unfolded = result[:, :, :rows].unflatten(2, (-1, self._heads_per_key)).transpose(1, 2)
        return torch.reshape(unfolded, (tile.rows.stop - tile.rows.start, -1))

    def _group(self, chunks: list[Chunk], row: int) -> _Group:
        starts = torch.tensor([[chunk.start] for chunk in chunks])
        first = chunks[0]
        tiles = []
        done = 0
        while done < len(first.tokens):
            keys = _round_up(first.start + done + 1, KEY_STEP)
            count = min(keys, first.end) - first.start - done
            mask = self._mask(starts + torch.arange(done, done + count), keys)
            tiles.append(_Tile(slice(row, row + count * len(chunks)), keys, mask))
            row += count * len(chunks)
            done += count
        slots = torch.cat([_key_slots(chunk) for chunk in chunks])
        return _Group(len(chunks), slots.to(self._cache.device), tiles)

    def _mask(self, positions: Tensor, keys: int) -> Tensor:
        rows = positions.repeat_interleave(self._heads_per_key, dim=1).to(self._cache.device)
        rows = functional.pad(rows, (0, -rows.shape[1] % QUERY_STEP))
        future = torch.arange(keys, device=rows.device) > rows[:, None, :, None]
        return self._cache.new_zeros(future.shape).masked_fill_(future, -torch.inf)


def _grouped(chunks: Sequence[Chunk]) -> Iterator[list[int]]:
    def keys(index: int) -> int:
        return _round_up(chunks[index].end, KEY_STEP)

    singles = [i for i, chunk in enumerate(chunks) if len(chunk.tokens) == 1]
    for length, members in groupby(sorted(singles, key=keys), key=keys):
        indices, size = list(members), max(1, _GROUP_KEYS // length)
        yield from (indices[i : i + size] for i in range(0, len(indices), size))
    yield from ([i] for i, chunk in enumerate(chunks) if len(chunk.tokens) > 1)


def _key_slots(chunk: Chunk) -> Tensor:
    # Padding repeats the sequence's own last slot: a mask does not stop a stranger's NaN.
    positions = torch.arange(_round_up(chunk.end, KEY_STEP)).clamp_(max=chunk.end - 1)
    blocks = torch.tensor(chunk.blocks)[positions // BLOCK_TOKENS]
    return blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS


def _round_up(value: int, step: int) -> int:
    return value + -value % step
