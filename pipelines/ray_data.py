"""Running the cache's and the feed's functions as Ray Data pipelines."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray.data
from ray import cloudpickle

from pipelines.errors import JobError
from pipelines.feed import Feed

FEED_TASK_CPUS = 0.5
_FEED_BUFFER_BYTES = 256 << 20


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

    def make_stretch(batch: pa.Table) -> pa.Table:
        return feed.stretch(batch["id"][0].as_py())

    return (
        _ordered(ray.data.range(feed.stretches, override_num_blocks=feed.stretches))
        .map_batches(make_stretch, batch_size=1, batch_format="pyarrow", num_cpus=FEED_TASK_CPUS)
        .repartition(target_num_rows_per_block=feed.stretch_steps, strict=True)
    )


def feed_options() -> ray.data.ExecutionOptions:
    """Ray would otherwise run ahead of training until the object store is full."""
    limits = ray.data.ExecutionResources.for_limits(object_store_memory=_FEED_BUFFER_BYTES)
    return ray.data.ExecutionOptions(preserve_order=True, resource_limits=limits)


def _ordered(dataset: ray.data.Dataset) -> ray.data.Dataset:
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    return dataset
