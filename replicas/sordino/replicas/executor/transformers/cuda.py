"""The GPU's kernels, as a transformers model takes them."""

from functools import partial

import torch
from torch import Tensor, nn

from sordino.replicas.executor.batch import Batch
from sordino.replicas.executor.cuda import lora
from sordino.replicas.executor.cuda.attention import attend, new_cache, run_tokens
from sordino.replicas.executor.cuda.layout import Layout
from sordino.replicas.executor.cuda.matmul import Linear
from sordino.replicas.executor.cuda.rows import remember
from sordino.replicas.executor.transformers.model import Adapt, Attend, RowFunction
from sordino.replicas.executor.transformers.survey import Heads

_ADAPTER_RUN_TOKENS = 32


class CudaKernels:
    def __init__(self, device: torch.device, dtype: torch.dtype, max_rank: int = 0) -> None:
        self.device = device
        self.dtype = dtype
        self._max_rank = max_rank

    def rounded(self, weight: Tensor) -> Tensor:
        return weight

    def linear(self, weight: Tensor, bias: Tensor | None) -> RowFunction:
        return Linear(weight, bias)

    def activation(self, module: nn.Module) -> RowFunction | None:
        return None

    def new_cache(self, layers: int, blocks: int, heads: Heads) -> Tensor:
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        return new_cache(layers, blocks, heads.keys, heads.size, like)

    def attention(self, batch: Batch, cache: Tensor, heads: Heads) -> Attend:
        layout = Layout.of(batch, run_tokens(heads.queries, heads.keys, heads.size), self.device)
        return partial(_remember_and_attend, layout, cache)

    def adapters(self, batch: Batch) -> Adapt:
        layout = Layout.of(batch, _ADAPTER_RUN_TOKENS, self.device)

        def adapt(site: int, rows: Tensor, out: Tensor) -> Tensor:
            return lora.add_to(layout, self._max_rank, site, [out.shape[1]], rows, out)

        return adapt


def _remember_and_attend(
    layout: Layout, cache: Tensor, layer: int, qkv: Tensor, scale: float, window: int
) -> Tensor:
    qkv = qkv.to(cache.dtype).contiguous()
    remember(layout, cache[layer], qkv)
    return attend(layout, cache[layer], qkv, scale, window)
