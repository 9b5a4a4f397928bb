import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from sordino.replicas.model.checkpoint import UnsupportedModelError, inspect_checkpoint
from tests.replicas.models import EOS, VOCAB_SIZE, edit_config, start

MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "sliding_window": 64}


def test_reads_the_config_and_both_lists_of_eos_ids(editable):
    (editable / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    checkpoint = inspect_checkpoint(str(editable))
    assert checkpoint.architecture == "LlamaForCausalLM"
    assert (checkpoint.context_tokens, checkpoint.vocab_size) == (1024, VOCAB_SIZE)
    assert checkpoint.eos_ids == {7, 9, EOS}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("model.checkpoint scheduler.simulation backends.base", "torch"),
        ("backends.builtin", "transformers"),
    ],
)
def test_imports_stay_light(modules, absent):
    imports = ", ".join(f"sordino.replicas.{name}" for name in modules.split())
    code = f"import sys, {imports}; sys.exit({absent!r} in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", ["default", "yarn"])
def test_inspecting_the_llama_family_stays_light(editable, kind):
    edit_config(editable, rope_parameters={"rope_type": kind})
    code = (
        "import sys; from sordino.replicas.model.checkpoint import inspect_checkpoint; "
        "inspect_checkpoint(sys.argv[1]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, editable], check=True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        (MISTRAL | {"sliding_window": 0}, "sliding_window"),
        (QWEN2 | {"use_sliding_window": True, "layer_types": ["conv"] * 2}, "layer_types"),
    ],
)
def test_refuses_a_config_by_name(editable, changes, named):
    edit_config(editable, **changes)
    with pytest.raises(UnsupportedModelError, match=named) as refusal:
        inspect_checkpoint(str(editable))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "changes", [{"use_sliding_window": False}, {"use_sliding_window": True, "max_window_layers": 2}]
)
def test_accepts_a_window_that_no_layer_uses(editable, changes):
    edit_config(editable, **QWEN2, **changes)
    assert inspect_checkpoint(str(editable)).windows == (1024, 1024)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("content", [None, "[]", "{cut short"])
def test_refuses_a_missing_or_damaged_file(editable, name, content):
    (editable / name).unlink()
    if content:
        (editable / name).write_text(content)
    with pytest.raises(UnsupportedModelError, match=name):
        start(str(editable))


def test_refuses_a_missing_shard(editable):
    (editable / "model.safetensors").rename(editable / "one.safetensors")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (editable / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UnsupportedModelError, match=r"two\.safetensors"):
        inspect_checkpoint(str(editable))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"intermediate_size": 128}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "lack layers.2"),
        ({"num_hidden_layers": 1}, "hold layers.1"),
    ],
)
def test_refuses_weights_that_do_not_match_the_config(editable, changes, named):
    edit_config(editable, **changes)
    with pytest.raises(UnsupportedModelError, match=named):
        start(str(editable))


@pytest.mark.parametrize(
    ("norm", "named"),
    [(torch.ones(72, dtype=torch.int8), "quantised"), (torch.full((72,), torch.nan), "NaN")],
)
def test_refuses_unusable_values(editable, norm, named):
    weights = load_file(editable / "model.safetensors") | {"model.norm.weight": norm}
    save_file({name: value.clone() for name, value in weights.items()}, editable / "new")
    (editable / "new").replace(editable / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match=named):
        start(str(editable))


def test_refuses_an_absent_device(tiny):
    with pytest.raises(UnsupportedModelError, match="cuda:99"):
        start(tiny, device="cuda:99")


def test_an_odd_head_size_is_refused(editable):
    edit_config(editable, head_dim=13)
    with pytest.raises(UnsupportedModelError, match="head_dim must be even"):
        inspect_checkpoint(str(editable))
