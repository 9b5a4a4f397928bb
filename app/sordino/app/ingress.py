"""The ingress as a Ray Serve deployment."""

import asyncio
import gc
from collections.abc import Mapping
from contextvars import Context
from typing import Any

from ray.serve.handle import DeploymentHandle

from sordino.app.config import Listen
from sordino.app.listeners import Listeners
from sordino.app.model_files import Model
from sordino.app.path import Plan, RequestPath
from sordino.app.prompts import PromptEncoder
from sordino.metering.budget import LedgerUnavailableError
from sordino.metering.deployment import MeterClient
from sordino.replicas.deployment import PoolClient

_PING_EVERY_S = 1.0


class Ingress:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        plan: Plan,
        model: Model,
        listen: Listen,
        drain_s: float,
        meter: DeploymentHandle[Any],
        pools: Mapping[str, DeploymentHandle[Any]],
    ) -> None:
        encoder = await asyncio.to_thread(PromptEncoder, model.folder, model.vocab_size)
        self._meter = MeterClient(meter)
        engines = {name: PoolClient(handle) for name, handle in pools.items()}
        self._path = RequestPath(plan, encoder, self._meter, engines)
        self._listeners = Listeners(self._path, listen, drain_s)
        # A full collection over torch's and Ray's objects would stall every stream.
        gc.collect()
        gc.freeze()
        await self._listeners.start()
        self._watching = asyncio.create_task(self._watch_ledger(), context=Context())

    async def _watch_ledger(self) -> None:
        """Health follows the ledger alone: a replica's state must not show in it."""
        while True:
            try:
                await self._meter.ping()
            except LedgerUnavailableError:
                await self._listeners.set_healthy(False)
            else:
                await self._listeners.set_healthy(True)
            await asyncio.sleep(_PING_EVERY_S)

    async def __del__(self) -> None:
        """Serve awaits this when it stops the replica."""
        if hasattr(self, "_watching"):
            self._watching.cancel()
            await self._listeners.drain()
            await self._path.finish_settling()
