"""The front's clock, and an ingress's idea of the ledger's."""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

SleepUntil = Callable[[float], Awaitable[None]]
Lateness = Literal["answer", "write", "look"]

TOLERANCE_S = 0.02  # of an ingress's idea of the ledger's clock

_STEPS_IN_FRONT_S = 6

_secure_random = secrets.SystemRandom()


async def sleep_until(when_s: float) -> None:
    """Sleep on the event loop's own timer, which has whole milliseconds."""
    await asyncio.sleep(when_s - asyncio.get_running_loop().time())


def followed_offset(
    offset_s: float | None,
    ledger_s: float,
    asked_s: float,
    now_s: float,
    off_s: float = TOLERANCE_S,
) -> float:
    """Return how far the ledger's clock is ahead, given a reading asked for and received just now.

    Only an offset that is shown to be wrong by `off_s` moves, so a slow answer shifts no time.
    """
    least_s, most_s = ledger_s - now_s, ledger_s - asked_s
    if offset_s is not None and least_s - off_s <= offset_s <= most_s + off_s:
        return offset_s
    return least_s


@dataclass(frozen=True, kw_only=True)
class FrontClock:
    """One pool's terms for when the front writes."""

    pool: str  # empty for a caller whose tenant is not known
    front_s: float  # with 0, answers leave as soon as they are ready
    dither_s: float
    sleep_until: SleepUntil
    count_late: Callable[[Lateness], None]  # for the operator

    def dither(self) -> float:
        """Draw a frame's random delay."""
        return self.dither_s * _secure_random.random()

    @property
    def answer_dither_s(self) -> float:
        """The most that an answer is delayed. A call is free to repeat, so it exceeds a frame's."""
        return min(4 * self.dither_s, self.dither_s + self.front_s)

    def answer_dither(self) -> float:
        """Draw an answer's delay. A sum of two has no sharp edge, past which a shift would show."""
        if not self.dither_s:
            return 0
        return (self.dither() + self.dither()) / (2 * self.dither_s) * self.answer_dither_s

    def masked_s(self, noticed_s: float) -> float:
        """Delay a time that the front's lag has moved, as an answer is."""
        return noticed_s + self.answer_dither()

    def on_grid(self, at_s: float) -> float:
        """Round a time up, so that looks which write nothing share their wake-ups."""
        return math.ceil(at_s / self.front_s) * self.front_s

    def whole_steps(self, wait_s: float) -> float:
        """Round a wait to whole steps. A short one is the front's own lag, and must not show."""
        if not (step_s := self.front_s / _STEPS_IN_FRONT_S):
            return max(0, wait_s)
        return 0 if wait_s < step_s else round(wait_s / step_s) * step_s
