from statistics import NormalDist

import numpy as np
import pytest
from scipy import integrate, optimize, stats

from sordino.metering.statistics.contrast import contrast
from sordino.metering.statistics.information import mutual_information


def normal_bits(shift, scale=1):
    def density(y):
        p, q = NormalDist().pdf(y), NormalDist(shift, scale).pdf(y)
        return sum(x * np.log2(2 * x / (p + q)) for x in (p, q) if x > 0) / 2

    return integrate.quad(density, -25, 25, points=[-3, 0, 3])[0]


def shifted(bits):
    """Skewed, as latency is. A monotonic map changes no information."""
    shift = {0: 0, 1: 50}.get(bits)
    shift = optimize.brentq(lambda d: normal_bits(d) - bits, 0, 9) if shift is None else shift
    return lambda rng, n: (np.exp(rng.normal(0, 1, n)), np.exp(rng.normal(shift, 1, n)))


def widened(bits):
    scale = optimize.brentq(lambda s: normal_bits(0, 1 / s) - bits, 1, 100)
    return lambda rng, n: (rng.normal(0, 1, n), rng.normal(0, scale, n))


def sometimes_reported(bits):
    """An erasure channel, like a count that is only sometimes given."""
    return lambda rng, n: (1.0 * (rng.random(n) < bits), -1.0 * (rng.random(n) < bits))


def in_bands(_bits):
    return lambda rng, n: (rng.choice([0, 2, 4], n) + rng.random(n), 1 + rng.random(n))


CHANNELS = [
    *((shifted, bits) for bits in (0, 0.1, 0.5, 1)),
    *((kind, bits) for kind in (widened, sometimes_reported) for bits in (0.1, 0.5)),
    (in_bands, 1),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "bits"), CHANNELS)
def test_the_estimate_is_close_and_its_bound_covers_the_truth(kind, bits):
    draw, rng = kind(bits), np.random.default_rng(0)
    large = [mutual_information(*draw(rng, 1000)) for _ in range(100)]
    small = [mutual_information(*draw(rng, 100)) for _ in range(100)]
    assert np.mean([abs(each.bits - bits) <= 0.05 for each in large]) >= 0.97
    assert np.mean([each.upper_bits >= bits for each in large]) >= 0.95
    assert np.mean([each.upper_bits >= bits for each in small]) >= 0.95
    assert np.median([each.upper_bits for each in large]) <= bits + 0.1


def test_arms_of_unequal_size_count_as_equally_likely():
    rng = np.random.default_rng(0)
    assert mutual_information(rng.random(3000), 2 + rng.random(100)).bits == pytest.approx(1)


DRIFTS = {
    "none": lambda rng, n: np.zeros(n),
    "ramp": lambda rng, n: np.linspace(0, 20, n),
    "walk": lambda rng, n: rng.normal(0, 1, n).cumsum(),
    "step": lambda rng, n: 10.0 * (np.arange(n) > n / 2),
}


def corrected_p(values, arms):
    found = contrast(values, arms)
    return found.p_value * found.tests


@pytest.mark.slow
@pytest.mark.parametrize("drift", DRIFTS)
def test_false_alarms_keep_to_their_rate(drift):
    rng, arms = np.random.default_rng(1), np.arange(100) >= 50
    runs = [DRIFTS[drift](rng, 100) + rng.lognormal(0, 1, 100) for _ in range(300)]
    p_values = np.array([corrected_p(values, rng.permutation(arms)) for values in runs])
    for level in (0.1, 0.01, 0.001):
        assert (p_values < level).sum() <= stats.binom.ppf(0.95, len(runs), level)
    if drift != "none":  # the control: unshuffled arms are fooled
        assert np.mean([corrected_p(values, arms) < 0.001 for values in runs[:20]]) > 0.5


def test_a_small_shift_is_found_under_a_large_drift():
    rng = np.random.default_rng(0)
    arms = rng.permutation(np.arange(400) >= 200)
    values = np.linspace(0, 60, 400) + rng.normal(0, 1, 400) + arms
    assert stats.mannwhitneyu(values[arms], values[~arms]).pvalue > 0.01
    assert corrected_p(values, arms) < 1e-6
    assert 0.5 < contrast(values, arms).separation < 1.5


@pytest.mark.slow
def test_the_smallest_shift_is_found_about_four_times_in_five():
    rng, arms = np.random.default_rng(0), np.arange(200) % 2 == 0
    found = []
    for _ in range(150):
        shift = contrast(rng.normal(0, 3, 200), arms).smallest_shift(0.001 / 2)
        found.append(corrected_p(rng.normal(0, 3, 200) + shift * arms, arms) < 0.001)
    assert 0.7 < np.mean(found) < 0.93
    assert contrast(rng.normal(0, 1, 10), arms[:10]).smallest_shift(0.001) is None


def test_an_observer_who_averages_that_many_queries_is_right_99_times_in_100():
    rng, arms = np.random.default_rng(0), np.arange(8000) % 2 == 0
    found = contrast(rng.normal(0, 2, 8000) + arms, arms)
    assert found.separation == pytest.approx(0.5, abs=0.07)
    means = rng.normal(0, 2, (20_000, found.queries_to_tell(1))).mean(axis=1)
    assert np.mean(means < 0.5) == pytest.approx(0.99, abs=0.004)
