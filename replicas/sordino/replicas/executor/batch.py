"""What one forward pass computes: chunks of many sequences, laid end to end."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sordino.replicas.executor.lora import Lora
from sordino.replicas.protocol.request import BLOCK_TOKENS, blocks_for

Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True, repr=False)
class Chunk:
    """Consecutive tokens of one sequence, whose earlier tokens are in the cache."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]  # quickest as a `PackedBlocks` gives them
    logits: int  # how many of its last tokens need logits
    lora: Lora | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class PackedBlocks:
    """One sequence's blocks as machine words. Packing them anew for each step would be slow."""

    def __init__(self) -> None:
        self._listed: list[int] = []
        self._packed = array("q")

    def of(self, blocks: list[int]) -> Sequence[int]:
        """Return the blocks packed. It packs them only if they changed since the last call."""
        if blocks != self._listed:
            self._listed, self._packed = blocks.copy(), array("q", blocks)
        return self._packed


class Outline:
    """The indices that follow from a batch's spans alone. A row is a token."""

    def __init__(self, spans: Sequence[tuple[int, int, int]]) -> None:
        """Take one span for each chunk: its start, its length and its number of logits.

        The logits are those of the chunk's last tokens.
        """
        self.spans = spans
        self.logit_count = sum(logits for _, _, logits in spans)

    @cached_property
    def _columns(self) -> Indices:
        return np.array(self.spans, np.int64).T

    @property
    def lengths(self) -> Indices:
        lengths: Indices = self._columns[1]
        return lengths

    @cached_property
    def block_counts(self) -> Indices:
        """How many blocks each chunk reads, up to its last token."""
        counts: Indices = -(-(self._columns[0] + self.lengths) // BLOCK_TOKENS)
        return counts

    @cached_property
    def chunk_rows(self) -> Indices:
        """Where each chunk starts, and then the number of rows."""
        return np.concatenate([[0], self.lengths.cumsum()])

    @cached_property
    def chunk_of_row(self) -> Indices:
        return np.repeat(np.arange(len(self.spans)), self.lengths)

    @cached_property
    def positions(self) -> Indices:
        return ranges(self._columns[0], self.lengths)

    @cached_property
    def logit_rows(self) -> Indices:
        counts = self._columns[2]
        return ranges(self.chunk_rows[1:] - counts, counts)

    def runs(self, most_tokens: int) -> tuple[Indices, ...]:
        """Cut each chunk into runs of rows. Return their first rows, lengths and chunks."""
        rows, chunks = np.arange(self.chunk_rows[-1]), self.chunk_of_row
        firsts = rows[(rows - self.chunk_rows[chunks]) % most_tokens == 0]
        return firsts, np.diff(firsts, append=len(rows)), chunks[firsts]


class Batch(Outline):
    """A pass's tokens and blocks. They are checked here, because kernels use them unchecked."""

    def __init__(
        self, chunks: Sequence[Chunk], vocab_size: int, context_tokens: int, cache_blocks: int
    ) -> None:
        spans = []
        tokens, blocks = array("q"), array("q")
        for chunk in chunks:
            start, length = chunk.start, len(chunk.tokens)
            room = min(len(chunk.blocks) * BLOCK_TOKENS, context_tokens)
            if not (0 <= start < start + length <= room and 0 <= chunk.logits <= length):
                raise IndexError("a chunk is empty, or lies outside its blocks or the context")
            spans.append((start, length, chunk.logits))
            tokens.extend(chunk.tokens)
            blocks.extend(chunk.blocks[: blocks_for(start + length)])
        super().__init__(spans)
        self.tokens = np.frombuffer(tokens, np.int64)
        self.blocks = np.frombuffer(blocks, np.int64)  # each chunk's, end to end
        # Each chunk's table, by its address, or 0. The caller's chunks keep them alive.
        self.loras = np.array([c.lora.table.data_ptr() if c.lora else 0 for c in chunks], np.int64)
        for indices, limit in ((self.tokens, vocab_size), (self.blocks, cache_blocks)):
            if indices.min() < 0 or indices.max() >= limit:
                raise IndexError("a token or a block is out of range")

    @cached_property
    def block_table(self) -> Indices:
        """Each chunk's blocks as [chunk, block], padded with zeros."""
        is_used = np.arange(self.block_counts.max()) < self.block_counts[:, None]
        table = np.zeros(is_used.shape, np.int64)
        table[is_used] = self.blocks
        return table


def ranges(starts: Indices | int, lengths: Indices) -> Indices:
    """Lay `range(start, start + length)` of each pair end to end."""
    ends = lengths.cumsum()
    laid: Indices = np.arange(ends[-1]) + np.repeat(starts - (ends - lengths), lengths)
    return laid
