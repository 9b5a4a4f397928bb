"""Loads adapters into a backend as requests need them. A request waits here for its own."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol
from weakref import WeakValueDictionary

from sordino.replicas.model.adapter import Pairs, read_unchanged
from sordino.replicas.protocol.adapters import AdapterLimits, AdapterRef
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.adapter_slots import IDLE_S, AdapterSlots, Claim

_log = logging.getLogger(__name__)

# vLLM stops every stream for a load. So past a burst, a party may load for this part of the time.
_LOADING_SHARE, _BURST_S = 0.25, 10


class TakesAdapters(Protocol):
    def generate(self, request: EngineRequest) -> Outputs: ...

    def fault(self) -> str: ...

    async def add_adapter(self, adapter_id: str, pairs: Pairs) -> None: ...

    async def remove_adapter(self, adapter_id: str) -> None: ...


class AdapterCache:
    def __init__(self, backend: TakesAdapters, limits: AdapterLimits) -> None:
        self._backend, self._limits, self._slots = backend, limits, AdapterSlots(limits.slots)
        self._loop = asyncio.get_running_loop()
        self._has_slot: dict[Claim, asyncio.Event] = {}
        self._loads: dict[str, asyncio.Task[None]] = {}  # done, for those that are loaded
        self._removals: set[asyncio.Task[None]] = set()
        self._load_locks = WeakValueDictionary[str, asyncio.Lock]()  # by party
        self._load_clocks_s: dict[str, float] = {}  # by party
        self._sweep: asyncio.TimerHandle | None = None

    def generate(self, request: EngineRequest) -> Outputs:
        """Generate as the backend does, once the request's adapter, if any, is loaded."""
        if request.adapter is None:
            return self._backend.generate(request)
        return self._adapted(request, request.adapter)

    async def _adapted(self, request: EngineRequest, adapter: AdapterRef) -> Outputs:
        """Wait for a slot and for the adapter to load, then generate.

        The time spent waiting is taken off the first deadline.
        """
        if self._backend.fault():
            return  # declined, which uses up none of its attempts
        claim = Claim(adapter.id, request.party, request.tier == "flex", self._loop.time())
        self._slots.waiting[claim], self._has_slot[claim] = None, asyncio.Event()
        self._deal()
        try:
            await self._has_slot[claim].wait()
            if adapter.id not in self._loads:
                self._start_load(adapter, claim)
            await asyncio.shield(self._loads[adapter.id])
            if due := request.deadlines:
                left_s = due.first_due_s - (self._loop.time() - claim.came_s)
                request = replace(request, deadlines=replace(due, first_due_s=left_s))
            async with aclosing(self._backend.generate(request)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            del self._has_slot[claim]
            self._leave(claim)

    def _leave(self, claim: Claim) -> None:
        self._slots.leave(claim, self._loop.time())
        self._deal()

    def _deal(self) -> None:
        """Give slots to waiting requests, and unload the adapters that have lost theirs."""
        self._slots.drop_idle(self._loop.time() - IDLE_S)
        for claim in self._slots.deal(self._loop.time()):
            self._has_slot[claim].set()
        for adapter_id in self._loads.keys() - self._slots.held:
            del self._loads[adapter_id]
            self._removals.add(
                removal := asyncio.create_task(self._backend.remove_adapter(adapter_id))
            )
            removal.add_done_callback(self._removals.discard)
        if self._sweep:
            self._sweep.cancel()
        if self._slots.held:
            self._sweep = self._loop.call_later(IDLE_S + 1, self._deal)

    def _start_load(self, adapter: AdapterRef, claim: Claim) -> None:
        """Start loading an adapter.

        The load goes on if its request leaves, and keeps the slot until it ends.
        """

        def ended(load: asyncio.Task[None]) -> None:
            if load.cancelled() or load.exception():
                del self._loads[adapter.id]
            self._leave(own)

        own = self._slots.share(claim)
        self._loads[adapter.id] = load = asyncio.create_task(self._load(adapter, claim.party))
        load.add_done_callback(ended)

    async def _load(self, adapter: AdapterRef, party: str) -> None:
        """Read an adapter and give it to the backend, within the party's share of loading time."""
        async with self._load_locks.setdefault(party, asyncio.Lock()):
            now = self._loop.time
            clock_s = max(self._load_clocks_s.get(party, 0), now())
            await asyncio.sleep(max(0, clock_s - _BURST_S - now()))
            started_s = now()
            try:
                pairs = await self._read(adapter)
                await asyncio.gather(*self._removals, return_exceptions=True)
                await self._backend.add_adapter(adapter.id, pairs)
            except Exception as error:
                _log.error("The adapter in %s cannot be loaded: %s", adapter.path, error)
                raise
            finally:
                self._load_clocks_s = {p: s for p, s in self._load_clocks_s.items() if s > now()}
                self._load_clocks_s[party] = clock_s + (now() - started_s) / _LOADING_SHARE

    async def _read(self, adapter: AdapterRef) -> Pairs:
        return await asyncio.to_thread(read_unchanged, adapter, self._limits)
