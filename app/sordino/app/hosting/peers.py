"""A deployment's running replicas, as Serve's controller lists them, and a link to each."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from sordino.app.hosting.identity import own_identity
from sordino.app.hosting.link import CallerLink, Endpoint, Handler, LinkServer
from sordino.app.hosting.ray_internals import (
    ListedReplica,
    bind_serves_port_to_the_node,
    watch_replicas,
)
from sordino.app.hosting.roster import RayRoster
from sordino.metering.bound.tasks import spawn

_SILENT_S = 3
_BROADCAST_S = 10

bind_serves_port_to_the_node()  # here, since every replica imports this before Serve opens it


class Peer:
    """What a deployment needs so that `Peers` can call it."""

    _links: LinkServer
    _has_model_clock = False

    async def _serve_links(self, handler: Handler) -> None:
        self._links = LinkServer(handler, own_identity(), RayRoster())
        await self._links.start(ray.util.get_node_ip_address())

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Return where links reach this replica. Serve asks once, and lists it for all to see."""
        return {"endpoint": self._links.endpoint._asdict(), "is_clocked": self._has_model_clock}

    async def wake(self) -> None:
        """Do nothing. A call that waits for a replica is what makes Serve start one."""


class Peers:
    """The links to a deployment's other replicas, or with `node` to those on that node alone."""

    def __init__(self, handle: DeploymentHandle[Any], node: str | None = None) -> None:
        # First, since it raises outside a replica, where asking for the controller would start Ray.
        self._caller = serve.get_replica_context().replica_id.unique_id
        self._handle, self._node = handle, node
        self._endpoints: dict[str, Endpoint] = {}
        self.clocked: Collection[str] = ()  # those that keep a model clock
        self._links: dict[str, CallerLink] = {}
        self._has_any = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._waking: asyncio.Task[None] | None = None
        self._listing = watch_replicas(handle, self._caller, self._update)

    @property
    def listed(self) -> Collection[str]:
        return self._endpoints.keys()

    async def running(self) -> Collection[str]:
        """Return the ids of the running replicas, waiting until there is one."""
        while not self._endpoints:
            if self._waking is None or self._waking.done():
                self._waking = spawn(self._tasks, self._wake())
            await asyncio.shield(self._waking)
        return self.listed

    def call(self, replica: str, request: object) -> AsyncGenerator[Any, None]:
        return self.link(replica).call(request)

    def link(self, replica: str) -> CallerLink:
        if self._links[replica].is_closed:
            self._connect(replica)
        return self._links[replica]

    def _connect(self, replica: str) -> None:
        self._links[replica] = CallerLink(self._endpoints[replica], own_identity(), RayRoster())

    async def _wake(self) -> None:
        await self._handle.wake.remote()
        with suppress(TimeoutError):  # it may have been answered by one that was leaving
            await asyncio.wait_for(self._has_any.wait(), 1)

    def _update(self, listed: list[ListedReplica]) -> None:
        found = {
            each.id: each.metadata
            for each in listed
            if each.metadata and each.id != self._caller and self._node in (None, each.node_id)
        }
        self._endpoints = {name: Endpoint(**each["endpoint"]) for name, each in found.items()}
        self.clocked = [name for name, each in found.items() if each["is_clocked"]]
        for replica in self._links.keys() - self._endpoints.keys():
            spawn(self._tasks, _retire(self._links.pop(replica)))
        for replica in self._endpoints.keys() - self._links.keys():
            self._connect(replica)
        if self._endpoints:
            self._has_any.set()
        else:
            self._has_any.clear()


async def ask_all(handle: DeploymentHandle[Any], method: str, *args: object) -> list[Any]:
    """Call a method of every replica, and return the answers, or none if any replica hangs.

    It goes through Serve, which is slow.
    """
    with suppress(Exception):  # Serve raises when there are none
        asked = handle.broadcast(method, *args)
        answers = await asked.results_async(timeout_s=_BROADCAST_S, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]
    return []


async def _retire(link: CallerLink) -> None:
    """Close the link to a replica that is no longer listed, once it is idle or silent.

    A draining replica goes on sending, and a node that vanishes closes no connection.
    """
    now = asyncio.get_running_loop().time
    since_s = now()
    while link.calls and now() - max(since_s, link.heard_s) < _SILENT_S:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    link.close()
