"""Each family and kind of RoPE against transformers, on small random checkpoints."""

import pytest
import torch

from sordino.replicas.executor.batch import Chunk
from tests.replicas.models import (
    VOCAB_SIZE,
    edit_config,
    ids,
    load_runner,
    logits_in_chunks,
    make_request,
    random_prompt,
    reference_logits,
    reference_model,
    save_tiny,
    start,
    together,
)

LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
    "rope_theta": 500.0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
# Longer than the trial at loading, which therefore cannot vouch for them.
SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
GEMMA3 = {
    "head_dim": 16,
    "query_pre_attn_scalar": 40,
    "sliding_window": 45,
    "layer_types": ["sliding_attention", "full_attention"],
}
FAMILIES = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "sharded": ("llama", {"shard_size": "100KB"}),
    "linear rope": ("llama", {"rope_parameters": LINEAR}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "window as long as the context": ("mistral", {"sliding_window": 1024}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "bfloat16": ("llama", {"dtype": torch.bfloat16, "attention_bias": True}),
    "float16": ("llama", {"dtype": torch.float16}),
    "mistral window": ("mistral", {"sliding_window": 21}),
    "qwen2 window": ("qwen2", SECOND_LAYER_SLIDES),
    "qwen3 window": ("qwen3", SECOND_LAYER_SLIDES | {"head_dim": 24}),
    "yarn rope": ("llama", {"rope_parameters": YARN}),
    "yarn rope and a window": ("qwen2", SECOND_LAYER_SLIDES | {"rope_parameters": YARN}),
    "gpt2": ("gpt2", {}),
    "gpt2 in bfloat16": ("gpt2", {"dtype": torch.bfloat16, "shard_size": "100KB"}),
    "gpt2 scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {"num_attention_heads": 3, "num_key_value_heads": 3}),
    "phi": ("phi", {}),
    "phi3": ("phi3", {"sliding_window": 40}),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma3": ("gemma3_text", GEMMA3),
    "opt": ("opt", {"ffn_dim": 100, "word_embed_proj_dim": 40}),
    "olmo2": ("olmo2", {}),
    "granite": ("granite", {"attention_multiplier": 0.2, "logits_scaling": 3.0}),
    "starcoder2": ("starcoder2", {"sliding_window": 50}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
}


async def assert_matches_transformers(folder):
    requests = [make_request(random_prompt(length), 6, logprobs=3) for length in (1, 62, 300)]
    with start(folder) as worker:
        answers = await together(worker, requests)
    model = reference_model(folder)
    for request, tokens in zip(requests, answers, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([[*request.prompt, *ids(tokens)]])).logits[0]
        expected = logits[len(request.prompt) - 1 : -1].log_softmax(-1)
        for token, row in zip(tokens, expected, strict=True):
            assert token.logprob.logprob == pytest.approx(row[token.id].item(), abs=2e-4)
            listed = [alternative.logprob for alternative in token.alternatives]
            assert listed == pytest.approx(row.topk(3).values.tolist(), abs=2e-4)


@pytest.mark.parametrize("name", FAMILIES)
async def test_family(tmp_path, name):
    family, overrides = FAMILIES[name]
    await assert_matches_transformers(save_tiny(tmp_path, family, **overrides))
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard_size" in overrides)


async def test_the_older_spelling_of_rope(editable):
    scaling = {"type": "linear", "factor": 2.0}
    edit_config(editable, rope_parameters=None, rope_theta=300.0, rope_scaling=scaling)
    await assert_matches_transformers(str(editable))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_chunk_gets_as_many_logits_as_it_asks_for(tmp_path, family):
    runner, tokens = load_runner(save_tiny(tmp_path, family)), random_prompt(12)
    cache = runner.new_cache(2)
    assert runner.run([Chunk(tokens[:5], 0, [1], 0)], cache).shape == (0, VOCAB_SIZE)
    logits = runner.run([Chunk(tokens[5:], 5, [1], 3), Chunk(tokens[:4], 0, [0], 1)], cache)
    expected = reference_logits(tmp_path, tokens)[[9, 10, 11, 3]]
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_weights_file_may_change_under_a_running_engine(tmp_path, family):
    runner, tokens = load_runner(save_tiny(tmp_path, family)), random_prompt(12)
    before = logits_in_chunks(runner, tokens, 12)
    path = tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(logits_in_chunks(runner, tokens, 12), before)
