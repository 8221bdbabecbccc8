"""What runs on each of Ray Train's workers."""

from collections.abc import Iterator
from functools import partial

import ray.train
import torch

from orchestrator.faults import Failed
from orchestrator.local_ray import usable_cpus
from orchestrator.mailbox import MailboxLink
from orchestrator.terminal import quiet_libraries
from orchestrator.training.loop import Assignment, train
from orchestrator.training.ranks import Ranks
from pipelines.feed import Batch, Feed
from pipelines.ray_data import stretches_in


def dataset_name(split: str) -> str:
    """Ray names a log file after each data set."""
    return split.replace("/", "-")


def work(assignment: Assignment, feeds: dict[str, Feed], link: MailboxLink) -> None:
    link.join()
    quiet_libraries()
    neighbours = ray.train.get_context().get_local_world_size()
    torch.set_num_threads(max(1, usable_cpus() // neighbours))
    ranks = Ranks.current()

    def batches(split: str) -> Iterator[Batch]:
        if not feeds[split].steps:
            return
        shard = ray.train.get_dataset_shard(dataset_name(split))
        for batch in feeds[split].receive(stretches_in(shard), ranks.rank):
            if ranks.leads:
                link.wants_pause()  # shows the driver that a long evaluation is no hang
            yield batch

    valid = {split: partial(batches, split) for split in feeds if split != "train"}
    try:
        train(assignment, batches("train"), valid, ranks, link)
    except Exception as error:
        # Before the others lose this rank, so that the driver hears the cause and not its echo.
        link.post(Failed.of(error))
        raise
