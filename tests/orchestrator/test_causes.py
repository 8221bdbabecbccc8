"""A failure's message gives what was seen. The texts are those that Ray 2.61 and gloo gave."""

import os

import pytest
from ray.core.generated.common_pb2 import ActorDiedErrorContext
from ray.exceptions import ActorDiedError, OutOfMemoryError

from orchestrator.faults import Fault, judge
from orchestrator.post_mortem import WorkerProcess, _examine
from pipelines.remote import Refused
from tests.support import write_lines

DIED = (
    "Worker exit type: SYSTEM_ERROR Worker exit detail: Worker unexpectedly exits with a "
    "connection error code 2. End of file. Some common causes include: (1) the process was killed "
    "by the OOM killer due to high memory usage, (2) ray stop --force was called"
)
REFUSED = (
    "Gloo connectFullMesh failed with [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:152] "
    "timed out connecting: SO_ERROR: Connection refused, remote=[127.0.1.1]:32662"
)
MONITOR = (
    "5 worker(s) were killed due to the node running low on memory. Memory on the node "
    "(IP: 127.0.0.1, ID: a0a1) was 6.33GB used / 23.54GB limit (0.268752)"
)


def died(text):
    return ActorDiedError(ActorDiedErrorContext(error_message=text, actor_id=bytes(16)))


@pytest.mark.parametrize(
    ("error", "seen", "is_retried"),
    [
        (died(DIED), "connection error code 2. End of file", True),
        (RuntimeError(REFUSED), "Connection refused, remote=[127.0.1.1]:32662", True),
        (Refused("s3://a/b could not be read: ACCESS_DENIED."), "ACCESS_DENIED", False),
    ],
)
def test_memory_is_not_blamed_without_a_sign_of_it(error, seen, is_retried):
    failure = judge(error)
    assert seen in str(failure)
    assert "memory" not in str(failure)
    assert isinstance(failure, Fault) == is_retried


@pytest.mark.parametrize("error", [OutOfMemoryError(MONITOR), died(MONITOR)])
def test_ray_s_memory_monitor_is_named_with_its_figures(error):
    message = str(judge(error))
    assert "Lower batch.micro_tokens" in message
    assert "memory monitor killed it, with 6.33GB of the node's 23.54GB in use" in message


@pytest.mark.parametrize(("kills", "blames_memory"), [(2, False), (3, True)])
def test_only_a_new_kill_by_the_kernel_is_put_down_to_memory(tmp_path, kills, blames_memory):
    counter = write_lines(tmp_path / "memory.events", ["oom 9", f"oom_kill {kills}"])
    worker = WorkerProcess(1, "node", "10.0.0.2", os.getpid(), None, counter, memory_kills=2)
    assert ("Lower batch.micro_tokens" in str(_examine([worker], are_dead=True))) == blames_memory
