"""Makes vectors with a sentence-transformers model. No input's arithmetic depends on another's.

Inputs are never padded. On the CPU, BERT's family takes them end to end in one pass, through the
engine's own kernel. Any other model takes one in each pass.
"""

import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel

from sordino.replicas.executor.devices import choose_device
from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.model.embedder import Embedder, inspect_embedder
from sordino.replicas.model.transformers_config import refusing
from sordino.replicas.protocol.hardware import cpu_name
from sordino.replicas.protocol.pooling import Pooling
from sordino.replicas.protocol.settings import EngineSettings

if TYPE_CHECKING:
    from sordino.replicas.executor.cpu.bert import CpuBert

Input = Sequence[int]

# Where each family keeps its layers, and where a layer keeps each field of `Layer`, in order.
_BERT = (
    "encoder.layer",
    (
        "attention.self.query attention.self.key attention.self.value attention.output.dense "
        "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"
    ),
)
_DISTILBERT = (
    "transformer.layer",
    (
        "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm ffn.lin1 "
        "ffn.lin2 output_layer_norm"
    ),
)
_END_TO_END = {"bert": _BERT, "roberta": _BERT, "xlm-roberta": _BERT, "distilbert": _DISTILBERT}
_TOLERANCE = 1e-3  # of a vector's length


def _weighted_mean(rows: Tensor, first_position: int) -> Tensor:
    weights = torch.arange(len(rows), dtype=rows.dtype) + first_position + 1
    return (rows * weights[:, None]).sum(0) / weights.sum()


# Each is given the tokens' rows, and the first one's position in its input.
_POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.amax(0),
    "mean": lambda rows, _: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / math.sqrt(len(rows)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, _: rows[-1],
}


class EmbeddingModel:
    def __init__(self, settings: EngineSettings) -> None:
        folder = Path(settings.model_dir)
        self.embedder: Embedder = inspect_embedder(folder)
        self._device = choose_device(settings.device)
        self._kernel: CpuBert | None = None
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
            if not is_on_gpu and (kernel := _take_layers(self._model, threads)):
                torch.set_num_threads(1)  # its idle threads would spin on the kernel's cores
                self._kernel = kernel
            error = (self.embed(trial) - stock).norm(dim=1) / stock.norm(dim=1)
        if stock.shape[1] != self.embedder.dimensions.whole or not error.max() <= _TOLERANCE:
            raise UnsupportedModelError("in a trial, its vectors were not its own")

    def random_input(self, length: int, seed: int | None = None) -> list[int]:
        length = min(length, self.embedder.input_tokens)
        return random.Random(seed).choices(range(self._model.config.vocab_size), k=length)

    def embed(self, inputs: Sequence[Input]) -> Tensor:
        """Return the whole vector of each input, as [input, dimension]."""
        return torch.stack(self.embed_each(inputs, [Pooling()] * len(inputs)))

    @torch.inference_mode()
    def embed_each(self, inputs: Sequence[Input], poolings: Sequence[Pooling]) -> list[Tensor]:
        """Return each input's vector, pooled and cut as its own request asks."""
        ids = [torch.tensor([each], device=self._device) for each in inputs]
        if self._kernel:
            lengths = list(map(len, inputs))
            positions = torch.cat(list(map(self._positions, ids)), 1)
            embedded = self._model.embeddings(input_ids=torch.cat(ids, 1), position_ids=positions)
            states = list(self._kernel(embedded[0], lengths).split(lengths))
        else:
            states = [self._model(input_ids=each).last_hidden_state[0] for each in ids]
        return [self._pool(rows, asked) for rows, asked in zip(states, poolings, strict=True)]

    def _positions(self, ids: Tensor) -> Tensor:
        layer = self._model.embeddings
        if "roberta" in self._model.config.model_type:
            positions: Tensor = layer.create_position_ids_from_input_ids(ids, layer.padding_idx)
            return positions
        return torch.arange(ids.shape[1])[None]

    def _pool(self, rows: Tensor, asked: Pooling) -> Tensor:
        first = asked.skipped_tokens
        # A copy, since even their alignment in memory can change how they are summed.
        rows = rows[first:].to("cpu", copy=True)
        vector = torch.cat([_POOLINGS[mode](rows, first) for mode in self.embedder.pooling])
        for weights, activation in self._dense:
            product = weights["linear.weight"].float() @ vector
            vector = activation(product + weights.get("linear.bias", 0))
        vector = vector[: asked.dimensions]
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


def _take_layers(model: Any, threads: int) -> "CpuBert | None":
    """Move a BERT-like model's layers into our CPU kernel. Return None for any other model."""
    # Imported late, since a GPU does without Numba.
    from sordino.replicas.executor.cpu.bert import CpuBert, Layer
    from sordino.replicas.executor.cpu.thread_pool import ThreadPool

    config = model.config
    activation = getattr(config, "hidden_act", None) or getattr(config, "activation", None)
    if config.model_type not in _END_TO_END or activation != "gelu":
        return None
    where, names = _END_TO_END[config.model_type]
    paths = dict(zip(Layer._fields, names.split(), strict=True))
    layers = [
        Layer(**{field: each.get_submodule(path) for field, path in paths.items()})
        for each in model.get_submodule(where)
    ]
    model.set_submodule(where, nn.ModuleList())
    # Copies, so that the file may change or go away under a running engine.
    for tensor in model.parameters():
        tensor.data = tensor.data.clone()
    return CpuBert(layers, config.num_attention_heads, ThreadPool(threads))
