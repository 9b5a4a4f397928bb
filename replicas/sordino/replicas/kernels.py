"""Linear layers and activations whose result for a row does not depend on the other rows."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_TYPICAL_ROWS = 256  # guides oneDNN's choice of layout; any row count then works


def can_prepack() -> bool:
    """The operators are private to torch, and absent from builds without oneDNN."""
    operators = ("_reorder_linear_weight", "_linear_pointwise")
    return torch.backends.mkldnn.is_available() and all(
        hasattr(torch.ops.mkldnn, name) for name in operators
    )


class Linear:
    """Prepacked on the CPU: `functional.linear` is slower, and picks its kernel by row count."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._bias = bias
        self._packed = weight.is_cpu and can_prepack()
        self._weight = weight.contiguous()
        if self._packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)
            self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, rows: Tensor) -> Tensor:
        if not self._packed:
            return functional.linear(rows, self._weight, self._bias)
        product: Tensor = self._multiply(rows, self._weight, self._bias, "none", [], "")
        return product


# torch's own CPU activations finish each thread's slice with scalar code that rounds differently,
# and where slices end depends on the batch. `exp` treats every element alike.


def silu(rows: Tensor) -> Tensor:
    if not rows.is_cpu:
        return functional.silu(rows)
    return _over_one_plus_exp(rows, rows.neg())


def gelu_tanh(rows: Tensor) -> Tensor:
    if not rows.is_cpu:
        return functional.gelu(rows, approximate="tanh")
    # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u))
    exponent = (rows * rows).mul_(0.044715).add_(1).mul_(rows).mul_(-2 * math.sqrt(2 / math.pi))
    return _over_one_plus_exp(rows, exponent)


def _over_one_plus_exp(rows: Tensor, scratch_exponent: Tensor) -> Tensor:
    return torch.div(rows, scratch_exponent.exp_().add_(1), out=scratch_exponent)
