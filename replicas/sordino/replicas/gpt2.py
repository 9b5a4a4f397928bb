"""The forward pass of GPT-2."""

from torch import Tensor
from torch.nn import functional

from sordino.replicas.attention import Batch
from sordino.replicas.checkpoint import Checkpoint
from sordino.replicas.kernels import Linear, gelu_tanh
from sordino.replicas.weights import Weights


class Gpt2:
    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        hidden = checkpoint.hidden_size
        self._embedding = weights.take("wte.weight", checkpoint.vocab_size, hidden)
        self._positions = weights.take("wpe.weight", checkpoint.context_tokens, hidden)
        self._layers = [_Layer(checkpoint, weights, i) for i in range(checkpoint.layers)]
        self._norm = _LayerNorm(checkpoint, weights, "ln_f")
        self._head = Linear(weights.take_head(self._embedding))

    def hidden_states(self, batch: Batch) -> Tensor:
        hidden = self._embedding[batch.tokens] + self._positions[batch.positions]
        for layer in self._layers:
            hidden += layer.attention(hidden, batch)
            hidden += layer.mlp(hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))


class _Layer:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, index: int) -> None:
        def linear(name: str, inputs: int, outputs: int) -> Linear:
            transposed = weights.take(f"h.{index}.{name}.weight", inputs, outputs)
            return Linear(transposed.T, weights.take(f"h.{index}.{name}.bias", outputs))

        hidden, mlp = checkpoint.hidden_size, checkpoint.mlp_size
        self._index = index
        self._heads = checkpoint.heads
        self._attention_norm = _LayerNorm(checkpoint, weights, f"h.{index}.ln_1")
        self._qkv = linear("attn.c_attn", hidden, 3 * hidden)
        self._output = linear("attn.c_proj", hidden, hidden)
        self._mlp_norm = _LayerNorm(checkpoint, weights, f"h.{index}.ln_2")
        self._up = linear("mlp.c_fc", hidden, mlp)
        self._down = linear("mlp.c_proj", mlp, hidden)

    def attention(self, hidden: Tensor, batch: Batch) -> Tensor:
        qkv = self._qkv(self._attention_norm(hidden)).unflatten(1, (3 * self._heads, -1))
        return self._output(batch.attend(self._index, qkv[:, : self._heads], qkv[:, self._heads :]))

    def mlp(self, hidden: Tensor) -> Tensor:
        return self._down(gelu_tanh(self._up(self._mlp_norm(hidden))))


class _LayerNorm:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, name: str) -> None:
        self._weight = weights.take(f"{name}.weight", checkpoint.hidden_size)
        self._bias = weights.take(f"{name}.bias", checkpoint.hidden_size)
        self._eps = checkpoint.norm_eps

    def __call__(self, rows: Tensor) -> Tensor:
        return functional.layer_norm(rows, self._weight.shape, self._weight, self._bias, self._eps)
