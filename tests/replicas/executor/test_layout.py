"""How a GPU's attention is dealt out as tasks."""

import random
from collections import defaultdict

import pytest
import torch

from sordino.replicas.executor.batch import Batch, Chunk
from sordino.replicas.executor.cuda import layout
from sordino.replicas.executor.cuda.layout import Layout, Sizes, Template
from sordino.replicas.protocol.request import blocks_for

CONTEXT_TOKENS, RUN_TOKENS = 131_072, 16


def batch_of(spans):
    """Each chunk's blocks are all its own number."""
    chunks = [
        Chunk([0] * length, start, [n] * blocks_for(start + length), 1)
        for n, (start, length) in enumerate(spans)
    ]
    return Batch(chunks, 1, CONTEXT_TOKENS, len(chunks))


def tasks_of(fields):
    return fields.tail[: fields.task_count * layout.TASK_FIELDS].view(-1, layout.TASK_FIELDS)


def test_a_streams_long_context_is_dealt_out_and_a_long_prompt_is_not():
    batch = batch_of([(8191, 1), (8000, 48), (100, 1)])
    tasks = tasks_of(Layout.of(batch, RUN_TOKENS, torch.device("cpu")).fields)
    keys = tasks[:, layout.END_KEY] - tasks[:, layout.FIRST_KEY]
    assert keys.tolist() == [8048, 8032, 8016, *[256] * 32, 101]


@pytest.mark.parametrize("seed", range(12))
def test_each_token_meets_each_key_once_and_everything_fits_in_a_graph(seed):
    source = random.Random(seed)
    longest = source.choice([600, 20_000, CONTEXT_TOKENS - 40])
    spans = [
        (source.randrange(longest), source.choice([1, 1, 1, 5, 20, 40]))
        for _ in range(source.randrange(1, 60))
    ]
    batch = batch_of(spans)
    sizes = Sizes.for_any(len(batch.tokens))
    indices = Template(batch, RUN_TOKENS, sizes).filled(batch)
    fields = Layout.over(indices, sizes, RUN_TOKENS).fields
    assert len(fields.tail) <= layout.longest_tail(sizes, CONTEXT_TOKENS)

    tasks_by_row, parts = defaultdict(list), []
    for row, tokens, position, table, first, end, part, segments in tasks_of(fields).tolist():
        assert position == batch.positions[row]
        assert fields.tail[table] == fields.tail[table + (end - 1) // 16] == batch.chunk_of_row[row]
        for token in range(tokens):
            tasks_by_row[row + token].append((first, end, part + token * segments))
    for row, position in enumerate(batch.positions):
        firsts, ends, own_parts = zip(*sorted(tasks_by_row[row]), strict=True)
        assert firsts == (0, *ends[:-1])
        assert position < ends[-1] <= position + RUN_TOKENS
        start, count = int(fields.row_parts[row]), int(fields.row_segments[row])
        assert own_parts == (tuple(range(start, start + count)) or (layout.NOWHERE,))
        parts += own_parts[:count]
    assert len(set(parts)) == len(parts)
    assert all(part < sizes.parts for part in parts)
