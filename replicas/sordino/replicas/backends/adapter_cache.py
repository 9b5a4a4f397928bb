"""Which adapters a replica holds. A request waits here until its own is loaded."""

import asyncio
import logging
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Protocol

from sordino.replicas.model.adapter import AdapterError, Pairs, read_adapter
from sordino.replicas.protocol.adapters import AdapterLimits, AdapterRef
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest

_log = logging.getLogger(__name__)

IDLE_S = 600  # then it is dropped, so that one that was removed does not stay for ever
# A slot in use is never taken, so a party may hold only this many for each that is left.
_HELD_FOR_FREE = 4


class TakesAdapters(Protocol):
    def generate(self, request: EngineRequest) -> Outputs: ...

    def fault(self) -> str: ...

    async def add_adapter(self, adapter_id: str, pairs: Pairs) -> None: ...

    async def remove_adapter(self, adapter_id: str) -> None: ...


@dataclass(eq=False)
class _Slot:
    party: str
    loading: asyncio.Task[None]
    users: int = 0
    since_s: float = 0  # when it came into use, or fell idle
    expiry: asyncio.TimerHandle | None = None  # none until it is loaded and has fallen idle


@dataclass(eq=False)
class _Waiter:
    adapter: AdapterRef
    party: str
    is_flex: bool
    slot: asyncio.Future[_Slot]


class AdapterCache:
    def __init__(self, backend: TakesAdapters, limits: AdapterLimits) -> None:
        self._backend, self._limits = backend, limits
        self._slots: dict[str, _Slot] = {}
        self._waiters: dict[_Waiter, None] = {}  # oldest first
        self._removals: dict[str, asyncio.Task[None]] = {}
        self._loop = asyncio.get_running_loop()

    async def generate(self, request: EngineRequest) -> Outputs:
        waiter, came_s = None, self._loop.time()
        try:
            if request.adapter:
                if self._backend.fault():
                    return  # declined, which uses up none of its attempts
                own = request.adapter, request.party, request.tier == "flex"
                self._waiters[waiter := _Waiter(*own, self._loop.create_future())] = None
                self._deal()
                slot = await asyncio.shield(waiter.slot)
                await asyncio.shield(slot.loading)
                if due := request.deadlines:
                    left_s = due.first_due_s - (self._loop.time() - came_s)
                    request = replace(request, deadlines=replace(due, first_due_s=left_s))
            async with aclosing(self._backend.generate(request)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            if waiter:
                self._leave(waiter)

    def _deal(self) -> None:
        """A waiter that finds no slot closes one to new requests, or it could wait for ever."""
        closed, waiters = set[str](), sorted(self._waiters, key=lambda each: each.is_flex)
        for waiter in waiters:
            key = waiter.adapter.id
            if key in closed:
                continue
            busy = {name: s for name, s in self._slots.items() if s.users or not s.expiry}
            if key not in busy:
                held, free = Counter(s.party for s in busy.values()), self._limits.slots - len(busy)
                if not free or held[waiter.party] >= _HELD_FOR_FREE * free:
                    # If it holds any, it waits for one of its own. Else the largest holder yields.
                    closed.add(_longest_held(busy, held, waiter.party))
                    continue
            self._seat(waiter, busy)

    def _seat(self, waiter: _Waiter, busy: dict[str, _Slot]) -> None:
        if (key := waiter.adapter.id) not in self._slots:
            if len(self._slots) == self._limits.slots:
                idle = (name for name in self._slots if name not in busy)
                self._drop(min(idle, key=lambda name: self._slots[name].since_s))
            loading = asyncio.create_task(self._load(waiter.adapter, [*self._removals.values()]))
            self._slots[key] = slot = _Slot(waiter.party, loading)
            loading.add_done_callback(lambda _: self._settle(key, slot))
        slot = self._slots[key]
        if not slot.users:
            slot.since_s = self._loop.time()
        slot.users += 1
        del self._waiters[waiter]
        waiter.slot.set_result(slot)

    def _leave(self, waiter: _Waiter) -> None:
        if not waiter.slot.done():
            del self._waiters[waiter]
            self._deal()
            return
        (slot := waiter.slot.result()).users -= 1
        self._settle(waiter.adapter.id, slot)

    def _settle(self, key: str, slot: _Slot) -> None:
        if self._slots.get(key) is not slot or not slot.loading.done():
            return
        if slot.loading.cancelled() or slot.loading.exception():
            del self._slots[key]
        elif not slot.users:
            if slot.expiry:
                slot.expiry.cancel()
            slot.since_s, slot.expiry = (
                self._loop.time(),
                self._loop.call_later(IDLE_S, self._expire, key, slot),
            )
        self._deal()

    def _expire(self, key: str, slot: _Slot) -> None:
        if self._slots.get(key) is slot and not slot.users:
            self._drop(key)

    def _drop(self, key: str) -> None:
        del self._slots[key]
        self._removals[key] = removal = asyncio.create_task(self._backend.remove_adapter(key))
        removal.add_done_callback(lambda _: self._removals.pop(key))

    async def _load(self, adapter: AdapterRef, removals: list[asyncio.Task[None]]) -> None:
        try:
            pairs = await self._read(adapter)
            await asyncio.gather(*removals, return_exceptions=True)
            await self._backend.add_adapter(adapter.id, pairs)
        except Exception as error:
            _log.error("The adapter in %s cannot be loaded: %s", adapter.path, error)
            raise

    async def _read(self, adapter: AdapterRef) -> Pairs:
        pairs, facts = await asyncio.to_thread(read_adapter, adapter.path, self._limits)
        if facts.digest != adapter.digest:
            raise AdapterError("its files have changed since it was added")
        return pairs


def _longest_held(busy: dict[str, _Slot], held: Counter[str], party: str) -> str:
    yielding = party if held[party] else held.most_common(1)[0][0]
    own = (name for name, slot in busy.items() if slot.party == yielding)
    return min(own, key=lambda name: busy[name].since_s)
