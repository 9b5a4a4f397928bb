"""Makes vectors with a sentence-transformers model. No input's arithmetic depends on another's.

Inputs are never padded. On the CPU, BERT's family takes them end to end in one pass, through the
engine's own matrix kernels, with attention for each input apart. Any other takes one in each pass.
"""

import math
import random
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AutoModel

from sordino.replicas.executor.cpu.thread_pool import ThreadPool
from sordino.replicas.executor.runner import choose_device
from sordino.replicas.executor.transformers.cpu import CpuKernels
from sordino.replicas.executor.transformers.model import replace_layers
from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.model.embedder import Embedder, inspect_embedder
from sordino.replicas.model.transformers_config import refusing
from sordino.replicas.protocol.hardware import cpu_name
from sordino.replicas.protocol.settings import EngineSettings

Input = Sequence[int]

_IMPLEMENTATION = "sordino_inputs"
_END_TO_END = ("bert", "distilbert", "roberta", "xlm-roberta")
_TOLERANCE = 1e-3  # of a vector's length

_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.amax(0),
    "mean": lambda rows: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / math.sqrt(len(rows)),
    "weightedmean": lambda rows: rows.flip(0).cumsum(0).sum(0) / math.comb(len(rows) + 1, 2),
    "lasttoken": lambda rows: rows[-1],
}

_lengths: ContextVar[list[int]] = ContextVar("lengths")


class EmbeddingModel:
    def __init__(self, settings: EngineSettings) -> None:
        folder = Path(settings.model_dir)
        self.embedder: Embedder = inspect_embedder(folder)
        self._device, self._is_end_to_end = choose_device(settings.device), False
        is_on_gpu = self._device.type == "cuda"
        torch.set_num_threads(threads := settings.threads or torch.get_num_threads())
        self.hardware = torch.cuda.get_device_name() if is_on_gpu else f"{cpu_name()}, {threads}"
        with refusing("its transformer"):
            self._model = _load(folder).to(self._device)
            self._dense = [
                (load_file(folder / each.weights), getattr(nn, each.activation)())
                for each in self.embedder.dense
            ]
            trial = [self.random_input(length, length) for length in (7, 1, 40)]
            stock = self.embed(trial)
            if not is_on_gpu and self._model.config.model_type in _END_TO_END:
                torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
                replace_layers(self._model, CpuKernels(ThreadPool(threads)))
                self._model.config._attn_implementation, self._is_end_to_end = _IMPLEMENTATION, True
            error = (self.embed(trial) - stock).norm(dim=1) / stock.norm(dim=1)
        if stock.shape[1] != self.embedder.dimensions or not error.max() <= _TOLERANCE:
            raise UnsupportedModelError("in a trial, its vectors were not its own")

    def random_input(self, length: int, seed: int | None = None) -> list[int]:
        length = min(length, self.embedder.input_tokens)
        return random.Random(seed).choices(range(self._model.config.vocab_size), k=length)

    @torch.inference_mode()
    def embed(self, inputs: Sequence[Input]) -> Tensor:
        """[input, dimension]"""
        ids = [torch.tensor([each], device=self._device) for each in inputs]
        if self._is_end_to_end:
            _lengths.set(lengths := list(map(len, inputs)))
            positions = torch.cat([self._positions(each) for each in ids], 1)
            joined = self._model(input_ids=torch.cat(ids, 1), position_ids=positions)
            states = joined.last_hidden_state[0].split(lengths)
        else:
            states = [self._model(input_ids=each).last_hidden_state[0] for each in ids]
        # Each is copied, since even its alignment in memory can change how it is summed.
        return torch.stack([self._pool(each.to("cpu", copy=True)) for each in states])

    def _positions(self, ids: Tensor) -> Tensor:
        layer = self._model.embeddings
        if "roberta" in self._model.config.model_type:
            positions: Tensor = layer.create_position_ids_from_input_ids(ids, layer.padding_idx)
            return positions
        return torch.arange(ids.shape[1])[None]

    def _pool(self, rows: Tensor) -> Tensor:
        vector = torch.cat([_POOLINGS[mode](rows) for mode in self.embedder.pooling])
        for weights, activation in self._dense:
            product = weights["linear.weight"].float() @ vector
            vector = activation(product + weights.get("linear.bias", 0))
        return functional.normalize(vector, dim=0) if self.embedder.normalises else vector


def _load(folder: Path) -> Any:
    model, found = AutoModel.from_pretrained(
        folder,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(name for name in found["missing_keys"] if "pooler." not in name):
        raise UnsupportedModelError(f"its weights lack {missing[0]}")
    if hasattr(model, "pooler"):
        model.pooler = None  # the model's own pooling takes its place
    model.config.use_cache = False
    return model.eval().requires_grad_(False)


def _attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """From [1, head, row, feature] to [1, row, head, feature]."""
    parts = []
    for own in zip(*(each.split(_lengths.get(), 2) for each in (query, key, value)), strict=True):
        q, k, v = torch.stack(own)
        parts.append(
            functional.scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2)
        )
    return torch.cat(parts, 1), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
