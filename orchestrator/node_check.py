"""Whether every node that may get work sees the job's files and its model."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator import hub
from pipelines.errors import InputError, JobError, one_line
from pipelines.places import Place
from pipelines.remote import RemotePath, S3Path
from pipelines.storage import remove, write_text

_ANSWER_SECONDS = 120


def check_nodes(
    folders: Mapping[str, Place], inputs: Mapping[str, Place], *, this_one_too: bool
) -> None:
    """Both go by the job's key. It also waits until Ray has noticed any node that has died."""
    nodes = _nodes_with("CPU", this_one_too)
    if not nodes:
        return
    # A folder of the same name may exist on each node's own disk, so each must show a new file.
    signs = {key: folder / f".{uuid.uuid4().hex}.partial" for key, folder in folders.items()}
    with ExitStack() as stack:
        for sign in signs.values():
            write_text(sign, "")
            stack.callback(remove, sign)
        for node, unseen in _ask(nodes, partial(_first_unseen, {**signs, **inputs})):
            if unseen:
                raise _refusal(unseen, {**folders, **inputs}[unseen], node)


def check_hub(name: str, revision: str | None, resource: str, *, this_one_too: bool) -> None:
    """Refuse a model whose weights some node that has the resource could not download."""
    nodes = _nodes_with(resource, this_one_too)
    for node, refusal in _ask(nodes, partial(_hubs_refusal, name, revision)):
        if refusal:
            raise InputError(
                f"{refusal} That is so on the node {node}, whose workers have the environment in "
                "which Ray was started there."
            )


def _nodes_with(resource: str, this_one_too: bool) -> list[dict[str, Any]]:
    here = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"] and resource in node["Resources"]]
    return [node for node in nodes if this_one_too or node["NodeID"] != here]


def _ask(
    nodes: Sequence[dict[str, Any]], question: Callable[[], str | None]
) -> Iterator[tuple[str, str | None]]:
    """Yield the address and the answer of each node that gives one."""
    task = ray.remote(num_cpus=0, max_retries=0)(_call)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = [task.options(scheduling_strategy=place).remote(question) for place in places]
    if answers:
        ray.wait(answers, num_returns=len(answers), timeout=_ANSWER_SECONDS)
    for node, answer in zip(nodes, answers, strict=True):
        address = node["NodeManagerAddress"]
        try:
            result = ray.get(answer, timeout=0)
        except RayTaskError as error:
            raise InputError(
                f"The node {address} cannot run Samestep: {one_line(error.cause)}. Install it "
                "there, or use `samestep submit`."
            ) from None
        except RayError:
            continue  # A node that has died gets no work.
        yield address, result


def _call(question: Callable[[], str | None]) -> str | None:
    return question()


def _hubs_refusal(name: str, revision: str | None) -> str | None:
    try:
        hub.require_weights(name, revision, "model.pretrained")
    except (JobError, OSError) as error:
        return str(error)
    return None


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
