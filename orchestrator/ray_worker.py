"""What runs on each of Ray Train's workers."""

import os
import pickle
from collections.abc import Iterator
from functools import cache, partial

import ray.train
import torch

from orchestrator.faults import Failed
from orchestrator.local_ray import usable_cpus
from orchestrator.mailbox import MailboxLink
from orchestrator.post_mortem import WorkerProcess
from orchestrator.terminal import quiet_libraries
from orchestrator.threads import in_thread
from pipelines.feed import Batch, Feed
from pipelines.ray_data import stretches_in
from pipelines.retries import trust_addresses

_KEPT_TOKENS = 1 << 22  # of a validation set, on each worker


def dataset_name(split: str) -> str:
    """Ray names a log file after each data set."""
    return split.replace("/", "-")


def work(assignment: bytes, feeds: dict[str, Feed], link: MailboxLink, umask: int) -> None:
    """The `Assignment` comes pickled, so that the feed starts while transformers is imported."""
    context = ray.train.get_context()
    rank = context.get_world_rank()
    link.join(WorkerProcess.current(rank))
    os.umask(umask)  # Otherwise it is that of whoever started the node.
    trust_addresses()

    def received(split: str) -> Iterator[Batch]:
        shard = ray.train.get_dataset_shard(dataset_name(split))
        return feeds[split].receive(stretches_in(shard), rank)

    @cache
    def kept(split: str) -> list[Batch]:
        return list(received(split))

    def batches(split: str) -> Iterator[Batch]:
        if not feeds[split].steps:
            return
        for batch in kept(split) if _is_worth_keeping(split, feeds[split]) else received(split):
            if rank == 0:
                link.wants_pause()  # shows the driver that a long evaluation is no hang
            yield batch

    training = _begun(batches("train"))
    valid = {split: partial(batches, split) for split in feeds if split != "train"}
    try:
        from orchestrator.training.loop import train
        from orchestrator.training.ranks import Ranks

        quiet_libraries()
        _, opened = pickle.loads(assignment)  # The user's own modules come first.
        cores = usable_cpus() // context.get_local_world_size()
        torch.set_num_threads(opened.task.job.cluster.threads or max(1, cores))
        train(opened, training, valid, Ranks.current(on_gpu=bool(ray.get_gpu_ids())), link)
    except Exception as error:
        # Before the others lose this rank, so that the driver hears the cause and not its echo.
        link.post(Failed.of(error))
        raise


def _is_worth_keeping(split: str, feed: Feed) -> bool:
    """Ray Data takes longer to start a pass over a small validation set than a GPU to evaluate."""
    return split != "train" and len(feed.steps) * feed.step_tokens <= _KEPT_TOKENS * feed.ranks


def _begun(batches: Iterator[Batch]) -> Iterator[Batch]:
    """The same batches, of which the first is fetched from now on."""
    first = in_thread(lambda: next(batches, None))

    def in_turn() -> Iterator[Batch]:
        if batch := first.result():
            yield batch
            yield from batches

    return in_turn()
