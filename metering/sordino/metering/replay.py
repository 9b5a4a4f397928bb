"""Runs a gate over tokens whose times are known, for a shadow pool and for `sordino plan`."""

import math
from collections.abc import Sequence

from sordino.metering.bound.gate import Gate


class Replay:
    """One stream's gate, run over a list of times.

    `ready_s` has the time at which each token was ready. It may still be growing.
    """

    def __init__(self, gate: Gate, ready_s: Sequence[float], transit_s: float = 0) -> None:
        self.gate = gate
        self.released_s: list[float] = []
        self._ready_s, self._transit_s = ready_s, transit_s
        self._is_complete = False  # no more tokens will come, so the last frame may be short
        self.last_look_s = -math.inf

    def run(self, until_s: float = math.inf) -> bool:
        """Take the looks that are due by then. Return whether the stream has ended."""
        for look_s in self.gate.looks(self):
            if look_s > until_s:
                return False
            self.last_look_s = look_s
        return True

    def run_to_last_token(self) -> list[float]:
        """Take looks until all the tokens so far have left. Return when each did."""
        self._is_complete = True
        while len(self.released_s) < len(self._ready_s) and not self.run(self.gate.look_at_s):
            pass
        return self.released_s

    def tokens_here(self, wanted: int) -> int:
        start = len(self.released_s)
        frame = self._ready_s[start : start + wanted]
        is_whole = len(frame) == wanted or (self._is_complete and len(frame) > 0)
        return len(frame) if is_whole and frame[-1] + self._transit_s <= self.last_look_s else 0

    def let_through(self, tokens: int) -> bool:
        self.released_s += [self.last_look_s] * tokens
        return not self.gate.frame_tokens
