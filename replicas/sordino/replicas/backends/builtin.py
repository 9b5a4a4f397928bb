"""Sordino's own engine, as a backend."""

import asyncio

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.engine.worker import EngineWorker


class BuiltinBackend(EngineWorker):
    async def capabilities(self) -> Capabilities:
        fingerprint = await self.check_invariance()
        return Capabilities(invariant=bool(fingerprint), fingerprint=fingerprint)

    def join(self, promised: Capabilities) -> None:
        """A replica that could not keep to them has been refused."""

    async def stop(self) -> None:
        if not self.fault():  # or its thread may never end
            await asyncio.to_thread(self.close)
