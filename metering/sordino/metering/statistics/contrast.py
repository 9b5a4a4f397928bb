"""How well one measured number tells two arms of an experiment apart.

If the arms were shuffled, each p-value holds whatever the drift: without a leak the values do not
depend on the shuffle, and nothing done to them here before a test looks at it.
"""

import math
import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, stats

from sordino.metering.statistics.information import Information, Samples, mutual_information

POWER = 0.8  # the chance of finding the smallest detectable shift
ACCURACY = 0.99  # of the averaging observer

_DRIFT_WINDOW = 25
_DRIFT_WORTH_REMOVING = 0.9  # the spread that is left, as a part of the whole
_MOST_RESIDUALS = 500


@dataclass(frozen=True)
class Contrast:
    counts: tuple[int, int]
    medians: tuple[float, float]
    shift: float  # between the medians, less any drift
    noise: float  # a robust standard deviation within an arm
    auc: float  # at least 0.5: the medians give the direction
    p_value: float  # of the best test, not yet corrected
    tests: int
    information: Information
    residuals: Samples

    @property
    def separation(self) -> float | None:
        """The shift in units of the noise, or None where the arms differ and there is no noise."""
        if self.noise == 0:
            return None if self.shift else 0.0
        return self.shift / self.noise

    def smallest_shift(self, level: float) -> float | None:
        """Return the least shift that the rank test would find, or None with too few samples."""
        one, other = self.counts
        standard_errors = stats.norm.isf(level / 2) + stats.norm.ppf(POWER)
        auc = 0.5 + standard_errors * math.sqrt((one + other + 1) / (12 * one * other))
        if auc >= 1:
            return None
        residuals = self.residuals[:: math.ceil(len(self.residuals) / _MOST_RESIDUALS)]
        return float(np.quantile(np.subtract.outer(residuals, residuals), auc))

    def queries_to_tell(self, shift: float) -> int | None:
        """Return how many queries an observer needs to average, if the noise is normal."""
        if shift == 0:
            return None
        return max(1, math.ceil((2 * stats.norm.ppf(ACCURACY) * self.noise / shift) ** 2))


def contrast(values: Samples, in_second_arm: NDArray[np.bool_]) -> Contrast:
    """Compare the arms. `values` are in the order of measurement, and each arm needs two."""
    steadied = values - ndimage.median_filter(values, _DRIFT_WINDOW, mode="mirror")
    views = [values]
    if _spread(steadied) < _DRIFT_WORTH_REMOVING * _spread(values):
        views.append(steadied)
    arms = [(view[~in_second_arm], view[in_second_arm]) for view in views]
    with warnings.catch_warnings(action="ignore"):  # scipy says when it turns to an approximation
        p_values = [_p_value(*each) for each in arms]
    one, other = arms[int(np.argmin(p_values))]
    auc = stats.mannwhitneyu(one, other).statistic / (len(one) * len(other))
    residuals = np.concatenate([one - np.median(one), other - np.median(other)])
    return Contrast(
        counts=(len(one), len(other)),
        medians=(float(np.median(arms[0][0])), float(np.median(arms[0][1]))),
        shift=float(abs(np.median(one) - np.median(other))),
        noise=_spread(residuals) or float(residuals.std()),
        auc=float(max(auc, 1 - auc)),
        p_value=min(p_values),
        tests=2 * len(views),
        information=mutual_information(one, other),
        residuals=residuals,
    )


def _p_value(one: Samples, other: Samples) -> float:
    """Return the lesser p-value of two tests.

    Ranks find a shift best. Kolmogorov-Smirnov also finds a change of spread or shape.
    """
    ranks, shape = stats.mannwhitneyu(one, other), stats.ks_2samp(one, other)
    return float(np.nanmin([ranks.pvalue, shape.pvalue]))


def _spread(values: Samples) -> float:
    return float(stats.median_abs_deviation(values, scale="normal"))
