"""An engine as a Ray Serve deployment, and the client that calls its pool."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator

from sordino.replicas.job import Job, Token
from sordino.replicas.settings import EngineSettings

if TYPE_CHECKING:
    from sordino.replicas.worker import EngineWorker


class Replica:
    """`vet` sees the engine before any traffic does. If it raises, the replica never joins."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, settings: EngineSettings, vet: Callable[["EngineWorker"], Awaitable[object]]
    ) -> None:
        # Imported here so that only replicas load torch.
        from sordino.replicas.worker import EngineWorker

        self._worker = await asyncio.to_thread(EngineWorker, settings)
        self._findings = await vet(self._worker)

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        async with aclosing(self._worker.generate(job)) as tokens:
            async for token in tokens:
                yield token

    async def findings(self) -> object:
        return self._findings

    async def stats(self) -> object:
        return self._worker.stats()

    async def check_health(self) -> None:
        self._worker.check_health()


class PoolClient:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._generate = handle.options(method_name="generate", stream=True)

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        response: DeploymentResponseGenerator[Token] = self._generate.remote(job)  # type: ignore[assignment]
        try:
            async for token in response:
                yield token
        finally:
            response.cancel()
