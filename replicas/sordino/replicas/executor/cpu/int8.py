"""Matrix products with 8-bit weights.

Each output has a scale for every 64 of its weights. A row of inputs is rounded to 16 bits, with a
scale of its own: one that rows shared would mix them. Whole numbers add up exactly, and the blocks'
sums are then added in order, so a result does not depend on the other rows.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model
from torch import Tensor
from torch.nn import functional

from sordino.replicas.executor.cpu import simd
from sordino.replicas.executor.cpu.simd import LANES, Array, Lanes, Pointer, load, splat
from sordino.replicas.executor.cpu.thread_pool import Member, claim, claimed

BLOCK = 64

_PAIRS = BLOCK // 2
_WEIGHT_BYTES = BLOCK * LANES  # in a panel's block, as [pair, output, 2]. Then come its scales
_BLOCK_BYTES = _WEIGHT_BYTES + 4 * LANES
_MOST_WEIGHT, _MOST_INPUT = 127, 32_767
_TILE_ROWS, _TASK_PANELS = 6, 4
_PREFETCH_BYTES = 2048


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round [..., input] to whole numbers [..., block, BLOCK] with scales [..., block, 1]."""
    blocks = functional.pad(weight.float(), (0, -weight.shape[-1] % BLOCK)).unflatten(
        -1, (-1, BLOCK)
    )
    scales = blocks.abs().amax(-1, keepdim=True) / _MOST_WEIGHT
    return (blocks / scales.clamp(min=1e-30)).round_().to(torch.int8), scales


def rounded(weight: Tensor) -> Tensor:
    """Return the weights as the kernel computes with them, after rounding to 8 bits."""
    whole, scales = quantise(weight)
    return (whole * scales).flatten(-2)[..., : weight.shape[-1]]


def pack(panels: Tensor) -> Tensor:
    """Quantise [panel, output, input], and lay it out as [panel, block, byte]."""
    whole, scales = quantise(panels)
    pairs = whole.unflatten(3, (_PAIRS, 2)).permute(0, 2, 3, 1, 4).flatten(2)
    return torch.cat([pairs, scales.transpose(1, 2).flatten(2).contiguous().view(torch.int8)], 2)


def weight_rows(panels: Array, panel: Array, lane: Array) -> Array:
    """Unpack the weights of the outputs at these panels and lanes, as floats."""
    whole = panels[:, :, :_WEIGHT_BYTES].reshape(*panels.shape[:2], _PAIRS, LANES, 2)
    scales = panels[:, :, _WEIGHT_BYTES:].view(np.float32)[panel, :, lane]
    return (whole[panel, :, :, lane] * scales[:, :, None, None]).reshape(len(panel), -1)


