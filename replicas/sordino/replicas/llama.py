"""The forward pass of Llama, Mistral, Qwen2 and Qwen3."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from sordino.replicas.attention import Batch
from sordino.replicas.checkpoint import QWEN3, Checkpoint, Rope
from sordino.replicas.kernels import Linear, silu
from sordino.replicas.weights import Weights


class Llama:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, rope: Rope) -> None:
        self._eps = checkpoint.norm_eps
        hidden = checkpoint.hidden_size
        self._embedding = weights.take("embed_tokens.weight", checkpoint.vocab_size, hidden)
        self._layers = [_Layer(checkpoint, weights, i) for i in range(checkpoint.layers)]
        self._norm = weights.take("norm.weight", hidden)
        self._head = Linear(weights.take_head(self._embedding))
        self._frequencies = _frequencies(rope, checkpoint.head_size).to(weights.device)

    def hidden_states(self, batch: Batch) -> Tensor:
        hidden = self._embedding[batch.tokens]
        angles = batch.positions[:, None, None] * self._frequencies
        cos, sin = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
        cos, signed_sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        for layer in self._layers:
            hidden += layer.attention(hidden, batch, cos, signed_sin)
            hidden += layer.mlp(hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(functional.rms_norm(hidden, self._norm.shape, self._norm, self._eps))


class _Layer:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, index: int) -> None:
        def fused(inputs: int, bias: bool, **outputs: int) -> Linear:
            block = "mlp" if outputs.keys() & {"up", "down"} else "self_attn"
            sizes = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
            matrix = torch.cat([weights.take(f"{n}.weight", s, inputs) for n, s in sizes.items()])
            if not bias:
                return Linear(matrix)
            return Linear(matrix, torch.cat([weights.take(f"{n}.bias", sizes[n]) for n in sizes]))

        prefix = f"layers.{index}"
        hidden, mlp, head_size = checkpoint.hidden_size, checkpoint.mlp_size, checkpoint.head_size
        queries, keys = checkpoint.heads * head_size, checkpoint.kv_heads * head_size
        self._index = index
        self._checkpoint = checkpoint
        self._attention_norm = weights.take(f"{prefix}.input_layernorm.weight", hidden)
        self._qkv = fused(hidden, checkpoint.qkv_bias, q=queries, k=keys, v=keys)
        self._output = fused(queries, checkpoint.output_bias, o=hidden)
        self._mlp_norm = weights.take(f"{prefix}.post_attention_layernorm.weight", hidden)
        self._gate_up = fused(hidden, checkpoint.mlp_bias, gate=mlp, up=mlp)
        self._down = fused(mlp, checkpoint.mlp_bias, down=hidden)
        self._head_norms: Tensor | None = None
        if checkpoint.architecture == QWEN3:
            query_norm = weights.take(f"{prefix}.self_attn.q_norm.weight", head_size)
            key_norm = weights.take(f"{prefix}.self_attn.k_norm.weight", head_size)
            self._head_norms = torch.cat(
                [query_norm.expand(checkpoint.heads, -1), key_norm.expand(checkpoint.kv_heads, -1)]
            )

    def attention(self, hidden: Tensor, batch: Batch, cos: Tensor, signed_sin: Tensor) -> Tensor:
        heads, head_size = self._checkpoint.heads, self._checkpoint.head_size
        qkv = self._qkv(self._normalised(hidden, self._attention_norm))
        qkv = qkv.unflatten(1, (-1, head_size))
        rotated = qkv[:, : heads + self._checkpoint.kv_heads]
        if self._head_norms is not None:
            torch.mul(self._normalised(rotated, None), self._head_norms, out=rotated)
        swapped = rotated.roll(head_size // 2, -1).mul_(signed_sin)
        rotated.mul_(cos).add_(swapped)
        return self._output(batch.attend(self._index, qkv[:, :heads], qkv[:, heads:]))

    def mlp(self, hidden: Tensor) -> Tensor:
        gate, up = self._gate_up(self._normalised(hidden, self._mlp_norm)).chunk(2, dim=1)
        return self._down(silu(gate).mul_(up))

    def _normalised(self, rows: Tensor, weight: Tensor | None) -> Tensor:
        return functional.rms_norm(rows, rows.shape[-1:], weight, self._checkpoint.norm_eps)


def _frequencies(rope: Rope, head_size: int) -> Tensor:
    plain: Tensor = 1.0 / rope.theta ** (torch.arange(0, head_size, 2).float() / head_size)
    if rope.kind != "llama3":
        return plain / rope.factor
    # Waves that turn often within the original context stay, slow ones stretch, the rest blend.
    turns = plain * (rope.original_context_tokens / (2 * math.pi))
    band = max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
    kept = ((turns - rope.low_freq_factor) / band).clamp(0, 1)
    return torch.lerp(plain / rope.factor, plain, kept)
