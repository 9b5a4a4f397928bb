"""A timer for dithered writes that is finer than the event loop's.

The loop wakes on whole milliseconds. Dither made with it leaves the fraction of a millisecond in
each gap untouched, and that fraction shows how busy the machine is.
"""

import asyncio
import ctypes
import heapq
import itertools
import math
import os
import time

_TFD_TIMER_ABSTIME = 1


class ExactTimer:
    """One Linux timerfd for all sleepers. Times are the loop's, which are CLOCK_MONOTONIC's."""

    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None, use_errno=True)
        self._fd = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._fd, self._wake)
        self._sleepers: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()

    async def sleep_until(self, when_s: float) -> None:
        if when_s <= time.monotonic():
            await asyncio.sleep(0)
            return
        woken = self._loop.create_future()
        heapq.heappush(self._sleepers, (when_s, next(self._numbers), woken))
        if self._sleepers[0][2] is woken:
            self._arm()
        await woken

    def _wake(self) -> None:
        while self._sleepers and self._sleepers[0][0] <= time.monotonic():
            *_, woken = heapq.heappop(self._sleepers)
            if not woken.done():
                woken.set_result(None)
        self._arm()

    def _arm(self) -> None:
        """Set the timer for the first sleeper, or turn it off. Either clears its last expiry."""
        at_ns = math.ceil(self._sleepers[0][0] * 1e9) if self._sleepers else 0
        once = (ctypes.c_long * 4)(0, 0, *divmod(at_ns, 10**9))
        self._libc.timerfd_settime(self._fd, _TFD_TIMER_ABSTIME, once, None)
