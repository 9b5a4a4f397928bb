"""The Llama family's forward pass as one kernel, which holds no Python lock while it runs."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sordino.replicas.executor.batch import Batch
from sordino.replicas.executor.cpu import lora, matmul, simd
from sordino.replicas.executor.cpu.attention import Layout, attend, new_cache, remember
from sordino.replicas.executor.cpu.matmul import Linear, Packed, aligned, padded
from sordino.replicas.executor.cpu.simd import LANES, Array, Pointer
from sordino.replicas.executor.cpu.thread_pool import Member, ThreadPool, claim, claimed, finish
from sordino.replicas.executor.llama_weights import (
    DOWN,
    GATE_UP,
    LAYER_SITES,
    OUTPUT,
    QKV,
    LayerWeights,
    lora_sites,
    read_layer,
    rope_frequencies,
)
from sordino.replicas.executor.weights import Weights
from sordino.replicas.model.checkpoint import Checkpoint, Rope


class _Layers(NamedTuple):
    """The weights of all layers. Each array is stacked along its first axis, by layer."""

    attention_norm: Array
    qkv: Packed
    head_norms: Array  # of no heads, where the model has none
    output: Packed
    mlp_norm: Array
    gate_up: Packed
    down: Packed


class _Constants(NamedTuple):
    eps: float
    windows: Array
    frequencies: Array
    final_norm: Array


class _Activations(NamedTuple):
    hidden: Array
    change: Array  # the latest block's output, not yet added to `hidden`
    normed: Array
    turns: Array  # each row's cosines, then its sines
    qkv: Array
    attended: Array
    gate_up: Array
    gated: Array
    scratch: Array
    adapted: lora.Runs


class CpuLlama:
    replayed_rows = 0

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, rope: Rope, threads: ThreadPool, int8: bool
    ) -> None:
        self._checkpoint = checkpoint
        self._threads = threads
        self.sites = lora_sites(checkpoint, padded(checkpoint.mlp_size))
        hidden = checkpoint.hidden_size
        embedding = weights.take("embed_tokens.weight", checkpoint.vocab_size, hidden)
        head = weights.take_head(embedding)
        self._head = Linear(threads, head, in_int8=int8)
        self._embedding = self._head.packed if head is embedding else matmul.pack(embedding)
        self._layers = _stacked(checkpoint, weights, int8)
        self._constants = _Constants(
            eps=checkpoint.norm_eps,
            windows=np.array(checkpoint.windows),
            frequencies=rope_frequencies(rope, checkpoint.head_size).numpy(),
            final_norm=weights.take("norm.weight", hidden).float().numpy(),
        )

    def new_cache(self, blocks: int) -> Tensor:
        shape = self._checkpoint
        return new_cache(shape.layers, blocks, shape.kv_heads, shape.head_size)

    def logits(self, batch: Batch, cache: Tensor) -> Tensor:
        shape, rows = self._checkpoint, len(batch.tokens)
        layout = Layout.of(batch, self._threads.size, shape.heads, shape.kv_heads, shape.head_size)
        deepest = max(shape.hidden_size, shape.mlp_size, shape.heads * shape.head_size)
        state = _Activations(
            hidden=matmul.weight_rows(self._embedding, batch.tokens, shape.hidden_size),
            change=np.zeros((rows, padded(shape.hidden_size)), np.float32),
            normed=aligned(rows, shape.hidden_size),
            turns=aligned(rows, shape.head_size),
            qkv=aligned(rows, self._layers.qkv.bias.shape[1]),
            attended=aligned(rows, shape.heads * shape.head_size),
            gate_up=aligned(rows, self._layers.gate_up.bias.shape[1]),
            gated=aligned(rows, padded(shape.mlp_size)),
            scratch=matmul.new_scratch(self._threads.size, rows, deepest),
            adapted=lora.Runs.of(batch, self._threads.size),
        )
        self._threads.run(_forward, self._layers, self._constants, layout, cache.numpy(), state)
        return self._head(torch.from_numpy(state.normed[batch.logit_rows]))


def _stacked(checkpoint: Checkpoint, weights: Weights, int8: bool) -> _Layers:
    """Read and stack all layers, one at a time, so that the weights are never held twice."""
    stacks: list[Array] = []
    for index in range(checkpoint.layers):
        arrays = _arrays(read_layer(checkpoint, weights, index), int8)
        stacks = stacks or [aligned(checkpoint.layers, *a.shape, dtype=a.dtype) for a in arrays]
        for stack, array in zip(stacks, arrays, strict=True):
            stack[index] = array
    attention_norm, head_norms, mlp_norm, *matrices = stacks
    qkv, output, gate_up, down = map(Packed, matrices[::2], matrices[1::2])
    return _Layers(
        attention_norm=attention_norm,
        qkv=qkv,
        head_norms=head_norms,
        output=output,
        mlp_norm=mlp_norm,
        gate_up=gate_up,
        down=down,
    )


def _arrays(layer: LayerWeights, int8: bool) -> list[Array]:
    head_norms = torch.empty(0, 0) if layer.head_norms is None else layer.head_norms
    return [
        *(norm.float().numpy() for norm in (layer.attention_norm, head_norms, layer.mlp_norm)),
        *matmul.pack(*layer.qkv, in_int8=int8),
        *matmul.pack(*layer.output, in_int8=int8),
        *matmul.pack(*layer.gate_up, parts=2, in_int8=int8),
        *matmul.pack(*layer.down, in_int8=int8),
    ]


@simd.kernel
def _forward(
    member: Member,
    layers: _Layers,
    constants: _Constants,
    layout: Layout,
    cache: Array,
    state: _Activations,
) -> None:
    rows, eps, scale = len(state.hidden), constants.eps, 1 / math.sqrt(layout.head_size)
    while claim(member, rows):
        _turns(
            layout.positions[claimed(member)], constants.frequencies, state.turns[claimed(member)]
        )
    for n in range(len(cache)):
        _add_and_normalise(member, state, layers.attention_norm[n], eps)
        _project(member, state.normed, layers.qkv, n, QKV, state.qkv, state)
        while claim(member, rows):
            row, heads = claimed(member), layout.heads + cache.shape[2]
            _rotate(
                simd.address(state.qkv[row]), heads, state.turns[row], layers.head_norms[n], eps
            )
            remember(layout, cache[n], state.qkv, row)
        attend(member, layout, cache[n], state.qkv, scale, constants.windows[n], state.attended)
        _project(member, state.attended, layers.output, n, OUTPUT, state.change, state)
        _add_and_normalise(member, state, layers.mlp_norm[n], eps)
        _project(member, state.normed, layers.gate_up, n, GATE_UP, state.gate_up, state)
        while claim(member, rows):
            row = claimed(member)
            _gate(
                simd.address(state.gate_up[row]),
                simd.address(state.gated[row]),
                state.gated.shape[1],
            )
        _project(member, state.gated, layers.down, n, DOWN, state.change, state)
    _add_and_normalise(member, state, constants.final_norm, eps)
    finish(member)


@simd.helper
def _project(
    member: Member,
    inputs: Array,
    stack: Packed,
    layer: int,
    sites: tuple[int, int],
    out: Array,
    state: _Activations,
) -> None:
    """Apply one layer's projection, then add each row's adapter."""
    matmul.of_layer(member, inputs, stack, layer, out, state.scratch)
    lora.add(member, state.adapted, layer * LAYER_SITES + sites[0], sites[1], inputs, out)


@simd.helper
def _turns(position: int, frequencies: Array, out: Array) -> None:
    """Write RoPE's cosines, and then its sines, for one position."""
    half = len(frequencies)
    for n in range(half):
        angle = np.float32(position) * frequencies[n]
        out[n], out[half + n] = math.cos(angle), math.sin(angle)


