"""Notices that a server has hung. vLLM's own `/health` passes then, so this asks for a token."""

import asyncio
import logging
from typing import Protocol

from sordino.replicas.backends.upstream.dispatch import now
from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.upstream.synthetic import SyntheticCalls

_log = logging.getLogger(__name__)

_LOOK_EVERY_S, _ASK_AFTER_S = 1, 10
_SLOWNESS = 4  # times what the prompts that it has should take


class _Queue(Protocol):
    @property
    def most_silence_s(self) -> float: ...


class Watch:
    def __init__(self, calls: SyntheticCalls, queue: _Queue, stall_s: float) -> None:
        self._calls, self._queue, self._stall_s = calls, queue, stall_s
        self.fault = ""

    async def look(self) -> None:
        await asyncio.sleep(_LOOK_EVERY_S)
        server, fault = self._calls.server, ""
        if self.fault or now() - server.heard_s > min(_ASK_AFTER_S, self._stall_s):
            asked_s = now()
            fault = await self._ask()
            fault = "" if server.heard_s > asked_s and not self.fault else fault
        if fault != self.fault:
            _log.warning("The server %s.", f"is down: {fault}" if fault else "answers again")
        self.fault = fault

    async def _ask(self) -> str:
        patience_s = self._stall_s + _SLOWNESS * self._queue.most_silence_s
        try:
            await asyncio.wait_for(self._calls.ask(self._calls.prompt(1)), patience_s)
        except TimeoutError:
            return "it made no token in time"
        except UpstreamError as error:
            return str(error)
        return ""
