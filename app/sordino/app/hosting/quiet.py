"""A pace is public, so it is measured only while no tenant's request can move the measurement."""

import asyncio
import fcntl
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil
from redis.asyncio import Redis

from sordino.app.protocol.errors import SetupError
from sordino.metering.presence import EVERY_S, live_board

_T = TypeVar("_T")

_QUIET_PERCENT, _PATIENCE_S = 25, 60
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class NeverQuietError(SetupError):
    pass


@cache
def whereabouts() -> dict[str, Any]:
    """Say where this process runs. Containers on a machine share a kernel, but no host name."""
    host = socket.gethostname()
    machine = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else host
    return {"host": host, "machine": machine, "pid": os.getpid()}


@asynccontextmanager
async def quiet_machine() -> AsyncIterator[None]:
    """Wait until no other calibration runs on this machine, and the service has loaded."""
    path = Path(tempfile.gettempdir(), f"sordino-{os.getuid()}.lock")
    with await asyncio.to_thread(path.open, "a") as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        for _ in range(_PATIENCE_S):
            if await asyncio.to_thread(psutil.cpu_percent, 1) < _QUIET_PERCENT:
                break
        yield


async def undisturbed(measure: Callable[[], Awaitable[_T]], redis: Redis, pool: str | None) -> _T:
    """Measure until neither this machine nor any replica of `pool` had traffic meanwhile."""

    async def traffic() -> dict[str, tuple[int, int]]:
        return {
            name: (each.get("streams", 0), each.get("served", 0))
            for name, each in (await live_board(redis).read()).items()
            if (pool and each.get("pool") == pool)
            or any(each.get(fact) == whereabouts()[fact] for fact in ("host", "machine"))
        }

    now = asyncio.get_running_loop().time
    give_up_s = now() + _PATIENCE_S
    while now() < give_up_s:
        before = await traffic()
        if any(streams for streams, _ in before.values()):
            await asyncio.sleep(EVERY_S)
            continue
        result = await measure()
        if await traffic():
            await asyncio.sleep(2 * EVERY_S)  # for each one's next notice
        if _used(await traffic()) == _used(before):
            return result
    raise NeverQuietError(
        "A pace cannot be measured beside tenants' requests, and this machine has them. State the "
        "pool's pace, or run `sordino calibrate` on an idle machine of this kind. A pool with a "
        "reservation needs the second."
    )


def _used(traffic: dict[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
    return {name: counts for name, counts in traffic.items() if any(counts)}
