"""What a calibration times, and where."""

import pytest

from sordino.replicas.engine import measurement
from sordino.replicas.executor.runner import Runner
from tests.replicas.models import collect, make_request, random_prompt, save_tiny, start


@pytest.fixture
def passes(monkeypatch):
    """The chunks and the cache of each pass. A calibration takes its fewest rounds."""
    seen, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args: seen.append(args[1:]) or run(*args))
    monkeypatch.setattr(measurement, "_BUDGET_S", 0)
    return seen


async def test_a_gpus_load_is_timed_over_long_prompts_and_contexts_with_top_p(
    tmp_path, passes, monkeypatch
):
    top_ps, choose = set(), measurement.choose

    def noting(logits, draws):
        top_ps.update(draw.sampling.top_p for draw in draws)
        return choose(logits, draws)

    monkeypatch.setattr(measurement, "choose", noting)
    folder = save_tiny(tmp_path, num_hidden_layers=1, max_position_embeddings=32_768)
    with start(folder, max_step_tokens=2048) as worker:
        await worker.measure(32, 1024)
    chunks = [chunk for each, _ in passes for chunk in each]
    assert max(len(chunk.tokens) for chunk in chunks) == 2048
    assert {len(chunk.tokens) for chunk in chunks if chunk.end == 16_384} == {1, 512}
    assert top_ps == {0.9}


async def test_with_little_scratch_it_borrows_free_blocks_and_spoils_no_cached_one(
    tiny, passes, monkeypatch
):
    """On a GPU, a small scratch cache would stay in the L2 cache and flatter long contexts."""
    monkeypatch.setattr(Runner, "scratch_blocks", lambda _: 4)
    request = make_request(random_prompt(200), logprobs=1)
    with start(tiny, kv_cache_tokens=1024) as worker:
        first = await collect(worker, request)
        before = await worker._call(lambda engine: engine.scheduler.stats())
        passes.clear()
        await worker.measure(8, 256)
        used = {block for chunks, _ in passes for chunk in chunks for block in chunk.blocks}
        assert len(used) == before.free_blocks > 4
        assert await worker._call(lambda engine: engine.scheduler.stats()) == before
        again = await collect(worker, request)
    assert (again, again.cached_tokens) == (first, 192)
