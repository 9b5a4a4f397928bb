"""Each family and kind of RoPE against transformers, on small random checkpoints."""

import pytest
import torch

from tests.replicas.models import (
    edit_config,
    ids,
    make_job,
    random_prompt,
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
    "gpt2": ("gpt2", {}),
}


async def assert_matches_transformers(folder, tolerance=2e-4, device="cpu"):
    jobs = [make_job(random_prompt(length), 6, logprobs=3) for length in (1, 62, 300)]
    with start(folder, device=device) as worker:
        answers = await together(worker, jobs)
    model = reference_model(folder)
    for job, tokens in zip(jobs, answers, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([[*job.prompt, *ids(tokens)]])).logits[0]
        expected = logits[len(job.prompt) - 1 : -1].log_softmax(-1)
        for token, row in zip(tokens, expected, strict=True):
            assert token.logprob.logprob == pytest.approx(row[token.id].item(), abs=tolerance)
            listed = [alternative.logprob for alternative in token.alternatives]
            assert listed == pytest.approx(row.topk(3).values.tolist(), abs=tolerance)


@pytest.mark.parametrize("name", FAMILIES)
async def test_family(tmp_path, name):
    family, overrides = FAMILIES[name]
    await assert_matches_transformers(save_tiny(tmp_path, family, **overrides))
    assert (tmp_path / "model.safetensors.index.json").exists() == (name == "sharded")


async def test_the_older_spelling_of_rope(editable):
    scaling = {"type": "linear", "factor": 2.0}
    edit_config(editable, rope_parameters=None, rope_theta=300.0, rope_scaling=scaling)
    await assert_matches_transformers(str(editable))


async def test_without_onednn(tiny, monkeypatch):
    monkeypatch.setattr("sordino.replicas.kernels.can_prepack", lambda: False)
    await assert_matches_transformers(tiny)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
async def test_cuda(tmp_path, family):
    await assert_matches_transformers(save_tiny(tmp_path, family), tolerance=0.3, device="auto")
