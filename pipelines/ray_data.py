"""Running the cache's and the feed's functions as Ray Data pipelines."""

import time
from collections.abc import Callable, Iterator, Sequence
from math import ceil
from typing import Any

import pyarrow as pa
import ray.data
from ray import cloudpickle
from ray.data._internal.execution.backpressure_policy import (
    ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
    BackpressurePolicy,
)
from ray.data._internal.execution.operators.map_operator import MapOperator

from pipelines.errors import JobError
from pipelines.feed import Feed

MAX_FEED_TASKS = 2048
_BLOCK_BYTES = 4 << 20
_AHEAD_BYTES = 32 << 20  # for each task that may run at once
_CPUS_PER_TASK, _MAX_RUNNING_TASKS = 8, 32


def map_in_order(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """A `Mapper` with a task for each item."""

    def apply(row: dict[str, bytes]) -> dict[str, bytes]:
        # A user's mistake comes back as a result: Ray would wrap it and log it for every task.
        try:
            result = function(cloudpickle.loads(row["item"]))
        except JobError as error:
            result = error
        return {"result": cloudpickle.dumps(result)}

    rows = [{"item": cloudpickle.dumps(item)} for item in items]
    results = _ordered(ray.data.from_items(rows, override_num_blocks=len(rows))).map(apply)
    for row in results.iter_rows():
        if isinstance(result := cloudpickle.loads(row["result"]), JobError):
            raise result
        yield result


def feed_dataset(feed: Feed) -> ray.data.Dataset:
    """Blocks of one rank's rows each, in the turn in which an even split hands them out."""

    def make_stretches(task: pa.Table) -> Iterator[pa.Table]:
        yield from map(feed.stretch, range(task["start"][0].as_py(), task["stop"][0].as_py()))

    # From items, since a reading stage would run through the whole job before the first step.
    each = ceil(feed.stretches / MAX_FEED_TASKS)
    starts = range(0, feed.stretches, each)
    tasks = [{"start": start, "stop": min(start + each, feed.stretches)} for start in starts]
    dataset = _ordered(ray.data.from_items(tasks, override_num_blocks=len(tasks)))
    dataset.context.target_max_block_size = _BLOCK_BYTES
    dataset.context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [_WholeTasks])
    stretches = dataset.map_batches(make_stretches, batch_size=None, batch_format="pyarrow")
    # Without `strict`, Ray cuts the blocks inside the task that makes them.
    return stretches.repartition(target_num_rows_per_block=feed.stretch_steps, strict=False)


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

    def can_add_input(self, op: Any) -> bool:
        if not isinstance(op, MapOperator):
            return True
        running, held = op.num_active_tasks(), self._resource_manager.get_global_usage()
        if running < self._tasks and held.object_store_memory < _AHEAD_BYTES * self._tasks:
            return True
        if not running:
            time.sleep(0.05)  # With no task to wait for, Ray's scheduling loop would burn a core.
        return False


def _ordered(dataset: ray.data.Dataset) -> ray.data.Dataset:
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    return dataset
