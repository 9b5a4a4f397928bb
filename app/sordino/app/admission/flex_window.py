"""How many of its flex slots a tenant uses at a time, so that flex work matches the idle time.

Nothing free may follow that time. So one request in each window is a scout: its gate takes one
more priced look, well before its first token is due. The window grows if the token is here, and
shrinks if not, like TCP's. That costs about a bit, and spares each request a slip.
"""

from sordino.metering.gate import Gate

SCOUT_AT = 0.25  # of the time that a flex request's first token is allowed

_FIRST_SIZE = 2
_GROWTH, _FIRST_GROWTH, _SHRINKAGE = 1.15, 2, 0.8
_LEAST_CHANCE, _FIRST_CHANCE, _MOST_CHANCE, _CHANCE_RATE = 1 / 32, 1 / 8, 1 / 2, 1 / 8


class FlexWindow:
    def __init__(self) -> None:
        self._size, self._growth = float(_FIRST_SIZE), float(_FIRST_GROWTH)
        self._until_scout = _FIRST_SIZE
        self._miss_chance = _FIRST_CHANCE
        self._scout: Gate | None = None

    def size(self, slots: int) -> int:
        """After any look that the latest scout has taken by now."""
        if self._scout and (is_hit := self._scout.was_early) is not None:
            self._scout = None
            self._follow(is_hit, slots)
        return round(self._size)

    @property
    def scout_chance(self) -> float:
        """The chance of a miss that the next request's look is priced by. 0: it is no scout."""
        return self._miss_chance if self._until_scout <= 1 else 0

    def note_admitted(self, gate: Gate) -> None:
        self._until_scout -= 1
        if self._until_scout <= 0:
            self._scout, self._until_scout = gate, round(self._size)

    def _follow(self, is_hit: bool, slots: int) -> None:
        chance = self._miss_chance + ((not is_hit) - self._miss_chance) * _CHANCE_RATE
        self._miss_chance = min(max(chance, _LEAST_CHANCE), _MOST_CHANCE)
        before = self._size
        self._size = max(1, min(slots, before * (self._growth if is_hit else _SHRINKAGE)))
        if not is_hit or self._size >= slots:
            self._growth = _GROWTH
        if self._growth > _GROWTH:  # while it doubles, the last of the newcomers is the next scout
            self._until_scout = round(self._size - before)
        elif not is_hit:
            self._until_scout = min(self._until_scout, round(self._size))
