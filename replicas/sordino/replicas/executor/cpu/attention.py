"""Attention that reads the paged cache in place.

Neighbouring tokens of a chunk are done together. Keys that one of them may not see get a weight of
exactly 0, and a key's position fixes its lane and its place in the order, so the sums are the same.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sordino.replicas.executor.batch import Batch
from sordino.replicas.executor.cpu import simd
from sordino.replicas.executor.cpu.matmul import aligned, multiply, padded, rows_of
from sordino.replicas.executor.cpu.simd import LANES, Array, Pointer
from sordino.replicas.executor.cpu.thread_pool import Member, ThreadPool, claim, claimed, finish
from sordino.replicas.protocol.request import BLOCK_TOKENS

_KEYS, _VALUES = 0, 1
_TASK_TOKENS = 8

if BLOCK_TOKENS != LANES:
    raise ImportError("a block's keys must fill one set of lanes")


def new_cache(layers: int, blocks: int, kv_heads: int, head_size: int) -> Tensor:
    """Allocate an uninitialised KV cache.

    A block's keys are [feature, token] and its values [token, feature], as products need.
    """
    shape = (layers, blocks, kv_heads, 2, BLOCK_TOKENS * padded(head_size))
    return torch.from_numpy(aligned(*shape))


class Layout(NamedTuple):
    """What all the layers of a pass share."""

    heads: int
    head_size: int
    positions: Array
    chunk_of_row: Array
    block_table: Array
    runs: Array  # the (first row, rows) of each set of tokens that are done together
    queries: Array  # this and the next two are each thread's scratch
    scores: Array
    sums: Array
    zeros: Array

    @classmethod
    def of(cls, batch: Batch, threads: int, heads: int, kv_heads: int, head_size: int) -> "Layout":
        runs = [
            (row, min(_TASK_TOKENS, end - row))
            for start, end in zip(batch.chunk_rows, batch.chunk_rows[1:], strict=False)
            for row in range(start, end, _TASK_TOKENS)
        ]
        rows = max(tokens for _, tokens in runs) * heads // kv_heads
        return cls(
            heads=heads,
            head_size=head_size,
            positions=batch.positions,
            chunk_of_row=batch.chunk_of_row,
            block_table=batch.block_table,
            runs=np.array(runs, np.int64),
            queries=aligned(threads, rows, padded(head_size)),
            scores=aligned(threads, rows, padded(int(batch.positions.max()) + 1)),
            sums=aligned(threads, rows, LANES),
            zeros=np.zeros(LANES, np.float32),
        )


class Attention:
    """One pass's attention, for use from torch."""

    def __init__(
        self, threads: ThreadPool, batch: Batch, cache: Tensor, heads: int, head_size: int
    ) -> None:
        self._threads = threads
        self._cache = cache.numpy()
        self._layout = Layout.of(batch, threads.size, heads, cache.shape[2], head_size)

    def __call__(self, layer: int, qkv: Tensor, scale: float, window: int) -> Tensor:
        """Cache one layer's keys and values, and attend to them.

        `qkv` is [row, query then key then value heads, feature]. The result is [row, head,
        feature].
        """
        layout, cache = self._layout, self._cache[layer]
        rows, heads = len(layout.positions), layout.heads
        inputs = qkv.float().reshape(rows, (heads + 2 * cache.shape[1]) * layout.head_size)
        out = aligned(rows, heads * layout.head_size)
        self._threads.run(_alone, layout, cache, inputs.contiguous().numpy(), scale, window, out)
        return torch.from_numpy(out).view(rows, heads, -1)


@simd.kernel
def _alone(
    member: Member, layout: Layout, cache: Array, qkv: Array, scale: float, window: int, out: Array
) -> None:
    """Run one layer's attention as a kernel of its own."""
    while claim(member, len(qkv)):
        remember(layout, cache, qkv, claimed(member))
    attend(member, layout, cache, qkv, scale, window, out)
    finish(member)


