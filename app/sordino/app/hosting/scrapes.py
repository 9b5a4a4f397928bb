"""Any of a machine's ingress processes may get a scrape, so it answers for them all."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import ray
from ray import serve

from sordino.app.hosting.link import RemoteError
from sordino.app.hosting.peers import Peer, Peers
from sordino.app.telemetry.metrics import Metrics, joined_scrape

_PATIENCE_S = 2


class SharedScrapes(Peer):
    metrics: Metrics | None = None  # until its ingress has started

    async def start(self) -> None:
        own = serve.get_replica_context().deployment
        handle = serve.get_deployment_handle(own, _check_exists=False)
        self._others = Peers(handle, ray.get_runtime_context().get_node_id())
        await self._serve_links(self._answer)

    async def scrape(self) -> bytes:
        pickles = await asyncio.gather(self._own(), *map(self._ask, self._others.listed))
        return await asyncio.to_thread(joined_scrape, filter(None, pickles))

    async def _own(self) -> bytes:
        process = str(serve.get_replica_context().rank.local_rank)
        return await asyncio.to_thread(self.metrics.pickled, process) if self.metrics else b""

    async def _answer(self, _request: None) -> AsyncGenerator[tuple[bytes, bool], None]:
        yield await self._own(), False

    async def _ask(self, other: str) -> bytes:
        """One that is frozen or gone leaves out only its own series."""
        with suppress(OSError, KeyError, RemoteError):
            async with (
                asyncio.timeout(_PATIENCE_S),
                aclosing(self._others.call(other, None)) as call,
            ):
                return bytes(await anext(call))
        return b""
