"""Hands out a checkpoint's tensors by name, holding each to the shape that its config implies."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sordino.replicas.model.checkpoint import Checkpoint, UnsupportedModelError

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Older exports saved these, though they follow from the config.
DERIVED = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")


class Weights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self.device = device
        self._unread: dict[str, tuple[safe_open, str]] = {}
        for path in checkpoint.weight_files:
            file = open_tensors(path)
            for stored in file.keys():  # noqa: SIM118 (the file is not iterable)
                name = stored.removeprefix("model.")
                self._unread[name] = (file, stored)
        narrow = device.type == "cuda" or all(
            file.get_slice(stored).get_dtype() == "BF16"
            for name, (file, stored) in self._unread.items()
            if len(file.get_slice(stored).get_shape()) == 2 and not name.endswith(DERIVED)
        )
        # On the CPU, nothing is ever rounded.
        self.dtype = torch.bfloat16 if narrow else torch.float32

    def take(self, name: str, *shape: int) -> Tensor:
        """Copy one tensor to the device, after checking its type and shape. Each is taken once."""
        if name not in self._unread:
            raise UnsupportedModelError(f"the weights lack {name}, which config.json calls for")
        file, stored = self._unread.pop(name)
        tensor: Tensor = file.get_tensor(stored)
        if tensor.dtype not in _FLOATS:
            raise UnsupportedModelError(f"{name} is quantised ({tensor.dtype}): not supported")
        if tensor.shape != shape:
            raise UnsupportedModelError(
                f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        # A copy, so that the file may change or go away under a running engine.
        is_cpu_vector = self.device.type == "cpu" and tensor.ndim == 1
        tensor = tensor.to(self.device, torch.float32 if is_cpu_vector else self.dtype, copy=True)
        check_finite(name, tensor)
        return tensor

    def take_head(self, embedding: Tensor) -> Tensor:
        """Take the output layer's weights, or return `embedding` if the two are tied."""
        if self._checkpoint.tied_embeddings and "lm_head.weight" not in self._unread:
            return embedding
        return self.take("lm_head.weight", *embedding.shape)

    def check_all_taken(self) -> None:
        """Raise if a tensor is left, since the checkpoint then computes something we do not."""
        for name in self._unread:
            if not name.endswith(DERIVED):
                raise UnsupportedModelError(f"the weights hold {name}, which config.json does not")


def open_tensors(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise UnsupportedModelError(f"{path} is damaged: {error}") from None


def check_finite(name: str, tensor: Tensor) -> None:
    if not tensor.sum(dtype=torch.float32).isfinite():
        raise UnsupportedModelError(f"{name} is damaged: it holds NaN or infinity")
