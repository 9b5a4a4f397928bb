"""Which replica serves a request. It follows another tenant's load only behind a gate."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial

from sordino.replicas.protocol.request import Route, Spill

_UNEVENNESS = 1.25  # how far past an even share of alike requests one of its replicas may go
_MOST_SPILLED = 50_000
_KEPT, _FORGOTTEN_S = 0.996, 0.001  # of a silent replica's load, at each update


class Spillway:
    """The replicas' loads, by which a request that would be late on its own replica moves."""

    def __init__(self) -> None:
        self.busy_s: dict[str, float] = {}  # as replicas last said, plus what was sent since
        self._spilled_to: dict[str, str] = {}  # by conversation, since its cache is there now

    def update(self, posted_s: dict[str, float]) -> None:
        """Take in the loads that replicas have posted.

        A replica that was sent work and says nothing may hang, so it is not taken for idle.
        """
        silent_s = {name: s * _KEPT for name, s in self.busy_s.items() if s > _FORGOTTEN_S}
        self.busy_s = silent_s | posted_s

    def guide(self, route: Route) -> None:
        """Let this spillway choose the route's replica, if its request may spill."""
        if route.spill:
            route.choose = partial(self.choose, route.conversation, route.spill)

    def choose(self, conversation: str, spill: Spill, order: list[str]) -> str:
        """Return the request's own replica, unless it would be late there and sooner elsewhere."""
        last = self._spilled_to.pop(conversation, None)
        chosen = last if last in order and last and spill.saved_s else order[0]
        if (own_s := self.busy_s.get(chosen, 0)) > spill.patience_s:
            idlest = min(order, key=lambda replica: self.busy_s.get(replica, 0))
            if self.busy_s.get(idlest, 0) + spill.saved_s < own_s:
                chosen = idlest
        self.busy_s[chosen] = self.busy_s.get(chosen, 0) + spill.work_s
        if chosen != order[0]:
            self._spilled_to[conversation] = chosen
            if len(self._spilled_to) > _MOST_SPILLED:
                del self._spilled_to[next(iter(self._spilled_to))]
        return chosen


def ranked(key: str, replicas: Iterable[str]) -> list[str]:
    """Order the replicas for a key, by rendezvous hashing.

    Adding or removing a replica leaves the order of the others alone.
    """
    return sorted(replicas, key=lambda r: hashlib.blake2b(f"{r}\n{key}".encode()).digest())


def placement(owner: str, load: float, target_streams: int, replicas: Iterable[str]) -> list[str]:
    """Return an owner's own replicas: as many as its load needs."""
    return ranked(owner, replicas)[: max(1, math.ceil(load / target_streams))]


def preferences(owner: str, route: Route, replicas: Collection[str]) -> list[str]:
    """Return every replica, with the best for this request first."""
    if len(replicas) == 1 and not route.choose:
        return [*replicas]
    own = placement(owner, route.load, route.target_streams, replicas)
    busy = Counter(each.replica for each in route.alike if each is not route)
    # Many requests can start alike, as when one instruction precedes a batch of documents.
    room = max(route.target_streams, _UNEVENNESS * (busy.total() + 1) / max(1, len(own)))
    order = sorted(ranked(route.conversation, own), key=lambda replica: busy[replica] >= room)
    order += [replica for replica in ranked(owner, replicas) if replica not in own]
    if route.choose and not route.failed and order:
        order.insert(0, order.pop(order.index(route.choose(order))))
    last_failure = {replica: n for n, replica in enumerate(route.failed)}
    return sorted(order, key=lambda replica: last_failure.get(replica, -1))
