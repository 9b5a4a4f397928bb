"""Sordino's own engine, as a backend."""

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.engine.worker import EngineWorker


class BuiltinBackend(EngineWorker):
    async def capabilities(self) -> Capabilities:
        fingerprint = await self.check_invariance()
        return Capabilities(invariant=bool(fingerprint), fingerprint=fingerprint)
