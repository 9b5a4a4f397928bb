"""Samples a step's rows on the device, with one launch and one transfer back.

Each row has a program of its own, which does only what that row asks for. Nothing is sorted: a
cut-off is found by narrowing down its bits. The choices are NumPy's, up to float32's rounding.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sordino.replicas.executor.draws import Draw, uniform
from sordino.replicas.protocol.outputs import Choice

_MOST_TILE, _WARPS = 8192, 16
# Within these, a logit's distance from the peak times the scale is never NaN in float32.
_LEAST_SCALE, _MOST_SCALE = 1e-30, 1e38

# The fields of a row's rule. A SCALE of 0 is greedy, and a LISTED of -1 wants no logprobs.
_SCALE, _TOP_K, _TOP_P, _MIN_P, _UNIFORM, _GIVEN, _LISTED, _FIELDS = map(tl.constexpr, range(8))
_LOG2_E = tl.constexpr(math.log2(math.e))
_LAST_ID = tl.constexpr(2**31 - 1)


def choose_on_device(logits: Tensor, draws: Sequence[Draw]) -> list[Choice | None]:
    """Make a choice for each row, or None where its logits are not finite."""
    if not draws:
        return []
    vocab_size = logits.shape[1]
    counts = [_listed(draw, vocab_size) for draw in draws]
    rules = [_rule(draw, count, vocab_size) for draw, count in zip(draws, counts, strict=True)]
    on_device = torch.tensor(rules, dtype=torch.float64).to(logits.device, non_blocking=True)
    # For each row, pairs of a token and its logprob: the chosen one, and then those listed.
    results = on_device.new_empty(len(draws), 1 + max(0, *counts), 2)
    tile = min(_MOST_TILE, triton.next_power_of_2(vocab_size))
    _choose[(len(draws),)](
        logits.contiguous(),
        on_device,
        results,
        results.stride(0),
        VOCAB=vocab_size,
        TILE=tile,
        TILES=triton.next_power_of_2(triton.cdiv(vocab_size, tile)),
        num_warps=_WARPS,
    )
    return list(map(_read_choice, results.tolist(), counts))


def _listed(draw: Draw, vocab_size: int) -> int:
    count = draw.sampling.logprobs
    return -1 if count is None else min(count, vocab_size)


def _rule(draw: Draw, listed: int, vocab_size: int) -> tuple[float, ...]:
    sampling, scale = draw.sampling, 0.0
    if sampling.temperature and draw.given < 0:
        scale = min(max(math.log2(math.e) / sampling.temperature, _LEAST_SCALE), _MOST_SCALE)
    top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
    chance = uniform(sampling.seed, draw.position)
    return scale, top_k, sampling.top_p, sampling.min_p, chance, draw.given, listed


def _read_choice(pairs: list[list[float]], listed: int) -> Choice | None:
    token = int(pairs[0][0])
    if token < 0:
        return None
    return Choice(token, tuple((int(each), logprob) for each, logprob in pairs[: 1 + listed]))


@triton.jit(do_not_specialize=["width"])
def _choose(
    logits: tl.tensor,
    rules: tl.tensor,
    results: tl.tensor,
    width: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, rule, result = logits + index * VOCAB, rules + index * _FIELDS, results + index * width
    rank = _best_below(row, tl.full((), 2**63 - 1, tl.int64), VOCAB, TILE)
    token = _token_of(rank)
    peak = tl.load(row + token)
    if not tl.abs(peak) < float("inf"):
        tl.store(result, -1.0)
        return

    scale = tl.load(rule + _SCALE).to(tl.float32)
    if scale > 0:
        token = _sample(row, rule, peak, scale, VOCAB, TILE, TILES)
    given = tl.load(rule + _GIVEN).to(tl.int32)
    token = tl.where(given < 0, token, given)
    tl.store(result, token.to(tl.float64))

    listed = tl.load(rule + _LISTED).to(tl.int32)
    if listed >= 0:
        masses = _masses(row, peak, _LOG2_E, -float("inf"), 0.0, VOCAB, TILE, TILES)
        shift = peak.to(tl.float64) + tl.log(tl.sum(masses))
        tl.store(result + 1, tl.load(row + token).to(tl.float64) - shift)
        for place in range(1, listed + 1):
            if place > 1:
                rank = _best_below(row, rank, VOCAB, TILE)
            other = _token_of(rank)
            tl.store(result + 2 * place, other.to(tl.float64))
            tl.store(result + 2 * place + 1, tl.load(row + other).to(tl.float64) - shift)


@triton.jit
def _sample(
    row: tl.tensor,
    rule: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Apply top_k, top_p and min_p, and draw from the tokens that are left."""
    top_k, top_p = tl.load(rule + _TOP_K), tl.load(rule + _TOP_P)
    least_logit = tl.full((), -float("inf"), tl.float32)
    least_weight = tl.load(rule + _MIN_P).to(tl.float32)
    if top_k > 0:
        least_logit = _cut_off(row, peak, scale, least_logit, top_k, True, VOCAB, TILE)
    if top_p < 1:
        total = tl.sum(_masses(row, peak, scale, least_logit, 0.0, VOCAB, TILE, TILES))
        goal = tl.maximum(top_p * total, 0.5)  # the best token, whose weight is 1, always stays
        cut_off = _cut_off(row, peak, scale, least_logit, goal, False, VOCAB, TILE)
        least_weight = tl.maximum(least_weight, cut_off)

    masses = _masses(row, peak, scale, least_logit, least_weight, VOCAB, TILE, TILES)
    tile, part = _reaching(masses, tl.load(rule + _UNIFORM), TILES)
    weights = _weights(_tile(row, tile * TILE, VOCAB, TILE), peak, scale, least_logit, least_weight)
    within, _ = _reaching(weights.to(tl.float64), part, TILE)
    return tile * TILE + within


