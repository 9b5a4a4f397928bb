"""Chooses a token from one row of logits. Rows never meet, so batch mates cannot matter.

cuda/sampling.py makes the same choices on a GPU.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sordino.replicas.executor.draws import Draw, uniform
from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.protocol.sampling_params import SamplingParams


def choose(logits: Tensor, draws: Sequence[Draw]) -> list[Choice | None]:
    """Choose a token for each row. A row whose logits are not finite gets None."""
    if not logits.is_cpu:
        from sordino.replicas.executor.cuda.sampling import choose_on_device  # needs Triton

        return choose_on_device(logits, draws)
    return [_choice(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]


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
    """Draw a token, after applying temperature, top_k, top_p and min_p in that order."""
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
    return int(mass.searchsorted(uniform(sampling.seed, position) * mass[-1]))


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - float(logits.max())
    return shifted - float(np.log(np.exp(shifted).sum()))


def most_likely(logits: NDArray[np.float32], count: int) -> list[int]:
    """List the `count` likeliest tokens, best first. Among equals, the lower id comes first."""
    count = min(count, len(logits))
    if count <= 0:
        return []
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return [int(token) for token in ids[np.argsort(-logits[ids], kind="stable")[:count]]]
