"""What an ingress remembers for each caller: a key, and the name that it acts for.

Callers share no list, cap or order of eviction. So whether a call reads Redis follows from that
caller's own past alone, even where two callers need the same entry.
"""

import asyncio
import math
from collections.abc import Iterable
from contextvars import Context

from sordino.app.tenancy.policy import TenancySpec
from sordino.app.tenancy.registry import Registry
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.call import Call
from sordino.metering.directory.working_set import Cell

KEPT_S = 600  # after a caller's last call as a tenant
BRIEFLY_S = 2  # after any other call with a good key: it can make up names without end


class CallerMemory:
    """The directory's entries that one caller has read, and for how long they are kept.

    Its calls enter it one at a time, so that none overtakes one that reads Redis.
    """

    def __init__(self, key_sha256: str, acts_for: str) -> None:
        self.key_sha256, self.acts_for = key_sha256, acts_for
        self.whole_for: TenancySpec | None = None  # under this config it lacks no entry
        self._cells: dict[str, Cell] = {}  # a running call needs them even once they have lapsed
        self._known: set[str] = set()
        self._until_s = self._missed_s = self._read_s = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._loop, self._lock, self._failures = asyncio.get_running_loop(), asyncio.Lock(), 0

    async def __aenter__(self) -> None:
        failures = self._failures
        await self._lock.acquire()
        if self._failures != failures:  # else each would wait out a time limit of its own
            self._lock.release()
            raise LedgerUnavailableError("the directory did not answer")

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._failures += isinstance(error, LedgerUnavailableError)
        self._lock.release()

    def begin_call(self) -> None:
        """Forget what has lapsed.

        The clock decides that, since the time of garbage collection follows everybody's load.
        """
        if (now_s := self._loop.time()) >= self._until_s:
            self._known.clear()
            self.whole_for = None
        if self.whole_for is None:
            self._missed_s = now_s

    async def read(self, registry: Registry, row_names: Iterable[str]) -> bool:
        """Read the rows that it lacks. Return whether that took a round trip to Redis."""
        lacking = [name for name in row_names if name not in self._known]
        configured = registry.configured_cells
        cells = {name: configured[name] for name in lacking if name in configured}
        if missing := [name for name in lacking if name not in cells]:
            if self.whole_for:  # a new config needs more
                self.whole_for, self._missed_s = None, self._loop.time()
            cells |= await registry.directory.follow(missing)
            self._read_s = self._loop.time()
        self._cells |= cells
        self._known.update(cells)
        return bool(missing)

    async def wait_out_miss(self, front_s: float) -> bool:
        """Hide how long this call's read of Redis took. Return whether that took any waiting."""
        return await Call.wait_out_read(self._missed_s, self._read_s, front_s)

    def keep(self, for_s: float) -> None:
        self._until_s = max(self._until_s, self._loop.time() + for_s)
        if self._timer is None:
            self._hold()

    def _hold(self) -> None:
        """Keep this alive with a timer until it lapses, since `Access` holds it only weakly."""
        self._timer = None
        if self._loop.time() < self._until_s:
            self._timer = self._loop.call_at(self._until_s, self._hold, context=Context())
