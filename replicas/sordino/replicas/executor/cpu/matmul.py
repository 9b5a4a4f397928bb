"""Matrix products in which each result is one chain of multiply-adds, taken in order."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core import types
from numba.extending import overload
from numpy.typing import DTypeLike
from torch import Tensor
from torch.nn import functional

from sordino.replicas.executor.cpu import int8, simd
from sordino.replicas.executor.cpu.simd import LANES, Array, Lanes, Pointer, load
from sordino.replicas.executor.cpu.thread_pool import Member, ThreadPool, claim, claimed, finish

Rows = tuple[Pointer, int]  # the first element, and the distance from one row to the next

_TILE_ROWS = 6  # their sums, the weights and one input fill AVX2's sixteen registers
_TASK_PANELS = 4
_WIDEN_ONCE_ROWS = 48  # from here on, that is quicker than widening in every tile
_LINE_BYTES = 64
_UNROLL = 4
_PREFETCH_ROWS = 64


class Packed(NamedTuple):
    """A linear layer, or a stack of them. Outputs are padded with zeros to whole panels."""

    panels: Array  # [panel of LANES outputs, input, output], or as `int8.pack` leaves them
    bias: Array


def pack(
    weight: Tensor, bias: Tensor | None = None, parts: int = 1, in_int8: bool = False
) -> Packed:
    """Lay a linear layer out in panels.

    Each of the `parts` of a fused layer is padded alone. Weights in bfloat16 stay so, which halves
    what a step reads. Widening them is exact.
    """

    def in_panels(outputs: Tensor) -> Tensor:
        split = outputs.unflatten(0, (parts, -1))
        whole = functional.pad(split, (0, 0, 0, -split.shape[1] % LANES))
        return whole.reshape(-1, LANES, outputs.shape[1])

    panels = in_panels(weight).transpose(1, 2)
    if in_int8:
        panels = int8.pack(in_panels(weight))
    elif weight.dtype == torch.bfloat16:
        panels = panels.unflatten(2, (2, -1)).transpose(2, 3).flatten(2).view(torch.int16)
    bias = torch.zeros(len(weight)) if bias is None else bias.float()
    packed = aligned(*panels.shape, dtype=panels.numpy().dtype)
    packed[:] = panels.numpy()
    return Packed(packed, in_panels(bias[:, None]).flatten().numpy())


def weight_rows(layer: Packed, outputs: Array, inputs: int) -> Array:
    """Unpack the weights of these outputs, in float32."""
    panel, lane = np.divmod(outputs, LANES)
    if layer.panels.dtype == np.int8:
        return np.ascontiguousarray(int8.weight_rows(layer.panels, panel, lane)[:, :inputs])
    if layer.panels.dtype == np.float32:
        return np.ascontiguousarray(layer.panels[panel, :, lane])
    halves = layer.panels[panel, :, lane % (LANES // 2) * 2 + lane // (LANES // 2)]
    return (halves.astype(np.int32, order="C") << 16).view(np.float32)


def aligned(*shape: int, dtype: DTypeLike = np.float32) -> Array:
    """Allocate an uninitialised array that starts on a cache line.

    It uses NumPy, which asks for huge pages, as torch does not.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _LINE_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)


