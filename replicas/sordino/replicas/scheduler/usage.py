"""Counts each party's engine time, and finds those that ask for far more than the others do.

A party's use is its recent modelled engine time and the work that it has waiting, for each unit of
its weight. The constants were tuned in simulation, with tests/benchmarks/floods.py.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

_MEMORY_S = 120  # past work fades with this time constant
# A flood that has spent its bits thins out, and would then pass for a large customer. So a party's
# use is at least a part of its peak, which fades more slowly.
_PEAK_PART, _PEAK_MEMORY_S = 0.6, 600
_FORGOTTEN_S = 3 * _MEMORY_S
_MOST_ABSENT_PARTIES = 256  # that are remembered. The lightest go first
# Work counts once more for each such time that it waits. A party that is held back gets little
# engine time, and would otherwise soon look as light as the rest.
_WAITING_S = 5
# It counts again for each such time that it waits behind its party's largest request, as far as it
# is over this many times the median party's backlog. One long prompt is no flood, and nor is a
# burst that all share.
_QUEUED_S, _USUAL_BACKLOGS = 1.5, 10
_LONGEST_WAIT_S = 0.25  # between two rankings. After more, the backlog is taken to be new

# However little the others do, a party may use this part of a replica. Each unit of weight past
# the first was the operator's choice, and adds the lane that `sordino plan` counts on.
_USUAL_USE, _LANE_USE = 0.04, 0.125
_HEAVY, _VERY_HEAVY = 1.3, 2.2  # times the others' use
_MOST_OTHER_WEIGHT = 8  # so that a crowd of small tenants does not hem in a large one
_STRETCH_POWER = 0.7  # under 1, since a level delays first tokens more than it widens gaps
_LEAST_STRETCH = 1.33  # two levels, at which one tenant's long prompt is mostly still in time
_FEW_WEIGHT, _MOST_OF_THE_LOAD = 4, 0.75


class Backlog(NamedTuple):
    """What a party's requests ask for now."""

    work_s: float = 0
    room: float = 0  # the part of a full replica's room that they want beyond their share
    largest_s: float = math.inf  # the work of its largest request

    def waiting_rate(self, median_s: float) -> float:
        """Return the work that each second of its waiting counts for, given the median backlog."""
        queued_s = max(0, self.work_s - self.largest_s - _USUAL_BACKLOGS * median_s)
        return self.work_s / _WAITING_S + queued_s / _QUEUED_S


_NOTHING = Backlog()


class HeavyParties(NamedTuple):
    """A group of parties that use far more than all those outside it."""

    names: tuple[str, ...]
    stretch: float  # how much they may widen the gaps between everyone's tokens
    is_very_heavy: bool

    def widest_gap(self, others_gap: float) -> float:
        """Return the widest gaps that they may ask for, as a factor, given what the others need.

        The slower the others have made the pool, the less very heavy parties may add.
        """
        return self.stretch * (math.sqrt(others_gap) if self.is_very_heavy else others_gap)


class Ranking(NamedTuple):
    """The heavy ones among the parties that have requests now. Names come heaviest first."""

    heavy: list[HeavyParties]  # each holds the one before it
    dominant: tuple[str, ...]  # a few that make most of the load, if any do

    @property
    def very_heavy(self) -> tuple[str, ...]:
        return next((group.names for group in reversed(self.heavy) if group.is_very_heavy), ())


class _Past(NamedTuple):
    work_s: float
    peak_s: float  # the most that `work_s` has been
    at_s: float  # when the party last had a request here
    weight: int

    def faded(self, now_s: float) -> tuple[float, float]:
        """Return its work and its peak, as they count by now."""
        if (past_s := now_s - self.at_s) <= 0:
            return self.work_s, self.peak_s
        work_s = self.work_s * math.exp(-past_s / _MEMORY_S)
        return work_s, self.peak_s * math.exp(-past_s / _PEAK_MEMORY_S)


class _Use(NamedTuple):
    part: float  # of a replica, for each unit of weight
    weight: int
    name: str


