"""Background tasks.

Each gets a context of its own, since Serve mixes up concurrent calls that share a request's.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

from sordino.app.protocol.errors import log_failure
from sordino.metering.budget import LedgerUnavailableError

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


def spawn(tasks: set[asyncio.Task[Any]], work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """`tasks` holds it until it ends: the loop keeps only a weak reference."""
    tasks.add(task := asyncio.create_task(work, context=Context()))
    task.add_done_callback(tasks.discard)
    return task


async def uninterrupted(work: Coroutine[Any, Any, _T]) -> _T:
    """A cancellation that comes meanwhile is raised by the caller's next wait, or for an error."""
    task, cancellation = asyncio.create_task(work), None
    while not task.done():
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError as error:
            cancellation = error
        except Exception:
            break
    if cancellation and (caller := asyncio.current_task()):
        if task.cancelled() or task.exception():
            raise cancellation
        caller.uncancel()
        caller.cancel()
    return task.result()


def repeating(every_s: float, work: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
    async def repeat() -> None:
        was_failing = False
        while True:
            try:
                await work()
                was_failing = False
            except LedgerUnavailableError as error:
                if not was_failing:  # once for each outage
                    _log.warning("A background task cannot use the ledger: %s", error)
                was_failing = True
            except Exception as error:
                log_failure("A background task failed", error)
            await asyncio.sleep(every_s)

    return asyncio.create_task(repeat(), context=Context())
