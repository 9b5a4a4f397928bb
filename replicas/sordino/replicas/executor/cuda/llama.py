"""The Llama family's forward pass. It never waits for the device, so a graph can record it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sordino.replicas.executor.cuda import lora
from sordino.replicas.executor.cuda.attention import attend, new_cache, run_tokens
from sordino.replicas.executor.cuda.layout import Layout
from sordino.replicas.executor.cuda.matmul import Linear
from sordino.replicas.executor.cuda.rows import add_and_normalise, gate, remember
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


class _Projection:
    """A linear layer, with each run's adapter if the pool takes adapters."""

    def __init__(
        self,
        weights: Projection,
        max_rank: int,
        first_site: int,
        widths: Sequence[int],
        gates: bool = False,
    ) -> None:
        self._max_rank, self._first_site, self._widths = max_rank, first_site, widths
        self._gates = gates
        # An adapter is added before the gate, so then the product cannot apply the gate itself.
        self._linear = Linear(*weights, gates=gates and not max_rank)

    def __call__(self, layout: Layout, rows: Tensor) -> Tensor:
        out = self._linear(rows)
        if not self._max_rank:
            return out
        lora.add_to(layout, self._max_rank, self._first_site, self._widths, rows, out)
        return gate(out) if self._gates else out


class _Layer(NamedTuple):
    attention_norm: Tensor
    qkv: _Projection
    head_norms: Tensor | None
    output: _Projection
    mlp_norm: Tensor
    gate_up: _Projection
    down: _Projection


class CudaLlama:
    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, rope: Rope, max_rank: int = 0
    ) -> None:
        """Load the weights.

        With a `max_rank` of 0 it takes no adapters, and launches nothing for them.
        """
        self.checkpoint = shape = checkpoint
        self.sites = lora_sites(shape, shape.mlp_size)
        self.run_tokens = run_tokens(shape.heads, shape.kv_heads, shape.head_size)
        self._embedding = weights.take("embed_tokens.weight", shape.vocab_size, shape.hidden_size)
        self._layers = [_load_layer(shape, weights, n, max_rank) for n in range(shape.layers)]
        self._norm = weights.take("norm.weight", shape.hidden_size)
        self._head = Linear(weights.take_head(self._embedding), result=torch.float32)
        self._frequencies = rope_frequencies(rope, shape.head_size).to(weights.device)

    def new_cache(self, blocks: int) -> Tensor:
        shape = self.checkpoint
        return new_cache(shape.layers, blocks, shape.kv_heads, shape.head_size, self._embedding)

    def forward(self, layout: Layout, cache: Tensor) -> Tensor:
        """Run every layer, and return each row's last hidden state."""
        shape, eps = self.checkpoint, self.checkpoint.norm_eps
        angles = layout.fields.positions[:, None].float() * self._frequencies
        turns = torch.cat([angles.cos(), angles.sin()], dim=1)
        change = self._embedding.index_select(0, layout.fields.tokens)
        hidden = torch.zeros_like(change, dtype=torch.float32)
        for layer, pages, window in zip(self._layers, cache, shape.windows, strict=True):
            normed = add_and_normalise(hidden, change, layer.attention_norm, eps)
            qkv = layer.qkv(layout, normed).unflatten(1, (-1, shape.head_size))
            remember(layout, pages, qkv, turns, layer.head_norms, eps)
            attended = attend(layout, pages, qkv, shape.head_size**-0.5, window)
            change = layer.output(layout, attended.flatten(1))
            normed = add_and_normalise(hidden, change, layer.mlp_norm, eps)
            change = layer.down(layout, layer.gate_up(layout, normed))
        return add_and_normalise(hidden, change, self._norm, eps)

    def head(self, layout: Layout, states: Tensor, count: int) -> Tensor:
        """Compute the logits of the layout's first `count` logit rows."""
        return self._head(states.index_select(0, layout.fields.logit_rows[:count]))


def _load_layer(shape: Checkpoint, weights: Weights, index: int, max_rank: int) -> _Layer:
    read, site = read_layer(shape, weights, index), index * LAYER_SITES
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    hidden, mlp = shape.hidden_size, shape.mlp_size
    return _Layer(
        attention_norm=read.attention_norm,
        qkv=_Projection(read.qkv, max_rank, site + QKV[0], (queries, keys, keys)),
        head_norms=read.head_norms,
        output=_Projection(read.output, max_rank, site + OUTPUT[0], (hidden,)),
        mlp_norm=read.mlp_norm,
        gate_up=_Projection(read.gate_up, max_rank, site + GATE_UP[0], (mlp, mlp), gates=True),
        down=_Projection(read.down, max_rank, site + DOWN[0], (hidden,)),
    )
