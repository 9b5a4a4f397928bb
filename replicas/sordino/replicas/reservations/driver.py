"""Runs a model clock's steps on the engine's thread."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakValueDictionary

from sordino.metering.bound.reserved.allowances import Allowances
from sordino.metering.bound.reserved.reports import LedgerClock
from sordino.replicas.engine.core import Engine
from sordino.replicas.engine.worker import EngineWorker
from sordino.replicas.model.adapter import read_unchanged
from sordino.replicas.protocol.adapters import AdapterRef
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.reservations.host import FeedHost
from sordino.replicas.reservations.slices import SlicedScheduler
from sordino.replicas.reservations.stepper import Stepper
from sordino.replicas.reservations.terms import ClockTerms

_log = logging.getLogger(__name__)


async def keep_model_clock(
    worker: EngineWorker,
    terms: ClockTerms,
    ledger: LedgerClock,
    allowances: Allowances,
    accepts: Callable[[EngineRequest], bool],
) -> FeedHost:
    """Put an engine that has served nobody on a model clock. Return the only way to reach it."""
    host, loop = FeedHost(ledger), asyncio.get_running_loop()

    def now_s() -> float:
        return time.monotonic() + ledger.offset_s

    def tell_loop(callback: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(callback, *args)

    def prepare(engine: Engine) -> Callable[[], None]:
        engine.scheduler = SlicedScheduler(terms, engine.sized, secrets.token_bytes(32))
        stepper = Stepper(
            engine,
            engine.scheduler,
            terms,
            allowances,
            start_s=math.ceil(now_s()),
            accepts=accepts,
            adapter_slots=engine.sized.adapters.slots if engine.sized.adapters else 0,
            start_load=_Loader(engine).start,
        )

        def step() -> None:
            time.sleep(max(0, stepper.start_s - now_s()))
            for _ in range(host.commands.qsize()):
                host.commands.get()(stepper)
            stepper.run_step()
            tell_loop(host.publish, stepper.end_step(now_s()))

        return step

    await worker.hand_over_steps(prepare, on_stop=lambda _: tell_loop(host.end))
    return host


class _Loader:
    """Loads adapters, each party's on a thread of its own."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # A thread ends once its party has no load that anyone keeps.
        self._threads: WeakValueDictionary[str, ThreadPoolExecutor] = WeakValueDictionary()

    def start(self, adapter: AdapterRef, party: str) -> Future[object]:
        thread = self._threads.setdefault(party, ThreadPoolExecutor(1, "adapter"))
        load = thread.submit(self._load, adapter)
        load.add_done_callback(lambda _: thread)  # which keeps the thread for as long as the load
        return load

    def _load(self, adapter: AdapterRef) -> object:
        if (limits := self._engine.sized.adapters) is None:
            raise ValueError("this replica takes no adapters")
        try:
            return self._engine.runner.load_lora(read_unchanged(adapter, limits))
        except Exception as error:
            _log.error("The adapter in %s cannot be loaded: %s", adapter.path, error)
            raise
