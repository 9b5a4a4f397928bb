"""A deployment's running replicas, as Serve's controller lists them, and a link to each."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from sordino.app.hosting.identity import own_identity
from sordino.app.hosting.link import CallerLink, Endpoint, Handler, LinkServer
from sordino.app.hosting.roster import RayRoster
from sordino.app.hosting.serves_port import bind_serves_port_to_the_node
from sordino.metering.bound.tasks import spawn

_SILENT_S = 3
_BROADCAST_S = 10

bind_serves_port_to_the_node()  # here, since every replica imports this before Serve opens it


class Peer:
    """What a deployment needs so that `Peers` can call it."""

    _links: LinkServer

    async def _serve_links(self, handler: Handler) -> None:
        self._links = LinkServer(handler, own_identity(), RayRoster())
        await self._links.start(ray.util.get_node_ip_address())

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve asks once, and lists the answer with the replica. It holds no secret."""
        return self._links.endpoint._asdict()

    async def wake(self) -> None:
        """A call that waits for a replica is what makes Serve start one."""


class Peers:
    def __init__(self, handle: DeploymentHandle[Any], node: str | None = None) -> None:
        """With `node`, only those on that one."""
        # First, since it raises outside a replica, where asking for the controller would start Ray.
        self._caller = serve.get_replica_context().replica_id.unique_id
        self._handle, self._node = handle, node
        self._endpoints: dict[str, Endpoint] = {}
        self._links: dict[str, CallerLink] = {}
        self._has_any = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._waking: asyncio.Task[None] | None = None
        self._listing = LongPollClient(
            _get_global_client()._controller,  # type: ignore[union-attr]
            {(LongPollNamespace.DEPLOYMENT_TARGETS, handle.deployment_id): self._update},  # type: ignore[dict-item]
            asyncio.get_running_loop(),
            f"{self._caller}:{handle.deployment_name}",
        )

    @property
    def listed(self) -> Collection[str]:
        return self._endpoints.keys()

    async def running(self) -> Collection[str]:
        """Waits until there is one."""
        while not self._endpoints:
            if self._waking is None or self._waking.done():
                self._waking = spawn(self._tasks, self._wake())
            await asyncio.shield(self._waking)
        return self.listed

    def call(self, replica: str, request: object) -> AsyncGenerator[Any, None]:
        if self._links[replica].is_closed:
            self._connect(replica)
        return self._links[replica].call(request)

    def _connect(self, replica: str) -> None:
        self._links[replica] = CallerLink(self._endpoints[replica], own_identity(), RayRoster())

    async def _wake(self) -> None:
        await self._handle.wake.remote()
        with suppress(TimeoutError):  # it may have been answered by one that was leaving
            await asyncio.wait_for(self._has_any.wait(), 1)

    def _update(self, targets: Any) -> None:
        listed = {e.replica_id.unique_id: e for e in targets.running_replicas if e.replica_metadata}
        self._endpoints = {
            name: Endpoint(**each.replica_metadata)
            for name, each in listed.items()
            if name != self._caller and self._node in (None, each.node_id)
        }
        for replica in self._links.keys() - self._endpoints.keys():
            spawn(self._tasks, _retire(self._links.pop(replica)))
        for replica in self._endpoints.keys() - self._links.keys():
            self._connect(replica)
        (self._has_any.set if self._endpoints else self._has_any.clear)()


async def ask_all(handle: DeploymentHandle[Any], method: str, *args: object) -> list[Any]:
    """The replicas' answers, or none if any hangs. It goes through Serve, which is slow."""
    with suppress(Exception):  # Serve raises when there are none
        asked = handle.broadcast(method, *args)
        answers = await asked.results_async(timeout_s=_BROADCAST_S, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]
    return []


async def _retire(link: CallerLink) -> None:
    """A draining replica goes on sending. A node that vanishes closes no connection."""
    now = asyncio.get_running_loop().time
    since_s = now()
    while link.calls and now() - max(since_s, link.heard_s) < _SILENT_S:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    link.close()
