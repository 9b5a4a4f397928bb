"""Work that would stall the gate's loop. A party gets one thread of each executor."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")

_THREADS = 64


class TenantExecutor:
    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, name)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, party: str, work: Callable[[], _T]) -> _T:
        """Run `work` on a thread, once the party's earlier work has ended."""
        lock = self._locks.setdefault(party, asyncio.Lock())
        await lock.acquire()
        working = asyncio.get_running_loop().run_in_executor(self._threads, work)

        def unlock(_: object) -> None:
            lock.release()
            working.exception()  # if the client has left, asyncio would log its text

        # A thread cannot be cancelled. It keeps the lock until it ends, even if the client leaves.
        working.add_done_callback(unlock)
        return await asyncio.shield(working)
