"""When the front writes: frames, and the answers that no gate schedules.

Those are headers, refusals, reports, health and a call's end. A caller with no hold cannot pay for
a look, so they are masked and counted, not priced.
"""

import asyncio
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from sordino.app.release.timer import SleepUntil

Lateness = Literal["answer", "write", "look"]

_LATE_WRITE_S = 0.005
_STEPS = 6  # in `front_s`

_secure_random = secrets.SystemRandom()


@dataclass(frozen=True)
class FrontClock:
    """One pool's."""

    pool: str  # empty for a caller whose tenant is not known
    front_s: float  # 0: answers leave as soon as they are ready
    dither_s: float
    sleep_until: SleepUntil
    count_late: Callable[[Lateness], None]

    def dither(self) -> float:
        return _secure_random.uniform(0, self.dither_s)

    @property
    def answer_dither_s(self) -> float:
        """Wider than a frame's, since a call is free to repeat and has no beat to keep."""
        return min(4 * self.dither_s, self.dither_s + self.front_s)

    def answer_dither(self) -> float:
        """The sum of two draws has no sharp edge, past which a small shift would show at once."""
        both = self.dither() + self.dither()
        return both and both / (2 * self.dither_s) * self.answer_dither_s

    def on_grid(self, at_s: float) -> float:
        """For looks that write nothing, to share wake-ups. A grid would undo a write's dither."""
        return math.ceil(at_s / self.front_s) * self.front_s

    def whole_steps(self, seconds: float) -> float:
        """Of a wait. A short one is mostly the front's own lag, and must not show."""
        if not (step_s := self.front_s / _STEPS):
            return max(0, seconds)
        return 0 if seconds < step_s else round(seconds / step_s) * step_s

    async def wake_at(self, when_s: float) -> None:
        await self.sleep_until(when_s)
        if asyncio.get_running_loop().time() > when_s + _LATE_WRITE_S:
            self.count_late("write")


class AnswerTimer:
    """Holds back one call's next answer until `front_s` after `from_s`, dithered."""

    def __init__(self, clock: FrontClock) -> None:
        self._now = asyncio.get_running_loop().time
        self.clock = clock  # until the pool is known, the slowest that it could be
        self.from_s = self.due_s = self._now()  # the second is of the answer that last left
        self._paused_s: float | None = None
        self._dither_s: float | None = None
        self._has_passed = False

    @property
    def dither_s(self) -> float:
        if self._dither_s is None:
            self._dither_s = self.clock.answer_dither()
        return self._dither_s

    def pause(self) -> None:
        """The call waits for its body, or for its caller's earlier calls."""
        self._paused_s = self._now()

    def resume(self) -> None:
        if self._paused_s is not None:
            self.from_s += self.clock.whole_steps(self._now() - self._paused_s)
            self._paused_s = None

    def restart(self, scheduled_s: float, more_s: float) -> float:
        """For the next answer, after what was to happen then. Returns when that counts as done."""
        done_s = scheduled_s + self.clock.whole_steps(self._now() - scheduled_s)
        self.from_s, self._dither_s, self._has_passed = done_s + more_s, None, False
        return done_s

    def skip(self) -> None:
        self._has_passed = True

    async def wait(self) -> None:
        """An answer that is late leaves at the next multiple. A second call returns at once."""
        if self._has_passed or not (front_s := self.clock.front_s):
            return
        self.resume()
        start_s = self.from_s + self.dither_s
        if (multiple := max(1, math.ceil((self._now() - start_s) / front_s))) > 1:
            self.clock.count_late("answer")
        self.due_s = start_s + multiple * front_s
        await self.clock.wake_at(self.due_s)
        self._has_passed = True
