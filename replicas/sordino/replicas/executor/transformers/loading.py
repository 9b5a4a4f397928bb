"""Loads a model with transformers, and refuses weights that it would make up or ignore."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from sordino.replicas.executor.weights import DERIVED, check_finite, open_tensors
from sordino.replicas.model.checkpoint import Checkpoint, UnsupportedModelError

_FLOATS = ("F64", "F32", "F16", "BF16")


def load_stock(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    """Load transformers' own model, unchanged, with eager attention."""
    _refuse_quantised(checkpoint)
    logging.disable_progress_bar()
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.weight_files[0].parent,
        dtype=dtype,
        local_files_only=True,
        use_safetensors=True,
        trust_remote_code=False,
        # Given here, since config.json could otherwise name kernels to fetch from the hub.
        attn_implementation="eager",
        experts_implementation="eager",
        ignore_mismatched_sizes=True,  # refused below, by name
        output_loading_info=True,
    )
    model, report = loaded
    for name in sorted(report["missing_keys"]):
        raise UnsupportedModelError(f"the weights lack {name}, which config.json calls for")
    for name, *_ in sorted(report["mismatched_keys"]):
        raise UnsupportedModelError(f"{name} has another shape than config.json implies")
    for name in sorted(report["unexpected_keys"]):
        if not name.endswith(DERIVED):
            raise UnsupportedModelError(f"the weights hold {name}, which config.json does not")
    for name, parameter in model.named_parameters():
        check_finite(name, parameter)
    return model.requires_grad_(False).eval().to(device)


def _refuse_quantised(checkpoint: Checkpoint) -> None:
    """Refuse a quantised weight, which transformers would convert without its scale."""
    for file in map(open_tensors, checkpoint.weight_files):
        for name in file.keys():  # noqa: SIM118 (the file is not iterable)
            dtype = file.get_slice(name).get_dtype()
            if name.endswith(".weight") and dtype not in _FLOATS:
                raise UnsupportedModelError(f"{name} is quantised ({dtype})")
