"""Gives Ray Serve the choices of `routing`. It runs in the caller's process."""

import random
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from sordino.replicas.job import Job
from sordino.replicas.routing import preferences


class TenantRouter(RequestRouter):
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request:  # or Serve would ask again and again, with no pause
            pending_request.routing_context.should_backoff = True
        if (job := _job(pending_request)) is None:
            return [random.sample(candidate_replicas, len(candidate_replicas))]
        by_id = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        order = preferences(job.owner, job.route, by_id)
        # At once, so that the rest of a burst counts it, and in case the replica never answers.
        self._note(job, by_id[order[0]].replica_id)
        return [[by_id[replica]] for replica in order]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        if job := _job(pending_request):
            self._note(job, replica_id)

    def _note(self, job: Job, replica_id: ReplicaID) -> None:
        job.route.replica = replica_id.unique_id
        job.route.was_replaced = lambda: (
            bool(self.curr_replicas) and replica_id not in self.curr_replicas
        )


def _job(request: PendingRequest | None) -> Job | None:
    return (
        request.args[0] if request and request.args and isinstance(request.args[0], Job) else None
    )
