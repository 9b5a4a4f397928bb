"""Adds each run's own adapter to a layer's outputs. Runs with none return at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sordino.replicas.executor import lora
from sordino.replicas.executor.cuda.layout import RUN_ROWS, Layout
from sordino.replicas.model.adapter import Pair

_TILE_RANKS, _TILE_INPUTS, _TILE_OUTPUTS = 16, 128, 128
_A, _B, _RANK = (tl.constexpr(each) for each in (lora.A, lora.B, lora.RANK))
_COLUMN, _OUTPUTS, _FIELDS = (tl.constexpr(e) for e in (lora.COLUMN, lora.OUTPUTS, lora.FIELDS))


def pack(device: torch.device, dtype: torch.dtype, pair: Pair, column: int) -> Pair:
    return Pair(*(each.to(device, dtype).contiguous() for each in pair))


def add_to(
    layout: Layout, max_rank: int, first: int, sites: int, rows: Tensor, out: Tensor
) -> Tensor:
    """`out`, changed in place, has the outputs of that many fused sites."""
    rows, tiles = rows.to(out.dtype).contiguous(), triton.cdiv(max_rank, _TILE_RANKS)
    low = rows.new_empty(sites, len(rows), tiles * _TILE_RANKS)
    runs = layout.run_rows, layout.run_tokens, layout.run_loras, first, len(rows)
    sizes = low.shape[2], RUN_ROWS, _TILE_RANKS
    count, (_, inputs), (_, width) = len(layout.run_rows), rows.shape, out.shape
    _shrink[count, sites, tiles](rows, low, *runs, *sizes, inputs, _TILE_INPUTS)
    grid = count, sites, triton.cdiv(width, _TILE_OUTPUTS)
    _expand[grid](low, out, *runs, *sizes, width, _TILE_OUTPUTS)
    return out


@triton.jit(do_not_specialize=["first", "rows"], do_not_specialize_on_alignment=[2, 3, 4])
def _shrink(
    x: tl.tensor,
    low: tl.tensor,
    run_rows: tl.tensor,
    run_tokens: tl.tensor,
    run_loras: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    RANKS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    run, site = tl.program_id(0), tl.program_id(1)
    table = tl.load(run_loras + run)
    if table == 0:
        return
    entry = table.to(tl.pointer_type(tl.int64)) + (first + site) * _FIELDS
    rank = tl.load(entry + _RANK)
    if tl.program_id(2) * TILE_RANKS >= rank:
        return
    a = tl.load(entry + _A).to(tl.pointer_type(x.dtype.element_ty))
    within = tl.arange(0, TILE_ROWS)[:, None]
    row, is_own = tl.load(run_rows + run) + within, within < tl.load(run_tokens + run)
    r = (tl.program_id(2) * TILE_RANKS + tl.arange(0, TILE_RANKS))[None, :]
    sums = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        k = start + tl.arange(0, TILE_INPUTS)
        across, down = k[None, :], k[:, None]
        inputs = tl.load(x + row * INPUTS + across, is_own & (across < INPUTS), 0.0)
        weights = tl.load(a + r * INPUTS + down, (r < rank) & (down < INPUTS), 0.0)
        sums = tl.dot(inputs, weights, sums)
    tl.store(low + (site * rows + row) * RANKS + r, sums, is_own & (r < rank))


@triton.jit(do_not_specialize=["first", "rows"], do_not_specialize_on_alignment=[2, 3, 4])
def _expand(
    low: tl.tensor,
    out: tl.tensor,
    run_rows: tl.tensor,
    run_tokens: tl.tensor,
    run_loras: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    RANKS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    run, site = tl.program_id(0), tl.program_id(1)
    table = tl.load(run_loras + run)
    if table == 0:
        return
    entry = table.to(tl.pointer_type(tl.int64)) + (first + site) * _FIELDS
    rank, outputs = tl.load(entry + _RANK), tl.load(entry + _OUTPUTS)
    if tl.program_id(2) * TILE_OUTPUTS >= outputs:
        return
    b = tl.load(entry + _B).to(tl.pointer_type(low.dtype.element_ty))
    within = tl.arange(0, TILE_ROWS)[:, None]
    row, is_own = tl.load(run_rows + run) + within, within < tl.load(run_tokens + run)
    column = (tl.program_id(2) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    at, is_kept = out + row * WIDTH + tl.load(entry + _COLUMN) + column, is_own & (column < outputs)
    sums = tl.load(at, is_kept, 0.0).to(tl.float32)
    for start in range(0, RANKS, TILE_RANKS):
        r = start + tl.arange(0, TILE_RANKS)
        across, down = r[None, :], r[:, None]
        shrunk = tl.load(low + (site * rows + row) * RANKS + across, is_own & (across < rank), 0.0)
        weights = tl.load(b + column * rank + down, (column < outputs) & (down < rank), 0.0)
        sums = tl.dot(shrunk, weights, sums)
    tl.store(at, sums, is_kept)
