"""The engine on a thread of its own, behind an asyncio interface."""

import asyncio
import contextlib
import logging
import math
import os
import queue
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from sordino.replicas.engine.core import Engine
from sordino.replicas.engine.pass_runner import PassRunner
from sordino.replicas.engine.ticket import EngineError, Result, Ticket
from sordino.replicas.model.adapter import Pairs
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.forecast import LOAD_EVERY_S
from sordino.replicas.scheduler.request_queue import EngineStats

_log = logging.getLogger(__name__)


_T = TypeVar("_T")
_Command = Callable[[Engine], object]
_Fail = Callable[[Exception], None]
_Deliveries = list[tuple[asyncio.Queue[Result], Result]]


class EngineWorker:
    hardware: str

    def __init__(self, settings: EngineSettings, runner: PassRunner | None = None) -> None:
        """Start the engine's thread, and block until the model is loaded.

        Without a `runner`, that thread computes the passes itself.
        """
        self._settings = settings
        self._commands: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards the next two, so that no caller is left waiting
        self._stopped: str | None = None
        self._callers: set[_Fail] = set()
        self._load, self._step_ends_by_s = Load(), math.inf
        self._unsent: defaultdict[asyncio.AbstractEventLoop, _Deliveries] = defaultdict(list)
        self._loras: dict[str, object] = {}
        self._own_step: Callable[[], None] | None = None
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._main, args=[runner, loaded], name="engine")
        self._thread.daemon = True
        self._thread.start()
        loaded.result()

    async def generate(self, request: EngineRequest) -> Outputs:
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[Result] = asyncio.Queue()

        def deliver(result: Result) -> None:
            self._unsent[loop].append((results, result))

        lora = self._loras.get(request.adapter.id) if request.adapter else None
        ticket = Ticket(request, time.monotonic(), deliver, lora)
        self._send(lambda engine: engine.submit(ticket), deliver)
        try:
            while True:
                result = await results.get()
                if isinstance(result, Exception):
                    raise result
                yield result
                if result.token.finish_reason:
                    return
        finally:
            self._forget(deliver)
            self._commands.put(lambda engine: engine.cancel(ticket))

    async def add_adapter(self, adapter_id: str, pairs: Pairs) -> None:
        """Load an adapter on another thread, so that no step waits for it."""
        self._loras[adapter_id] = await asyncio.to_thread(self._runner.load_lora, pairs)

    async def remove_adapter(self, adapter_id: str) -> None:
        del self._loras[adapter_id]

    async def check_invariance(self) -> str:
        """Return the outputs' fingerprint, or an empty string if they depend on the batch.

        Requests wait while this runs.
        """
        return await self._call(lambda engine: engine.runner.invariant_fingerprint())

    async def measure(self, concurrency: int, context_tokens: int) -> StepCosts:
        """Time synthetic steps around this load, and seed the scheduler. Requests wait."""
        return await self._call(lambda engine: engine.measure(concurrency, context_tokens))

    async def purge(self, owner: str) -> int:
        return await self._call(lambda engine: engine.purge(owner))

    async def hand_over_steps(
        self, prepare: Callable[[Engine], Callable[[], None]], on_stop: _Fail
    ) -> None:
        """Have the thread repeat the step that `prepare` returns, in place of its own.

        `on_stop` is called on that thread when the engine dies or is closed.
        """
        self._own_step = await self._call(prepare)
        self._send(lambda _: None, on_stop)

    def stats(self) -> EngineStats:
        """Return the statistics as they were between the latest two steps."""
        return self._stats

    def load(self) -> Load:
        return self._load

    def follow(self, change: LevelChange | None) -> None:
        self._commands.put(lambda engine: engine.scheduler.follow(change))

    def check_health(self) -> None:
        if fault := self.fault():
            raise EngineError(fault)

    def fault(self) -> str:
        is_hung = time.monotonic() > self._step_ends_by_s
        return self._stopped or ("a step of the engine does not end" if is_hung else "")

    def close(self) -> None:
        """Stop the engine after its current step. Unfinished requests end with `EngineError`."""
        self._commands.put(None)
        self._thread.join()

    async def _call(self, function: Callable[[Engine], _T]) -> _T:
        """Run `function` on the engine's thread between steps, and return its result."""
        outcome: Future[_T] = Future()
        outcome.set_running_or_notify_cancel()  # so that only the engine thread settles it

        def command(engine: Engine) -> None:
            self._forget(outcome.set_exception)
            try:
                outcome.set_result(function(engine))
            except Exception as error:
                outcome.set_exception(error)

        self._send(command, outcome.set_exception)
        return await asyncio.wrap_future(outcome)

    def _send(self, command: _Command, fail: _Fail) -> None:
        """Queue a command. Until `fail` is forgotten, it is called if the engine stops."""
        with self._lock:
            self.check_health()
            self._callers.add(fail)
        self._commands.put(command)

    def _forget(self, fail: _Fail) -> None:
        with self._lock:
            self._callers.discard(fail)

    def _main(self, runner: PassRunner | None, loaded: Future[None]) -> None:
        try:
            if self._settings.low_priority and not runner:
                yield_the_cpu()
            engine = Engine(self._settings, meanwhile=self._deliver, runner=runner)
            self._runner, self.hardware = engine.runner, engine.runner.hardware
            self._stats = engine.scheduler.stats()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            self._serve(engine)
        except BaseException as error:
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("the engine died of %s\n%s", type(error).__name__, frames)
            self._stop(f"the engine died of {type(error).__name__}")
        else:
            self._stop("the engine is closed")

    def _serve(self, engine: Engine) -> None:
        """Run commands and steps until the engine is closed. Commands go first."""
        loaded_at_s = 0.0
        while True:
            if engine.scheduler.idle:
                self._load = Load()
            if self._own_step and self._commands.empty():
                self._step_ends_by_s = time.monotonic() + self._settings.hung_s
                self._own_step()
            elif engine.scheduler.idle or not self._commands.empty():
                self._deliver(engine)  # a command may take long
                command = self._commands.get()
                if command is None:
                    return
                command(engine)
            else:
                if (now_s := time.monotonic()) - loaded_at_s >= LOAD_EVERY_S:
                    loaded_at_s, self._load = now_s, engine.scheduler.load(now_s)
                longest_s = engine.scheduler.longest_step_s()
                self._step_ends_by_s = now_s + self._settings.hung_after_s(longest_s)
                engine.step()
                self._step_ends_by_s = math.inf
            self._stats = engine.scheduler.stats()
            # Readers hold the GIL for a while, which would delay a GPU's next pass. So on a GPU,
            # the next step delivers these results, as soon as it has started its pass.
            if not engine.runner.starts_at_once(tokens=1):
                self._deliver(engine)

    def _deliver(self, engine: Engine) -> None:
        for ticket, result in engine.take_results():
            ticket.deliver(result)
        self._hand_over()

    def _hand_over(self) -> None:
        """Pass all of a step's results to their readers at once.

        They can then leave the replica as one message.
        """
        while self._unsent:
            loop, deliveries = self._unsent.popitem()
            with contextlib.suppress(RuntimeError):  # the readers' loop has closed
                loop.call_soon_threadsafe(_put_all, deliveries)

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stopped = reason
            callers, self._callers = self._callers, set()
        for fail in callers:
            fail(EngineError(reason))
        self._hand_over()


def _put_all(deliveries: _Deliveries) -> None:
    for results, result in deliveries:
        results.put_nowait(result)


def yield_the_cpu() -> None:
    """Give this thread idle priority. The OpenMP threads that it starts later inherit that."""
    if sys.platform == "linux":
        try:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        except OSError as error:
            _log.warning("the engine keeps its normal priority: %s", error.strerror)
