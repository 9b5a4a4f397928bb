"""Chooses a token from one row of logits. Rows never meet, so batch mates cannot matter.

On a GPU weights are whole numbers: it orders a sum by the batch's shape, and exact sums hide that.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.protocol.sampling_params import SamplingParams

_SLAB_ROWS = 64  # drawn at once: each takes several copies of its logits, in 64 bits


class Draw(NamedTuple):
    sampling: SamplingParams
    position: int  # of the token to choose
    given: int = -1  # a prompt's token, whose logprobs alone are wanted


def choose(logits: Tensor, draws: Sequence[Draw]) -> list[Choice | None]:
    """A choice for each row, or None where its logits are not finite."""
    if not logits.is_cpu:
        return choose_on_device(logits, draws)
    return [_choice(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]


def choose_on_device(logits: Tensor, draws: Sequence[Draw]) -> list[Choice | None]:
    """The same choices, up to rounding, with one transfer from the device."""
    if not draws:
        return []
    counts = [draw.sampling.logprobs for draw in draws]
    listed = max((count for count in counts if count is not None), default=None)
    slabs = (slice(at, at + _SLAB_ROWS) for at in range(0, len(draws), _SLAB_ROWS))
    rows = torch.cat([_draw_on_device(logits[s], draws[s], listed) for s in slabs]).tolist()
    return [_read_choice(row, count) for row, count in zip(rows, counts, strict=True)]


def _draw_on_device(logits: Tensor, draws: Sequence[Draw], listed: int | None) -> Tensor:
    """For each row: its token, or NaN if its logits are not finite. With `listed`, that many most
    likely tokens follow, and then the logprobs of all those.
    """
    vocab_size, params = logits.shape[1], [draw.sampling for draw in draws]
    rules = [
        (
            p.temperature,
            min(p.top_k, vocab_size),
            p.top_p,
            p.min_p,
            _uniform(p.seed, position),
            given,
        )
        for p, position, given in draws
    ]
    columns = torch.tensor(rules, dtype=torch.float64).to(logits.device)
    temperature, top_k, top_p, min_p, uniform, given = columns.T.contiguous()[:, :, None]
    top_k = torch.where(top_k > 0, top_k, vocab_size)
    peak, tokens = logits.max(dim=1, keepdim=True)
    finite = peak.isfinite()
    samples = any(each.temperature for each in params)
    if not samples and listed is None:
        return torch.where(finite, tokens.double(), torch.nan)

    shifted = torch.where(finite, logits.double() - peak.double(), 0.0)
    cuts = any(p.temperature and (0 < p.top_k < vocab_size or p.top_p < 1) for p in params)
    order = logits.argsort(dim=1, descending=True, stable=True) if cuts or listed else tokens
    if samples:
        weights = _weights(shifted / torch.where(temperature > 0, temperature, 1.0))
        if cuts:  # these leave alone a row that asks for none
            weights *= shifted >= shifted.gather(1, order.gather(1, top_k.long() - 1))
            descending = weights.gather(1, order)
            least = descending.gather(1, _reaching(descending, top_p))
            weights *= (weights >= least) | (top_p >= 1)
        weights *= weights >= min_p * _unit(weights)
        tokens = torch.where(temperature > 0, _reaching(weights, uniform), tokens)
    if listed is None:
        return torch.where(finite, tokens.double(), torch.nan)

    ids = torch.cat([torch.where(given < 0, tokens, given.long()), order[:, :listed]], dim=1)
    log_total = (_weights(shifted).sum(dim=1, keepdim=True).double() / _unit(shifted)).log()
    results = torch.cat([ids.double(), shifted.gather(1, ids) - log_total], dim=1)
    return torch.where(finite, results, torch.nan)


def _unit(rows: Tensor) -> float:
    """The best token's weight: as large as lets a row's sum fit in 63 bits."""
    return 2.0 ** (62 - rows.shape[1].bit_length())


def _weights(exponents: Tensor) -> Tensor:
    return exponents.exp().nan_to_num_(0.0).mul_(_unit(exponents)).round_().long()


def _reaching(weights: Tensor, part: Tensor) -> Tensor:
    """The first index at which each row's running sum reaches that part of its total."""
    mass = weights.cumsum(dim=1)
    total = mass[:, -1:]
    return torch.searchsorted(mass, (part * total).ceil().long().clamp_(min=1).minimum(total))


def _read_choice(row: list[float], alternatives: int | None) -> Choice | None:
    if math.isnan(row[0]):
        return None
    if alternatives is None:
        return Choice(int(row[0]))
    ids, logprobs = row[: len(row) // 2], row[len(row) // 2 :]
    return Choice(int(row[0]), tuple(zip(map(int, ids), logprobs, strict=True))[: 1 + alternatives])


def _choice(logits: NDArray[np.float32], draw: Draw) -> Choice | None:
    try:
        token = sample(logits, draw.sampling, draw.position) if draw.given < 0 else draw.given
    except FloatingPointError:
        return None
    if draw.sampling.logprobs is None:
        return Choice(token)
    logprobs, listed = log_softmax(logits), (token, *most_likely(logits, draw.sampling.logprobs))
    return Choice(token, tuple((each, float(logprobs[each])) for each in listed))


def sample(logits: NDArray[np.float32], sampling: SamplingParams, position: int) -> int:
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise FloatingPointError("the model's logits are not finite")
    if sampling.temperature == 0:
        return best
    # The best token is at exactly 0, so a tiny temperature only sends the others to -inf.
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits[best]) / sampling.temperature)
    if 0 < sampling.top_k < len(logits):
        weights[logits < np.partition(logits, -sampling.top_k)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        descending = np.sort(weights)[::-1]
        mass = descending.cumsum()
        weights[weights < descending[mass.searchsorted(sampling.top_p * mass[-1])]] = 0
    mass = np.where(weights < sampling.min_p, 0, weights).cumsum()
    return int(mass.searchsorted(_uniform(sampling.seed, position) * mass[-1]))


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - float(logits.max())
    return shifted - float(np.log(np.exp(shifted).sum()))


def most_likely(logits: NDArray[np.float32], count: int) -> list[int]:
    """Best first, and the lower id first among equals."""
    count = min(count, len(logits))
    if count <= 0:
        return []
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return [int(token) for token in ids[np.argsort(-logits[ids], kind="stable")[:count]]]


def _uniform(seed: int, position: int) -> float:
    """In (0, 1]. It keeps no state, so recomputing or drafting a token draws the same number."""
    message = (seed % 2**64).to_bytes(8) + position.to_bytes(8)
    bits = int.from_bytes(hashlib.blake2b(message, digest_size=8).digest()) >> 11
    return (bits + 1) / 2**53
