"""Chooses a Ray replica for each request. Ray Serve runs this in the front's process."""

import random
from collections import defaultdict
from typing import Any

from ray.serve.request_router import (
    FIFOMixin,
    PendingRequest,
    ReplicaID,
    RequestRouter,
    RunningReplica,
)

from gateway.affinity import Affinity
from gateway.generation import Generation
from gateway.workers.protocol import Job


class ConversationRouter(FIFOMixin, RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._affinity = Affinity[ReplicaID]()
        self._open = defaultdict[ReplicaID, set[str]](set)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Ray takes the least busy replica of the first group that has room."""
        if not pending_request:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        loads = {it.replica_id: len(self._open.get(it.replica_id, ())) for it in candidate_replicas}
        generation = _generation_of(pending_request)
        home = generation and self._affinity.home(generation, loads)
        shuffled = random.sample(candidate_replicas, len(candidate_replicas))  # To break ties.
        return [[it for it in shuffled if it.replica_id == home], shuffled]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        if generation := _generation_of(pending_request):
            self._affinity.note(generation, replica_id)
            self._open[replica_id].add(pending_request.metadata.internal_request_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._open[replica_id].discard(internal_request_id)
        if not self._open[replica_id]:
            del self._open[replica_id]


def _generation_of(request: PendingRequest) -> Generation | None:
    return next((each.generation for each in request.args if isinstance(each, Job)), None)
