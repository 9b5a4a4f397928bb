import pytest

from sordino.replicas.executor.batch import Batch, Chunk, PackedBlocks


def batch(*chunks):
    return Batch(chunks, vocab_size=10, context_tokens=40, cache_blocks=4)


def test_lays_chunks_end_to_end():
    laid = batch(Chunk([9, 0, 1], 37, [3, 0, 1], 2), Chunk([4], 0, [2], 0), Chunk([5], 15, [2], 1))
    assert laid.tokens.tolist() == [9, 0, 1, 4, 5]
    assert laid.positions.tolist() == [37, 38, 39, 0, 15]
    assert laid.logit_rows.tolist() == [1, 2, 4]
    assert laid.block_table.tolist() == [[3, 0, 1], [2, 0, 0], [2, 0, 0]]


def test_packed_blocks_follow_a_list_that_changes_in_place():
    packed, blocks = PackedBlocks(), [3, 1]
    assert packed.of(blocks) is packed.of(blocks)
    blocks[0] = 2
    assert list(packed.of(blocks)) == [2, 1]
    blocks.append(0)
    assert list(packed.of(blocks)) == [2, 1, 0]


@pytest.mark.parametrize(
    ("tokens", "start", "blocks", "logits"),
    [
        pytest.param([10], 0, [0], 1, id="token past the vocabulary"),
        pytest.param([-1], 0, [0], 1, id="negative token"),
        pytest.param([1], 0, [4], 1, id="block past the cache"),
        pytest.param([1], 0, [-1], 1, id="negative block"),
        pytest.param([1, 1], 15, [0], 1, id="past its blocks"),
        pytest.param([1], 40, [0, 1, 2], 1, id="past the context"),
        pytest.param([1], -1, [0], 1, id="negative position"),
        pytest.param([], 0, [0], 0, id="empty"),
        pytest.param([1], 0, [0], 2, id="logits of another chunk's rows"),
        pytest.param([1], 0, [0], -1, id="negative logits"),
    ],
)
def test_refuses_an_index_out_of_range(tokens, start, blocks, logits):
    with pytest.raises(IndexError):
        batch(Chunk([1], 0, [0, 1, 2], 1), Chunk(tokens, start, blocks, logits))