def new_scratch(threads: int, rows: int, depth: int) -> Array:
    """Allocate room for one float32 panel for each thread, or for all the rows in 16 bits."""
    return aligned(
        max(threads, -(-int8.scratch_floats(rows, depth) // (depth * LANES))), depth, LANES
    )


def padded(width: int) -> int:
    """Round a width up to a whole number of panels."""
    return width + -width % LANES


class Linear:
    """A linear layer for use from torch, on [row, input] in float32."""

    def __init__(
        self, threads: ThreadPool, weight: Tensor, bias: Tensor | None = None, in_int8: bool = False
    ) -> None:
        self._threads = threads
        self._outputs, self._inputs = weight.shape
        self.packed = pack(weight, bias, in_int8=in_int8)

    def __call__(self, rows: Tensor) -> Tensor:
        inputs = rows.float().reshape(len(rows), self._inputs).contiguous().numpy()
        outputs = aligned(len(rows), padded(self._outputs))
        scratch = new_scratch(self._threads.size, len(rows), self._inputs)
        self._threads.run(_linear_alone, inputs, self.packed, outputs, scratch)
        return torch.from_numpy(outputs[:, : self._outputs])


@simd.kernel
def _linear_alone(member: Member, inputs: Array, layer: Packed, out: Array, scratch: Array) -> None:
    linear(member, inputs, layer.panels, layer.bias, out, scratch)
    finish(member)


@simd.helper
def of_layer(
    member: Member, inputs: Array, stack: Packed, layer: int, out: Array, scratch: Array
) -> None:
    """Apply one layer of a stack of linear layers."""
    linear(member, inputs, stack.panels[layer], stack.bias[layer], out, scratch)


def linear(
    member: Member, inputs: Array, panels: Array, bias: Array, out: Array, scratch: Array
) -> None:
    """Compute a linear layer into `out`.

    Only kernels can call this. When a kernel is compiled, `_by_weights` gives it the product that
    suits its panels.
    """
    raise NotImplementedError


@overload(linear, jit_options={"_nrt": False}, strict=False)  # type: ignore[typeddict-unknown-key]
def _by_weights(*args: Any) -> Any:
    product = int8.linear if args[2].dtype == types.int8 else _in_floats
    return lambda *args: product(*args)


@simd.helper
def _in_floats(
    member: Member, inputs: Array, panels: Array, bias: Array, out: Array, scratch: Array
) -> None:
    rows, (count, depth) = len(inputs), panels.shape[:2]
    while claim(member, (count + _TASK_PANELS - 1) // _TASK_PANELS):
        first = claimed(member) * _TASK_PANELS
        for panel in range(first, min(first + _TASK_PANELS, count)):
            weights = rows_of(panels[panel], 0)
            start = simd.advance(simd.address(bias), panel * LANES), 0
            results = rows_of(out, panel * LANES)
            if rows < _WIDEN_ONCE_ROWS:
                multiply(rows, depth, rows_of(inputs, 0), weights, start, results)
                continue
            wide = rows_of(scratch[member[1]], 0)
            for at in range(0, depth * LANES, LANES):
                simd.prefetch(weights[0], at + _PREFETCH_ROWS * LANES)
                simd.store(wide[0], at, load(weights[0], at))
            multiply(rows, depth, rows_of(inputs, 0), wide, start, results)


@simd.inlined
def rows_of(matrix: Array, column: int) -> Rows:
    return simd.advance(simd.address(matrix), column), matrix.shape[1]


@simd.helper
def multiply(rows: int, depth: int, a: Rows, b: Rows, start: Rows, out: Rows) -> None:
    """Compute out = start + a @ b, where a is [rows, depth] and b is [depth, LANES]."""
    row = 0
    while row < rows:
        left = rows - row
        # Two middling tiles are quicker than a full one and a nearly empty one.
        size = left if left <= _TILE_ROWS else min(_TILE_ROWS, (left + 1) // 2)
        # The first tile waits for memory. Later ones fetch the next panel while they work.
        fetch = simd.advance(b[0], (depth if row else _PREFETCH_ROWS) * b[1])
        operands = (depth, _skip(a, row), b, fetch, _skip(start, row), _skip(out, row))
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


@simd.inlined
def _skip(matrix: Rows, rows: int) -> Rows:
    return simd.advance(matrix[0], rows * matrix[1]), matrix[1]


@simd.inlined
def _tile(rows: int, depth: int, a: Rows, b: Rows, fetch: Pointer, start: Rows, out: Rows) -> None:
    """Compute up to six rows of `multiply`, with their sums in registers.

    Rows past the last one repeat it. Their stores are overwritten, so the compiler drops them.
    """
    p0, p1, p2, p3, p4, p5 = _starts(start, rows)
    sums = (load(p0, 0), load(p1, 0), load(p2, 0), load(p3, 0), load(p4, 0), load(p5, 0))
    inputs = _starts(a, rows)
    for turn in range(depth // _UNROLL):
        for ahead in range(0, _UNROLL, 2):
            simd.prefetch(fetch, (turn * _UNROLL + ahead) * b[1])
        for k in range(_UNROLL):
            sums = _accumulate(sums, inputs, b, turn * _UNROLL + k)
    for k in range(depth - depth % _UNROLL, depth):
        sums = _accumulate(sums, inputs, b, k)
    outputs = _starts(out, rows)
    for row in range(_TILE_ROWS - 1, -1, -1):
        simd.store(outputs[row], 0, sums[row])


@simd.inlined
def _starts(matrix: Rows, rows: int) -> tuple[Pointer, ...]:
    return (
        matrix[0],
        _skip(matrix, min(1, rows - 1))[0],
        _skip(matrix, min(2, rows - 1))[0],
        _skip(matrix, min(3, rows - 1))[0],
        _skip(matrix, min(4, rows - 1))[0],
        _skip(matrix, rows - 1)[0],
    )


@simd.inlined
def _accumulate(
    sums: tuple[Lanes, ...], inputs: tuple[Pointer, ...], b: Rows, k: int
) -> tuple[Lanes, ...]:
    weights = load(b[0], k * b[1])
    return (
        simd.multiply_add(simd.splat(inputs[0][k]), weights, sums[0]),
        simd.multiply_add(simd.splat(inputs[1][k]), weights, sums[1]),
        simd.multiply_add(simd.splat(inputs[2][k]), weights, sums[2]),
        simd.multiply_add(simd.splat(inputs[3][k]), weights, sums[3]),
        simd.multiply_add(simd.splat(inputs[4][k]), weights, sums[4]),
        simd.multiply_add(simd.splat(inputs[5][k]), weights, sums[5]),
    )
