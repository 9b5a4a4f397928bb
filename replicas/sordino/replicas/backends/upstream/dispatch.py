"""Runs a server's queue on the event loop's clock."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.sequence import SequenceState
from sordino.replicas.scheduler.server_queue import ServerQueue

_LOOK_EVERY_S = 0.02  # streams gain slack with each token, which is too often to look


class Dispatcher:
    def __init__(self, queue: ServerQueue) -> None:
        self.queue = queue
        self._turns: dict[SequenceState, asyncio.Queue[int]] = {}
        self._look: asyncio.Handle | None = None

    @contextmanager
    def queued(self, request: EngineRequest) -> Iterator[SequenceState]:
        self._turns[seq := self.queue.add(request, now())] = asyncio.Queue()
        self._look_in(0)
        try:
            yield seq
        finally:
            del self._turns[seq]
            self.queue.remove(seq)
            self._look_in(0)

    async def turn(self, seq: SequenceState) -> int:
        """Where the part of its prompt ends that may now be sent."""
        return await self._turns[seq].get()

    def part_done(self, seq: SequenceState) -> None:
        self.queue.part_done(seq, now())
        self._look_in(0)

    def _look_in(self, delay_s: float) -> None:
        if self._look:
            self._look.cancel()
        if self.queue.waiting:
            self._look = asyncio.get_running_loop().call_later(delay_s, self._release)

    def _release(self) -> None:
        for seq, end in self.queue.release(now()):
            self._turns[seq].put_nowait(end)
        self._look_in(_LOOK_EVERY_S)


def now() -> float:
    return asyncio.get_running_loop().time()
