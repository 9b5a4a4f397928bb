"""The Llama family's steps that work within a row. Each computes in float32 and rounds once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_TILE = 1024


def add_and_normalise(hidden: Tensor, change: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds `change` to `hidden` in place, and returns the RMS norm of the sum."""
    out, size = torch.empty_like(change), len(weight)
    tile = triton.next_power_of_2(size)
    _add_and_normalise[(len(hidden),)](hidden, change, weight, out, eps, size, tile)
    return out


def rotate(qkv: Tensor, heads: int, turns: Tensor, norms: Tensor | None, eps: float) -> None:
    """Normalises and turns the first `heads` of [row, head, feature], in place."""
    rows, all_heads, size = qkv.shape
    tile = triton.next_power_of_2(size // 2)
    _rotate[(rows, heads)](qkv, turns, norms, eps, all_heads, size // 2, tile)


def gate(gate_up: Tensor) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _gate[(rows, triton.cdiv(size, _GATE_TILE))](gate_up, out, size, _GATE_TILE)
    return out


@triton.jit
def _add_and_normalise(
    hidden: tl.tensor,
    change: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    n = tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + n, n < SIZE
    x = tl.load(hidden + at, inside, 0.0) + tl.load(change + at, inside, 0.0).to(tl.float32)
    tl.debug_barrier()  # as in _rotate
    tl.store(hidden + at, x, inside)
    scale = tl.rsqrt(tl.sum(x * x) / SIZE + eps)
    tl.store(out + at, x * scale * tl.load(weight + n, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _rotate(
    qkv: tl.tensor,
    turns: tl.tensor,
    norms: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, head, n = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, TILE)
    at, inside = qkv + (row * HEADS + head) * 2 * HALF + n, n < HALF
    low = tl.load(at, inside, 0.0).to(tl.float32)
    high = tl.load(at + HALF, inside, 0.0).to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high) / (2 * HALF) + eps)
        low *= scale * tl.load(norms + head * 2 * HALF + n, inside, 0.0).to(tl.float32)
        high *= scale * tl.load(norms + head * 2 * HALF + HALF + n, inside, 0.0).to(tl.float32)
    cos = tl.load(turns + row * 2 * HALF + n, inside, 0.0)
    sin = tl.load(turns + row * 2 * HALF + HALF + n, inside, 0.0)
    # A small tile is repeated across warps, and all must have read before one writes.
    tl.debug_barrier()
    tl.store(at, low * cos - high * sin, inside)
    tl.store(at + HALF, high * cos + low * sin, inside)


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(gate_up + row * 2 * SIZE + n, n < SIZE, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * SIZE + SIZE + n, n < SIZE, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + n, x / (1 + tl.exp(-x)) * up, n < SIZE)
