"""Sordino's own engine, as a backend."""

import asyncio

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.engine.worker import EngineWorker


class BuiltinBackend(EngineWorker):
    async def capabilities(self) -> Capabilities:
        fingerprint = await self.check_invariance()
        return Capabilities(invariant=bool(fingerprint), fingerprint=fingerprint)

    def join(self, promised: Capabilities) -> None:
        """Do nothing: a replica that could not keep the promises has already been refused."""

    async def stop(self) -> None:
        if not self.fault():  # the thread of a hung engine may never end
            await asyncio.to_thread(self.close)
