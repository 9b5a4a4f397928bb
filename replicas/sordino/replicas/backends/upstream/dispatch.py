"""Runs a server's queue on the event loop's clock."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.sequence import SequenceState
from sordino.replicas.scheduler.server_queue import RELEASE_EVERY_S, ServerQueue


@dataclass(slots=True)
class _Attempt:
    """One try at getting a request's answer from the server, which pre-emption cuts short."""

    part_ends: asyncio.Queue[int] = field(default_factory=asyncio.Queue)
    is_preempted: bool = False
    _wait: asyncio.Timeout | None = None

    def preempt(self) -> None:
        if self._wait and not self.is_preempted:
            self._wait.reschedule(now())
        self.is_preempted = True

    async def next_of(self, outputs: Outputs) -> EngineOutput | None:
        """Return the next output, or None at the answer's end or once it is pre-empted."""
        if self.is_preempted:
            return None
        try:
            async with asyncio.timeout(None) as self._wait:
                return await anext(outputs, None)
        except TimeoutError:
            if not self.is_preempted:
                raise
            return None
        finally:
            self._wait = None


class Dispatcher:
    """The link between a `ServerQueue` and the tasks that call its server."""

    def __init__(self, queue: ServerQueue) -> None:
        self.queue = queue
        self._attempts: dict[SequenceState, _Attempt] = {}
        self._timer: asyncio.Handle | None = None

    async def serve(
        self, request: EngineRequest, call: Callable[[EngineRequest, SequenceState], Outputs]
    ) -> Outputs:
        """Queue a request, and yield the outputs of `call`, which waits for each `turn`.

        If the queue pre-empts it, that call is closed, and another takes up from its last token.
        """
        seq = self.queue.add(request, now())
        try:
            while True:
                self._attempts[seq] = attempt = _Attempt()
                self._release_in(0)
                async with aclosing(call(request, seq)) as outputs:
                    while output := await attempt.next_of(outputs):
                        self.queue.note_token(seq, output.token.id, now())
                        yield output
                        if output.token.finish_reason:
                            return
                if not attempt.is_preempted:
                    return
                self.queue.requeue(seq)
                request = replace(request, produced=tuple(seq.tokens[len(request.prompt) :]))
        finally:
            del self._attempts[seq]
            self.queue.remove(seq)
            self._release_in(0)

    async def turn(self, seq: SequenceState) -> int:
        """Wait until the next part of its prompt may be sent, and return where that ends."""
        return await self._attempts[seq].part_ends.get()

    def part_done(self, seq: SequenceState) -> None:
        self.queue.part_done(seq, now())
        self._release_in(0)

    def _release_in(self, delay_s: float) -> None:
        """Set the timer for the queue's next `release`, if that may have anything to do."""
        if self._timer:
            self._timer.cancel()
        if self.queue.needs_release:
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._release)

    def _release(self) -> None:
        for seq, end in self.queue.release(now()):
            self._attempts[seq].part_ends.put_nowait(end)
        for seq in self.queue.preempted:
            self._attempts[seq].preempt()
        self._release_in(RELEASE_EVERY_S)


def now() -> float:
    return asyncio.get_running_loop().time()
