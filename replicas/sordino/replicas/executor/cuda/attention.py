"""Attention that reads the paged cache in place.

Keys are cut into segments, and those into tiles, at fixed positions. Each segment is summed from
nothing, and the segments are merged in order. So the bits are the same whether one program takes
all of a token's segments, as for a prompt, or each has a program of its own, as for a stream.

A tile or a segment that a token may not see scales its sums by exactly 1 and adds exactly 0, so the
tokens beside it change nothing.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sordino.replicas.executor.cuda import layout as layouts
from sordino.replicas.executor.cuda.layout import Layout
from sordino.replicas.executor.cuda.overlap import overlap_options, take_turn
from sordino.replicas.protocol.request import BLOCK_TOKENS


class Tile(NamedTuple):
    """The shape in which attention is cut up. One serves every batch, since it orders the sums."""

    queries: int
    keys: int
    warps: int
    stages: int


# Finding a tile's blocks takes half of the stages. With fewer than 5, no load overlaps a product.
TILE = Tile(queries=64, keys=64, warps=4, stages=5)
_WIDE_HEADS_TILE = Tile(queries=32, keys=32, warps=8, stages=2)  # above 128 features
_LEAST_TILE = 16  # of a product
# A graph's grid is fixed, so its programs share out however many tasks there are.
_LEAST_PROGRAMS, _PROGRAMS_PER_ROW = 256, 32
_MERGED_HEADS, _MERGED_AT_ONCE = 4, 8

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that peak - peak is 0
_ROW = tl.constexpr(layouts.ROW)
_TOKENS = tl.constexpr(layouts.TOKENS)
_POSITION = tl.constexpr(layouts.POSITION)
_TABLE = tl.constexpr(layouts.TABLE)
_FIRST_KEY = tl.constexpr(layouts.FIRST_KEY)
_END_KEY = tl.constexpr(layouts.END_KEY)
_PART = tl.constexpr(layouts.PART)
_SEGMENTS = tl.constexpr(layouts.SEGMENTS)
_TASK_FIELDS = tl.constexpr(layouts.TASK_FIELDS)


def new_cache(layers: int, blocks: int, kv_heads: int, head_size: int, like: Tensor) -> Tensor:
    """Allocate a cache of [layer, block, token, key heads then value heads, feature]."""
    return like.new_empty(layers, blocks, BLOCK_TOKENS, 2 * kv_heads, head_size)


def run_tokens(heads: int, kv_heads: int, head_size: int) -> int:
    """Count the tokens that fill a tile, each with all the queries that share a key head."""
    tokens = _tile_for(head_size).queries // (heads // kv_heads)
    return min(max(1, tokens), layouts.MOST_RUN_TOKENS)


def attend(layout: Layout, pages: Tensor, qkv: Tensor, scale: float, window: int) -> Tensor:
    """Compute one layer's attention, and return it as [row, head, feature].

    `qkv` is [row, query then key then value heads, feature]. `pages` is one layer's cache, and
    already holds these rows. Padding rows are left unwritten.
    """
    rows, all_heads, size = qkv.shape
    kv_heads = pages.shape[2] // 2
    heads = all_heads - 2 * kv_heads
    tile, fields = _tile_for(size), layout.fields
    features = max(_LEAST_TILE, triton.next_power_of_2(size))
    out = qkv.new_empty(rows, heads, size)
    parts = max(1, layout.sizes.parts)
    part_values = qkv.new_empty(parts, heads, size, dtype=torch.float32)
    part_scales = qkv.new_empty(parts, heads, 2, dtype=torch.float32)  # the peak and the total
    programs = triton.cdiv(max(_LEAST_PROGRAMS, _PROGRAMS_PER_ROW * rows), kv_heads)
    # Left to itself, the compiler might fuse a product and a sum in one kernel and not the other.
    _attend[kv_heads, min(programs, layout.sizes.tasks)](
        qkv,
        pages,
        out,
        part_values,
        part_scales,
        fields.task_count,
        fields.tail,
        window,
        scale * math.log2(math.e),
        GROUP=heads // kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        SEGMENT=layouts.SEGMENT_KEYS,
        TILE_QUERIES=max(tile.queries, triton.next_power_of_2(heads // kv_heads)),
        TILE_KEYS=tile.keys,
        TILE_FEATURES=features,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
        **overlap_options(qkv.device),
    )
    # Launched even with no parts, so that no request is the first to need it compiled.
    _merge_parts[rows, triton.cdiv(heads, _MERGED_HEADS)](
        part_values,
        part_scales,
        out,
        fields.row_parts,
        fields.row_segments,
        HEADS=heads,
        SIZE=size,
        AT_ONCE=_MERGED_AT_ONCE,
        TILE_HEADS=_MERGED_HEADS,
        TILE_FEATURES=features,
        enable_fp_fusion=False,
        **overlap_options(qkv.device),
    )
    return out


def _tile_for(head_size: int) -> Tile:
    return TILE if head_size <= 128 else _WIDE_HEADS_TILE


@triton.jit
def _merged(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a segment's sums to those of the segments before it."""
    higher = tl.maximum(peak, next_peak)
    shrink, next_shrink = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    total = total * shrink + next_total * next_shrink
    return higher, total, mixed * shrink[:, None] + next_mixed * next_shrink[:, None]


@triton.jit
def _normalised(total: tl.tensor, mixed: tl.tensor) -> tl.tensor:
    # A token's best key has weight 1, so the floor touches only a tile's unused rows.
    return mixed * tl.div_rn(1.0, tl.maximum(total, 0.5))[:, None]