@triton.jit
def _tile(row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, TILE)
    return tl.load(row + token, token < VOCAB, -float("inf"))


@triton.jit
def _weights(
    x: tl.tensor, peak: tl.tensor, scale: tl.tensor, least_logit: tl.tensor, least: tl.tensor
) -> tl.tensor:
    weights = tl.exp2((x - peak) * scale)
    return tl.where((x >= least_logit) & (weights >= least), weights, 0.0)


@triton.jit
def _masses(
    row: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    least_logit: tl.tensor,
    least_weight: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Sum the weights in each tile."""
    masses = tl.zeros((TILES,), tl.float64)
    for start in range(0, VOCAB, TILE):
        weights = _weights(_tile(row, start, VOCAB, TILE), peak, scale, least_logit, least_weight)
        is_here = tl.arange(0, TILES) == start // TILE
        masses = tl.where(is_here, tl.sum(weights).to(tl.float64), masses)
    return masses


@triton.jit
def _reaching(
    weights: tl.tensor, part: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Find where the running sum reaches that part of the total, and how far into that weight.

    However the sums round, it finds a weight above 0.
    """
    index = tl.arange(0, SIZE)
    mass = tl.where(weights > 0, tl.cumsum(weights, 0), -1.0)
    goal = part * tl.max(mass)
    found = tl.min(tl.where(mass >= goal, index, SIZE))
    weight = tl.sum(tl.where(index == found, weights, 0.0))
    beyond = tl.sum(tl.where(index == found, mass, 0.0)) - goal
    return found, tl.maximum(1 - beyond / weight, 0.0)


@triton.jit
def _cut_off(
    row: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    least_logit: tl.tensor,
    goal: tl.tensor,
    COUNTS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Find the highest weight such that it and those above it sum to `goal`.

    With COUNTS, find the highest logit such that `goal` of them are at least as high.
    Each round tries three values, which settles two bits.
    """
    found = tl.full((), -(2**31), tl.int64)
    for settled in range(2, 34, 2):
        step = tl.full((), 1, tl.int64) << (32 - settled)
        first = tl.zeros((TILE,), tl.float32)
        second, third = first, first
        for start in range(0, VOCAB, TILE):
            x = _tile(row, start, VOCAB, TILE)
            if COUNTS:
                amounts = tl.full((TILE,), 1.0, tl.float32)
                keys = _ordered(x)
            else:
                amounts = _weights(x, peak, scale, least_logit, 0.0)
                keys = amounts.to(tl.int32, bitcast=True)
            first += tl.where(keys >= (found + step).to(tl.int32), amounts, 0.0)
            second += tl.where(keys >= (found + 2 * step).to(tl.int32), amounts, 0.0)
            third += tl.where(keys >= (found + 3 * step).to(tl.int32), amounts, 0.0)
        reached = (tl.sum(first) >= goal).to(tl.int64) + (tl.sum(second) >= goal).to(tl.int64)
        found += step * (reached + (tl.sum(third) >= goal).to(tl.int64))
    if not COUNTS:  # rounding may leave even the whole sum short of the goal
        found = tl.maximum(found, 0)
    return _flipped(found.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _best_below(
    row: tl.tensor, rank: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Find the highest rank below this one. A rank orders by logit, and then by the lower id."""
    best = tl.full((TILE,), -(2**63), tl.int64)
    for start in range(0, VOCAB, TILE):
        keys = _ordered(_tile(row, start, VOCAB, TILE)).to(tl.int64)
        ranks = (keys << 32) | ((start + tl.arange(0, TILE)) ^ _LAST_ID).to(tl.int64)
        best = tl.where(ranks < rank, tl.maximum(best, ranks), best)
    return tl.max(best)


@triton.jit
def _token_of(rank: tl.tensor) -> tl.tensor:
    return (rank & _LAST_ID).to(tl.int32) ^ _LAST_ID


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    """Map floats to integers in the same order. Both zeros are one, and NaN is the highest."""
    plain = tl.where(x == x, tl.where(x == 0, 0.0, x), float("inf"))
    return _flipped(plain.to(tl.int32, bitcast=True))


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    """Reverse the order of the negative floats' bits. It is its own inverse."""
    return tl.where(bits < 0, bits ^ _LAST_ID, bits)
