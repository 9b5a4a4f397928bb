"""Runs a flat batch through a transformers model as if it were one sequence.

That is right only if attention is the one place where tokens meet, which loading checks.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from sordino.replicas.executor.batch import Batch, Chunk
from sordino.replicas.executor.lora import Site
from sordino.replicas.executor.transformers.loading import load_stock
from sordino.replicas.executor.transformers.survey import Heads, survey
from sordino.replicas.model.checkpoint import Checkpoint, UnsupportedModelError
from sordino.replicas.model.transformers_config import refusing, weight_of
from sordino.replicas.protocol.request import blocks_for

RowFunction = Callable[[Tensor], Tensor]
Attend = Callable[[int, Tensor, float, int], Tensor]  # of (layer, qkv, scale, window)
Adapt = Callable[[int, Tensor, Tensor], Tensor]  # of (site, its inputs, its outputs)

_IMPLEMENTATION = "sordino"
_TRIAL_TOKENS = 24
# The error allowed in the trial's logits, as a part of their spread.
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.15}


class Kernels(Protocol):
    """What a device supplies."""

    device: torch.device
    dtype: torch.dtype

    def rounded(self, weight: Tensor) -> Tensor:
        """Return a linear layer's weights, [output, input], as `linear` computes with them."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> RowFunction: ...

    def activation(self, module: nn.Module) -> RowFunction | None:
        """Return a replacement for the module, if it is an activation that needs one."""

    def new_cache(self, layers: int, blocks: int, heads: Heads) -> Tensor: ...

    def attention(self, batch: Batch, cache: Tensor, heads: Heads) -> Attend: ...

    def adapters(self, batch: Batch) -> Adapt: ...


_current_pass: ContextVar[tuple[Attend, Iterator[tuple[int, int]]]] = ContextVar("current_pass")
# The function that adds this pass's adapters, and the pass's number of rows.
_adapters: ContextVar[tuple[Adapt, int] | None] = ContextVar("adapters", default=None)


class TransformersModel:
    replayed_rows = 0

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, adaptable: Sequence[str] = ()
    ) -> None:
        self.sites = [Site(name) for name in adaptable]
        self._checkpoint = checkpoint
        self._kernels = kernels
        length = min(_TRIAL_TOKENS, checkpoint.context_tokens)
        tokens = random.Random(0).choices(range(checkpoint.vocab_size), k=length)
        with refusing(checkpoint.architecture), torch.no_grad():
            self._model = load_stock(checkpoint, kernels.device, kernels.dtype)
            for weight in filter(torch.is_tensor, map(weight_of, self._model.modules())):
                if (rounded := kernels.rounded(weight)) is not weight:
                    weight.copy_(rounded)  # so that the trial tests all but the rounding
            stock = self._model(input_ids=self._tensor(tokens)[None], use_cache=False).logits[0]
            self._heads, self._windows = survey(self._model, checkpoint.context_tokens)
            _replace_layers(self._model, kernels)
            for site, name in enumerate(adaptable):
                self._model.get_submodule(name).site = site
            self._model.config._attn_implementation = _IMPLEMENTATION
            self._check_against(stock.float(), tokens)

    def new_cache(self, blocks: int) -> Tensor:
        return self._kernels.new_cache(len(self._windows), blocks, self._heads)

    def logits(self, batch: Batch, cache: Tensor) -> Tensor:
        attend = self._kernels.attention(batch, cache, self._heads)
        pass_token = _current_pass.set((attend, enumerate(self._windows)))
        adapters = (self._kernels.adapters(batch), len(batch.tokens)) if batch.loras.any() else None
        adapters_token = _adapters.set(adapters)
        try:
            logits: Tensor = self._model(
                input_ids=self._tensor(batch.tokens)[None],
                position_ids=self._tensor(batch.positions)[None],
                logits_to_keep=self._tensor(batch.logit_rows),
                use_cache=False,
            ).logits
        finally:
            _current_pass.reset(pass_token)
            _adapters.reset(adapters_token)
        return logits[0].float()

    def _tensor(self, indices: Any) -> Tensor:
        return torch.as_tensor(indices, dtype=torch.int64, device=self._kernels.device)

    def _check_against(self, stock: Tensor, tokens: list[int]) -> None:
        """Raise unless our logits for `tokens` are close to the `stock` model's.

        The tokens run in two chunks, each after another sequence's chunk, so that any state outside
        the cache would show.
        """
        shape, count, half = self._checkpoint, blocks_for(len(tokens)), len(tokens) // 2
        cache = self.new_cache(2 * count)
        stranger = Chunk(tokens[::-3], 0, range(count, 2 * count), logits=0)
        parts = []
        for start, part in ((0, tokens[:half]), (half, tokens[half:])):
            chunks = [stranger, Chunk(part, start, range(count), logits=len(part))]
            batch = Batch(chunks, shape.vocab_size, shape.context_tokens, 2 * count)
            parts.append(self.logits(batch, cache))
        ours = torch.cat(parts)
        allowed = _TOLERANCE[self._kernels.dtype] * stock.std(dim=1).mean()
        if ours.shape != stock.shape or not (ours - stock).std(dim=1).mean() <= allowed:
            raise UnsupportedModelError("over a paged cache, its logits differ from its own")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Run our attention in transformers' place.

    It takes [1, head, row, feature], and returns [1, row, head, feature].
    """
    attend, layers = _current_pass.get()
    layer, window = next(layers)
    qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1)
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    return attend(layer, qkv, scale, window)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)


class _RowWise(nn.Module):
    """A module that applies one of our kernels to each row, and then any adapters."""

    def __init__(self, function: RowFunction) -> None:
        super().__init__()
        self._function = function
        self.site: int | None = None  # if adapters may change it

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._function(rows := inputs.reshape(-1, inputs.shape[-1]))
        if self.site is not None and (adapters := _adapters.get()):
            adapt, batch_rows = adapters
            if len(rows) != batch_rows:
                raise UnsupportedModelError("a layer sees only some tokens, so it takes no adapter")
            outputs = adapt(self.site, rows, outputs)
        return outputs.contiguous().view(*inputs.shape[:-1], outputs.shape[-1])


def _replace_layers(model: nn.Module, kernels: Kernels) -> None:
    """Replace linear layers and activations with our kernels, and refuse layers that mix tokens."""
    for name in [name for name, _ in model.named_modules()]:
        module: Any = model.get_submodule(name)
        if isinstance(module, nn.Conv1d | nn.RNNBase):
            raise UnsupportedModelError(f"{name} mixes tokens outside attention")
        weight = weight_of(module)
        function = (
            kernels.activation(module) if weight is None else kernels.linear(weight, module.bias)
        )
        if function:
            model.set_submodule(name, _RowWise(function))
    # Copies, so that the file may change or go away under a running engine.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
