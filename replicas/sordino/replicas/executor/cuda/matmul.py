"""Matrix products with one tile shape. cuBLAS picks its order of summing by the row count."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS, _TILE_OUTPUTS, _TILE_INPUTS = 64, 32, 128


class Linear:
    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, result: torch.dtype | None = None
    ) -> None:
        self._weight = weight.contiguous()
        self._bias = bias
        self._result = result or weight.dtype

    def __call__(self, rows: Tensor) -> Tensor:
        outputs, inputs = self._weight.shape
        rows = rows.to(self._weight.dtype).reshape(len(rows), inputs).contiguous()
        out = rows.new_empty(len(rows), outputs, dtype=self._result)
        if len(rows):
            grid = triton.cdiv(len(rows), _TILE_ROWS), triton.cdiv(outputs, _TILE_OUTPUTS)
            sizes = inputs, outputs, _TILE_ROWS, _TILE_OUTPUTS, _TILE_INPUTS
            _multiply[grid](rows, self._weight, self._bias, out, len(rows), *sizes)
        return out


# Triton would otherwise compile other code for one row, and for multiples of 16.
@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = (tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        k = start + tl.arange(0, TILE_INPUTS)
        across, down = k[None, :], k[:, None]
        a = tl.load(x + row * INPUTS + across, (row < rows) & (across < INPUTS), 0.0)
        b = tl.load(weight + column * INPUTS + down, (column < OUTPUTS) & (down < INPUTS), 0.0)
        sums = tl.dot(a, b, sums)
    if bias is not None:
        sums += tl.load(bias + column, column < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, sums, (row < rows) & (column < OUTPUTS))
