"""Chooses a token from one row of logits. Rows never meet, so batch mates cannot matter."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from sordino.replicas.job import Sampling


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
