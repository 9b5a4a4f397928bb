"""BERT's layers as one kernel, over inputs laid end to end. No input affects another's sums."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sordino.replicas.executor.cpu import matmul, simd
from sordino.replicas.executor.cpu.matmul import Packed, aligned, multiply, padded, rows_of
from sordino.replicas.executor.cpu.simd import LANES, Array, Lanes, Pointer
from sordino.replicas.executor.cpu.thread_pool import Member, ThreadPool, claim, claimed, finish

_RUN_ROWS = 24
# erfc(x) = exp(-x * x) times a polynomial in 1 / (1 + p * x), to within 1.5e-7: Abramowitz and
# Stegun, 7.1.26.
_ERF_P, _ERF = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class Layer(NamedTuple):
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    output: nn.Linear
    attention_norm: nn.LayerNorm
    up: nn.Linear
    down: nn.Linear
    mlp_norm: nn.LayerNorm


class _Layers(NamedTuple):
    """The weights of all layers. Each array is stacked along its first axis, by layer."""

    qkv: Packed
    output: Packed
    up: Packed
    down: Packed
    norms: Array  # [layer, after attention or after the MLP, weight or bias, feature]
    eps: float
    heads: int


class _Activations(NamedTuple):
    runs: Array  # each one's first row and length, and its input's first row, length and panel
    hidden: Array
    change: Array
    qkv: Array
    keys: Array  # [panel, feature, key]. Each input starts a panel
    attended: Array
    wide: Array
    scores: Array  # [thread, query, key]
    scratch: Array


class CpuBert:
    def __init__(self, layers: Sequence[Layer], heads: int, threads: ThreadPool) -> None:
        def stacked(*names: str) -> Packed:
            fused = ([getattr(layer, name) for name in names] for layer in layers)
            packed = (
                matmul.pack(torch.cat([m.weight for m in each]), torch.cat([m.bias for m in each]))
                for each in fused
            )
            panels, biases = zip(*packed, strict=True)
            stack = np.stack(panels, out=aligned(len(panels), *panels[0].shape))
            return Packed(stack, np.stack(biases))

        norms = [[[n.weight, n.bias] for n in (e.attention_norm, e.mlp_norm)] for e in layers]
        self._layers = _Layers(
            qkv=stacked("query", "key", "value"),
            output=stacked("output"),
            up=stacked("up"),
            down=stacked("down"),
            norms=np.array(norms, np.float32),
            eps=layers[0].mlp_norm.eps,
            heads=heads,
        )
        self._threads = threads

    def __call__(self, embedded: Tensor, lengths: Sequence[int]) -> Tensor:
        """Run all layers over embedded inputs of these lengths, and return the hidden states."""
        runs, row, panel = list[tuple[int, ...]](), 0, 0
        for length in lengths:
            for at in range(0, length, _RUN_ROWS):
                runs.append((row + at, min(_RUN_ROWS, length - at), row, length, panel))
            row, panel = row + length, panel + padded(length) // LANES
        (rows, width), threads = embedded.shape, self._threads.size
        if rows != row:
            raise IndexError("the lengths do not add up to the rows")
        mlp_width = self._layers.up.bias.shape[1]
        state = _Activations(
            runs=np.array(runs),
            hidden=embedded.numpy().copy(),
            change=aligned(rows, padded(width)),
            # One more row, since the last head's values are read in whole panels.
            qkv=np.zeros((rows + 1, self._layers.qkv.bias.shape[1]), np.float32),
            keys=np.zeros((panel, width, LANES), np.float32),
            attended=aligned(rows, width),
            wide=aligned(rows, mlp_width),
            scores=aligned(threads, _RUN_ROWS, padded(max(lengths)) + LANES),
            scratch=matmul.new_scratch(threads, rows, max(width, mlp_width)),
        )
        self._threads.run(_forward, self._layers, state, np.zeros(LANES, np.float32))
        return torch.from_numpy(state.hidden)


@simd.kernel
def _forward(member: Member, layers: _Layers, state: _Activations, zeros: Array) -> None:
    for n in range(len(layers.norms)):
        matmul.of_layer(member, state.hidden, layers.qkv, n, state.qkv, state.scratch)
        while claim(member, len(state.runs)):
            _transpose_keys(state.runs[claimed(member)], state)
        while claim(member, len(state.runs) * layers.heads):
            run, head = divmod(claimed(member), layers.heads)
            size = state.hidden.shape[1] // layers.heads
            _attend(state.runs[run], head * size, size, state, state.scores[member[1]], zeros)
        matmul.of_layer(member, state.attended, layers.output, n, state.change, state.scratch)
        _add_and_normalise(member, state, layers.norms[n, 0], layers.eps)
        matmul.of_layer(member, state.hidden, layers.up, n, state.wide, state.scratch)
        while claim(member, len(state.wide)):
            row = simd.address(state.wide[claimed(member)])
            for at in range(0, state.wide.shape[1], LANES):
                simd.store(row, at, _gelu(simd.load(row, at)))
        matmul.of_layer(member, state.wide, layers.down, n, state.change, state.scratch)
        _add_and_normalise(member, state, layers.norms[n, 1], layers.eps)
    finish(member)


@simd.helper
def _transpose_keys(run: Array, state: _Activations) -> None:
    width = state.hidden.shape[1]
    for row in range(run[0], run[0] + run[1]):
        panel, lane = divmod(row - run[2], LANES)
        for feature in range(width):
            state.keys[run[4] + panel, feature, lane] = state.qkv[row, width + feature]


@simd.helper
def _attend(
    run: Array, column: int, size: int, state: _Activations, scores: Array, zeros: Array
) -> None:
    """Compute one head's attention for a run of rows.

    The last panel of `scores` is used as room for the results.
    """
    first, rows, length, nothing = run[0], run[1], run[3], (simd.address(zeros), 0)
    queries, spare = rows_of(state.qkv[first:], column), scores.shape[1] - LANES
    for at in range(0, length, LANES):
        keys = rows_of(state.keys[run[4] + at // LANES, column:], 0)
        multiply(rows, size, queries, keys, nothing, rows_of(scores, at))
    for row in range(rows):
        _softmax(simd.address(scores[row]), length, 1 / math.sqrt(size))
    for at in range(0, size, LANES):
        values = rows_of(state.qkv[run[2] :], 2 * state.hidden.shape[1] + column + at)
        multiply(rows, length, rows_of(scores, 0), values, nothing, rows_of(scores, spare))
        for row in range(rows):
            for lane in range(min(LANES, size - at)):
                state.attended[first + row, column + at + lane] = scores[row, spare + lane]


@simd.inlined
def _softmax(scores: Pointer, length: int, scale: float) -> None:
    highest, sums = scores[0], simd.splat(0)
    for key in range(length):
        highest = max(highest, scores[key])
    for key in range(length, length + -length % LANES):
        scores[key] = -np.inf
    for at in range(0, length, LANES):
        weights = simd.exp((simd.load(scores, at) - simd.splat(highest)) * simd.splat(scale))
        simd.store(scores, at, weights)
        sums = sums + weights
    share = simd.splat(1 / simd.total(sums))
    for at in range(0, length, LANES):
        simd.store(scores, at, simd.load(scores, at) * share)


@simd.inlined
def _gelu(x: Lanes) -> Lanes:
    """Compute GELU in each lane, with the approximation of erfc above."""
    zero, one = simd.splat(0), simd.splat(1)
    far = simd.if_less(x, zero, zero - x, x) * simd.splat(math.sqrt(0.5))
    t, series = one / simd.multiply_add(far, simd.splat(_ERF_P), one), zero
    for coefficient in _ERF:
        series = simd.multiply_add(series, t, simd.splat(coefficient))
    tail = series * t * simd.exp(zero - far * far) * simd.splat(0.5)
    return x * simd.if_less(x, zero, tail, one - tail)


@simd.helper
def _add_and_normalise(member: Member, state: _Activations, norm: Array, eps: float) -> None:
    while claim(member, len(state.hidden)):
        row, change = state.hidden[claimed(member)], state.change[claimed(member)]
        total, squares = 0.0, 0.0  # in float64, so that the variance needs no second pass
        for n in range(len(row)):
            row[n] += change[n]
            total, squares = total + row[n], squares + np.float64(row[n]) * row[n]
        mean = total / len(row)
        centre, scale = np.float32(mean), np.float32((squares / len(row) - mean**2 + eps) ** -0.5)
        for n in range(len(row)):
            row[n] = (row[n] - centre) * scale * norm[0, n] + norm[1, n]
