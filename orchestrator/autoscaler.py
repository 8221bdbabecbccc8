"""Asking a cluster's autoscaler for resources, and whether it could ever supply them."""

import time
import uuid
from typing import Any

import ray
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import (
    DefaultAutoscalingCoordinator,
)
from ray.experimental.internal_kv import internal_kv_get_gcs_client

_REQUEST_SECONDS = 60  # A killed job's request lapses after this.
_ANSWER_SECONDS = 30


def may_autoscale() -> bool:
    """KubeRay and `ray up` name each node's group. A cluster that was started by hand has none."""
    return any(node["Labels"].get("ray.io/node-group") for node in ray.nodes())


class Autoscaler:
    def __init__(self) -> None:
        # Ray's public request is one for the whole cluster, and Ray Data would overwrite ours.
        self._requests = DefaultAutoscalingCoordinator(f"samestep-{uuid.uuid4().hex}")

    def ask(self, resource: str, count: int) -> None:
        """In place of what was asked before. It must be repeated, or it lapses."""
        self._requests.request_resources([{resource: 1}] * count, _REQUEST_SECONDS)

    def could_supply(self, resource: str, count: int) -> bool | None:
        """None if it does not say, as its first version does not, or if others ask too."""
        self.ask(resource, count)
        try:
            deadline, answers = time.monotonic() + _ANSWER_SECONDS, set[int]()
            # The first answer that we see is old, and the second may have crossed the question.
            while len(answers) < 3:
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.5)
                answers.add((state := _autoscaling_state()).autoscaler_state_version)
        finally:
            self._requests.cancel_request()
        refused = [
            (dict(some.request.resources_bundle), some.count)
            for constraint in state.infeasible_cluster_resource_constraints
            for some in constraint.resource_requests
        ]
        return False if refused == [({resource: 1}, count)] else None if refused else True


def _autoscaling_state() -> Any:
    reply = internal_kv_get_gcs_client().get_cluster_status()
    return GetClusterStatusReply.FromString(reply).autoscaling_state
