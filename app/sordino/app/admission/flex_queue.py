"""Where a tenant's flex requests wait for their turn, with nothing held in the ledger.

Who is in it, and when each may try, follow from public times alone. So a place counts as taken
until the ledger's answer was due, however soon that came.
"""

import asyncio
import contextlib
import math
from collections import OrderedDict
from collections.abc import Iterator

from sordino.app.admission.flex_window import REMEMBERED_S, FlexWindow
from sordino.app.protocol import limits
from sordino.app.protocol.errors import flex_refusal
from sordino.app.tenancy.policy import TenantPolicy


class _Queue:
    def __init__(self) -> None:
        self.waiting: dict[Place, None] = {}
        self.leaving: list[tuple[float, int]] = []  # when, and the room that each frees
        self.taken = 0
        self.free_s = -math.inf  # from when the first may try
        self.window = FlexWindow()

    def is_idle_since(self, at_s: float) -> bool:
        return not self.waiting and self.free_s < at_s and self.window.is_idle_since(at_s)


class Place:
    def __init__(self, queue: _Queue, front_s: float) -> None:
        self._queue, self._front_s = queue, front_s
        self.is_first = asyncio.Event()
        self.tried_s: float | None = None

    @property
    def window(self) -> FlexWindow:
        return self._queue.window

    async def turn_s(self) -> float:
        await self.is_first.wait()
        return self._queue.free_s

    def left_s(self, now_s: float) -> float:
        """A whole number of `front_s` after its latest try."""
        if self.tried_s is None or not self._front_s:
            return now_s
        multiple = max(1, math.ceil((now_s - self.tried_s) / self._front_s))
        return self.tried_s + multiple * self._front_s


class FlexQueues:
    def __init__(self) -> None:
        self._queues: OrderedDict[tuple[str, str], _Queue] = OrderedDict()

    @contextlib.contextmanager
    def place(
        self, tenant: TenantPolicy, size_bytes: int, arrival_s: float, front_s: float
    ) -> Iterator[Place]:
        """A tenant's requests must come in the order of their arrival."""
        loop = asyncio.get_running_loop()
        self._forget_some(loop.time() - 2 * REMEMBERED_S)
        queue = self._queues.setdefault((tenant.name, tenant.pool), _Queue())
        queue.taken -= sum(room for left_s, room in queue.leaving if left_s <= arrival_s)
        queue.leaving = [each for each in queue.leaving if each[0] > arrival_s]
        room, most = max(1, -(-size_bytes // limits.FLEX_PLACE_BYTES)), flex_places(tenant)
        if queue.taken + room > most:
            raise flex_refusal(f"The tenant's {most} places for flex requests to wait are taken")
        queue.taken += room
        queue.waiting[place := Place(queue, front_s)] = None
        next(iter(queue.waiting)).is_first.set()
        try:
            yield place
        finally:
            del queue.waiting[place]
            queue.leaving.append((left_s := place.left_s(loop.time()), room))
            if place.is_first.is_set():
                queue.free_s = max(queue.free_s, left_s)
            if queue.waiting:
                next(iter(queue.waiting)).is_first.set()

    def _forget_some(self, idle_since_s: float) -> None:
        """Only those that would start afresh anyway, so that it shows in no tenant's times."""
        for _ in range(min(2, len(self._queues))):
            name, queue = self._queues.popitem(last=False)
            if not queue.is_idle_since(idle_since_s):
                self._queues[name] = queue


def flex_places(tenant: TenantPolicy) -> int:
    return limits.FLEX_PLACES_A_SLOT * tenant.account.slots
