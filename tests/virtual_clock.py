"""Clocks for an event loop that ignore how fast the machine is, so that timing logic runs exactly.

`run` has a clock that jumps to the next timer. `use_idle_clock` suits tests with sockets.
"""

import asyncio


class _VirtualLoop(asyncio.BaseEventLoop):
    """It has no sockets, and is its own selector: where a loop would wait, its clock jumps."""

    def __init__(self):
        super().__init__()
        self._selector, self._now_s = self, 0.0

    def time(self):
        return self._now_s

    def stall(self, seconds):
        self._now_s += seconds

    def select(self, timeout_s):
        if timeout_s is None:
            raise RuntimeError("every task is waiting, and no timer is set")
        self._now_s += timeout_s

    def _process_events(self, _events):
        """There are none."""

    def _write_to_self(self):
        """It never sleeps, so no other thread has to wake it."""


class _IdleClock:
    def __init__(self, loop):
        self._loop, self._now_s, self._select = loop, loop.time(), loop._selector.select
        loop.time, loop._selector.select = lambda: self._now_s, self._wait
        self._others = []

    def wait_for(self, is_working):
        """Stand still also while this function says that another thread has work."""
        self._others.append(is_working)

    def skip(self, seconds):
        """Move on at once. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._advance, seconds)

    def sleep(self, seconds):
        """Block another thread until the loop has run for that long."""
        asyncio.run_coroutine_threadsafe(asyncio.sleep(seconds), self._loop).result()

    def _wait(self, timeout_s):
        events = self._select(timeout_s)
        if events or not timeout_s or any(is_working() for is_working in self._others):
            return events
        # A thread may have written and finished since the sockets were last asked.
        if not (events := self._select(0)):
            self._advance(timeout_s)
        return events

    def _advance(self, seconds):
        self._now_s += seconds


def use_idle_clock():
    """Make the running loop's clock stand still while the loop has any work, and return it.

    It moves on to the next timer only once the sockets have been silent for that long. So a slow
    or paused process makes nothing late, and a sleep ends only after the work before it has.
    """
    loop = asyncio.get_running_loop()
    if "idle_clock" not in vars(loop):
        loop.idle_clock = _IdleClock(loop)
    return loop.idle_clock


def run(coroutine):
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(coroutine)


def now():
    return round(asyncio.get_running_loop().time(), 6)
