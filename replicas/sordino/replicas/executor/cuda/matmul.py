"""Matrix products that sum in one order for any number of rows. cuBLAS's do not."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from sordino.replicas.executor.cuda.overlap import overlap_options, take_turn
from sordino.replicas.executor.cuda.rows import gated
from sordino.replicas.executor.cuda.tiles import Tile, table_for, tile_for

LEAST_SHARED_BYTES = 99 * 1024  # that a GPU with bfloat16 gives a program
# Programs that run at the same time share this many tiles of rows, which then stay in the L2 cache.
_GROUP = tl.constexpr(16)


class Linear:
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        result: torch.dtype | None = None,
        gates: bool = False,
        compiles: bool = True,
    ) -> None:
        """Keep a layer's weights.

        With `compiles`, compile every tile now, so no request waits. With `gates`, the first half
        of its outputs gates the second, as `rows.gate` would.
        """
        self._weight = weight.contiguous()
        self._bias = bias
        self._result = result or weight.dtype
        self._gates = gates
        if compiles and weight.is_cuda:
            for tile in table_for(len(weight)).values():
                self(weight.new_zeros(1, weight.shape[1]), tile)

    def __call__(self, rows: Tensor, tile: Tile | None = None) -> Tensor:
        outputs, inputs = self._weight.shape
        count = len(rows)
        rows = rows.to(self._weight.dtype).reshape(count, inputs).contiguous()
        out = rows.new_empty(count, outputs // 2 if self._gates else outputs, dtype=self._result)
        if not count:
            return out
        tile = tile or tile_for(count, outputs)
        tile = tile.within(shared_bytes(rows.device), rows.element_size())
        _multiply[(triton.cdiv(count, tile.rows) * triton.cdiv(outputs, tile.outputs),)](
            rows,
            self._weight,
            self._bias,
            out,
            count,
            inputs,
            outputs,
            out.shape[1],
            GATES=self._gates,
            IS_WHOLE=inputs % tile.inputs == 0 and outputs % tile.outputs == 0,
            TILE_ROWS=tile.rows,
            TILE_OUTPUTS=tile.outputs,
            TILE_INPUTS=tile.inputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **overlap_options(rows.device),
        )
        return out


@functools.cache
def shared_bytes(device: torch.device) -> int:
    """Find how much shared memory one program may have. Triton's interpreter runs on the CPU."""
    if device.type != "cuda":
        return LEAST_SHARED_BYTES
    return int(
        triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    )


# Triton would otherwise compile other code for one row, and for multiples of 16.
@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,  # of `out`
    GATES: tl.constexpr,
    IS_WHOLE: tl.constexpr,  # the weights are a whole number of tiles
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    take_turn(OVERLAPS)
    group_programs = _GROUP * tl.cdiv(outputs, TILE_OUTPUTS)
    first, within = tl.program_id(0) // group_programs * _GROUP, tl.program_id(0) % group_programs
    height = tl.minimum(tl.cdiv(rows, TILE_ROWS) - first, _GROUP)
    row_tile, column_tile = first + within % height, within // height

    row = (row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = (column_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    is_output = column < outputs
    if GATES:  # each gate lies beside what it gates
        column = column // 2 + column % 2 * width
    k = tl.arange(0, TILE_INPUTS)
    x_at = x + row.to(tl.int64) * inputs + k[None, :]
    weight_at = weight + column.to(tl.int64) * inputs + k[:, None]
    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for start in range(0, inputs, TILE_INPUTS):
        if IS_WHOLE:
            a = tl.load(x_at + start, row < rows, 0.0)
            b = tl.load(weight_at + start)
        else:
            is_input = start + k < inputs
            a = tl.load(x_at + start, (row < rows) & is_input[None, :], 0.0)
            b = tl.load(weight_at + start, is_output & is_input[:, None], 0.0)
        sums = tl.dot(a, b, sums)
    if bias is not None:
        sums += tl.load(bias + column, is_output, 0.0).to(tl.float32)

    result = sums.to(out.dtype.element_ty)
    if GATES:
        gates, ups = tl.split(tl.reshape(result, (TILE_ROWS, TILE_OUTPUTS // 2, 2)))
        half = (column_tile * (TILE_OUTPUTS // 2) + tl.arange(0, TILE_OUTPUTS // 2))[None, :]
        is_kept = (row < rows) & (half < width)
        tl.store(out + row.to(tl.int64) * width + half, gated(gates, ups), is_kept)
    else:
        tl.store(out + row.to(tl.int64) * width + column, result, (row < rows) & is_output)
