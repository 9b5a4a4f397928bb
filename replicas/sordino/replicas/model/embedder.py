"""Reads a sentence-transformers folder: a transformer, its pooling, and what follows that.

A setting that could change a vector is either served or refused here, and never passed over.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sordino.replicas.model.checkpoint import UnsupportedModelError, optional_json, read_json
from sordino.replicas.model.outline import outline

Json = dict[str, Any]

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
_POOLED = "sentence_embedding"
# The transformer's settings that may have any value, and those that may have only one.
_FREE_SETTINGS = ("max_seq_length", "do_lower_case", "unpad_inputs", "backend")
_FIXED_SETTINGS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
_MOST_INPUT_TOKENS = 8192  # an input is one step, which nothing can interrupt
# The poolings that vLLM, SGLang and llama.cpp have among them, with vLLM's names.
SERVERS_POOLINGS: dict[tuple[str, ...], str] = {
    ("cls",): "CLS",
    ("mean",): "MEAN",
    ("lasttoken",): "LAST",
}


@dataclass(frozen=True)
class Dense:
    weights: str  # a file, within the model's folder
    activation: str  # a class of torch.nn


@dataclass(frozen=True)
class Dimensions:
    """How many numbers a vector has. A Matryoshka model's first few are a vector too."""

    whole: int
    usual: int  # if a request asks for none
    listed: tuple[int, ...] | None  # all that a request may ask for. None: any up to the whole


@dataclass(frozen=True)
class Embedder:
    input_tokens: int  # the most in one input
    dimensions: Dimensions
    pooling: tuple[str, ...]
    dense: tuple[Dense, ...]
    normalises: bool
    lowers_case: bool
    prompts: tuple[tuple[str, str], ...]  # each one's name, and what it puts before a text
    default_prompt: str  # goes before a text whose request names no prompt
    pools_prompt: bool  # whether the prompt's tokens count in the pooling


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


def on_a_server(model: Embedder, context_tokens: int | None) -> Embedder:
    """Check that another program can pool as a model does, and fit its inputs to that context."""
    if model.pooling not in SERVERS_POOLINGS:
        raise UnsupportedModelError(
            f"its pooling is {' and '.join(model.pooling)}, which only the built-in engine has"
        )
    has_prompt = any(text for _, text in model.prompts)
    if has_prompt and not model.pools_prompt and model.pooling != ("lasttoken",):
        raise UnsupportedModelError(
            "it sets include_prompt: false, which only the built-in engine honours"
        )
    most_tokens = min(model.input_tokens, context_tokens or model.input_tokens)
    return replace(model, input_tokens=most_tokens)


