"""The GPU's kernels, as a transformers model takes them."""

from functools import partial

import torch
from torch import Tensor, nn

from sordino.replicas.executor.batch import Batch
from sordino.replicas.executor.cuda import lora
from sordino.replicas.executor.cuda.attention import attend, new_cache, run_tokens
from sordino.replicas.executor.cuda.layout import RUN_ROWS, Layout
from sordino.replicas.executor.cuda.matmul import Linear
from sordino.replicas.executor.transformers.model import Adapt, Attend, RowFunction
from sordino.replicas.executor.transformers.survey import Heads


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
        layout = Layout.of(batch, run_tokens(heads.queries, heads.keys), self.device)
        return partial(attend, layout, cache)

    def adapters(self, batch: Batch) -> Adapt:
        layout = Layout.of(batch, RUN_ROWS, self.device)
        return lambda site, rows, out: lora.add_to(layout, self._max_rank, site, 1, rows, out)