def scratch_floats(rows: int, depth: int) -> int:
    return rows * (LANES + (depth + BLOCK) // BLOCK * _PAIRS)


@simd.helper
def linear(
    member: Member, inputs: Array, panels: Array, bias: Array, out: Array, scratch: Array
) -> None:
    """Compute a linear layer into `out`: round the inputs, then multiply tile by tile.

    Each row in `scratch` begins with its scale. Its inputs start at LANES, two in the place of each
    float.
    """
    rows, (count, blocks) = len(inputs), panels.shape[:2]
    stride, start = LANES + blocks * _PAIRS, simd.address(scratch)
    while claim(member, rows):
        row = claimed(member)
        _round_row(simd.address(inputs[row]), inputs.shape[1], simd.advance(start, row * stride))
    while claim(member, (count + _TASK_PANELS - 1) // _TASK_PANELS):
        first = claimed(member) * _TASK_PANELS
        for panel in range(first, min(first + _TASK_PANELS, count)):
            weights, row = simd.address(panels[panel]), 0
            while row < rows:
                left = rows - row
                size = left if left <= _TILE_ROWS else min(_TILE_ROWS, (left + 1) // 2)
                # The first tile waits for memory. Later ones fetch the next panel while they work.
                ahead = blocks * _BLOCK_BYTES if row else _PREFETCH_BYTES
                a = simd.advance(start, row * stride), stride
                results = simd.advance(simd.address(out[row]), panel * LANES), out.shape[1]
                operands = (
                    blocks,
                    a,
                    weights,
                    ahead,
                    load(simd.address(bias), panel * LANES),
                    results,
                )
                # Each constant gets code of its own, with its sums in registers.
                if size == 6:
                    _tile(6, *operands)
                elif size == 5:
                    _tile(5, *operands)
                elif size == 4:
                    _tile(4, *operands)
                elif size == 3:
                    _tile(3, *operands)
                elif size == 2:
                    _tile(2, *operands)
                else:
                    _tile(1, *operands)
                row += size


@simd.helper
def _round_row(x: Pointer, size: int, out: Pointer) -> None:
    """Round one row of inputs to 16 bits. Its scale becomes NaN if the row is not finite."""
    whole, peaks, zeros = size - size % LANES, splat(0), splat(0)
    for n in range(0, whole, LANES):
        value = load(x, n)
        value = simd.if_less(value, splat(0), splat(0) - value, value)
        peaks, zeros = simd.if_less(peaks, value, value, peaks), zeros + (value - value)
    peak, zero = np.float32(1e-30), simd.total(zeros)  # NaN if the row is not finite
    for n in range(LANES):
        peak = max(peak, simd.lane(peaks, n))
    for n in range(whole, size):
        peak, zero = max(peak, abs(x[n])), zero + (x[n] - x[n])
    factor, halves = np.float32(_MOST_INPUT) / peak, _cast(simd.advance(out, LANES), np.int16(0))
    out[0] = np.float32(1) / factor + zero
    for n in range(0, whole, LANES):
        _store_rounded(halves, n, load(x, n) * splat(factor))
    for n in range(whole, size):
        halves[n] = round(x[n] * factor) if zero == 0 else 0


@simd.inlined
def _tile(
    rows: int,
    blocks: int,
    a: tuple[Pointer, int],
    weights: Pointer,
    ahead: int,
    bias: Lanes,
    out: tuple[Pointer, int],
) -> None:
    """Compute up to six rows of one panel.

    Sums past the last row are never stored, so the compiler drops them.
    """
    for row in range(rows):
        simd.store(out[0], row * out[1], splat(0))
    for block in range(blocks):
        at, zero = simd.advance(weights, block * _BLOCK_BYTES), _zero_sums()
        pairs = _cast(simd.advance(a[0], LANES + block * _PAIRS), np.int32(0))
        sums = (zero, zero, zero, zero, zero, zero)
        for pair in range(_PAIRS):
            simd.prefetch(at, ahead + pair * 2 * LANES)
            w = _load_pairs(at, pair * 2 * LANES)
            sums = (
                _add_products(w, pairs[pair], sums[0]),
                _add_products(w, pairs[pair + a[1]], sums[1]),
                _add_products(w, pairs[pair + 2 * a[1]], sums[2]),
                _add_products(w, pairs[pair + 3 * a[1]], sums[3]),
                _add_products(w, pairs[pair + 4 * a[1]], sums[4]),
                _add_products(w, pairs[pair + 5 * a[1]], sums[5]),
            )
        simd.prefetch(at, ahead + _WEIGHT_BYTES)
        scales = load(_cast(simd.advance(at, _WEIGHT_BYTES), np.float32(0)), 0)
        for row in range(rows):
            total = simd.multiply_add(_as_floats(sums[row]), scales, load(out[0], row * out[1]))
            simd.store(out[0], row * out[1], total)
    for row in range(rows):
        scaled = simd.multiply_add(load(out[0], row * out[1]), splat(a[0][row * a[1]]), bias)
        simd.store(out[0], row * out[1], scaled)


class _Vector(types.Type):
    def __init__(self, bits: int, count: int) -> None:
        super().__init__(f"Vector{bits}x{count}")
        self.llvm = ir.VectorType(ir.IntType(bits), count)


register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))
_pairs, _sums = _Vector(16, 2 * LANES), _Vector(32, LANES)


@simd.primitive
def _cast(_: Any, pointer: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(pointer, like), emit


@simd.primitive
def _zero_sums(_: Any) -> Any:
    return _sums(), lambda *_: _sums.llvm(None)


@simd.primitive
def _load_pairs(_: Any, pointer: Any, offset: Any) -> Any:
    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        kind = ir.VectorType(ir.IntType(8), 2 * LANES)
        at = builder.bitcast(builder.gep(args[0], [args[1]]), kind.as_pointer())
        return builder.sext(builder.load(at, align=1), _pairs.llvm)

    return _pairs(pointer, types.intp), emit


@simd.primitive
def _add_products(_: Any, weights: Any, pair: Any, sums: Any) -> Any:
    """Add each output's two weights times the two inputs. On x86, LLVM makes it `pmaddwd`."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        words, wide = _sums.llvm, ir.VectorType(ir.IntType(32), 2 * LANES)
        one = builder.insert_element(words(None), args[1], ir.IntType(32)(0))
        inputs = builder.bitcast(builder.shuffle_vector(one, one, words(None)), _pairs.llvm)
        products = builder.mul(builder.sext(args[0], wide), builder.sext(inputs, wide))
        even, odd = (
            builder.shuffle_vector(products, products, words([*range(n, 2 * LANES, 2)]))
            for n in (0, 1)
        )
        return builder.add(args[2], builder.add(even, odd))

    return _sums(_pairs, types.int32, _sums), emit


@simd.primitive
def _as_floats(_: Any, sums: Any) -> Any:
    return simd.lanes(_sums), lambda _c, b, _s, args: b.sitofp(args[0], simd.FLOATS)


@simd.primitive
def _store_rounded(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        # The sum has the nearest whole number in its low bits.
        bits = builder.bitcast(builder.fadd(args[2], simd.FLOATS(1.5 * 2**23)), _sums.llvm)
        halves = builder.trunc(bits, kind := ir.VectorType(ir.IntType(16), LANES))
        at = builder.bitcast(builder.gep(args[0], [args[1]]), kind.as_pointer())
        builder.store(halves, at, align=2)

    return types.void(pointer, types.intp, simd.lanes), emit
