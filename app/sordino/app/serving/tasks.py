"""Chores that repeat in the background."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import Context

from sordino.app.protocol.errors import log_failure
from sordino.metering.bound.budget import LedgerUnavailableError

_log = logging.getLogger(__name__)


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
