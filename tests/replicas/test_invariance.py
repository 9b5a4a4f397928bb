"""A job's tokens and logprobs are the same bits, however it is run."""

import pytest
import torch

from sordino.replicas import attention
from sordino.replicas.kernels import Linear, can_prepack
from tests.replicas.models import collect, make_job, random_prompt, save_tiny, start, together

pytestmark = pytest.mark.skipif(not can_prepack(), reason="invariance needs oneDNN's linears")


@pytest.fixture(scope="module", params=["llama", "qwen3", "gpt2"])
def folder(request, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp(request.param), request.param)


def bits(tokens):
    return [(token.id, token.text, token.logprob, token.alternatives) for token in tokens]


def sampled(length, scope, max_tokens=70):
    return make_job(random_prompt(length), max_tokens, scope, temperature=0.9, seed=7, logprobs=3)


@pytest.mark.parametrize("context", [200, 300, 700])
async def test_alone_batched_chunked_cached_and_preempted(folder, context):
    job = sampled(context, "a")
    with start(folder) as worker:
        alone = await collect(worker, job)
        cached = await collect(worker, job)
        assert cached[0].cached_tokens > context - 17
        assert bits(cached) == bits(alone)
        mates = [sampled(length, f"mate{length}", 40) for length in (3, 65, 190, context + 1, 450)]
        batched = await together(worker, [*mates[:3], sampled(context, "b"), *mates[3:]])
        assert bits(batched[3]) == bits(alone)
    for step_tokens in (7, 61, 1024):
        with start(folder, max_step_tokens=step_tokens) as worker:
            assert bits(await collect(worker, job)) == bits(alone)
    with start(folder, kv_cache_tokens=2 * context + 80) as worker:
        crowded = await together(worker, [sampled(context, scope) for scope in "abc"])
        assert worker.stats().preemptions > 0
        assert [bits(tokens) for tokens in crowded] == [bits(alone)] * 3


async def test_the_check_passes_and_leaves_nothing_behind(folder):
    with start(folder) as worker:
        before = worker.stats()
        assert await worker.check_invariance()
        assert worker.stats() == before


async def test_the_check_catches_a_linear_that_rounds_by_row_count(tiny, monkeypatch):
    multiply = Linear.__call__

    def last_bit_off_for_one_row(linear, rows):
        product = multiply(linear, rows)
        return product.nextafter(product + 1) if len(rows) == 1 else product

    monkeypatch.setattr(Linear, "__call__", last_bit_off_for_one_row)
    with start(tiny) as worker:
        assert not await worker.check_invariance()


async def test_the_check_catches_attention_without_its_padding(tiny, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_STEP", 1)
    monkeypatch.setattr(attention, "_round_up", lambda value, step: value)
    monkeypatch.setattr(attention.Batch, "_group", one_tile_for_a_whole_chunk)
    with start(tiny) as worker:
        assert not await worker.check_invariance()


def one_tile_for_a_whole_chunk(batch, chunks, row):
    """Ordinary causal attention: correct, but a token's key length depends on its chunk."""
    positions = torch.tensor([range(chunk.start, chunk.end) for chunk in chunks])
    keys = chunks[0].end
    tile = attention._Tile(slice(row, row + positions.numel()), keys, batch._mask(positions, keys))
    slots = torch.cat([attention._key_slots(chunk) for chunk in chunks])
    return attention._Group(len(chunks), slots, [tile])
