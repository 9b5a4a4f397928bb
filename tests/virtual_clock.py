"""An event loop whose clock jumps to the next timer, so that timing logic runs exactly."""

import asyncio
import selectors


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise RuntimeError("every task is waiting, and no timer is set")
        self.now += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def stall(self, seconds):
        self._clock.now += seconds


def run(coroutine):
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(coroutine)


def now():
    return round(asyncio.get_running_loop().time(), 6)
