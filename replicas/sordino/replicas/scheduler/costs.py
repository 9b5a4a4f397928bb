"""How long a step takes: a linear model, and an estimate of it that learns from real steps."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Work(NamedTuple):
    """What a step does, in the units that StepCosts prices, field for field."""

    passes: float
    tokens: int
    samples: int
    keys: int
    pairs: float

    @classmethod
    def of(cls, chunks: Iterable[tuple[int, int, int]], passes: int = 1) -> "Work":
        """Add up one step's chunks, each given as (start, tokens, how many of them sample)."""
        tokens = samples = keys = 0
        pairs = 0.0
        for start, count, sampled in chunks:
            tokens += count
            samples += sampled
            keys += start + count
            pairs += count * (start + count / 2)
        return cls(passes=passes, tokens=tokens, samples=samples, keys=keys, pairs=pairs)


@dataclass(frozen=True, slots=True)
class StepCosts:
    """The price in seconds of each unit of a step's work."""

    step_s: float  # any pass: reading the weights, calling the kernels
    token_s: float  # a token through the linear layers
    sample_s: float  # a row's logits, and the choice among them
    key_s: float  # fetching one token of a row's context
    pair_s: float  # one token attending to another

    @classmethod
    def of(cls, prices: Iterable[float]) -> "StepCosts":
        """Build the costs from prices that are in the order of `prices()`."""
        step_s, token_s, sample_s, key_s, pair_s = prices
        return cls(step_s=step_s, token_s=token_s, sample_s=sample_s, key_s=key_s, pair_s=pair_s)

    def prefill_s(self, prompt_tokens: int) -> float:
        """Return the time that one prompt takes alone, up to its first token."""
        return self.step_s + self.chunk_s(0, prompt_tokens)

    def decode_s(self, rows: int, context_tokens: int) -> float:
        """Return the time of one step that gives each of `rows` streams a token."""
        return self.step_s + rows * self.chunk_s(context_tokens - 1, 1)

    def chunk_s(self, start: int, tokens: int) -> float:
        """Return what a chunk that samples adds to a step."""
        per_token_s = self.token_s + self.pair_s * (start + tokens / 2)
        return self.sample_s + self.key_s * (start + tokens) + tokens * per_token_s

    def draft_s(self, context_tokens: int) -> float:
        """Return what a drafted token adds to a stream's row."""
        return self.token_s + self.sample_s + self.pair_s * context_tokens

    def tokens_within(self, start: int, seconds: float, most: int) -> int:
        """Return the length of the longest chunk that takes at most `seconds`, up to `most`."""
        if self.chunk_s(start, most) <= seconds:
            return most
        fits, too_many = 0, most
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            if self.chunk_s(start, middle) <= seconds:
                fits = middle
            else:
                too_many = middle
        return fits

    def times(self, factor: float) -> "StepCosts":
        return StepCosts.of(price * factor for price in self.prices())

    def prices(self) -> tuple[float, ...]:
        return (self.step_s, self.token_s, self.sample_s, self.key_s, self.pair_s)

    def work_s(self, work: Work) -> float:
        return sum(price * amount for price, amount in zip(self.prices(), work, strict=True))


def fit_costs(works: list[Work], seconds: list[float]) -> StepCosts:
    """Fit costs to timed steps, by least squares in relative error.

    No price may be negative, so it tries every subset of the prices and takes the best.
    """
    amounts = np.array(works) / np.array(seconds)[:, None]
    # Every price stays above zero, from where the running estimate can still raise it.
    floor = 1e-3 / amounts.max(axis=0)
    fits = []
    for used in itertools.product([False, True], repeat=len(floor)):
        solution = np.linalg.lstsq(amounts * floor * used, np.ones(len(works)))[0]
        fits.append(floor * np.maximum(solution, 1))
    best = min(fits, key=lambda prices: float(np.square(amounts @ prices - 1).sum()))
    return StepCosts.of(map(float, best))


# A small model on a small CPU. Only the proportions matter: the first step sets the scale.
_GUESS = StepCosts(step_s=0.014, token_s=0.002, sample_s=0.001, key_s=3e-6, pair_s=1e-6)
_SCALE_RATE = 0.05
_SHAPE_RATE = 0.05
_MAX_SURPRISE = 2.0  # one stall must not wreck the estimate
LEAST_NOISE, _MOST_NOISE, _NOISE_RATE = 1.45, 3.0, 0.001


class CostEstimate:
    """The engine's costs as they have been lately, and how far single steps stray from them."""

    def __init__(self, measured: StepCosts | None = None) -> None:
        self.costs = measured or _GUESS
        self.noise = LEAST_NOISE  # lately, a step has taken up to this many times its estimate
        self._observed = int(1 / _SCALE_RATE) if measured else 0

    def observe(self, work: Work, seconds: float) -> None:
        """Scale every price towards a step's real time, and most those that made up this step."""
        expected_s = self.costs.work_s(work)
        if seconds <= 0 or expected_s <= 0:
            return
        self._observed += 1
        surprise, rate = seconds / expected_s, 1 / self._observed
        if rate < _SCALE_RATE:
            faded = self.noise - (self.noise - LEAST_NOISE) * _NOISE_RATE
            self.noise = min(max(faded, surprise), _MOST_NOISE)
            surprise, rate = min(max(surprise, 1 / _MAX_SURPRISE), _MAX_SURPRISE), _SCALE_RATE
        self.costs = StepCosts.of(
            price * surprise ** (rate + _SHAPE_RATE * price * amount / expected_s)
            for price, amount in zip(self.costs.prices(), work, strict=True)
        )
