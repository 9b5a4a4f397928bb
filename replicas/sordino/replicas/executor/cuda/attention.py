"""Attention that reads the paged cache in place.

Keys are taken in tiles that start at multiples of the tile's size. A tile that a token may not see
scales its sums by exactly 1 and adds exactly 0, so the tokens beside it change nothing.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sordino.replicas.executor.cuda.layout import RUN_ROWS, Layout
from sordino.replicas.protocol.request import BLOCK_TOKENS

_TILE_QUERIES = RUN_ROWS
_TILE_KEYS = 32
_LEAST_TILE = 16  # of a product


def new_cache(layers: int, blocks: int, kv_heads: int, head_size: int, like: Tensor) -> Tensor:
    """[layer, block, token, key heads then value heads, feature]"""
    return like.new_empty(layers, blocks, BLOCK_TOKENS, 2 * kv_heads, head_size)


def run_tokens(heads: int, kv_heads: int) -> int:
    """How many tokens fill a tile, each with all the queries that share a key head."""
    return max(1, _TILE_QUERIES // (heads // kv_heads))


def attend(
    layout: Layout, cache: Tensor, layer: int, qkv: Tensor, scale: float, window: int
) -> Tensor:
    """From [row, query then key then value heads, feature] to [row, head, feature]."""
    qkv, pages = qkv.to(cache.dtype).contiguous(), cache[layer]
    rows, all_heads, size = qkv.shape
    kv_heads = pages.shape[2] // 2
    heads, width = all_heads - 2 * kv_heads, 2 * kv_heads * size
    _remember[(rows,)](qkv, layout.slots, pages, heads * size, width, triton.next_power_of_2(width))
    out = torch.zeros(rows, heads, size, dtype=qkv.dtype, device=qkv.device)  # for padding rows
    _attend[(len(layout.run_rows), kv_heads)](
        qkv,
        pages,
        out,
        layout.positions,
        layout.run_rows,
        layout.run_tokens,
        layout.run_blocks,
        layout.blocks,
        window,
        scale * math.log2(math.e),
        GROUP=heads // kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        BLOCK=BLOCK_TOKENS,
        TILE_QUERIES=max(_TILE_QUERIES, triton.next_power_of_2(heads // kv_heads)),
        TILE_KEYS=_TILE_KEYS,
        TILE_FEATURES=max(_LEAST_TILE, triton.next_power_of_2(size)),
    )
    return out


# The indices' alignment varies with the batch, and must not select other code.
@triton.jit(do_not_specialize=["slots"])
def _remember(
    qkv: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    slot = tl.load(slots + row)
    keys_and_values = tl.load(qkv + row * (QUERIES + WIDTH) + QUERIES + n, n < WIDTH)
    tl.store(pages + slot * WIDTH + n, keys_and_values, (n < WIDTH) & (slot >= 0))


@triton.jit(
    do_not_specialize=["positions", "run_rows", "run_tokens", "run_blocks", "blocks", "window"]
)
def _attend(
    qkv: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    run_rows: tl.tensor,
    run_tokens: tl.tensor,
    run_blocks: tl.tensor,
    blocks: tl.tensor,
    window: tl.tensor,
    scale_in_bits: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> None:
    run, kv_head = tl.program_id(0), tl.program_id(1)
    tokens = tl.load(run_tokens + run).to(tl.int32)
    if tokens == 0:
        return
    first = tl.load(run_rows + run)
    table = blocks + tl.load(run_blocks + run)
    start = tl.load(positions + first).to(tl.int32)
    oldest, end = tl.maximum(start + 1 - window, 0), start + tokens

    token = (tl.arange(0, TILE_QUERIES) // GROUP)[:, None]
    head = (kv_head * GROUP + tl.arange(0, TILE_QUERIES) % GROUP)[:, None]
    feature = tl.arange(0, TILE_FEATURES)[None, :]
    asked = (token < tokens) & (feature < SIZE)
    query_at = ((first + token) * (GROUP + 2) * KV_HEADS + head) * SIZE + feature
    queries = tl.load(qkv + query_at, asked, 0.0)

    peak = tl.full((TILE_QUERIES,), -1e30, tl.float32)  # finite, so that peak - peak is 0
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    mixed = tl.zeros((TILE_QUERIES, TILE_FEATURES), tl.float32)
    for tile in range(oldest - oldest % TILE_KEYS, end, TILE_KEYS):
        key = tile + tl.arange(0, TILE_KEYS)
        slot = tl.load(table + key // BLOCK, key < end, 0) * BLOCK + key % BLOCK
        at = pages + (slot[:, None] * 2 * KV_HEADS + kv_head) * SIZE + feature
        written = (key[:, None] < end) & (feature < SIZE)  # the rest holds what a stranger left
        keys = tl.load(at, written, 0.0)
        values = tl.load(at + KV_HEADS * SIZE, written, 0.0)
        age = start + token - key[None, :]
        scores = tl.dot(queries, tl.trans(keys)) * scale_in_bits
        scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None])
        peak = higher
    # A token's best key has weight 1, so the floor touches only the tile's unused rows.
    result = mixed / tl.maximum(total, 0.5)[:, None]
    tl.store(out + ((first + token) * GROUP * KV_HEADS + head) * SIZE + feature, result, asked)
