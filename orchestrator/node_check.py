"""Whether every node that may get work sees the job's files."""

import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipelines.errors import InputError, one_line
from pipelines.places import Place
from pipelines.remote import RemotePath, S3Path
from pipelines.storage import remove, write_text

_ANSWER_SECONDS = 120


def check_nodes(folders: Mapping[str, Place], inputs: Mapping[str, Place]) -> None:
    """Both go by the job's key. It also waits until Ray has noticed any node that has died."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [
        n for n in ray.nodes() if n["Alive"] and n["NodeID"] != here and "CPU" in n["Resources"]
    ]
    if not nodes:
        return
    # A folder of the same name may exist on each node's own disk, so each must show a new file.
    signs = {key: folder / f".{uuid.uuid4().hex}.partial" for key, folder in folders.items()}
    look = ray.remote(num_cpus=0, max_retries=0)(_first_unseen)
    with ExitStack() as stack:
        for sign in signs.values():
            write_text(sign, "")
            stack.callback(remove, sign)
        answers = [
            look.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote({**signs, **inputs})
            for node in nodes
        ]
        ray.wait(answers, num_returns=len(answers), timeout=_ANSWER_SECONDS)
    for node, answer in zip(nodes, answers, strict=True):
        with suppress(RayError):  # A node that has died gets no work.
            try:
                unseen = ray.get(answer, timeout=0)
            except RayTaskError as error:
                raise InputError(
                    f"The node {node['NodeManagerAddress']} cannot run Samestep: "
                    f"{one_line(error.cause)}. Install it there, or use `samestep submit`."
                ) from None
            if unseen:
                raise _refusal(unseen, {**folders, **inputs}[unseen], node["NodeManagerAddress"])


def _first_unseen(places: Mapping[str, Place]) -> str | None:
    for key, place in places.items():
        try:
            if not place.exists():
                return key
        except OSError:
            return key
    return None


def _refusal(key: str, place: Place, node: str) -> InputError:
    if isinstance(place, S3Path):
        fix = "Give every node the credentials and the AWS_ENDPOINT_URL that this one has."
    elif isinstance(place, RemotePath):
        fix = "Give every node the network and the credentials that this one has."
    else:
        fix = "Use a folder that every node mounts at that path, or s3://."
    return InputError(f"{key}: the node {node} cannot see {place}. {fix}")
