"""The steps that work within a row. Each computes in float32 and rounds once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sordino.replicas.executor.cuda.layout import Layout
from sordino.replicas.executor.cuda.overlap import overlap_options, take_turn
from sordino.replicas.protocol.request import BLOCK_TOKENS

_GATE_TILE = 1024
_NORM_WARPS = 8
_TILE_HEADS = 16
_BLOCK = tl.constexpr(BLOCK_TOKENS)


def add_and_normalise(hidden: Tensor, change: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Add `change` to `hidden` in place, and return the RMS norm of the sum."""
    out, size = torch.empty_like(change), len(weight)
    tile = triton.next_power_of_2(size)
    _add_and_normalise[(len(hidden),)](
        hidden,
        change,
        weight,
        out,
        eps,
        size,
        tile,
        num_warps=_NORM_WARPS,
        **overlap_options(out.device),
    )
    return out


def remember(
    layout: Layout,
    pages: Tensor,
    qkv: Tensor,
    turns: Tensor | None = None,
    norms: Tensor | None = None,
    eps: float = 0.0,
) -> None:
    """Write each row's keys and values to one layer's cache.

    `qkv` is [row, query then key then value heads, feature]. With `norms`, its queries and keys are
    first normalised, and with `turns` rotated. The queries are changed in place.
    """
    rows, all_heads, size = qkv.shape
    kv_heads, fields = pages.shape[2] // 2, layout.fields
    _remember[rows, triton.cdiv(all_heads, _TILE_HEADS)](
        qkv,
        pages,
        turns,
        norms,
        fields.positions,
        fields.row_tables,
        fields.tail,
        eps,
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        TILE_HEADS=_TILE_HEADS,
        TILE_FEATURES=triton.next_power_of_2(triton.cdiv(size, 2)),
        **overlap_options(qkv.device),
    )


def gate(gate_up: Tensor) -> Tensor:
    """Multiply the second half of each row by the SiLU of the first."""
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _gate[(rows, triton.cdiv(size, _GATE_TILE))](gate_up, out, size, _GATE_TILE)
    return out


@triton.jit
def gated(gates: tl.tensor, ups: tl.tensor) -> tl.tensor:
    x = gates.to(tl.float32)
    return x / (1 + tl.exp(-x)) * ups.to(tl.float32)


@triton.jit
def _add_and_normalise(
    hidden: tl.tensor,
    change: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    take_turn(OVERLAPS)
    n = tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + n, n < SIZE
    weights = tl.load(weight + n, inside, 0.0).to(tl.float32)
    x = tl.load(hidden + at, inside, 0.0) + tl.load(change + at, inside, 0.0).to(tl.float32)
    tl.debug_barrier()  # as in _remember
    tl.store(hidden + at, x, inside)
    scale = tl.rsqrt(tl.sum(x * x) / SIZE + eps)
    tl.store(out + at, x * scale * weights, inside)


# The indices' alignment varies with the batch, and must not select other code.
@triton.jit(do_not_specialize=["positions", "row_tables", "tail"])
def _remember(
    qkv: tl.tensor,
    pages: tl.tensor,
    turns: tl.tensor,
    norms: tl.tensor,
    positions: tl.tensor,
    row_tables: tl.tensor,
    tail: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    take_turn(OVERLAPS)
    HALF: tl.constexpr = (SIZE + 1) // 2
    row = tl.program_id(0).to(tl.int64)
    table, position = tl.load(row_tables + row), tl.load(positions + row)
    slot = tl.load(tail + table + position // _BLOCK, table > 0, 0) * _BLOCK + position % _BLOCK

    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    n = tl.arange(0, TILE_FEATURES)[None, :]
    exists, is_turned = head < HEADS + 2 * KV_HEADS, head < HEADS + KV_HEADS
    in_low, in_high = n < HALF, n < SIZE - HALF
    at = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + n
    low = tl.load(at, exists & in_low, 0.0).to(tl.float32)
    high = tl.load(at + HALF, exists & in_high, 0.0).to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
        low_norms = tl.load(norms + head * SIZE + n, is_turned & in_low, 0.0)
        high_norms = tl.load(norms + head * SIZE + HALF + n, is_turned & in_high, 0.0)
        low = tl.where(is_turned, low * scale * low_norms.to(tl.float32), low)
        high = tl.where(is_turned, high * scale * high_norms.to(tl.float32), high)
    if turns is not None:
        cos = tl.load(turns + row * SIZE + n, in_low, 0.0)
        sin = tl.load(turns + row * SIZE + HALF + n, in_low, 0.0)
        turned_low, turned_high = low * cos - high * sin, high * cos + low * sin
        low, high = tl.where(is_turned, turned_low, low), tl.where(is_turned, turned_high, high)

    # A small tile is repeated across warps, and all must have read before one writes.
    tl.debug_barrier()
    tl.store(at, low, (head < HEADS) & in_low)
    tl.store(at + HALF, high, (head < HEADS) & in_high)
    page_at = pages + (slot * 2 * KV_HEADS + head - HEADS) * SIZE + n
    is_cached = exists & (head >= HEADS) & (table > 0)
    tl.store(page_at, low, is_cached & in_low)
    tl.store(page_at + HALF, high, is_cached & in_high)


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gates = tl.load(gate_up + row * 2 * SIZE + n, n < SIZE, 0.0)
    ups = tl.load(gate_up + row * 2 * SIZE + SIZE + n, n < SIZE, 0.0)
    tl.store(out + row * SIZE + n, gated(gates, ups), n < SIZE)
