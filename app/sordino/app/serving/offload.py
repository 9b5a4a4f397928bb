"""Moves work on anything large to a thread, since every tenant's gate needs the loop."""

from collections.abc import Callable
from typing import TypeVar

from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.protocol.limits import SMALL_BYTES
from sordino.app.serving.context import RequestContext

_T = TypeVar("_T")


class Offload:
    def __init__(self) -> None:
        self._reading, self._writing = TenantExecutor("read"), TenantExecutor("write")

    async def request(self, ctx: RequestContext, work: Callable[[], _T]) -> _T:
        """Work on a request. It is not yet paid for, so its whole party has one thread."""
        if ctx.call.size_bytes <= SMALL_BYTES:
            return work()
        return await self._reading.run(ctx.tenant.party, work)

    async def answer(self, ctx: RequestContext, size_bytes: int, work: Callable[[], _T]) -> _T:
        """Work on an answer, on its tenant's own thread, so that its party delays no frame."""
        return await self.report(ctx.tenant.name, size_bytes, work)

    async def report(self, whose: str, size_bytes: int, work: Callable[[], _T]) -> _T:
        return work() if size_bytes <= SMALL_BYTES else await self._writing.run(whose, work)
