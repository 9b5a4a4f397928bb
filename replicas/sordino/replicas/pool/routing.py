"""Which replica serves a request. It follows the request's own tenant and never another's load."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterable

from sordino.replicas.protocol.request import Route

_UNEVENNESS = 1.25  # how far past an even share of alike requests one of its replicas may go


def ranked(key: str, replicas: Iterable[str]) -> list[str]:
    """Rendezvous hashing: adding or removing a replica leaves the order of the others alone."""
    return sorted(replicas, key=lambda r: hashlib.blake2b(f"{r}\n{key}".encode()).digest())


def placement(owner: str, load: float, target_streams: int, replicas: Iterable[str]) -> list[str]:
    return ranked(owner, replicas)[: max(1, math.ceil(load / target_streams))]


def preferences(owner: str, route: Route, replicas: Collection[str]) -> list[str]:
    """Every replica, best first."""
    own = placement(owner, route.load, route.target_streams, replicas)
    busy = Counter(each.replica for each in route.alike if each is not route)
    # Many requests can start alike, as when one instruction precedes a batch of documents.
    room = max(route.target_streams, _UNEVENNESS * (busy.total() + 1) / max(1, len(own)))
    order = sorted(ranked(route.conversation, own), key=lambda replica: busy[replica] >= room)
    order += [replica for replica in ranked(owner, replicas) if replica not in own]
    last_failure = {replica: n for n, replica in enumerate(route.failed)}
    return sorted(order, key=lambda replica: last_failure.get(replica, -1))
