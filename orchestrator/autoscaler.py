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
_ROUNDS = 3  # of the autoscaler, after which its answer is surely to the latest request


def may_autoscale() -> bool:
    """KubeRay and `ray up` name each node's group. A cluster that was started by hand has none."""
    return any(node["Labels"].get("ray.io/node-group") for node in ray.nodes())


class Autoscaler:
    def __init__(self) -> None:
        # Ray's public request is one for the whole cluster, and Ray Data would overwrite ours.
        self._requests = DefaultAutoscalingCoordinator(f"samestep-{uuid.uuid4().hex}")
        self._share, self._changed = 1.0, 0

    def ask(self, resource: str, count: int) -> None:
        """In place of what was asked before. It must be repeated, or it lapses."""
        self._requests.request_resources([{resource: 1}] * count, _REQUEST_SECONDS)

    def ask_up_to(self, resource: str, count: int) -> None:
        """A request is granted whole or not at all, so this halves one that is refused."""
        state = _autoscaling_state()
        if (
            _round(state) >= self._changed + _ROUNDS
            and state.infeasible_cluster_resource_constraints
        ):
            self._share, self._changed = max(self._share / 2, 1 / max(1, count)), _round(state)
        self.ask(resource, round(count * self._share))

    def withdraw(self) -> None:
        self._requests.cancel_request()
        self._share, self._changed = 1.0, _round(_autoscaling_state())

    def could_supply(self, resource: str, count: int) -> bool | None:
        """None if it does not say, as its first version does not, or if others ask too."""
        self.ask(resource, count)
        try:
            deadline, rounds = time.monotonic() + _ANSWER_SECONDS, set[int]()
            while len(rounds) <= _ROUNDS:
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.5)
                rounds.add(_round(state := _autoscaling_state()))
        finally:
            self.withdraw()
        refused = [
            (dict(some.request.resources_bundle), some.count)
            for constraint in state.infeasible_cluster_resource_constraints
            for some in constraint.resource_requests
        ]
        return False if refused == [({resource: 1}, count)] else None if refused else True


def _round(state: Any) -> int:
    return int(state.last_seen_cluster_resource_state_version)


def _autoscaling_state() -> Any:
    reply = internal_kv_get_gcs_client().get_cluster_status()
    return GetClusterStatusReply.FromString(reply).autoscaling_state
