"""Any of a machine's ingress processes may get a scrape, so it answers for them all."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from types import SimpleNamespace

import ray
from msgspec import msgpack
from prometheus_client import Metric, generate_latest
from ray import serve

from sordino.app.hosting.link import RemoteError
from sordino.app.hosting.peers import Peer, Peers
from sordino.app.hosting.ray_internals import unchecked_handle
from sordino.app.telemetry.metrics import Metrics

_PATIENCE_S = 2

_Sample = tuple[str, dict[str, str], float]  # its name, labels and value
_Family = tuple[str, str, str, list[_Sample]]  # its name, help text, type and samples


class SharedScrapes(Peer):
    metrics: Metrics | None = None  # until its ingress has started

    async def start(self) -> None:
        own = serve.get_replica_context().deployment
        handle = unchecked_handle(own)
        self._others = Peers(handle, ray.get_runtime_context().get_node_id())
        await self._serve_links(self._answer)

    async def scrape(self) -> bytes:
        parts = await asyncio.gather(self._own(), *map(self._ask, self._others.listed))
        return await asyncio.to_thread(_joined, filter(None, parts))

    async def _own(self) -> bytes:
        process = str(serve.get_replica_context().rank.local_rank)
        return await asyncio.to_thread(_encoded, self.metrics, process) if self.metrics else b""

    async def _answer(self, _request: None) -> AsyncGenerator[tuple[bytes, bool], None]:
        yield await self._own(), False

    async def _ask(self, other: str) -> bytes:
        """Return another process's series, or none if it is frozen or gone."""
        with suppress(OSError, KeyError, RemoteError):
            async with (
                asyncio.timeout(_PATIENCE_S),
                aclosing(self._others.call(other, None)) as call,
            ):
                return bytes(await anext(call))
        return b""


def _encoded(metrics: Metrics, process: str) -> bytes:
    """Encode one process's metrics. Each has series of its own, since any may restart."""
    families: list[_Family] = []
    for family in metrics.families():
        samples = [(s.name, s.labels | {"process": process}, s.value) for s in family.samples]
        families.append((family.name, family.documentation, family.type, samples))
    return msgpack.encode(families)


def _joined(parts: Iterable[bytes]) -> bytes:
    families: dict[str, Metric] = {}
    for part in parts:
        for name, about, kind, samples in msgpack.decode(part, type=list[_Family]):
            family = families.setdefault(name, Metric(name, about, kind))
            for sample_name, labels, value in samples:
                family.add_sample(sample_name, labels, value)
    return generate_latest(SimpleNamespace(collect=families.values))
