"""A model that transformers runs is either right, or refused with the reason."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import masking_utils
from transformers.models.gpt2 import modeling_gpt2 as gpt2

from sordino.replicas.model.checkpoint import UnsupportedModelError, inspect_checkpoint
from tests.replicas.models import edit_config, load_runner, save_tiny

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
DYNAMIC_IN_SOME = {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default"}}


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path, "gpt2")
    return tmp_path


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gemma2", {}, "soft-capped"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bloom", {}, "attention be replaced"),
        ("mamba", {}, "linear_attention"),
        ("jamba", {}, "linear_attention"),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "conv"),
        ("t5", {}, "encoder"),
        ("vit", {}, "decoder-only"),
        ("gemma3", {}, "decoder-only text"),
        ("llama4_text", {}, "chunked"),
        ("deepseek_v3", {}, "latent"),
        ("ministral3", {}, "by position"),
        ("gpt_neox", {"rope_parameters": DYNAMIC}, "dynamic"),
        ("gemma3_text", {"rope_parameters": DYNAMIC_IN_SOME}, "dynamic"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("gpt2", {"architectures": ["gpt2 with two heads"]}, "only GPT2LMHeadModel"),
        ("gpt2", {"n_positions": 0}, "max_position_embeddings"),
        ("homemade", {"auto_map": {"AutoConfig": "code.Config"}}, "never run"),
    ],
)
def test_refused_from_the_config_alone(tmp_path, model_type, settings, reason):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | settings))
    with pytest.raises(UnsupportedModelError, match=reason) as refusal:
        inspect_checkpoint(str(tmp_path))
    assert model_type in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_code_and_kernels_that_a_folder_names_are_not_run(folder):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, auto_map=classes, attn_implementation="no_such_implementation")
    load_runner(folder)


def test_refuses_attention_sinks(tmp_path):
    save_tiny(tmp_path, "gpt_oss", num_local_experts=4, head_dim=16)
    with pytest.raises(UnsupportedModelError, match=r"GptOssForCausalLM.*attention sinks"):
        load_runner(tmp_path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"n_layer": 3}, r"lack transformer\.h\.2"),
        ({"n_layer": 1}, r"hold transformer\.h\.1"),
        ({"n_inner": 64}, "c_fc.bias has another shape"),
    ],
)
def test_refuses_weights_that_do_not_match_the_config(folder, changes, reason):
    edit_config(folder, **changes)
    with pytest.raises(UnsupportedModelError, match=reason):
        load_runner(folder)


@pytest.mark.parametrize(
    ("norm", "reason"),
    [(torch.ones(72, dtype=torch.int8), "quantised"), (torch.full((72,), torch.nan), "NaN")],
)
def test_refuses_unusable_values(folder, norm, reason):
    weights = load_file(folder / "model.safetensors") | {"transformer.ln_f.weight": norm}
    save_file({name: value.clone() for name, value in weights.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match=reason):
        load_runner(folder)


# The general guards, each shown a GPT-2 that is altered in a way that its config does not tell.


def test_refuses_tokens_that_meet_outside_attention(folder, monkeypatch):
    forward = gpt2.GPT2MLP.forward

    def with_a_token_shift(mlp, hidden):
        return forward(mlp, hidden + 0.1 * torch.nn.functional.pad(hidden, (0, 0, 1, -1)))

    monkeypatch.setattr(gpt2.GPT2MLP, "forward", with_a_token_shift)
    with pytest.raises(UnsupportedModelError, match="logits differ"):
        load_runner(folder)


def test_refuses_a_model_that_ignores_its_positions(folder, monkeypatch):
    forward = gpt2.GPT2Model.forward

    def counting_rows(model, *arguments, position_ids=None, **options):
        return forward(model, *arguments, **options)

    monkeypatch.setattr(gpt2.GPT2Model, "forward", counting_rows)
    with pytest.raises(UnsupportedModelError, match="logits differ"):
        load_runner(folder)


def test_refuses_a_mask_that_only_a_long_sequence_would_show(folder, monkeypatch):
    def in_chunks(batch, head, query, key):
        return (key <= query) & (query // 256 == key // 256)

    monkeypatch.setattr(masking_utils, "causal_mask_function", in_chunks)
    with pytest.raises(UnsupportedModelError, match="neither causal nor a sliding window"):
        load_runner(folder)


def test_refuses_a_model_that_bypasses_the_interface(folder, monkeypatch):
    monkeypatch.setattr(gpt2.GPT2Attention, "forward", lambda _, hidden, **__: (hidden, None))
    with pytest.raises(UnsupportedModelError, match="bypasses"):
        load_runner(folder)
