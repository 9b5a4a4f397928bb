"""The tensors of Llama, Mistral, Qwen2 and Qwen3, with each layer's projections fused."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sordino.replicas.executor.lora import Site
from sordino.replicas.executor.weights import Weights
from sordino.replicas.model.checkpoint import QWEN3, Checkpoint, Rope


class Projection(NamedTuple):
    weight: Tensor  # [output, input]
    bias: Tensor | None


class LayerWeights(NamedTuple):
    attention_norm: Tensor
    qkv: Projection
    head_norms: Tensor | None  # [query then key heads, feature], in Qwen3
    output: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection


def read_layer(checkpoint: Checkpoint, weights: Weights, index: int) -> LayerWeights:
    def fused(block: str, inputs: int, bias: bool, **outputs: int) -> Projection:
        sizes = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
        matrix = torch.cat([weights.take(f"{n}.weight", s, inputs) for n, s in sizes.items()])
        if not bias:
            return Projection(matrix, None)
        return Projection(matrix, torch.cat([weights.take(f"{n}.bias", sizes[n]) for n in sizes]))

    prefix = f"layers.{index}"
    hidden, mlp, head_size = checkpoint.hidden_size, checkpoint.mlp_size, checkpoint.head_size
    queries, keys = checkpoint.heads * head_size, checkpoint.kv_heads * head_size
    head_norms = None
    if checkpoint.architecture == QWEN3:
        query_norm = weights.take(f"{prefix}.self_attn.q_norm.weight", head_size)
        key_norm = weights.take(f"{prefix}.self_attn.k_norm.weight", head_size)
        head_norms = torch.cat(
            [query_norm.expand(checkpoint.heads, -1), key_norm.expand(checkpoint.kv_heads, -1)]
        )
    return LayerWeights(
        attention_norm=weights.take(f"{prefix}.input_layernorm.weight", hidden),
        qkv=fused("self_attn", hidden, checkpoint.qkv_bias, q=queries, k=keys, v=keys),
        head_norms=head_norms,
        output=fused("self_attn", queries, checkpoint.output_bias, o=hidden),
        mlp_norm=weights.take(f"{prefix}.post_attention_layernorm.weight", hidden),
        gate_up=fused("mlp", hidden, checkpoint.mlp_bias, gate=mlp, up=mlp),
        down=fused("mlp", mlp, checkpoint.mlp_bias, down=hidden),
    )


def rope_frequencies(rope: Rope, head_size: int) -> Tensor:
    """Compute the angle by which RoPE rotates each pair of features for each position."""
    plain: Tensor = 1.0 / rope.theta ** (torch.arange(0, head_size, 2).float() / head_size)
    if rope.kind != "llama3":
        return plain / rope.factor
    # Waves that turn often within the original context stay, slow ones stretch, the rest blend.
    turns = plain * (rope.original_context_tokens / (2 * math.pi))
    band = max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
    kept = ((turns - rope.low_freq_factor) / band).clamp(0, 1)
    return torch.lerp(plain / rope.factor, plain, kept)


# Of the sites in a layer, those of each fused projection: the first, and how many.
QKV, OUTPUT, GATE_UP, DOWN, LAYER_SITES = (0, 3), (3, 1), (4, 2), (6, 1), 7


def lora_sites(checkpoint: Checkpoint, up_column: int) -> list[Site]:
    """List the linear layers that an adapter may change, in the order of its table.

    `up_column` is where `up_proj`'s outputs start in the fused gate and up projection.
    """
    queries, keys = (n * checkpoint.head_size for n in (checkpoint.heads, checkpoint.kv_heads))
    attention = {"q": 0, "k": queries, "v": queries + keys, "o": 0}
    blocks = {"self_attn": attention, "mlp": {"gate": 0, "up": up_column, "down": 0}}
    return [
        Site(f"model.layers.{n}.{block}.{name}_proj", column)
        for n in range(checkpoint.layers)
        for block, columns in blocks.items()
        for name, column in columns.items()
    ]