# The indices' alignment varies with the batch, and must not select other code.
@triton.jit(do_not_specialize=["task_count", "tail", "window"])
def _attend(
    qkv: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    part_values: tl.tensor,
    part_scales: tl.tensor,
    task_count: tl.tensor,
    tail: tl.tensor,
    window: tl.tensor,
    scale_in_bits: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SEGMENT: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Run attention's tasks for one key head. Each writes a final result, or parts to merge."""
    take_turn(OVERLAPS)
    tl.static_assert(SEGMENT % TILE_KEYS == 0)
    kv_head = tl.program_id(0)
    token = tl.arange(0, TILE_QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, TILE_QUERIES) % GROUP
    feature = tl.arange(0, TILE_FEATURES)[None, :]
    for index in range(tl.program_id(1), tl.load(task_count).to(tl.int32), tl.num_programs(1)):
        task = tail + index * _TASK_FIELDS
        row = tl.load(task + _ROW) + token
        is_asked = token < tl.load(task + _TOKENS).to(tl.int32)
        start = tl.load(task + _POSITION).to(tl.int32)
        table = tail + tl.load(task + _TABLE)
        oldest = tl.maximum(start + 1 - window, tl.load(task + _FIRST_KEY).to(tl.int32))
        end = tl.load(task + _END_KEY).to(tl.int32)

        is_kept = is_asked[:, None] & (feature < SIZE)
        query_at = (row * (GROUP + 2) * KV_HEADS + head)[:, None] * SIZE + feature
        queries = tl.load(qkv + query_at, is_kept, 0.0)

        no_peak = tl.full((TILE_QUERIES,), _NO_PEAK, tl.float32)
        no_total = tl.zeros((TILE_QUERIES,), tl.float32)
        nothing = tl.zeros((TILE_QUERIES, TILE_FEATURES), tl.float32)
        peak, total, mixed = no_peak, no_total, nothing  # of this segment
        all_peak, all_total, all_mixed = no_peak, no_total, nothing  # of those before it
        # One loop for all segments, so that loads run ahead across their borders.
        for tile in range(oldest // TILE_KEYS * TILE_KEYS, end, TILE_KEYS):
            if tile % SEGMENT == 0:
                all_peak, all_total, all_mixed = _merged(
                    all_peak, all_total, all_mixed, peak, total, mixed
                )
                peak, total, mixed = no_peak, no_total, nothing
            key = tile + tl.arange(0, TILE_KEYS)
            slot = tl.load(table + key // _BLOCK, key < end, 0) * _BLOCK + key % _BLOCK
            at = pages + (slot[:, None] * 2 * KV_HEADS + kv_head) * SIZE + feature
            is_written = (key[:, None] < end) & (feature < SIZE)  # the rest is a stranger's
            keys = tl.load(at, is_written, 0.0)
            values = tl.load(at + KV_HEADS * SIZE, is_written, 0.0)
            age = (start + token)[:, None] - key[None, :]
            scores = tl.dot(queries, tl.trans(keys)) * scale_in_bits
            scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            total = total * shrink + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None])
            peak = higher

        first_part = tl.load(task + _PART)
        if first_part < 0:
            _, total, mixed = _merged(all_peak, all_total, all_mixed, peak, total, mixed)
            out_at = (row * GROUP * KV_HEADS + head)[:, None] * SIZE + feature
            tl.store(out + out_at, _normalised(total, mixed), is_kept)
        else:
            part = (first_part + token * tl.load(task + _SEGMENTS)) * GROUP * KV_HEADS + head
            tl.store(part_values + part[:, None] * SIZE + feature, mixed, is_kept)
            tl.store(part_scales + 2 * part, peak, is_asked)
            tl.store(part_scales + 2 * part + 1, total, is_asked)


@triton.jit(do_not_specialize=["row_parts", "row_segments"])
def _merge_parts(
    part_values: tl.tensor,
    part_scales: tl.tensor,
    out: tl.tensor,
    row_parts: tl.tensor,
    row_segments: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Merge a row's parts in order, and write its result."""
    take_turn(OVERLAPS)
    row = tl.program_id(0).to(tl.int64)
    first_part, segments = tl.load(row_parts + row), tl.load(row_segments + row).to(tl.int32)
    if segments == 0:
        return
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    feature = tl.arange(0, TILE_FEATURES)[None, :]
    peak = tl.full((TILE_HEADS,), _NO_PEAK, tl.float32)
    total = tl.zeros((TILE_HEADS,), tl.float32)
    mixed = tl.zeros((TILE_HEADS, TILE_FEATURES), tl.float32)
    for first in range(0, segments, AT_ONCE):
        for step in tl.static_range(AT_ONCE):  # unrolled, so that its loads overlap
            part = (first_part + first + step) * HEADS + head
            exists = (head < HEADS) & (first + step < segments)
            values_at = part_values + part[:, None] * SIZE + feature
            peak, total, mixed = _merged(
                peak,
                total,
                mixed,
                tl.load(part_scales + 2 * part, exists, _NO_PEAK),
                tl.load(part_scales + 2 * part + 1, exists, 0.0),
                tl.load(values_at, exists[:, None] & (feature < SIZE), 0.0),
            )
    out_at = (row * HEADS + head)[:, None] * SIZE + feature
    tl.store(out + out_at, _normalised(total, mixed), (head < HEADS)[:, None] & (feature < SIZE))
