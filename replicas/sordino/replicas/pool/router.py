"""Gives Ray Serve the choices of `routing`. It runs in the caller's process."""

import random
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from sordino.replicas.pool.routing import preferences
from sordino.replicas.protocol.request import EngineRequest


class TenantRouter(RequestRouter):
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request:  # or Serve would ask again and again, with no pause
            pending_request.routing_context.should_backoff = True
        if (request := _engine_request(pending_request)) is None:
            return [random.sample(candidate_replicas, len(candidate_replicas))]
        by_id = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        order = preferences(request.owner, request.route, by_id)
        # At once, so that the rest of a burst counts it, and in case the replica never answers.
        self._note(request, by_id[order[0]].replica_id)
        return [[by_id[replica]] for replica in order]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        if request := _engine_request(pending_request):
            self._note(request, replica_id)

    def _note(self, request: EngineRequest, replica_id: ReplicaID) -> None:
        request.route.replica = replica_id.unique_id
        request.route.was_replaced = lambda: (
            bool(self.curr_replicas) and replica_id not in self.curr_replicas
        )


def _engine_request(pending: PendingRequest | None) -> EngineRequest | None:
    first = pending.args[0] if pending and pending.args else None
    return first if isinstance(first, EngineRequest) else None
