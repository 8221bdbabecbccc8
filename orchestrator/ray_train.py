"""The loop on Ray Train's workers, fed by Ray Data."""

import ipaddress
import shutil
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import ray
import ray.train
import torch
from ray.train import DataConfig, FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer

from orchestrator.local_ray import usable_cpus
from orchestrator.ray_backend import FileStoreConfig
from orchestrator.terminal import quiet_libraries
from orchestrator.training.loop import Assignment, train
from orchestrator.training.ranks import Ranks
from pipelines.errors import InputError, JobError, one_line
from pipelines.feed import Batch, Feed
from pipelines.ray_data import feed_dataset, feed_options
from pipelines.storage import write_text

# By default glibc gives each large tensor back to the kernel, and page faults dominate a CPU step.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "MALLOC_ARENA_MAX": "1",
}
_AWAITED = "awaited"  # a file that is there for as long as the driver waits for the workers


def ray_trainer(
    assignment: Assignment, feeds: dict[str, Feed], workers: int | None, log: Path
) -> Callable[[], None]:
    scaling = _scaling(workers)
    feeds = {name: replace(feed, ranks=scaling.num_workers) for name, feed in feeds.items()}
    on_loopback = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    # Ray insists on a folder of its own. It gets no checkpoint, so nothing there is worth keeping.
    scratch = assignment.folder.path / f".ray-{uuid.uuid4().hex}.partial"

    # A closure, since Ray's controller would unpickle a config, and import all that is in it.
    def work() -> None:
        _work(assignment, feeds, scratch / _AWAITED)

    trainer = TorchTrainer(
        work,
        torch_config=FileStoreConfig() if on_loopback else TorchConfig(),
        scaling_config=scaling,
        datasets={_ray_name(n): feed_dataset(feed) for n, feed in feeds.items() if feed.steps},
        dataset_config=DataConfig(execution_options=feed_options(), enable_shard_locality=False),
        run_config=RunConfig(
            name=scratch.name,
            storage_path=str(scratch.parent),
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=3),
            worker_runtime_env={"env_vars": ALLOCATOR},
        ),
    )
    return partial(_fit, trainer, scratch, log)


def _ray_name(split: str) -> str:
    """Ray names a log file after each data set."""
    return split.replace("/", "-")


def _scaling(workers: int | None) -> ScalingConfig:
    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0))
    workers = workers or gpus or 1
    if workers > gpus > 0:
        raise InputError(f"cluster.workers: {workers} is more than the {gpus} GPUs. Lower it.")
    if (total := resources.get("CPU", 0)) < 2:
        raise InputError(f"The Ray cluster has {total:g} CPUs. A job needs 2, one for its feed.")
    # Workers that reserved every CPU would starve their own feed. Threads do not go by this share.
    cpus = min(1.0, total / 2 / workers)
    return ScalingConfig(
        num_workers=workers,
        use_gpu=gpus > 0,
        resources_per_worker={"CPU": int(cpus * 1000) / 1000} | ({"GPU": 1} if gpus else {}),
        placement_strategy="PACK" if gpus else "SPREAD",
    )


def _fit(trainer: TorchTrainer, scratch: Path, log: Path) -> None:
    outcome: Future[object] = Future()

    def fit() -> None:
        try:
            outcome.set_result(trainer.fit())
        except BaseException as error:
            outcome.set_exception(error)

    write_text(scratch / _AWAITED, "")
    # On the main thread, fit() would take over Ctrl-C and exit with 0.
    threading.Thread(target=fit, daemon=True).start()
    try:
        outcome.result()
    except TrainingFailedError as error:
        traceback.print_exception(error)  # into the log
        causes = list(getattr(error, "worker_failures", {}).values()) or [error]
        if ours := [cause for cause in causes if isinstance(cause, JobError)]:
            raise ours[0] from None
        raise JobError(
            f"Training failed: {one_line(causes[0])}. The details are in {log}. "
            "The same command resumes from the last checkpoint."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _work(assignment: Assignment, feeds: dict[str, Feed], awaited: Path) -> None:
    quiet_libraries()
    neighbours = ray.train.get_context().get_local_world_size()
    torch.set_num_threads(max(1, usable_cpus() // neighbours))
    ranks = Ranks.current()

    def batches(name: str) -> Iterator[Batch]:
        if not feeds[name].steps:
            return
        shard = ray.train.get_dataset_shard(_ray_name(name))
        rows = shard.iter_batches(batch_size=None, batch_format="pyarrow")
        for batch in feeds[name].receive(rows, ranks.rank):
            # A caller who is interrupted, as in a notebook, may keep its Ray connected.
            if ranks.leads and not awaited.exists():
                raise JobError("The driver has stopped.")
            yield batch

    valid = {split: partial(batches, split) for split in feeds if split != "train"}
    train(assignment, batches("train"), valid, ranks)
