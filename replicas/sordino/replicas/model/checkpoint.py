"""Reads a model folder without loading it, and refuses what the engine cannot serve correctly."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sordino.replicas.model.unsupported import UnsupportedModelError as UnsupportedModelError
from sordino.replicas.model.unsupported import check_rope_kind

LLAMA = "LlamaForCausalLM"
MISTRAL = "MistralForCausalLM"
QWEN2 = "Qwen2ForCausalLM"
QWEN3 = "Qwen3ForCausalLM"
_BY_MODEL_TYPE = {"llama": LLAMA, "mistral": MISTRAL, "qwen2": QWEN2, "qwen3": QWEN3}

_Config = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Rope:
    kind: str
    theta: float
    factor: float = 1.0
    low_freq_factor: float = 0.0  # this and the next two are llama3's
    high_freq_factor: float = 0.0
    original_context_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Checkpoint:
    architecture: str
    context_tokens: int
    vocab_size: int
    eos_ids: frozenset[int]
    weight_files: tuple[Path, ...]
    tokenizer_file: Path
    # The rest is for the Llama family's tuned forward. Without `rope`, transformers runs the model.
    rope: Rope | None = None
    layers: int = 0
    hidden_size: int = 0
    mlp_size: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    norm_eps: float = 0.0
    tied_embeddings: bool = False
    windows: tuple[int, ...] = ()  # the latest keys that a token sees, in each layer
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False


def inspect_checkpoint(model_dir: str, weights: bool = True) -> Checkpoint:
    """Describe the model in a folder. With `weights` false, its weight files need not be there."""
    folder = Path(model_dir)
    config = read_json(folder / "config.json")
    if config.get("quantization_config"):
        raise UnsupportedModelError("quantised checkpoints (quantization_config) are not supported")
    if config.get("transformers_weights"):
        raise UnsupportedModelError("weights under another name (transformers_weights) are refused")
    if architecture := _BY_MODEL_TYPE.get(str(config.get("model_type"))):
        shape = _llama_shape(config, architecture)
    else:
        # Imported late, since it brings in torch and transformers.
        from sordino.replicas.model.transformers_config import inspect_config

        shape = inspect_config(folder, str(config.get("model_type")))._asdict()
    if (named := config.get("architectures")) and named != [shape["architecture"]]:
        raise UnsupportedModelError(
            f"architecture {named} is not supported: of its model_type, "
            f"the engine runs only {shape['architecture']}"
        )
    tokenizer_file = folder / "tokenizer.json"
    if not tokenizer_file.is_file():
        raise UnsupportedModelError(f"{folder} has no tokenizer.json")
    return Checkpoint(
        eos_ids=read_eos_ids(folder, config),
        weight_files=_weight_files(folder) if weights else (),
        tokenizer_file=tokenizer_file,
        **shape,
    )


def _llama_shape(config: _Config, architecture: str) -> _Config:
    _require(config, "hidden_act", "silu", "swish")
    _require(config, "rope_interleaved", False)
    context_tokens = _count(config, "max_position_embeddings")
    hidden_size, layers = _count(config, "hidden_size"), _count(config, "num_hidden_layers")
    heads = _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise UnsupportedModelError("num_key_value_heads does not divide num_attention_heads")
    attention_bias = architecture in (LLAMA, QWEN3) and bool(config.get("attention_bias"))
    usual_head_size = 128 if architecture == QWEN3 else hidden_size // heads
    head_size = _count(config, "head_dim", usual_head_size)
    if head_size % 2:
        raise UnsupportedModelError("head_dim must be even, since RoPE turns pairs")
    return {
        "architecture": architecture,
        "context_tokens": context_tokens,
        "vocab_size": _count(config, "vocab_size"),
        "layers": layers,
        "hidden_size": hidden_size,
        "mlp_size": _count(config, "intermediate_size"),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "norm_eps": _number(config, "rms_norm_eps", 1e-6),
        "tied_embeddings": bool(config.get("tie_word_embeddings", False)),
        "windows": _windows(config, architecture, layers, context_tokens),
        "rope": _rope(config),
        "qkv_bias": attention_bias or architecture == QWEN2,
        "output_bias": attention_bias,
        "mlp_bias": architecture == LLAMA and bool(config.get("mlp_bias")),
    }


def _windows(config: _Config, architecture: str, layers: int, context: int) -> tuple[int, ...]:
    """Work out how many of the latest keys a token sees, in each layer."""
    asks_for_one = architecture != LLAMA and config.get("use_sliding_window")
    uses_window = architecture == MISTRAL or asks_for_one
    if not uses_window or config.get("sliding_window", 4096) is None:
        return (context,) * layers
    window = min(_count(config, "sliding_window", 4096), context)
    if architecture == MISTRAL:
        return (window,) * layers
    full, sliding = "full_attention", "sliding_attention"
    first = config.get("max_window_layers", 28)
    kinds = config.get("layer_types") or [
        sliding if first in range(layer + 1) else full for layer in range(layers)
    ]
    if not isinstance(kinds, list) or kinds.count(full) + kinds.count(sliding) != layers:
        raise UnsupportedModelError(f"layer_types must give each layer {full} or {sliding}")
    return tuple(window if kind == sliding else context for kind in kinds)


def _rope(config: _Config) -> Rope | None:
    """Read the RoPE settings. Return None for a kind that is left to transformers."""
    # transformers 5 writes rope_parameters; earlier versions wrote rope_scaling and rope_theta.
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(scaling, dict) or any(isinstance(v, dict) for v in scaling.values()):
        raise UnsupportedModelError("RoPE parameters must be one object, the same for every layer")
    merged = config | scaling
    _require(merged, "partial_rotary_factor", 1.0)
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    theta = _number(merged, "rope_theta", 10_000.0)
    if kind == "default":
        return Rope(kind, theta)
    if kind == "linear":
        return Rope(kind, theta, _number(scaling, "factor"))
    if kind == "llama3":
        return Rope(
            kind=kind,
            theta=theta,
            factor=_number(scaling, "factor"),
            low_freq_factor=_number(scaling, "low_freq_factor"),
            high_freq_factor=_number(scaling, "high_freq_factor"),
            original_context_tokens=_count(merged, "original_max_position_embeddings"),
        )
    check_rope_kind(kind)
    return None


def read_eos_ids(folder: Path, *configs: _Config) -> frozenset[int]:
    """Collect every end-of-sequence token that any of the model's files names.

    A chat model often names the token that ends its message in only one of them.
    """
    found: set[int] = set()
    for source in (*configs, optional_json(folder / "generation_config.json")):
        value = source.get("eos_token_id")
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(isinstance(token, int) for token in ids):
            raise UnsupportedModelError("eos_token_id must be an integer or a list of integers")
        found.update(ids)
    files = (
        optional_json(folder / f"{n}.json") for n in ("tokenizer_config", "special_tokens_map")
    )
    named = [
        end.get("content") if isinstance(end, dict) else end
        for f in files
        if (end := f.get("eos_token"))
    ]
    added = read_json(folder / "tokenizer.json").get("added_tokens") or [] if named else []
    return frozenset(found | {each["id"] for each in added if each["content"] in named})


def optional_json(path: Path) -> _Config:
    return read_json(path) if path.exists() else {}


def _weight_files(folder: Path) -> tuple[Path, ...]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return (single,)
    if not index.is_file():
        raise UnsupportedModelError(f"{folder} has no model.safetensors, whole or in shards")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UnsupportedModelError(f"{index} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise UnsupportedModelError(f"{folder} lacks the shard {name}")
    return tuple(folder / name for name in names)


def read_json(path: Path) -> _Config:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UnsupportedModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise UnsupportedModelError(f"{path} is not valid JSON") from None
    if not isinstance(content, dict):
        raise UnsupportedModelError(f"{path} does not hold a JSON object")
    return content


def _require(config: _Config, key: str, *served: object) -> None:
    """Refuse a setting that is given and is none of the `served` values."""
    if config.get(key) is not None and config[key] not in served:
        raise UnsupportedModelError(f"{key} = {config[key]!r} is not supported")


def _number(config: _Config, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e300:
        raise UnsupportedModelError(f"config.json needs a positive number for {key}")
    return value


def _count(config: _Config, key: str, default: int | None = None) -> int:
    value = _number(config, key, default)
    if value != int(value):
        raise UnsupportedModelError(f"config.json needs a whole number for {key}")
    return int(value)
