"""Guesses the times and sizes of events from signals that they may disturb, and scores the guesses.

The score's p-values hold for any way of guessing. If the signals do not follow the events, then
neither do the guesses, and the true order of gaps and sizes does no better than a shuffled one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sordino.metering.statistics.information import Samples

TICK_S = 0.05
TOLERANCE_S = 0.25  # a guess this near to an event has found it
MOST_LAG_S = 7.0  # from an event to the signal that it disturbs

_TICKS_BEFORE, _TICKS_AFTER = 5, 18  # the window in which an event may show, once its lag is gone
_TICKS_KEPT = 5  # of a lag, so that the window holds what comes before the peak too
_TICKS_POOLED = 5  # when a lag is sought, since it varies a little from event to event
_TICKS_APART = 15  # between guesses, which is over twice the tolerance
_BLUR_S = 0.1
_RIDGE = 0.1
_LEAST_SPREAD = 0.1  # within one size, as a part of the spread over all sizes
_SHUFFLES = 9_999


@dataclass(frozen=True)
class Events:
    """The events of one stretch of time, in order. They are over twice the tolerance apart."""

    start_s: float
    end_s: float
    times_s: Samples
    sizes: NDArray[np.int64]


@dataclass(frozen=True)
class Score:
    right: int
    of: int
    by_guessing: float  # the mean over the shuffles
    p_value: float


def signal(amounts: Sequence[tuple[float, float]], duration_s: float) -> Samples:
    """Add up amounts, each given after its time, for every tick of `duration_s`."""
    totals = np.zeros(math.ceil(duration_s / TICK_S))
    for at_s, amount in amounts:
        if 0 <= (tick := math.floor(at_s / TICK_S)) < len(totals):
            totals[tick] += amount
    return totals


def guess_events(
    signals: Samples, taught: Events, *, start_s: float, end_s: float, count: int
) -> Events:
    """Guess up to `count` events from `start_s` to `end_s`, having learnt from those `taught`.

    `signals` has a row for each tick since time 0, and nothing in it is negative.
    """
    signals = np.column_stack([_without_lag(each, taught) for each in signals.T])
    padded = np.pad(signals, ((_TICKS_BEFORE, _TICKS_AFTER), (0, 0)))
    windows = sliding_window_view(padded, _TICKS_BEFORE + 1 + _TICKS_AFTER, axis=0)
    likeness = _likeness(np.sqrt(windows), taught)  # the root keeps one huge delay from ruling
    ticks = _peaks(likeness, _tick(start_s), _tick(end_s), count)
    sizes = _nearest_sizes(np.sqrt(windows.sum(axis=2)), taught, ticks)
    return Events(start_s=start_s, end_s=end_s, times_s=_time_s(ticks), sizes=sizes)


def score_guesses(guessed: Events, true: Events, rng: np.random.Generator) -> tuple[Score, Score]:
    """Score the guessed times, and then the sizes of the events whose times were found."""
    nearest, is_found = _match(guessed.times_s, true.times_s)
    gaps_s = np.diff([true.start_s, *true.times_s, true.end_s])
    shuffled_s = true.start_s + _shuffles(gaps_s, rng).cumsum(axis=1)[:, :-1]
    times = _score(is_found, _match(guessed.times_s, shuffled_s)[1])
    said = guessed.sizes[nearest[is_found]]
    shuffled_sizes = _shuffles(true.sizes, rng)[:, is_found]
    return times, _score(said == true.sizes[is_found], said == shuffled_sizes)


def _tick(time_s: float) -> int:
    return round(time_s / TICK_S)


def _time_s(ticks: NDArray[np.intp]) -> Samples:
    return ticks.astype(np.float64) * TICK_S


def _without_lag(amounts: Samples, taught: Events) -> Samples:
    """Move one signal earlier, by the lag at which it best follows the taught events."""
    lags = np.arange(_tick(MOST_LAG_S))
    blurred = np.convolve(np.sqrt(np.pad(amounts, (0, len(lags)))), np.ones(_TICKS_POOLED), "same")
    after_events = sum(blurred[_tick(time_s) + lags] for time_s in taught.times_s)
    shift = max(0, int(np.argmax(after_events)) - _TICKS_KEPT)
    return np.pad(amounts[shift:], (0, shift))


def _likeness(windows: Samples, taught: Events) -> Samples:
    """Rate how much each tick's window looks like an event's, by ridge regression."""
    known = slice(_tick(taught.start_s), _tick(taught.end_s))
    features = windows.reshape(len(windows), -1)
    spread = features[known].std(axis=0)
    features = (features - features[known].mean(axis=0)) / np.where(spread > 0, spread, np.inf)
    times_s = _time_s(np.arange(known.start, known.stop))
    distances_s = times_s - taught.times_s[_match(taught.times_s, times_s)[0]]
    rows, wanted = features[known], np.exp(-((distances_s / _BLUR_S) ** 2) / 2)
    penalty = _RIDGE * len(rows) * np.eye(rows.shape[1])
    likeness: Samples = features @ np.linalg.solve(rows.T @ rows + penalty, rows.T @ wanted)
    return likeness


def _peaks(likeness: Samples, first: int, end: int, count: int) -> NDArray[np.intp]:
    """Return the likeliest ticks from `first` to `end`, none close to another, in order."""
    is_free, peaks = np.ones(len(likeness), dtype=bool), []
    for tick in first + np.argsort(-likeness[first:end], kind="stable"):
        if is_free[tick]:
            peaks.append(tick)
            is_free[max(0, tick - _TICKS_APART + 1) : tick + _TICKS_APART] = False
    return np.sort(peaks[:count])


def _nearest_sizes(totals: Samples, taught: Events, ticks: NDArray[np.intp]) -> NDArray[np.int64]:
    """Give each of `ticks` the size whose taught events had the most similar totals."""
    seen, sizes = totals[[_tick(each) for each in taught.times_s]], np.unique(taught.sizes)
    usual = np.array([np.median(seen[taught.sizes == size], axis=0) for size in sizes])
    # A signal counts for more, the less it varies among the events of one size.
    spread = (seen - usual[sizes.searchsorted(taught.sizes)]).std(axis=0)
    spread = np.maximum(spread, _LEAST_SPREAD * seen.std(axis=0))
    distances = (totals[ticks, np.newaxis] - usual) / np.where(spread > 0, spread, np.inf)
    nearest: NDArray[np.int64] = sizes[np.square(distances).sum(axis=2).argmin(axis=1)]
    return nearest


def _match(sorted_s: Samples, times_s: Samples) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Find the nearest of `sorted_s` to each time, and whether that is within the tolerance."""
    nearest = np.searchsorted((sorted_s[1:] + sorted_s[:-1]) / 2, times_s)
    return nearest, np.abs(sorted_s[nearest] - times_s) <= TOLERANCE_S


def _shuffles(values: Samples | NDArray[np.int64], rng: np.random.Generator) -> Samples:
    return rng.permuted(np.tile(values.astype(float), (_SHUFFLES, 1)), axis=1)


def _score(is_right: NDArray[np.bool_], is_right_shuffled: NDArray[np.bool_]) -> Score:
    right, by_chance = int(is_right.sum()), is_right_shuffled.sum(axis=1)
    return Score(
        right=right,
        of=len(is_right),
        by_guessing=float(by_chance.mean()),
        p_value=float((1 + (by_chance >= right).sum()) / (1 + _SHUFFLES)),
    )
