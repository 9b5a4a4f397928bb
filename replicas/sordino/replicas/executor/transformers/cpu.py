"""The CPU's kernels, as a transformers model takes them."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from transformers import activations

from sordino.replicas.executor.batch import Batch
from sordino.replicas.executor.cpu import int8, lora
from sordino.replicas.executor.cpu.attention import Attention, new_cache
from sordino.replicas.executor.cpu.matmul import Linear
from sordino.replicas.executor.cpu.thread_pool import ThreadPool
from sordino.replicas.executor.transformers.model import Adapt, Attend, RowFunction
from sordino.replicas.executor.transformers.survey import Heads


class CpuKernels:
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, threads: ThreadPool, in_int8: bool = False) -> None:
        self._threads, self._in_int8 = threads, in_int8

    def rounded(self, weight: Tensor) -> Tensor:
        return int8.rounded(weight) if self._in_int8 else weight

    def linear(self, weight: Tensor, bias: Tensor | None) -> RowFunction:
        narrow = weight.bfloat16()
        lossless = torch.equal(narrow.float(), weight)
        return Linear(self._threads, narrow if lossless else weight, bias, self._in_int8)

    def activation(self, module: nn.Module) -> RowFunction | None:
        return _ACTIVATIONS.get(type(module))

    def new_cache(self, layers: int, blocks: int, heads: Heads) -> Tensor:
        return new_cache(layers, blocks, heads.keys, heads.size)

    def attention(self, batch: Batch, cache: Tensor, heads: Heads) -> Attend:
        return Attention(self._threads, batch, cache, heads.queries, heads.size)

    def adapters(self, batch: Batch) -> Adapt:
        return partial(lora.add_to, self._threads, lora.Runs.of(batch, self._threads.size))


# torch's own activations finish each thread's slice with scalar code that rounds differently,
# and where slices end depends on the batch. `exp` and `erf` treat every element alike.


def _silu(rows: Tensor) -> Tensor:
    return rows / rows.neg().exp_().add_(1)


def _gelu(rows: Tensor) -> Tensor:
    return (rows * math.sqrt(0.5)).erf_().add_(1).mul_(rows).mul_(0.5)


def _gelu_tanh(rows: Tensor) -> Tensor:
    # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u))
    exponent = (rows * rows).mul_(0.044715).add_(1).mul_(rows).mul_(-2 * math.sqrt(2 / math.pi))
    return rows / exponent.exp_().add_(1)


_ACTIVATIONS: dict[type, RowFunction] = {
    nn.SiLU: _silu,
    activations.SiLUActivation: _silu,
    activations.GELUActivation: _gelu,
    activations.GELUTanh: _gelu_tanh,
    activations.NewGELUActivation: _gelu_tanh,
    activations.FastGELUActivation: _gelu_tanh,
    activations.AccurateGELUActivation: _gelu_tanh,
}
