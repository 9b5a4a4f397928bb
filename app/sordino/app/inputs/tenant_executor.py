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
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, party: str, work: Callable[[], _T]) -> _T:
        turn = self._turns.setdefault(party, asyncio.Lock())
        await turn.acquire()
        working = asyncio.get_running_loop().run_in_executor(self._threads, work)

        def end_turn(_: object) -> None:
            turn.release()
            working.exception()  # if the client has left, asyncio would log its text

        # A thread cannot be cancelled, so the turn lasts until it ends, even if the client leaves.
        working.add_done_callback(end_turn)
        return await asyncio.shield(working)
