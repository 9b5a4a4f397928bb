"""The shapes in which matrix products are cut up. The GPU checks' `tiles` step prints better ones.

An output is one chain of sums along its inputs, whichever tile it falls in. Every tile takes its
inputs in the same steps, and has at least 64 rows, so that a GPU uses one kind of instruction for
all of them. That leaves the other two sides free to follow the number of rows.

These were chosen by reasoning about an H100, and have not been measured.
"""

import math
from typing import NamedTuple

TILE_INPUTS = 64
# A matrix with no more outputs than this needs narrow tiles to give every multiprocessor one.
NARROW_OUTPUTS = 8192


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int  # how far loads run ahead, where the GPU's shared memory allows
    inputs: int = TILE_INPUTS

    def within(self, shared_bytes: int, item_bytes: int) -> "Tile":
        """Drop the stages that do not fit."""
        stage_bytes = (self.rows + self.outputs) * self.inputs * item_bytes
        return self._replace(stages=max(1, min(self.stages, shared_bytes // stage_bytes)))


# By the most rows that each is for. With few rows, a product only streams its weights.
Table = dict[float, Tile]
NARROW: Table = {
    64: Tile(rows=64, outputs=32, warps=4, stages=9),
    128: Tile(rows=64, outputs=64, warps=4, stages=7),
    256: Tile(rows=128, outputs=64, warps=4, stages=4),
    512: Tile(rows=128, outputs=128, warps=8, stages=3),
    math.inf: Tile(rows=128, outputs=256, warps=8, stages=4),
}
WIDE: Table = {
    64: Tile(rows=64, outputs=128, warps=4, stages=4),
    128: Tile(rows=128, outputs=128, warps=8, stages=3),
    math.inf: Tile(rows=128, outputs=256, warps=8, stages=4),
}


def table_for(outputs: int) -> Table:
    return NARROW if outputs <= NARROW_OUTPUTS else WIDE


def tile_for(rows: int, outputs: int) -> Tile:
    return next(tile for most_rows, tile in table_for(outputs).items() if rows <= most_rows)
