"""The CUDA path on a GPU, without Ray or a download."""

import pytest
import torch

from sordino.replicas.executor.batch import Chunk
from sordino.replicas.executor.cuda import tiles
from sordino.replicas.executor.cuda.memory import measure
from sordino.replicas.executor.draws import Draw
from sordino.replicas.executor.sampling import choose
from sordino.replicas.model.adapter import read_adapter
from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.protocol.sampling_params import SamplingParams
from tests.replicas.executor import sampling_cases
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

# The heads of real models. Smaller weights keep attention as soft as theirs is.
REAL = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "spread": 0.05}
REAL_HEADS = {
    "llama 3 8b": ("llama", REAL | {"num_attention_heads": 32, "num_key_value_heads": 8}),
    "qwen2 7b": ("qwen2", REAL | {"num_attention_heads": 28, "num_key_value_heads": 4}),
    "llama 3 1b": ("llama", REAL | {"num_attention_heads": 8, "head_dim": 64}),
}
TUNED += REAL_HEADS
SHAPES = FAMILIES | REAL_HEADS | {"gemma 256": ("gemma", REAL | {"head_dim": 256})}


def save(folder, name):
    family, overrides = SHAPES[name]
    return save_tiny(folder, family, **overrides | {"dtype": torch.bfloat16})


@pytest.mark.parametrize("name", [*TUNED, "yarn rope", "gpt2", "gemma3", "gemma 256"])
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


@pytest.mark.parametrize("name", ["llama", "llama 3 8b", "gpt2"])
def test_adapters_are_close_to_pefts_and_no_mate_or_graph_changes_a_bit(tmp_path, name):
    pytest.importorskip("peft")
    from tests.replicas.adapters import limits_of, reference_adapted, save_adapter

    model, tokens = save(tmp_path / "model", name), random_prompt(300)
    folder, limits = save_adapter(model, tmp_path / "adapter", size=0.05, r=20), limits_of(model)
    runner = load_runner(model, device="cuda", adapters=limits)
    own, (other,) = runner.load_lora(read_adapter(folder, limits)[0]), runner.synthetic_loras(1)
    whole = logits_in_chunks(runner, tokens, 300, loras=(own, None))
    with torch.no_grad():
        expected = reference_adapted(model, folder)(input_ids=torch.tensor([tokens])).logits[0]
    assert (whole - expected).std() < 0.05 * expected.std()
    if name in TUNED:
        assert torch.equal(logits_in_chunks(runner, tokens, 3, torch.nan, 2, (own, other)), whole)


@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14_336), (28_672, 4096)])
def test_every_tile_gives_the_same_bits_and_they_are_right(outputs, inputs):
    from sordino.replicas.executor.cuda.matmul import Linear
    from sordino.replicas.executor.cuda.rows import gate

    weight = torch.randn(outputs, inputs, device="cuda").mul(inputs**-0.5).bfloat16()
    rows = torch.randn(2100, inputs, device="cuda").bfloat16()
    exact, rounded = Linear(weight, result=torch.float32), Linear(weight)
    whole = exact(rows)
    torch.testing.assert_close(whole, rows.float() @ weight.float().T, atol=5e-3, rtol=0)
    gating = Linear(weight, gates=True)
    for count in (1, 7, 65, 129, 257, 513):
        assert torch.equal(exact(rows[-count:]), whole[-count:]), tiles.tile_for(count, outputs)
        assert torch.equal(gating(rows[-count:]), gate(rounded(rows[-count:])))


def test_a_long_context_has_the_same_bits_decoded_as_prefilled(tmp_path):
    folder = save_tiny(
        tmp_path, dtype=torch.bfloat16, max_position_embeddings=8192, **SHAPES["llama 3 8b"][1]
    )
    runner, tokens = load_runner(folder, device="cuda"), random_prompt(8000)
    cache, blocks = runner.new_cache(500).fill_(torch.nan), range(500)
    whole = runner.run([Chunk(tokens, 0, blocks, 8000)], cache)
    # The last are more than have room to be split.
    for positions in ([7999], [255, 256, 2047, 2048], range(7800, 8000)):
        chunks = [Chunk([tokens[at]], at, blocks, 1) for at in positions]
        assert torch.equal(runner.run(chunks, cache), whole[list(positions)])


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


def test_sampling_makes_numpys_choices():
    sampling_cases.check_against_numpy(choose, "cuda")


@pytest.mark.parametrize("vocab_size", [50_257, 128_256])
def test_sampling_is_the_same_alone_and_in_a_batch(vocab_size):
    torch.manual_seed(0)
    logits = torch.randn(150, vocab_size, device="cuda") * 3
    draws = [
        Draw(SamplingParams(1, seed=n, top_p=0.9, top_k=n % 2 * 50, logprobs=n % 3), n)
        for n in range(150)
    ]
    batched = choose(logits, draws)
    assert [choose(logits[n : n + 1].clone(), [draws[n]])[0] for n in range(150)] == batched
    on_cpu = choose(logits.cpu(), draws)
    assert sum(a.token == b.token for a, b in zip(batched, on_cpu, strict=True)) >= 147


def test_working_memory_follows_the_rows_that_draw_and_not_the_step(tmp_path):
    folder = save_tiny(tmp_path, dtype=torch.bfloat16, vocab_size=128_000)
    runner = load_runner(folder, device="cuda", max_rows=256, max_step_tokens=8192)
    all_logits_bytes = 8192 * 128_000 * 4
    assert measure(runner._largest_step).working_bytes < all_logits_bytes / 2
