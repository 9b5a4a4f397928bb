"""Runs a server's queue on the event loop's clock."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.sequence import SequenceState
from sordino.replicas.scheduler.server_queue import ServerQueue

_LOOK_EVERY_S = 0.02  # streams gain slack with each token, which is too often to look


@dataclass(slots=True)
class _Attempt:
    """One try at getting a request's answer from the server, which pre-emption cuts short."""

    turns: asyncio.Queue[int] = field(default_factory=asyncio.Queue)
    is_preempted: bool = False
    _wait: asyncio.Timeout | None = None

    def preempt(self) -> None:
        if self._wait and not self.is_preempted:
            self._wait.reschedule(now())
        self.is_preempted = True

    async def next_of(self, outputs: Outputs) -> EngineOutput | None:
        """Returns None at the answer's end, and as soon as the attempt is pre-empted."""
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
    def __init__(self, queue: ServerQueue) -> None:
        self.queue = queue
        self._attempts: dict[SequenceState, _Attempt] = {}
        self._look: asyncio.Handle | None = None

    async def serve(
        self, request: EngineRequest, call: Callable[[EngineRequest, SequenceState], Outputs]
    ) -> Outputs:
        """Queues a request, and gives the outputs of `call`, which waits for each `turn`.

        If the queue pre-empts it, that call is closed, and another takes up from its last token.
        """
        seq = self.queue.add(request, now())
        try:
            while True:
                self._attempts[seq] = attempt = _Attempt()
                self._look_in(0)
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
            self._look_in(0)

    async def turn(self, seq: SequenceState) -> int:
        """Where the part of its prompt ends that may now be sent."""
        return await self._attempts[seq].turns.get()

    def part_done(self, seq: SequenceState) -> None:
        self.queue.part_done(seq, now())
        self._look_in(0)

    def _look_in(self, delay_s: float) -> None:
        if self._look:
            self._look.cancel()
        if self.queue.needs_looks:
            self._look = asyncio.get_running_loop().call_later(delay_s, self._release)

    def _release(self) -> None:
        for seq, end in self.queue.release(now()):
            self._attempts[seq].turns.put_nowait(end)
        for seq in self.queue.preempted:
            self._attempts[seq].preempt()
        self._look_in(_LOOK_EVERY_S)


def now() -> float:
    return asyncio.get_running_loop().time()
