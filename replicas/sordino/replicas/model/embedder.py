"""Reads a sentence-transformers folder: a transformer, its pooling, and what follows that."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sordino.replicas.model.checkpoint import UnsupportedModelError, optional_json, read_json
from sordino.replicas.model.outline import outline

# By the flags of the older format, in the order in which their results are joined.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU")
_UNSUPPORTED = (
    *("truncate_dim", "model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs", "processing_kwargs"),
)
_MOST_INPUT_TOKENS = 8192  # an input is one step, which nothing can interrupt


@dataclass(frozen=True)
class Dense:
    weights: str  # a file, within the model's folder
    activation: str  # a class of torch.nn


@dataclass(frozen=True)
class Embedder:
    input_tokens: int  # the most in one input
    dimensions: int
    pooling: tuple[str, ...]
    dense: tuple[Dense, ...]
    normalises: bool
    lowers_case: bool
    prefix: str  # of every text


def inspect_embedder(folder: Path) -> Embedder:
    if not (folder / "modules.json").is_file():
        raise UnsupportedModelError(
            "it has no modules.json, so it is no sentence-transformers model"
        )
    try:
        return _inspect(folder, json.loads((folder / "modules.json").read_bytes()))
    except UnsupportedModelError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnsupportedModelError(f"its modules' settings cannot be read: {error!r}") from None


def _inspect(folder: Path, modules: list[dict[str, Any]]) -> Embedder:
    kinds = [each["type"].removeprefix("sentence_transformers.") for each in modules]
    names = [kind.rpartition(".")[2] for kind in kinds]
    normalises = names[-1:] == ["Normalize"]
    expected = ["Transformer", "Pooling", *["Dense"] * (len(names) - 2 - normalises)]
    is_stock = all(each["type"].startswith("sentence_transformers.") for each in modules)
    if names != expected + ["Normalize"] * normalises or modules[0]["path"] or not is_stock:
        raise UnsupportedModelError(
            f"its modules are {', '.join(kinds)}. Served are a Transformer in the top folder, "
            "a Pooling, any Dense and a Normalize, in that order"
        )
    config = read_json(folder / "config.json")
    if config.get("auto_map") or config.get("is_encoder_decoder"):
        raise UnsupportedModelError("it needs code of its own, or is an encoder and a decoder")
    pooling, *dense = (
        read_json(folder / each["path"] / "config.json") for each in modules[1 : len(expected)]
    )
    flagged = [mode for flag, mode in _MODES.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    own = next(map(read_json, sorted(folder.glob("sentence_*_config.json"))), {})
    general = optional_json(folder / "config_sentence_transformers.json")
    tokenizer = optional_json(folder / "tokenizer_config.json")
    if stated := [name for name in _UNSUPPORTED if own.get(name) or general.get(name)]:
        raise UnsupportedModelError(f"it sets {stated[0]}, which would be ignored")
    if "message" in own.get("modality_config", ()) or tokenizer.get("truncation_side") == "left":
        raise UnsupportedModelError("it renders its inputs as chats, or cuts them from the left")
    prefix = general["prompts"][name] if (name := general.get("default_prompt_name")) else ""
    if set(modes) - set(_MODES.values()) or (prefix and not pooling.get("include_prompt", True)):
        raise UnsupportedModelError("its pooling is of an unknown kind, or leaves out its prompt")
    most_tokens = outline(folder).context_tokens
    stated_tokens = own.get("max_seq_length") or tokenizer.get("model_max_length") or most_tokens
    width = pooling.get("embedding_dimension") or pooling["word_embedding_dimension"]
    return Embedder(
        int(min(stated_tokens, most_tokens, _MOST_INPUT_TOKENS)),
        dense[-1]["out_features"] if dense else width * len(modes),
        modes,
        tuple(map(_dense, modules[2:], dense)),
        normalises,
        bool(own.get("do_lower_case")),
        prefix,
    )


def _dense(module: dict[str, Any], config: dict[str, Any]) -> Dense:
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    is_pooled = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    if activation not in _ACTIVATIONS or config.get("use_residual") or not is_pooled:
        raise UnsupportedModelError(f"{module['path']} is no plain layer on the pooled vector")
    return Dense(f"{module['path']}/model.safetensors", activation)
