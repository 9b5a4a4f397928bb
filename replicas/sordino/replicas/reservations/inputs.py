"""A replica's inputs, from their arrival until the model clock reaches their times."""

import heapq
import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from sordino.metering.bound.reserved.allowances import Allowance, Allowances
from sordino.metering.bound.reserved.reports import PATIENCE_S
from sordino.metering.bound.reserved.stalls import Series
from sordino.replicas.reservations.messages import Cancellation, Input


class _Due(NamedTuple):
    """An input in its order of entry, which never follows the order of arrival."""

    at_s: float
    feed: str
    number: int
    is_cancellation: bool
    input: Input
    spent_microbits: int  # by its line, up to its own look


class _Line:
    """One feed's inputs, in the order in which they were sent."""

    def __init__(self, purse: Allowance) -> None:
        self.purse, self.series = purse, Series(purse)
        # The step of an input's look follows the engine's lag, so its cost shows only at its entry.
        purse.most_shown_microbits = 0
        self.unseen: deque[tuple[Input, float]] = deque()  # with when each came
        self.entered_s: dict[int, float] = {}  # of requests that have yet to be taken
        self.open_until_s = -math.inf  # it stays open for a while with no cover


class Inputs:
    """The inputs of one slice, or those of all unreserved work."""

    def __init__(self, allowances: Allowances, party: str) -> None:
        self.stalls = 0
        self._allowances, self._party = allowances, party
        self._lines: dict[str, _Line] = {}
        self._due: list[_Due] = []

    def open(self, feed: str) -> None:
        self._lines[feed] = _Line(self._allowances.new_purse("input", self._party))

    def close(self, feed: str) -> None:
        self._allowances.forfeit(self._lines.pop(feed).purse)
        self._due = sorted(each for each in self._due if each.feed != feed)

    def receive(self, input: Input, planned_s: float) -> None:
        """Note an input's arrival. It is too late for the step that began at `planned_s`."""
        if line := self._lines.get(input.entry.feed):
            line.unseen.append((input, math.nextafter(planned_s, math.inf)))

    def is_open(self, feed: str, now_s: float) -> bool:
        return now_s <= self._lines[feed].open_until_s

    def shut_starved(self, now_s: float) -> list[str]:
        """Drop the inputs of feeds that have long had no cover, and return those feeds."""
        starved = []
        for feed, line in self._lines.items():
            # A stall's cost counts only from its entry, which unlike its look has a public time.
            is_unshown = line.purse.most_shown_microbits < line.purse.spent_microbits
            if line.series.is_covered or is_unshown:
                line.open_until_s = now_s + PATIENCE_S
            elif now_s > line.open_until_s:
                line.unseen.clear()
                starved.append(feed)
        return starved

    def look(self) -> Iterable[str]:
        """Fix when each input that has come enters. Return the feeds that count as dead."""
        return [feed for feed, line in self._lines.items() if not self._look_at(line)]

    def take(self, now_s: float) -> Input | None:
        """Return the next input that counts by now."""
        if not self._due or self._due[0].at_s > now_s:
            return None
        due = heapq.heappop(self._due)
        line = self._lines[due.feed]
        line.entered_s.pop(due.number, None)
        line.purse.most_shown_microbits = max(line.purse.most_shown_microbits, due.spent_microbits)
        return due.input

    def _look_at(self, line: _Line) -> bool:
        while line.unseen and line.series.is_covered:
            input, came_s = line.unseen.popleft()
            entry, stalls = input.entry, line.series.stalls
            at_s = line.series.count_from(entry.at_s, came_s)
            self.stalls += line.series.stalls - stalls
            if at_s is None:
                line.purse.most_shown_microbits = line.purse.spent_microbits
                return False
            # A cancellation never overtakes its request.
            at_s = line.entered_s[entry.number] = max(at_s, line.entered_s.get(entry.number, at_s))
            due = _Due(
                at_s=at_s,
                feed=entry.feed,
                number=entry.number,
                is_cancellation=isinstance(input, Cancellation),
                input=input,
                spent_microbits=line.purse.spent_microbits,
            )
            heapq.heappush(self._due, due)
        return True
