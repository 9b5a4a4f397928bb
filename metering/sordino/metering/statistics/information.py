"""The mutual information between a fair coin and one number, from samples of each side."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

Samples = NDArray[np.float64]

_BIN_COUNTS = (2, 4, 8, 16, 32, 64, 128)
_LEAST_BINS_FOR_A_BOUND = 8
_LEAST_SAMPLES_A_BIN = 4
# The normal quantile for 99%. The bound is quoted at 95%, which leaves room for binning's loss.
_STANDARD_ERRORS = 2.33


@dataclass(frozen=True)
class Information:
    bits: float
    upper_bits: float


@dataclass(frozen=True)
class _Binned:
    bins: int
    bits: float  # the plug-in estimate, which errs high
    bias: float
    standard_error: float


def mutual_information(one: Samples, other: Samples) -> Information:
    """Estimate the information, and an upper bound on it. Each side needs two samples.

    No sample can bound what is finer than its bins.
    """
    most_bins = max(2, (len(one) + len(other)) // _LEAST_SAMPLES_A_BIN)
    bin_counts = [bins for bins in _BIN_COUNTS if bins <= most_bins]
    finest_edges = _edges(one, other, bin_counts[-1])
    strides = [bin_counts[-1] // bins for bins in bin_counts]
    fits = [_binned(one, other, finest_edges[stride - 1 :: stride]) for stride in strides]
    best = max(fits, key=lambda fit: fit.bits - 2 * fit.bias)  # Akaike's criterion
    finer = [fit for fit in fits if fit.bins <= max(2 * best.bins, _LEAST_BINS_FOR_A_BOUND)][-1]
    # An outcome never seen may still have a chance of 3/n on one side, worth half that in bits.
    unseen = 1.5 / min(len(one), len(other))
    blurred = finer.bits / finer.bins  # a sharp edge between the sides may lie inside a bin
    upper = finer.bits + blurred + _STANDARD_ERRORS * finer.standard_error + unseen
    return Information(float(np.clip(best.bits - best.bias, 0, min(upper, 1))), min(upper, 1.0))


def _edges(one: Samples, other: Samples, bins: int) -> Samples:
    """Return the edges between that many equally likely bins."""
    weights = np.concatenate([np.full(len(one), len(other)), np.full(len(other), len(one))])
    levels = np.arange(1, bins) / bins
    both = np.concatenate([one, other])
    return np.asarray(np.quantile(both, levels, weights=weights, method="inverted_cdf"))


def _binned(one: Samples, other: Samples, edges: Samples) -> _Binned:
    """Estimate it with the bins that those edges part. Bias and error come from the jackknife."""
    bins = len(edges) + 1
    counts = [
        # A value that fills whole bins gets one to itself, apart from its neighbours on both sides.
        np.bincount(_bin_of(side, edges), minlength=2 * bins).astype(float)
        for side in (one, other)
    ]
    bits, bias, variance = float(_bits(*counts)), 0.0, 0.0
    for own, others in (counts, counts[::-1]):
        size, filled = own.sum(), own > 0
        without_one = _bits(own - np.eye(len(own))[filled], others)
        mean = np.average(without_one, weights=own[filled])
        bias += (size - 1) * (mean - bits)
        variance += (size - 1) * np.average((without_one - mean) ** 2, weights=own[filled])
    return _Binned(bins, bits, bias, float(np.sqrt(variance)))


def _bin_of(values: Samples, edges: Samples) -> NDArray[np.intp]:
    distinct, repeats = np.unique(edges, return_counts=True)
    return 2 * distinct.searchsorted(values) + np.isin(values, distinct[repeats > 1])


def _bits(counts: Samples, other_counts: Samples) -> Samples:
    """Return the Jensen-Shannon divergence, along the last axis."""
    p, q = (each / each.sum(axis=-1, keepdims=True) for each in (counts, other_counts))
    nats: Samples = (entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum(axis=-1)
    return nats / np.log(2)  # type: ignore[no-any-return]