@simd.helper
def remember(layout: Layout, cache: Array, qkv: Array, row: int) -> None:
    """Write a row's keys and values to its block."""
    kv_heads, size = cache.shape[1], layout.head_size
    index, slot = divmod(layout.positions[row], BLOCK_TOKENS)
    block = cache[layout.block_table[layout.chunk_of_row[row], index]]
    width = block.shape[2] // BLOCK_TOKENS
    for head in range(kv_heads):
        keys = (layout.heads + head) * size
        for n in range(size):
            block[head, _KEYS, n * BLOCK_TOKENS + slot] = qkv[row, keys + n]
            block[head, _VALUES, slot * width + n] = qkv[row, keys + kv_heads * size + n]
        for n in range(size, width):
            block[head, _VALUES, slot * width + n] = 0


@simd.helper
def attend(
    member: Member, layout: Layout, cache: Array, qkv: Array, scale: float, window: int, out: Array
) -> None:
    """Compute attention into `out`. Each token sees the `window` latest keys, its own included."""
    kv_heads, size = cache.shape[1], layout.head_size
    group = layout.heads // kv_heads
    queries, scores = layout.queries[member[1]], layout.scores[member[1]]
    sums = layout.sums[member[1]]
    while claim(member, kv_heads * len(layout.runs)):
        # Late tokens take longest, so they go first.
        run, kv_head = divmod(claimed(member), kv_heads)
        first, tokens = layout.runs[-1 - run, 0], layout.runs[-1 - run, 1]
        blocks, start = layout.block_table[layout.chunk_of_row[first]], layout.positions[first]
        oldest, end, rows = max(0, start + 1 - window), start + tokens, tokens * group
        columns = kv_head * group * size

        for row in range(rows):
            query = simd.address(qkv[first + row // group, columns + row % group * size :])
            for n in range(size):
                queries[row, n] = query[n] * np.float32(scale)
        for at in range(oldest - oldest % LANES, end, LANES):
            keys = simd.address(cache[blocks[at // LANES], kv_head, _KEYS])
            zeros = (simd.address(layout.zeros), 0)
            multiply(rows, size, rows_of(queries, 0), (keys, LANES), zeros, rows_of(scores, at))
        for row in range(rows):
            seen = start + row // group + 1
            sums[row, 0] = _soften(
                simd.address(scores[row]), oldest, max(0, seen - window), seen, end
            )

        mixed, width = queries, queries.shape[1]
        for at in range(oldest - oldest % LANES, end, LANES):
            values = simd.address(cache[blocks[at // LANES], kv_head, _VALUES])
            for n in range(0, width, LANES):
                before = rows_of(mixed, n) if at > oldest else (simd.address(layout.zeros), 0)
                part = (simd.advance(values, n), width)
                depth = min(LANES, end - at)  # later slots hold whatever a stranger left
                multiply(rows, depth, rows_of(scores, at), part, before, rows_of(mixed, n))
        for row in range(rows):
            result = simd.address(out[first + row // group, columns + row % group * size :])
            for n in range(size):
                result[n] = mixed[row, n] / sums[row, 0]


@simd.inlined
def _soften(scores: Pointer, oldest: int, visible_from: int, visible_to: int, end: int) -> float:
    """Turn scores into weights, which are 0 outside the visible keys, and return their sum."""
    low, high = oldest - oldest % LANES, end + -end % LANES
    for at in range(low, visible_from):
        scores[at] = -np.inf
    for at in range(visible_to, high):
        scores[at] = -np.inf
    peaks = simd.splat(-np.inf)
    for at in range(low, high, LANES):
        peaks = simd.if_less(peaks, simd.load(scores, at), simd.load(scores, at), peaks)
    peak = simd.lane(peaks, 0)
    for index in range(1, LANES):
        peak = max(peak, simd.lane(peaks, index))
    sums = simd.splat(0)
    for at in range(low, high, LANES):
        weights = simd.exp(simd.load(scores, at) - simd.splat(peak))
        simd.store(scores, at, weights)
        sums = sums + weights
    return simd.total(sums)  # type: ignore[no-any-return]
