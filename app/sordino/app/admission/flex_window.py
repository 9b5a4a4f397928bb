"""How many flex requests a tenant runs at once through one ingress, to match the idle time.

Nothing free may follow that time. So one request in each window is a scout: its gate takes one
more priced look, well before its first token is due. The window grows if the token is here, and
shrinks if not, like TCP's. That costs about a bit, and spares each request a slip.
"""

import math

from sordino.metering.gate import Gate

SCOUT_AT = 0.25  # of `first_s`
REMEMBERED_S = 300  # after its last request has ended

_FIRST_SIZE = 2
_GROWTH, _FIRST_GROWTH, _SHRINKAGE = 1.15, 2, 0.8
_LEAST_CHANCE, _FIRST_CHANCE, _MOST_CHANCE, _CHANCE_RATE = 1 / 32, 1 / 8, 1 / 2, 1 / 8


class FlexWindow:
    """Times are arguments, and public. What happens counts from a time by which it is known."""

    def __init__(self) -> None:
        self._ends_s: dict[str, float] = {}  # by request
        self._last_end_s = -math.inf
        self._start()

    def _start(self) -> None:
        self._size, self._growth = float(_FIRST_SIZE), float(_FIRST_GROWTH)
        self._until_scout, self._miss_chance, self._was_full = _FIRST_SIZE, _FIRST_CHANCE, False
        self._scout: tuple[Gate, float] | None = None

    @property
    def scout_chance(self) -> float:
        """The chance of a miss that the next request's look is priced by. 0: it is no scout."""
        return self._miss_chance if self._until_scout <= 1 else 0

    def is_idle_since(self, at_s: float) -> bool:
        return max(self._ends_s.values(), default=self._last_end_s) < at_s

    def has_room(self, slots: int, at_s: float) -> bool:
        if self.is_idle_since(at_s - REMEMBERED_S):
            self._start()
        if self._scout and self._scout[1] <= at_s and self._scout[0].was_early is not None:
            self._follow(self._scout[0].was_early, slots)
        self._ends_s = {name: end_s for name, end_s in self._ends_s.items() if end_s > at_s}
        self._was_full |= (is_full := len(self._ends_s) >= round(self._size))
        return not is_full

    def note_start(self, request_id: str, gate: Gate, lag_s: float) -> None:
        """`lag_s` is the most by which a look follows its due time."""
        self._ends_s[request_id] = math.inf
        self._until_scout -= 1
        if self._until_scout <= 0:
            self._scout, self._until_scout = (gate, gate.look_at_s + lag_s), round(self._size)

    def note_end(self, request_id: str, at_s: float) -> None:
        self._ends_s[request_id], self._last_end_s = at_s, max(at_s, self._last_end_s)

    def _follow(self, is_hit: bool, slots: int) -> None:
        chance = self._miss_chance + ((not is_hit) - self._miss_chance) * _CHANCE_RATE
        self._miss_chance = min(max(chance, _LEAST_CHANCE), _MOST_CHANCE)
        before, was_full, self._scout, self._was_full = self._size, self._was_full, None, False
        if is_hit and not was_full:  # which says nothing of a larger window
            return
        self._size = max(1, min(slots, before * (self._growth if is_hit else _SHRINKAGE)))
        if not is_hit or self._size >= slots:
            self._growth = _GROWTH
        if self._growth > _GROWTH:  # while it doubles, the last of the newcomers is the next scout
            self._until_scout = round(self._size - before)
        elif not is_hit:
            self._until_scout = min(self._until_scout, round(self._size))
