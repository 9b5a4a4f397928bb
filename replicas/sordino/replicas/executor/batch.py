"""What one forward pass computes: chunks of many sequences, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sordino.replicas.executor.lora import Lora
from sordino.replicas.protocol.request import BLOCK_TOKENS


@dataclass(frozen=True, slots=True, repr=False)
class Chunk:
    """Consecutive tokens of one sequence, whose earlier tokens are in the cache."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    logits: int  # how many of its last tokens need them
    lora: Lora | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Batch:
    """A row is a token. Kernels follow these indices unchecked, so they are checked here."""

    def __init__(
        self, chunks: Sequence[Chunk], vocab_size: int, context_tokens: int, cache_blocks: int
    ) -> None:
        for chunk in chunks:
            room = min(len(chunk.blocks) * BLOCK_TOKENS, context_tokens)
            if not (
                0 <= chunk.start < chunk.end <= room and 0 <= chunk.logits <= len(chunk.tokens)
            ):
                raise IndexError("a chunk is empty, or lies outside its blocks or the context")
        lengths = [len(chunk.tokens) for chunk in chunks]
        self.chunk_rows = np.cumsum([0, *lengths])  # where each chunk starts, then the total
        self.chunk_of_row = np.repeat(np.arange(len(chunks)), lengths)
        self.tokens = np.array([token for chunk in chunks for token in chunk.tokens], np.int64)
        self.positions = np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks])
        self.block_table = np.zeros((len(chunks), max(len(c.blocks) for c in chunks)), np.int64)
        for row, chunk in zip(self.block_table, chunks, strict=True):
            row[: len(chunk.blocks)] = chunk.blocks
        # Each chunk's table, by its address, or 0. The caller's chunks keep them alive.
        self.loras = np.array([c.lora.table.data_ptr() if c.lora else 0 for c in chunks], np.int64)
        ends = zip(chunks, self.chunk_rows[1:], strict=True)
        self.logit_rows = np.concatenate([np.arange(end - c.logits, end) for c, end in ends])
        for indices, limit in ((self.tokens, vocab_size), (self.block_table, cache_blocks)):
            if indices.min() < 0 or indices.max() >= limit:
                raise IndexError("a token or a block is out of range")

    def runs(self, most_tokens: int) -> tuple[NDArray[np.int64], ...]:
        """Cuts each chunk into runs of rows: their first rows, their lengths and their chunks."""
        rows, chunks = np.arange(len(self.tokens)), self.chunk_of_row
        firsts = rows[(rows - self.chunk_rows[chunks]) % most_tokens == 0]
        return firsts, np.diff(firsts, append=len(rows)), chunks[firsts]
