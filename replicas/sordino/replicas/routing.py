"""Which replica serves a job. It follows the job's own tenant and never another's load."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

_UNEVENNESS = 1.25  # how far past an even share of alike jobs one of its replicas may go


@dataclass(eq=False, slots=True)
class Route:
    """A job's way to its replicas, which the front fills in as it goes."""

    conversation: str = ""
    load: float = 1  # the tenant's, in streams
    target_streams: int = 1  # for each replica
    alike: Collection["Route"] = ()  # of the jobs in flight that have the same conversation
    replica: str | None = None
    was_replaced: Callable[[], bool] | None = None  # None until there is a replica to choose
    failed: list[str] = field(default_factory=list)
    disrupted: bool = False  # a replica failed, or there was none

    def __reduce__(self) -> tuple[type["Route"], tuple[()]]:
        return Route, ()  # a replica has no use for it


def ranked(key: str, replicas: Iterable[str]) -> list[str]:
    """Rendezvous hashing: adding or removing a replica leaves the order of the others alone."""
    return sorted(replicas, key=lambda r: hashlib.blake2b(f"{r}\n{key}".encode()).digest())


def placement(owner: str, load: float, target_streams: int, replicas: Iterable[str]) -> list[str]:
    return ranked(owner, replicas)[: max(1, math.ceil(load / target_streams))]


def preferences(owner: str, route: Route, replicas: Collection[str]) -> list[str]:
    """Every replica, best first."""
    own = placement(owner, route.load, route.target_streams, replicas)
    busy = Counter(each.replica for each in route.alike if each is not route)
    # Many jobs can start alike, as when one instruction precedes a batch of documents.
    room = max(route.target_streams, _UNEVENNESS * (busy.total() + 1) / max(1, len(own)))
    order = sorted(ranked(route.conversation, own), key=lambda replica: busy[replica] >= room)
    order += [replica for replica in ranked(owner, replicas) if replica not in own]
    return sorted(order, key=lambda replica: replica in route.failed)
