"""What can be learnt, and refused, from a config as transformers reads it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
)
from transformers.pytorch_utils import Conv1D

from sordino.replicas.model.unsupported import UnsupportedModelError, check_rope_kind
from sordino.replicas.protocol.adapters import LinearLayer

_REFUSED_SETTINGS = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "cross-attention",
    "use_bidirectional_attention": "attention to later tokens",
    "alibi": "ALiBi",
    "attn_logit_softcapping": "soft-capped attention",
    "attention_chunk_size": "chunked attention",
    "attn_temperature_tuning": "attention that is scaled by position",
    "kv_lora_rank": "latent attention",
}
_LAYER_TYPES = {"full_attention", "sliding_attention"}


class Facts(NamedTuple):
    architecture: str
    context_tokens: int
    vocab_size: int


def inspect_config(folder: Path, model_type: str) -> Facts:
    """Read a config with transformers, and refuse a model that the engine cannot run."""
    with refusing(f"model_type {model_type}"):
        if model_type not in CONFIG_MAPPING:
            raise UnsupportedModelError(
                "transformers does not know it, and a model's own code is never run"
            )
        config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        _check_settings(config)
        if (
            type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
            or config.get_text_config() is not config
        ):
            raise UnsupportedModelError("it is not a decoder-only text model")
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if not model_class.is_backend_compatible():
            raise UnsupportedModelError("transformers does not let its attention be replaced")
        return Facts(
            model_class.__name__,
            _count(config, "max_position_embeddings"),
            _count(config, "vocab_size"),
        )


def adaptable_layers(folder: Path) -> tuple[LinearLayer, ...]:
    """List the linear layers that see every token, which leaves out the head and experts."""
    with refusing("this model"), torch.device("meta"):
        config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        model = AutoModelForCausalLM.from_config(
            config,
            trust_remote_code=False,
            attn_implementation="eager",
            experts_implementation="eager",
        )
    return tuple(
        LinearLayer(name, outputs=weight.shape[0], inputs=weight.shape[1])
        for name, module in model.named_modules()
        if (weight := weight_of(module)) is not None
        and name.startswith(f"{model.base_model_prefix}.")
        and ".experts." not in name
    )


def weight_of(module: torch.nn.Module) -> Any:
    """Return a linear layer's weights as [output, input], or None for any other module.

    Only the exact types count, since a subclass may compute something else.
    """
    if type(module) is torch.nn.Linear:
        return module.weight
    return module.weight.T if type(module) is Conv1D else None


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    """Turn any failure into a refusal that names `name`.

    Use it only at start-up, because it quotes the cause.
    """
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        if not isinstance(error, UnsupportedModelError):
            reason = f"it failed with {type(error).__name__}: {reason}"
        raise UnsupportedModelError(f"{name} is not supported: {reason}") from error


def _check_settings(config: Any) -> None:
    for key, feature in _REFUSED_SETTINGS.items():
        if getattr(config, key, None):
            raise UnsupportedModelError(f"it has {feature} ({key})")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedModelError(f"it has layers of type {', '.join(sorted(others))}")
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    for parameters in by_layer_type or [rope]:
        check_rope_kind(parameters.get("rope_type", "default"))
        if parameters.get("llama_4_scaling_beta"):
            raise UnsupportedModelError("it scales attention by position (llama_4_scaling_beta)")


def _count(config: Any, key: str) -> int:
    value = getattr(config, key, None)
    if not isinstance(value, int) or value < 1:
        raise UnsupportedModelError(f"config.json needs a positive number for {key}")
    return value
