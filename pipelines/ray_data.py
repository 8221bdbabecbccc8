"""Running the cache's and the feed's functions as Ray Data pipelines."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray.data
from ray import cloudpickle
from ray.data._internal.execution.backpressure_policy import (
    ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
    BackpressurePolicy,
)
from ray.data._internal.execution.operators.map_operator import MapOperator
from ray.exceptions import RayError

from pipelines.errors import JobError, one_line
from pipelines.feed import Feed
from pipelines.retries import trust_addresses
from pipelines.storage import current_umask

_AHEAD_BYTES = 32 << 20  # at least, for each task that may run at once
_AHEAD_KEY, _BYTES_PER_TOKEN = "samestep_ahead_bytes", 8
_CPUS_PER_TASK, _MAX_RUNNING_TASKS = 8, 64
_FEED_CPUS = 0.5  # Workers leave half of the cluster's CPUs, but perhaps no whole one on any node.


def map_in_order(
    function: Callable[[Any], Any], items: Sequence[Any], retries: int
) -> Iterator[Any]:
    """A `Mapper` with a task for each item."""

    umask = current_umask()

    def apply(row: dict[str, bytes]) -> dict[str, bytes]:
        os.umask(umask)  # Otherwise it is that of whoever started the node.
        trust_addresses()
        # A user's mistake comes back as a result: Ray would wrap it and log it for every task.
        # So does a store's failure, which the request itself has already retried for minutes.
        try:
            result = function(cloudpickle.loads(row["item"]))
        except (JobError, OSError) as error:
            result = error
        return {"result": cloudpickle.dumps(result)}

    rows = [{"item": cloudpickle.dumps(item)} for item in items]
    dataset = _ordered(ray.data.from_items(rows, override_num_blocks=len(rows)))
    try:
        for row in dataset.map(apply, **_task_options(retries)).iter_rows():
            if isinstance(result := cloudpickle.loads(row["result"]), Exception):
                raise result
            yield result
    except RayError as error:
        raise JobError(
            f"A task that prepares the data failed: {one_line(getattr(error, 'cause', error))}. "
            f"One that dies is retried {retries} times, cluster.retries. The same command goes on."
        ) from None


def feed_dataset(
    feed: Feed, retries: int, on_error: Callable[[Exception], None]
) -> ray.data.Dataset:
    """A block of one row for each rank's stretch, in the turn in which an even split deals them.

    A task calls `on_error` with what it raises, which Ray would pass on only wrapped and as text.
    """

    def make_stretches(task: pa.Table) -> Iterator[pa.Table]:
        trust_addresses()
        try:
            for index in range(task["start"][0].as_py(), task["stop"][0].as_py()):
                yield from map(_wrapped, feed.stretch(index))
        except Exception as error:
            on_error(error)
            raise

    # From items, since a reading stage would run through the whole job before the first step.
    tasks = [{"start": task.start, "stop": task.stop} for task in feed.tasks]
    dataset = _ordered(ray.data.from_items(tasks, override_num_blocks=len(tasks)))
    dataset.context.target_max_block_size = 1  # so that Ray joins no rows
    task_tokens = tasks[0]["stop"] * feed.stretch_steps * feed.step_tokens
    dataset.context.set_config(_AHEAD_KEY, max(_AHEAD_BYTES, task_tokens * _BYTES_PER_TOKEN))
    dataset.context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [_WholeTasks])
    options = _task_options(retries, num_cpus=_FEED_CPUS)
    return dataset.map_batches(make_stretches, batch_size=None, batch_format="pyarrow", **options)


def stretches_in(shard: Any) -> Iterator[pa.Table]:
    """Of one rank's split of a `feed_dataset`."""
    for block in shard.iter_batches(batch_size=None, batch_format="pyarrow"):
        for row in block["stretch"]:
            yield pa.ipc.open_stream(row.as_buffer()).read_all()


def _wrapped(stretch: pa.Table) -> pa.Table:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), stretch.schema) as writer:
        writer.write(stretch)
    return pa.table({"stretch": pa.array([sink.getvalue().to_pybytes()], pa.large_binary())})


def feed_options() -> ray.data.ExecutionOptions:
    return ray.data.ExecutionOptions(preserve_order=True)


class _WholeTasks(BackpressurePolicy):
    """Keeps a feed a little ahead of training, by delaying tasks and never by pausing them.

    Ray's own policies pause a task between two outputs. It keeps its CPU meanwhile, so a training
    feed that is ahead starves the validation feed, and the job hangs.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        cpus = int(ray.cluster_resources().get("CPU", 0))
        self._tasks = max(1, min(cpus // _CPUS_PER_TASK, _MAX_RUNNING_TASKS))
        self._ahead = self._tasks * self._data_context.get_config(_AHEAD_KEY)

    def can_add_input(self, op: Any) -> bool:
        if not isinstance(op, MapOperator):
            return True
        running, held = op.num_active_tasks(), self._resource_manager.get_global_usage()
        if running < self._tasks and held.object_store_memory < self._ahead:
            return True
        if not running:
            time.sleep(0.05)  # With no task to wait for, Ray's scheduling loop would burn a core.
        return False


def _task_options(retries: int, **more: Any) -> dict[str, Any]:
    """Ray's default strategy prefers nodes without GPUs. Ray Data's own would spread over all."""
    return {"max_retries": retries, "scheduling_strategy": "DEFAULT", **more}


def _ordered(dataset: ray.data.Dataset) -> ray.data.Dataset:
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    # Ray would end a pipeline that gives nothing for 30 minutes, as in a long evaluation.
    dataset.context.execution_no_progress_timeout_s = -1
    return dataset
