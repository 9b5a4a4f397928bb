"""How far one party's load may slow a pool that has levels. Only replicas are told."""

import math
from collections import OrderedDict
from typing import NamedTuple

from sordino.metering.levels.ladder import LEVELS, SLOWEST_SERVING

_MEMORY_S, _FORGOTTEN_S = 60, 180
_ANSWER_WEIGHT = 3  # an answer's token costs about as much as this many of a prompt's
_LEAST_SHARE = 1 / 8  # of the recent work, for each unit of weight, however many others there are
_LEAST_STRETCH = 1.16  # one level
_MOST_STRETCH = LEVELS[SLOWEST_SERVING].gap  # so that one party gets nobody refused


class _Use(NamedTuple):
    at_s: float = -math.inf
    weight: int = 0
    work: float = 0

    def plus(self, weight: int, work: float, now_s: float) -> "_Use":
        return _Use(now_s, weight, work + self.work * math.exp((self.at_s - now_s) / _MEMORY_S))


class RecentParties:
    """Times are arguments."""

    def __init__(self) -> None:
        self._parties: OrderedDict[str, _Use] = OrderedDict()
        self._all = _Use()

    def stretch(self, party: str, weight: int, prompt_tokens: int, now_s: float) -> float:
        """Notes a request. Its party may widen the gaps that the others need by this factor."""
        own = self._note(party, weight, prompt_tokens + _ANSWER_WEIGHT, now_s)
        fair = min(1, weight * max(_LEAST_SHARE, 1 / self._all.weight)) * self._all.work
        return max(_LEAST_STRETCH, _MOST_STRETCH * min(1, fair / own.work) ** 1.5)

    def note_answer(self, party: str, weight: int, tokens: int, now_s: float) -> None:
        """Only at its end, since clients often ask for far more than they get."""
        self._note(party, weight, tokens * _ANSWER_WEIGHT, now_s)

    def _note(self, party: str, weight: int, work: float, now_s: float) -> _Use:
        before = self._parties.pop(party, _Use())
        own = self._parties[party] = before.plus(weight, work, now_s)
        all_weight = self._all.weight + weight - before.weight
        while next(iter(self._parties.values())).at_s < now_s - _FORGOTTEN_S:
            all_weight -= self._parties.popitem(last=False)[1].weight
        self._all = self._all.plus(all_weight, work, now_s)
        return own
