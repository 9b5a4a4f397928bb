"""Chooses a token from one row of logits. Rows never meet, so batch mates cannot matter."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sordino.replicas.cuda.sampling import Rule, draw_tokens
from sordino.replicas.job import Sampling


class Draw(NamedTuple):
    sampling: Sampling
    position: int  # of the token to choose


class Choice(NamedTuple):
    token: int
    # If asked for: the token's own (id, logprob), then those of the most likely tokens.
    logprobs: tuple[tuple[int, float], ...] = ()


def choose(logits: Tensor, draws: Sequence[Draw]) -> list[Choice | None]:
    """A choice for each row, or None where its logits are not finite."""
    if not logits.is_cpu:
        return choose_on_device(logits, draws)
    return [_choice(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]


def choose_on_device(logits: Tensor, draws: Sequence[Draw]) -> list[Choice | None]:
    """The same choices, up to rounding, with one transfer from the device."""
    if not draws:
        return []
    vocab_size = logits.shape[1]
    rules = [
        Rule(
            each.temperature,
            each.top_k if 0 < each.top_k < vocab_size else vocab_size,
            each.top_p,
            _uniform(each.seed, position),
        )
        for each, position in draws
    ]
    counts = [draw.sampling.logprobs for draw in draws]
    listed = max((count for count in counts if count is not None), default=None)
    rows = draw_tokens(logits, rules, listed).tolist()
    return [_read_choice(row, count) for row, count in zip(rows, counts, strict=True)]


def _read_choice(row: list[float], alternatives: int | None) -> Choice | None:
    if math.isnan(row[0]):
        return None
    if alternatives is None:
        return Choice(int(row[0]))
    ids, logprobs = row[: len(row) // 2], row[len(row) // 2 :]
    return Choice(int(row[0]), tuple(zip(map(int, ids), logprobs, strict=True))[: 1 + alternatives])


def _choice(logits: NDArray[np.float32], draw: Draw) -> Choice | None:
    try:
        token = sample(logits, *draw)
    except FloatingPointError:
        return None
    if draw.sampling.logprobs is None:
        return Choice(token)
    logprobs, listed = log_softmax(logits), (token, *most_likely(logits, draw.sampling.logprobs))
    return Choice(token, tuple((each, float(logprobs[each])) for each in listed))


def sample(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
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
    mass = weights.cumsum()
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
