"""A batch's indices as one array, so that they reach the device in one transfer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sordino.replicas.executor.batch import Batch
from sordino.replicas.protocol.request import BLOCK_TOKENS, blocks_for

NO_SLOT = -1
RUN_ROWS = 32  # at most


class Sizes(NamedTuple):
    rows: int
    runs: int
    logits: int

    @property
    def sections(self) -> list[int]:
        """The length of each field of a Layout, but for the last."""
        return [self.rows] * 3 + [self.runs] * 4 + [self.logits]


class Layout(NamedTuple):
    """A run is a few neighbouring tokens of a chunk, which attend together."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where in the cache each row's keys and values go
    run_rows: Tensor  # the first of each
    run_tokens: Tensor
    run_blocks: Tensor  # where its chunk's part of `blocks` starts
    run_loras: Tensor  # the address of its adapter's table, or 0
    logit_rows: Tensor
    blocks: Tensor

    @classmethod
    def over(cls, indices: Tensor, sizes: Sizes) -> "Layout":
        return cls(*indices.split([*sizes.sections, len(indices) - sum(sizes.sections)]))

    @classmethod
    def of(cls, batch: Batch, run_tokens: int, device: torch.device) -> "Layout":
        indices, sizes = flatten(batch, run_tokens)
        return cls.over(indices.to(device), sizes)


def flatten(batch: Batch, run_tokens: int, sizes: Sizes | None = None) -> tuple[Tensor, Sizes]:
    """A Layout's fields end to end, padded to `sizes` if those are given."""
    table = batch.block_table[:, : blocks_for(int(batch.positions.max()) + 1)]
    index, within = np.divmod(batch.positions, BLOCK_TOKENS)
    firsts, lengths, run_chunks = batch.runs(run_tokens)
    fields = (
        batch.tokens,
        batch.positions,
        table[batch.chunk_of_row, index] * BLOCK_TOKENS + within,
        firsts,
        lengths,
        run_chunks * table.shape[1],
        batch.loras[run_chunks],
        batch.logit_rows,
        table.ravel(),
    )
    sizes = sizes or Sizes(len(batch.tokens), len(firsts), len(batch.logit_rows))
    indices = padding(sizes, table.size)
    for section, field in zip(Layout.over(indices, sizes), fields, strict=True):
        section.numpy()[: len(field)] = field
    return indices, sizes


def padding(sizes: Sizes, blocks: int) -> Tensor:
    """Rows with no slot and runs with no tokens: a pass that neither writes nor reads the cache."""
    indices = torch.zeros(sum(sizes.sections) + blocks, dtype=torch.int64)
    Layout.over(indices, sizes).slots.fill_(NO_SLOT)
    return indices
