"""The Llama family's forward pass. It never waits for the device, so a graph can record it."""

import torch
from torch import Tensor

from sordino.replicas.executor.cuda import lora
from sordino.replicas.executor.cuda.attention import attend, new_cache, run_tokens
from sordino.replicas.executor.cuda.layout import Layout
from sordino.replicas.executor.cuda.matmul import Linear
from sordino.replicas.executor.cuda.rows import add_and_normalise, gate, rotate
from sordino.replicas.executor.llama_weights import (
    DOWN,
    GATE_UP,
    LAYER_SITES,
    OUTPUT,
    QKV,
    Projection,
    lora_sites,
    read_layer,
    rope_frequencies,
)
from sordino.replicas.executor.weights import Weights
from sordino.replicas.model.checkpoint import Checkpoint, Rope


class CudaLlama:
    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, rope: Rope, max_rank: int = 0
    ) -> None:
        """With a `max_rank` of 0 it takes no adapters, and launches nothing for them."""
        self.checkpoint, self._max_rank = checkpoint, max_rank
        self.sites = lora_sites(checkpoint, checkpoint.mlp_size)
        self.run_tokens = run_tokens(checkpoint.heads, checkpoint.kv_heads)
        hidden = checkpoint.hidden_size
        self._embedding = weights.take("embed_tokens.weight", checkpoint.vocab_size, hidden)
        self._layers = [read_layer(checkpoint, weights, n) for n in range(checkpoint.layers)]
        self._norm = weights.take("norm.weight", hidden)
        self._head = Linear(weights.take_head(self._embedding), result=torch.float32)
        self._frequencies = rope_frequencies(rope, checkpoint.head_size).to(weights.device)

    def new_cache(self, blocks: int) -> Tensor:
        shape = self.checkpoint
        return new_cache(shape.layers, blocks, shape.kv_heads, shape.head_size, self._embedding)

    def forward(self, layout: Layout, cache: Tensor) -> Tensor:
        def project(weights: Projection, n: int, sites: tuple[int, int], rows: Tensor) -> Tensor:
            out, first = Linear(*weights)(rows), n * LAYER_SITES + sites[0]
            if self._max_rank:
                lora.add_to(layout, self._max_rank, first, sites[1], rows, out)
            return out

        shape, eps = self.checkpoint, self.checkpoint.norm_eps
        angles = layout.positions[:, None].float() * self._frequencies
        turns = torch.cat([angles.cos(), angles.sin()], dim=1)
        change = self._embedding.index_select(0, layout.tokens)
        hidden = torch.zeros_like(change, dtype=torch.float32)
        for n, layer in enumerate(self._layers):
            normed = add_and_normalise(hidden, change, layer.attention_norm, eps)
            qkv = project(layer.qkv, n, QKV, normed).unflatten(1, (-1, shape.head_size))
            rotate(qkv, shape.heads + shape.kv_heads, turns, layer.head_norms, eps)
            attended = attend(layout, cache, n, qkv, shape.head_size**-0.5, shape.windows[n])
            change = project(layer.output, n, OUTPUT, attended.flatten(1))
            normed = add_and_normalise(hidden, change, layer.mlp_norm, eps)
            change = project(layer.down, n, DOWN, gate(project(layer.gate_up, n, GATE_UP, normed)))
        normed = add_and_normalise(hidden, change, self._norm, eps)
        return self._head(normed.index_select(0, layout.logit_rows))