@simd.helper
def _add_and_normalise(member: Member, state: _Activations, weight: Array, eps: float) -> None:
    while claim(member, len(state.hidden)):
        row = claimed(member)
        hidden, change = simd.address(state.hidden[row]), simd.address(state.change[row])
        for n in range(len(weight)):
            hidden[n] += change[n]
        _normalise(hidden, simd.address(weight), len(weight), eps, simd.address(state.normed[row]))


@simd.helper
def _normalise(x: Pointer, weight: Pointer, size: int, eps: float, out: Pointer) -> None:
    squares = simd.splat(0)
    for n in range(0, size - size % LANES, LANES):
        squares = simd.multiply_add(simd.load(x, n), simd.load(x, n), squares)
    square_sum = simd.total(squares)
    for n in range(size - size % LANES, size):
        square_sum += x[n] * x[n]
    scale = np.float32(1 / math.sqrt(square_sum / size + eps))
    for n in range(size):
        out[n] = x[n] * scale * weight[n]


@simd.helper
def _rotate(qkv: Pointer, heads: int, turns: Array, norms: Array, eps: float) -> None:
    """Apply RoPE to a row's query and key heads in place, after their norms if there are any."""
    size, half, cos_sin = len(turns), len(turns) // 2, simd.address(turns)
    for head in range(heads):
        x = simd.advance(qkv, head * size)
        if len(norms):
            _normalise(x, simd.address(norms[head]), size, eps, x)
        for n in range(half):
            cos, sin = cos_sin[n], cos_sin[half + n]
            x[n], x[half + n] = x[n] * cos - x[half + n] * sin, x[half + n] * cos + x[n] * sin


@simd.helper
def _gate(gate_up: Pointer, out: Pointer, size: int) -> None:
    """Multiply the second half of a row by the SiLU of the first."""
    for n in range(0, size, LANES):
        gate = simd.load(gate_up, n)
        simd.store(
            out,
            n,
            gate / (simd.splat(1) + simd.exp(simd.splat(0) - gate)) * simd.load(gate_up, size + n),
        )
