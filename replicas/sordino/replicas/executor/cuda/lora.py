"""Adds each run's own adapter to a layer's outputs. Runs with none return at once."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from sordino.replicas.executor import lora
from sordino.replicas.executor.cuda.layout import Layout
from sordino.replicas.model.adapter import Pair

_TILE_RANKS, _TILE_INPUTS, _TILE_OUTPUTS = 16, 128, 256
_LEAST_TILE_ROWS = 16  # of a product
_SHRINK_STAGES = 4
_VECTOR_ITEMS = 8  # of bfloat16, in the widest load
_A, _B, _RANK = (tl.constexpr(each) for each in (lora.A, lora.B, lora.RANK))
_COLUMN, _OUTPUTS, _FIELDS = (tl.constexpr(e) for e in (lora.COLUMN, lora.OUTPUTS, lora.FIELDS))


def pack(device: torch.device, dtype: torch.dtype, pair: Pair, column: int) -> Pair:
    """Copy a pair to the device. Zeros fill its rank up to whole tiles, so that loads are wide."""
    lacking = -len(pair.a) % _TILE_RANKS
    padded = functional.pad(pair.a, (0, 0, 0, lacking)), functional.pad(pair.b, (0, lacking))
    # A copy starts at an address that the allocator has aligned, as `_pointer` promises.
    return Pair(*(each.contiguous().to(device, dtype, copy=True) for each in padded))


def add_to(
    layout: Layout, max_rank: int, first_site: int, widths: Sequence[int], rows: Tensor, out: Tensor
) -> Tensor:
    """Add each run's adapter to `out` in place.

    `out` holds the outputs of fused sites, which have these `widths`.
    """
    rows, fields = rows.to(out.dtype).contiguous(), layout.fields
    rank_tiles = triton.cdiv(max_rank, _TILE_RANKS)
    low = rows.new_empty(len(widths), len(rows), rank_tiles * _TILE_RANKS)
    runs = fields.run_rows, fields.run_tokens, fields.run_loras, first_site, len(rows)
    sizes = {
        "RANKS": low.shape[2],
        "TILE_ROWS": max(_LEAST_TILE_ROWS, triton.next_power_of_2(layout.most_run_tokens)),
        "TILE_RANKS": _TILE_RANKS,
    }
    _shrink[layout.sizes.runs, len(widths), rank_tiles](
        rows,
        low,
        *runs,
        **sizes,
        INPUTS=rows.shape[1],
        TILE_INPUTS=_TILE_INPUTS,
        num_stages=_SHRINK_STAGES,
    )
    _expand[layout.sizes.runs, len(widths), triton.cdiv(max(widths), _TILE_OUTPUTS)](
        low,
        out,
        *runs,
        **sizes,
        WIDTH=out.shape[1],
        MULTIPLE=math.gcd(_VECTOR_ITEMS, *widths),
        TILE_OUTPUTS=_TILE_OUTPUTS,
    )
    return out


@triton.jit
def _pointer(address_at: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Read a matrix's address. Unless told that it is aligned, Triton loads one item at a time."""
    return tl.multiple_of(tl.load(address_at).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["run_rows", "run_tokens", "run_loras", "first_site", "rows"])
def _shrink(
    x: tl.tensor,
    low: tl.tensor,
    run_rows: tl.tensor,
    run_tokens: tl.tensor,
    run_loras: tl.tensor,
    first_site: tl.tensor,
    rows: tl.tensor,
    RANKS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Multiply a run's inputs by its adapter's A, into `low`."""
    run, site = tl.program_id(0), tl.program_id(1)
    table = tl.load(run_loras + run)
    if table == 0:
        return
    entry = table.to(tl.pointer_type(tl.int64)) + (first_site + site) * _FIELDS
    if tl.program_id(2) * TILE_RANKS >= tl.load(entry + _RANK):
        return
    a = _pointer(entry + _A, x)
    within = tl.arange(0, TILE_ROWS)[:, None]
    row, is_own = tl.load(run_rows + run) + within, within < tl.load(run_tokens + run)
    r = (tl.program_id(2) * TILE_RANKS + tl.arange(0, TILE_RANKS))[None, :]
    sums = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        k = start + tl.arange(0, TILE_INPUTS)
        across, down = k[None, :], k[:, None]
        inputs = tl.load(x + row * INPUTS + across, is_own & (across < INPUTS), 0.0)
        weights = tl.load(a + r * INPUTS + down, down < INPUTS, 0.0)
        sums = tl.dot(inputs, weights, sums)
    tl.store(low + (site * rows + row) * RANKS + r, sums, is_own)


@triton.jit(do_not_specialize=["run_rows", "run_tokens", "run_loras", "first_site", "rows"])
def _expand(
    low: tl.tensor,
    out: tl.tensor,
    run_rows: tl.tensor,
    run_tokens: tl.tensor,
    run_loras: tl.tensor,
    first_site: tl.tensor,
    rows: tl.tensor,
    RANKS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    MULTIPLE: tl.constexpr,  # every site's first column and width is a multiple of this
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """Multiply `low` by the run's adapter's B, and add the product to `out`."""
    run, site = tl.program_id(0), tl.program_id(1)
    table = tl.load(run_loras + run)
    if table == 0:
        return
    entry = table.to(tl.pointer_type(tl.int64)) + (first_site + site) * _FIELDS
    outputs = tl.multiple_of(tl.load(entry + _OUTPUTS), MULTIPLE)
    if tl.program_id(2) * TILE_OUTPUTS >= outputs:
        return
    b = _pointer(entry + _B, low)
    ranks = tl.cdiv(tl.load(entry + _RANK).to(tl.int32), TILE_RANKS) * TILE_RANKS
    first_column = tl.multiple_of(tl.load(entry + _COLUMN), MULTIPLE)
    within = tl.arange(0, TILE_ROWS)[:, None]
    row, is_own = tl.load(run_rows + run) + within, within < tl.load(run_tokens + run)
    column = (tl.program_id(2) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    at, is_kept = out + row * WIDTH + first_column + column, is_own & (column < outputs)
    sums = tl.load(at, is_kept, 0.0).to(tl.float32)
    for start in range(0, ranks, TILE_RANKS):
        r = start + tl.arange(0, TILE_RANKS)
        shrunk = tl.load(low + (site * rows + row) * RANKS + r[None, :], is_own, 0.0)
        weights = tl.load(b + column * ranks + r[:, None], column < outputs, 0.0)
        sums = tl.dot(shrunk, weights, sums)
    tl.store(at, sums, is_kept)