def _inspect(folder: Path, modules: list[Json]) -> Embedder:
    general = optional_json(folder / "config_sentence_transformers.json")
    if (kind := general.get("model_type") or "SentenceTransformer") != "SentenceTransformer":
        raise UnsupportedModelError(f"it is a {kind}, which makes no single dense vector")
    dense_paths, normalises = _later_modules(folder, modules)
    config, own = _transformer_settings(folder)
    pooling = read_json(folder / modules[1]["path"] / "config.json")
    modes = _pooling_modes(pooling)
    dense = {path: read_json(folder / path / "config.json") for path in dense_paths}
    if dense:
        width = dense[dense_paths[-1]]["out_features"]
    else:
        token_width = pooling.get("embedding_dimension") or pooling["word_embedding_dimension"]
        width = token_width * len(modes)
    prompts = {name: text or "" for name, text in (general.get("prompts") or {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise UnsupportedModelError("one of its prompts is not text")
    return Embedder(
        input_tokens=_input_tokens(folder, own),
        dimensions=_dimensions(width, config, general),
        pooling=modes,
        dense=tuple(_dense(path, dense[path]) for path in dense_paths),
        normalises=normalises,
        lowers_case=bool(own.get("do_lower_case")),
        prompts=tuple(prompts.items()),
        default_prompt=_default_prompt(general.get("default_prompt_name"), prompts),
        pools_prompt=bool(pooling.get("include_prompt", True)),
    )


def _later_modules(folder: Path, modules: list[Json]) -> tuple[list[str], bool]:
    """Check the modules' order. Return the folders of the Dense ones, and whether it normalises."""
    kinds = [each["type"].removeprefix("sentence_transformers.") for each in modules]
    names = [kind.rpartition(".")[2] for kind in kinds]
    dense_paths = [
        each["path"] for each, name in zip(modules, names, strict=True) if name == "Dense"
    ]
    expected = ["Transformer", "Pooling", *["Dense"] * len(dense_paths)]
    normalises = names == [*expected, "Normalize"]
    is_stock = all(each["type"].startswith("sentence_transformers.") for each in modules)
    if not (normalises or names == expected) or modules[0]["path"] or not is_stock:
        raise UnsupportedModelError(
            f"its modules are {', '.join(kinds)}. Served are a Transformer in the top folder, "
            "a Pooling, any Dense and a Normalize, in that order"
        )
    for each in modules[2:]:
        config = optional_json(folder / each["path"] / "config.json")
        if {config.get("module_input_name"), config.get("module_output_name")} - {None, _POOLED}:
            raise UnsupportedModelError(f"{each['path']} does not work on the pooled vector")
    return dense_paths, normalises


def _transformer_settings(folder: Path) -> tuple[Json, Json]:
    """Check and return its config.json, and the settings that sentence-transformers adds."""
    config = read_json(folder / "config.json")
    if config.get("auto_map") or config.get("is_encoder_decoder"):
        raise UnsupportedModelError("it needs code of its own, or is an encoder and a decoder")
    if (folder / "adapter_config.json").exists():
        raise UnsupportedModelError("it holds a PEFT adapter. Merge that into its weights")
    own = next(map(read_json, sorted(folder.glob("sentence_*_config.json"))), {})
    if "message" in (own.get("modality_config") or ()):
        raise UnsupportedModelError("it renders its inputs as chats")
    for name, value in own.items():
        if value and name not in _FREE_SETTINGS and value != _FIXED_SETTINGS.get(name):
            raise UnsupportedModelError(f"it sets {name}, which would be ignored")
    return config, own


def _input_tokens(folder: Path, own: Json) -> int:
    """Check how its tokenizer cuts a text, and return the most tokens that it keeps."""
    most_tokens = outline(folder).context_tokens
    tokenizer = optional_json(folder / "tokenizer_config.json")
    truncation = read_json(folder / "tokenizer.json").get("truncation") or {}
    if (tokenizer.get("truncation_side") or truncation.get("direction", "")).lower() == "left":
        raise UnsupportedModelError("it cuts its inputs from the left")
    for name in ("split_special_tokens", "auto_map"):
        if tokenizer.get(name):
            raise UnsupportedModelError(f"its tokenizer sets {name}, which would be ignored")
    stated_tokens = own.get("max_seq_length") or tokenizer.get("model_max_length") or most_tokens
    return int(min(stated_tokens, most_tokens, _MOST_INPUT_TOKENS))


def _pooling_modes(pooling: Json) -> tuple[str, ...]:
    flagged = [mode for flag, mode in _MODES.items() if pooling.get(f"pooling_mode_{flag}")]
    stated = pooling.get("pooling_mode") or flagged or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if set(modes) - set(_MODES.values()):
        raise UnsupportedModelError("its pooling is of an unknown kind")
    return modes


def _default_prompt(name: str | None, prompts: dict[str, str]) -> str:
    if name and name not in (*prompts, "query", "document"):  # every model has those two
        raise UnsupportedModelError(f"its default_prompt_name, {name}, is not among its prompts")
    return prompts.get(name or "", "")


def _dimensions(whole: int, config: Json, general: Json) -> Dimensions:
    """Read vLLM's marks of a Matryoshka model, and the length that sentence-transformers keeps."""
    stated, usual = config.get("matryoshka_dimensions") or [], general.get("truncate_dim") or whole
    if not all(type(each) is int and each > 0 for each in (*stated, usual)):
        raise UnsupportedModelError(
            "its matryoshka_dimensions and truncate_dim must be positive whole numbers"
        )
    usual = min(usual, whole)
    if config.get("is_matryoshka") and not stated:
        return Dimensions(whole, usual, listed=None)
    listed = {whole, usual, *(each for each in stated if each < whole)}
    return Dimensions(whole, usual, tuple(sorted(listed)))


def _dense(path: str, config: Json) -> Dense:
    package, _, activation = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    is_known = package.startswith("torch.nn") and activation in _ACTIVATIONS
    if not is_known or config.get("use_residual"):
        raise UnsupportedModelError(f"{path} is no plain layer on the pooled vector")
    return Dense(f"{path}/model.safetensors", activation)
