"""Where a tenant's flex requests wait, with nothing held in the ledger, and how many may run.

Who waits, and when each may try, follow from public times alone. So a place counts as taken until
the ledger's answer was due, however soon that came.

The number that run should match the engine's idle time, and nothing free may follow that. So one
request in each window is a scout: its gate takes one more priced look, well before its first token
is due. The window grows if the token is here, and shrinks if not, like TCP's.
"""

import asyncio
import contextlib
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator

from sordino.metering.bound.gate import Gate

_REMEMBERED_S = 300  # after a window's last request has ended
_FIRST_SIZE = 2
_GROWTH, _FIRST_GROWTH, _SHRINKAGE = 1.15, 2, 0.8
_LEAST_CHANCE, _FIRST_CHANCE, _MOST_CHANCE, _CHANCE_RATE = 1 / 32, 1 / 8, 1 / 2, 1 / 8


class QueueFullError(Exception):
    """The tenant has no place left for a flex request to wait in."""


class FlexWindow:
    """How many of a tenant's flex requests may run. Every time that it is given is public."""

    def __init__(self) -> None:
        self._ends_s: dict[str, float] = {}  # by request
        self._last_end_s = -math.inf
        self._start()

    def _start(self) -> None:
        self._size, self._growth = float(_FIRST_SIZE), float(_FIRST_GROWTH)
        self._until_scout, self._miss_chance, self._was_full = _FIRST_SIZE, _FIRST_CHANCE, False
        self._scout: tuple[Gate, float] | None = None  # with when its outcome is known

    @property
    def scout_chance(self) -> float:
        """The chance of a miss that the next request's look is priced by. With 0 it is no scout."""
        return self._miss_chance if self._until_scout <= 1 else 0

    def is_idle_since(self, at_s: float) -> bool:
        return max(self._ends_s.values(), default=self._last_end_s) < at_s

    def has_room(self, slots: int, at_s: float) -> bool:
        if self.is_idle_since(at_s - _REMEMBERED_S):
            self._start()
        if self._scout:
            gate, known_s = self._scout
            if known_s <= at_s and gate.was_early is not None:
                self._follow(gate.was_early, slots)
        self._ends_s = {name: end_s for name, end_s in self._ends_s.items() if end_s > at_s}
        is_full = len(self._ends_s) >= round(self._size)
        self._was_full |= is_full
        return not is_full

    def note_start(self, request_id: str, gate: Gate, lag_s: float) -> None:
        """Count a request as running. `lag_s` is the most by which a look follows its due time."""
        self._ends_s[request_id] = math.inf
        self._until_scout -= 1
        if self._until_scout <= 0:
            self._scout, self._until_scout = (gate, gate.look_at_s + lag_s), round(self._size)

    def note_end(self, request_id: str, at_s: float) -> None:
        self._ends_s[request_id], self._last_end_s = at_s, max(at_s, self._last_end_s)

    def _follow(self, is_hit: bool, slots: int) -> None:
        """Resize the window by what its scout found."""
        chance = self._miss_chance + ((not is_hit) - self._miss_chance) * _CHANCE_RATE
        self._miss_chance = min(max(chance, _LEAST_CHANCE), _MOST_CHANCE)
        before, was_full = self._size, self._was_full
        self._scout, self._was_full = None, False
        if is_hit and not was_full:  # which says nothing of a larger window
            return
        self._size = max(1, min(slots, before * (self._growth if is_hit else _SHRINKAGE)))
        if not is_hit or self._size >= slots:
            self._growth = _GROWTH
        if self._growth > _GROWTH:  # while it doubles, the last of the newcomers is the next scout
            self._until_scout = round(self._size - before)
        elif not is_hit:
            self._until_scout = min(self._until_scout, round(self._size))


class _Queue:
    def __init__(self) -> None:
        self.waiting: dict[Place, None] = {}
        self.leaving: list[tuple[float, int]] = []  # when, and the places that each frees
        self.taken = 0
        self.free_s = -math.inf  # from when the first may try
        self.window = FlexWindow()

    def is_idle_since(self, at_s: float) -> bool:
        return not self.waiting and self.free_s < at_s and self.window.is_idle_since(at_s)


class Place:
    def __init__(self, queue: _Queue, front_s: float) -> None:
        self.window, self.is_first = queue.window, asyncio.Event()
        self.tried_s: float | None = None
        self._queue, self._front_s = queue, front_s

    async def first_from_s(self) -> float:
        """Wait until it is first in its queue, and return the public time from which it is."""
        await self.is_first.wait()
        return self._queue.free_s

    def left_s(self, now_s: float) -> float:
        """Return when it counts as gone: a whole number of `front_s` after its latest try."""
        if self.tried_s is None or not self._front_s:
            return now_s
        multiple = max(1, math.ceil((now_s - self.tried_s) / self._front_s))
        return self.tried_s + multiple * self._front_s


class FlexQueues:
    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, _Queue] = OrderedDict()

    @contextlib.contextmanager
    def place(
        self, whose: Hashable, *, places: int, most_places: int, arrival_s: float, front_s: float
    ) -> Iterator[Place]:
        """Join a queue, taking `places` of its room. Its requests must join in order of arrival."""
        loop = asyncio.get_running_loop()
        self._forget_some(loop.time() - 2 * _REMEMBERED_S)
        queue = self._queues.setdefault(whose, _Queue())
        queue.taken -= sum(freed for left_s, freed in queue.leaving if left_s <= arrival_s)
        queue.leaving = [each for each in queue.leaving if each[0] > arrival_s]
        if queue.taken + places > most_places:
            raise QueueFullError
        queue.taken += places
        place = Place(queue, front_s)
        queue.waiting[place] = None
        next(iter(queue.waiting)).is_first.set()
        try:
            yield place
        finally:
            del queue.waiting[place]
            left_s = place.left_s(loop.time())
            queue.leaving.append((left_s, places))
            if place.is_first.is_set():
                queue.free_s = max(queue.free_s, left_s)
            if queue.waiting:
                next(iter(queue.waiting)).is_first.set()

    def _forget_some(self, idle_since_s: float) -> None:
        """Drop only queues that would start afresh anyway, so that no tenant's times change."""
        for _ in range(min(2, len(self._queues))):
            whose, queue = self._queues.popitem(last=False)
            if not queue.is_idle_since(idle_since_s):
                self._queues[whose] = queue
