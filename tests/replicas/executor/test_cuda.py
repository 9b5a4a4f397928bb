"""The CUDA path on a GPU, without Ray or a download."""

import pytest
import torch

from sordino.replicas.executor.batch import Chunk
from sordino.replicas.executor.cuda.memory import measure
from sordino.replicas.executor.sampling import Draw, choose
from sordino.replicas.model.adapter import read_adapter
from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.protocol.sampling_params import SamplingParams
from tests.replicas.executor.test_families import FAMILIES
from tests.replicas.models import (
    collect,
    load_runner,
    logits_in_chunks,
    make_request,
    random_prompt,
    reference_logits,
    save_tiny,
    start,
    together,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TUNED = ["llama", "biases", "llama3 rope", "mistral window", "qwen2 window", "qwen3 window"]


def save(folder, name):
    family, overrides = FAMILIES[name]
    return save_tiny(folder, family, **overrides | {"dtype": torch.bfloat16})


@pytest.mark.parametrize("name", [*TUNED, "yarn rope", "gpt2", "gemma3"])
def test_logits_are_close_to_transformers(tmp_path, name):
    folder, tokens = save(tmp_path, name), random_prompt(300)
    logits = logits_in_chunks(load_runner(folder, device="cuda"), tokens, 97, torch.nan, 5)
    expected = reference_logits(folder, tokens)
    assert (logits - expected).std() < 0.05 * expected.std()


@pytest.mark.parametrize("name", TUNED)
def test_graphs_chunks_and_mates_change_no_bit(tmp_path, name):
    runner, tokens = load_runner(save(tmp_path, name), device="cuda"), random_prompt(700)
    whole = logits_in_chunks(runner, tokens, 700)
    for step, stranger in [(1, 0), (3, 2), (61, 0), (200, 33)]:
        assert torch.equal(logits_in_chunks(runner, tokens, step, torch.nan, stranger), whole)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_adapters_are_close_to_pefts_and_no_mate_or_graph_changes_a_bit(tmp_path, name):
    pytest.importorskip("peft")
    from tests.replicas.adapters import limits_of, reference_adapted, save_adapter

    model, tokens = save(tmp_path / "model", name), random_prompt(300)
    folder, limits = save_adapter(model, tmp_path / "adapter", r=20), limits_of(model)
    runner = load_runner(model, device="cuda", adapters=limits)
    own, (other,) = runner.load_lora(read_adapter(folder, limits)[0]), runner.synthetic_loras(1)
    whole = logits_in_chunks(runner, tokens, 300, loras=(own, None))
    with torch.no_grad():
        expected = reference_adapted(model, folder)(input_ids=torch.tensor([tokens])).logits[0]
    assert (whole - expected).std() < 0.05 * expected.std()
    if name in TUNED:
        assert torch.equal(logits_in_chunks(runner, tokens, 3, torch.nan, 2, (own, other)), whole)


def test_padding_rows_write_nothing(tiny):
    runner = load_runner(tiny, device="cuda")
    cache = runner.new_cache(3).zero_()
    runner.run([Chunk([1] * 5, 0, [1], 1)], cache)
    assert cache.flatten(3).any(3).any(0).nonzero().tolist() == [[1, n] for n in range(5)]


async def test_the_engine_checks_calibrates_and_serves_within_its_share(tiny):
    share = 3 * 2**30 / torch.cuda.mem_get_info()[1]
    requests = [make_request(random_prompt(200), 30, s, temperature=0.9, logprobs=3) for s in "abc"]
    torch.cuda.empty_cache()
    with start(tiny, device="cuda", gpu_share=share) as worker:
        assert await worker.check_invariance()
        await worker.measure(16, 256)
        alone = await collect(worker, requests[0])
        batched = await together(worker, requests[1:])
        assert [(each, each.cached_tokens) for each in batched] == [(alone, 0)] * 2
        assert 2**30 < torch.cuda.memory_reserved() < 2 * 2**30


def test_refuses_a_cache_that_does_not_fit(tiny):
    with pytest.raises(UnsupportedModelError, match="kv_cache_tokens"):
        load_runner(tiny, device="cuda", kv_cache_tokens=2**40).cache_blocks()


def test_sampling_on_the_device_is_the_same_alone_and_in_a_batch_of_many_slabs():
    logits = torch.randn(150, 50_000, device="cuda") * 3
    draws = [Draw(SamplingParams(1, seed=n, top_p=0.9, logprobs=n % 3), n) for n in range(150)]
    batched = choose(logits, draws)
    assert [choose(logits[n : n + 1], [draws[n]])[0] for n in range(150)] == batched
    on_cpu = choose(logits.cpu(), draws)
    assert sum(a.token == b.token for a, b in zip(batched, on_cpu, strict=True)) >= 149


def test_working_memory_follows_the_rows_that_draw_and_not_the_step(tmp_path):
    folder = save_tiny(tmp_path, dtype=torch.bfloat16, vocab_size=128_000)
    runner = load_runner(folder, device="cuda", max_rows=256, max_step_tokens=8192)
    all_logits_bytes = 8192 * 128_000 * 4
    assert measure(runner._largest_step).working_bytes < all_logits_bytes / 2
