"""A batch's indices as one array, so that they reach the device in one transfer.

A run is a few neighbouring tokens of a chunk, which attend together. A task is what one program of
attention does at a time: a run with all its keys, or with one segment of them. A task of the second
kind leaves a part for each of the run's tokens, and the parts are merged afterwards.
"""

from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from sordino.replicas.executor.batch import Batch, Indices, Outline, ranges
from sordino.replicas.protocol.request import blocks_for

SEGMENT_KEYS = 256  # part of the arithmetic: another length gives other bits
MOST_PARTS = 4096  # in one pass. Each holds a token's attention in float32.
MOST_RUN_TOKENS = 64
_MOST_SPLIT_TOKENS = 32  # a longer chunk has enough runs to keep a GPU busy
NOWHERE = -1

# The fields of a task. It writes its result to `out` if its PART is NOWHERE.
ROW, TOKENS, POSITION, TABLE, FIRST_KEY, END_KEY, PART, SEGMENTS, TASK_FIELDS = range(9)

_Array = TypeVar("_Array", Tensor, Indices)


class Sizes(NamedTuple):
    """What a pass has room for."""

    rows: int
    runs: int
    tasks: int
    parts: int

    @classmethod
    def for_any(cls, rows: int) -> "Sizes":
        """Make room for every batch of at most this many rows."""
        return cls(rows=rows, runs=rows, tasks=rows + MOST_PARTS, parts=MOST_PARTS)

    @property
    def sections(self) -> list[int]:
        """The length of each of the `Fields` except the last."""
        return [self.rows] * 6 + [self.runs] * 3 + [1]


class Fields(NamedTuple, Generic[_Array]):
    """Views of the one array. Rows and runs that only pad it are all zeros."""

    tokens: _Array
    positions: _Array
    row_tables: _Array  # where in `tail` the blocks of each row's sequence start: never 0
    row_parts: _Array  # each row's first part
    row_segments: _Array  # how many parts it has, or 0
    logit_rows: _Array
    run_rows: _Array  # the first of each
    run_tokens: _Array
    run_loras: _Array  # the address of its adapter's table, or 0
    task_count: _Array
    tail: _Array  # the tasks, and then each chunk's blocks


def _fields(indices: _Array, sizes: Sizes) -> Fields[_Array]:
    starts: list[int] = [0, *accumulate(sizes.sections)]
    ends = [*starts[1:], len(indices)]
    return Fields(*(indices[start:end] for start, end in zip(starts, ends, strict=True)))


class Layout(NamedTuple):
    """The indices on their device."""

    fields: Fields[Tensor]
    sizes: Sizes
    most_run_tokens: int

    @classmethod
    def over(cls, indices: Tensor, sizes: Sizes, run_tokens: int) -> "Layout":
        return cls(_fields(indices, sizes), sizes, run_tokens)

    @classmethod
    def of(cls, batch: Batch, run_tokens: int, device: torch.device) -> "Layout":
        template = Template(batch, run_tokens)
        indices = template.filled(batch).to(device, non_blocking=True)
        return cls.over(indices, template.sizes, run_tokens)


class Template:
    """All of a layout but its tokens, adapters and blocks, so it can be made a step ahead."""

    def __init__(self, outline: Outline, run_tokens: int, sizes: Sizes | None = None) -> None:
        """Lay out the indices that follow from `outline`, padded to `sizes` if they are given."""
        self.spans = outline.spans
        firsts, lengths, self._run_chunks = outline.runs(run_tokens)
        positions = outline.positions[firsts]
        is_short = outline.lengths[self._run_chunks] <= _MOST_SPLIT_TOKENS
        segments = _segments_to_split(positions + lengths, lengths, is_short)
        parts = segments * lengths
        first_parts = parts.cumsum() - parts

        task_count = int(np.maximum(segments, 1).sum())
        self._first_block = task_count * TASK_FIELDS
        tables = self._first_block + outline.block_counts.cumsum() - outline.block_counts
        tasks = _tasks(firsts, lengths, positions, tables[self._run_chunks], first_parts, segments)

        rows = len(outline.positions)
        self.sizes = sizes or Sizes(rows, len(firsts), task_count, int(parts.sum()))
        self._indices = zeros(self.sizes, self._first_block + int(outline.block_counts.sum()))
        self._fields = fields = _fields(self._indices, self.sizes)
        row_segments = np.repeat(segments, lengths)
        for section, values in (
            (fields.positions, outline.positions),
            (fields.row_tables, tables[outline.chunk_of_row]),
            (fields.row_parts, row_segments.cumsum() - row_segments),
            (fields.row_segments, row_segments),
            (fields.logit_rows, outline.logit_rows),
            (fields.run_rows, firsts),
            (fields.run_tokens, lengths),
            (fields.tail, tasks.ravel()),
        ):
            section[: len(values)] = values
        fields.task_count[0] = task_count

    def filled(self, batch: Batch) -> Tensor:
        """Add what only the batch knows, and return the whole array. Its spans must be the same."""
        self._fields.tokens[: len(batch.tokens)] = batch.tokens
        self._fields.run_loras[: len(self._run_chunks)] = batch.loras[self._run_chunks]
        self._fields.tail[self._first_block :] = batch.blocks
        return torch.from_numpy(self._indices)


def zeros(sizes: Sizes, tail_length: int) -> Indices:
    """Make the indices of a pass that neither writes nor reads the cache, at any smaller sizes."""
    return np.zeros(sum(sizes.sections) + tail_length, np.int64)


def longest_tail(sizes: Sizes, context_tokens: int) -> int:
    return sizes.tasks * TASK_FIELDS + sizes.rows * blocks_for(context_tokens)


def _segments_to_split(keys: Indices, lengths: Indices, is_short: np.ndarray) -> Indices:
    """Choose the runs whose segments each get a task. Return their counts, and 0 for the others.

    The choice changes no bit. Single tokens come first, and then the longest contexts.
    """
    segments = -(-keys // SEGMENT_KEYS)
    segments[~is_short | (segments == 1) | (segments * lengths > MOST_PARTS)] = 0
    order = np.lexsort((-segments, lengths))
    segments[order[(segments * lengths)[order].cumsum() > MOST_PARTS]] = 0
    return segments


def _tasks(
    firsts: Indices,
    lengths: Indices,
    positions: Indices,
    tables: Indices,
    first_parts: Indices,
    segments: Indices,
) -> Indices:
    """Make [task, field] from facts about each run. The longest come first, so none ends alone."""
    counts = np.maximum(segments, 1)
    run, segment = np.repeat(np.arange(len(counts)), counts), ranges(0, counts)
    is_split, keys = segments[run] > 0, (positions + lengths)[run]
    tasks = np.empty((len(run), TASK_FIELDS), np.int64)
    tasks[:, ROW] = firsts[run]
    tasks[:, TOKENS] = lengths[run]
    tasks[:, POSITION] = positions[run]
    tasks[:, TABLE] = tables[run]
    tasks[:, FIRST_KEY] = segment * SEGMENT_KEYS
    tasks[:, END_KEY] = np.where(is_split, np.minimum(keys, (segment + 1) * SEGMENT_KEYS), keys)
    tasks[:, PART] = np.where(is_split, first_parts[run] + segment, NOWHERE)
    tasks[:, SEGMENTS] = segments[run]
    return tasks[np.argsort(tasks[:, FIRST_KEY] - tasks[:, END_KEY], kind="stable")]