class Usage:
    """Each party's use of the engine. A party is remembered after its last request has ended."""

    def __init__(self) -> None:
        self._past: dict[str, _Past] = {}
        self._ranked_at_s = -math.inf

    def accrue(self, party: str, weight: int, work_s: float, now_s: float) -> None:
        past_s, peak_s = self._past[party].faded(now_s) if party in self._past else (0, 0)
        work_s += past_s
        peak_s = min(max(peak_s, work_s), _MEMORY_S * weight)  # a whole replica, at most
        self._past[party] = _Past(work_s, peak_s, now_s, weight)

    def rank(self, backlogs: Mapping[str, Backlog], now_s: float) -> Ranking:
        """Count the time that the backlogs have waited, and rank their parties."""
        waited_s = min(max(now_s - self._ranked_at_s, 0), _LONGEST_WAIT_S)
        self._ranked_at_s = now_s
        all_s = [backlogs.get(name, _NOTHING).work_s for name in self._past]
        median_s = statistics.median_low(all_s or [0])
        for name, backlog in backlogs.items():
            work_s = backlog.waiting_rate(median_s) * waited_s
            self.accrue(name, self._past[name].weight, work_s, now_s)
        coming = _with_their_waits(backlogs, median_s)
        uses = sorted(self._use(name, coming.get(name, _NOTHING), now_s) for name in self._past)
        self._forget([use.name for use in uses if use.name not in backlogs], now_s)
        return _ranking(uses, [use for use in reversed(uses) if use.name in backlogs])

    def _use(self, name: str, backlog: Backlog, now_s: float) -> _Use:
        past = self._past[name]
        work_s, peak_s = past.faded(now_s)
        part = max(work_s + backlog.work_s, _PEAK_PART * peak_s) / _MEMORY_S + backlog.room
        return _Use(part / past.weight, past.weight, name)

    def _forget(self, absent_lightest_first: Sequence[str], now_s: float) -> None:
        too_many = len(absent_lightest_first) - _MOST_ABSENT_PARTIES
        for index, name in enumerate(absent_lightest_first):
            if index < too_many or self._past[name].at_s < now_s - _FORGOTTEN_S:
                del self._past[name]


def _with_their_waits(backlogs: Mapping[str, Backlog], median_s: float) -> dict[str, Backlog]:
    """Add to each backlog what its waiting will count for, if all share the engine equally.

    So parties that send a great deal at once are known before the level has leapt for them.
    """
    coming, done_s = {}, 0.0
    for index, name in enumerate(sorted(backlogs, key=backlogs.__getitem__)):
        backlog = backlogs[name]
        ends_s = done_s + backlog.work_s * (len(backlogs) - index)
        waiting_s = backlog.waiting_rate(median_s) * ends_s / 2
        coming[name] = Backlog(backlog.work_s + waiting_s, backlog.room, backlog.largest_s)
        done_s += backlog.work_s
    return coming


def _ranking(rising: Sequence[_Use], present: Sequence[_Use]) -> Ranking:
    """Find each place where the uses, in rising order, leap above those before them."""
    heavy = []
    # Of the present parties that use at least as much as the one in hand.
    names, own_weight = tuple(use.name for use in present), sum(use.weight for use in present)
    lighter_weight = lighter_work = lighter_work_by_use = 0.0
    for use in rising:
        # Each lighter party counts by its work, so that idle accounts do not lower the bar.
        others_use = lighter_work_by_use / lighter_work if lighter_work else 0
        usual_use = (_USUAL_USE + _LANE_USE * (use.weight - 1)) / use.weight
        times = use.part / max(others_use, usual_use)
        if names and lighter_weight and times > _HEAVY:
            stretch = _stretch(own_weight, lighter_weight, times)
            heavy.append(HeavyParties(names, stretch, is_very_heavy=times >= _VERY_HEAVY))
        if names and names[-1] == use.name:
            names, own_weight = names[:-1], own_weight - use.weight
        lighter_weight += use.weight
        lighter_work += use.part * use.weight
        lighter_work_by_use += use.part**2 * use.weight
    return Ranking(heavy[::-1], _dominant(present))


def _dominant(falling: Sequence[_Use]) -> tuple[str, ...]:
    """Find the heaviest few, if they make most of the load, even with nobody to stand out from."""
    weights = accumulate(use.weight for use in falling)
    few = falling[: max(1, sum(weight <= _FEW_WEIGHT for weight in weights))]
    own, whole = (sum(use.part * use.weight for use in uses) for uses in (few, falling))
    return tuple(use.name for use in few) if own >= _MOST_OF_THE_LOAD * whole else ()


def _stretch(own_weight: float, other_weight: float, times: float) -> float:
    """Return how much parties that use `times` what the others do may slow them.

    Very heavy ones get their part of all the weight. The limit fades away towards `_HEAVY`, since
    an ordinary tenant's burst must not make its tokens slip.
    """
    by_weight = math.pow(1 + own_weight / min(other_weight, _MOST_OTHER_WEIGHT), _STRETCH_POWER)
    return max(_LEAST_STRETCH, by_weight) * max(1, (_VERY_HEAVY - _HEAVY) / (times - _HEAVY))
