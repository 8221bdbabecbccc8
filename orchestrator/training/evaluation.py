"""One pass over validation data, with the same result on any number of ranks."""

from collections.abc import Iterable
from typing import Any

import torch

from orchestrator.tasks import Statistics, Task
from orchestrator.training.ranks import Ranks
from pipelines.feed import Batch, micro_batches


@torch.no_grad()
def evaluate(
    task: Task, model: torch.nn.Module, batches: Iterable[Batch], ranks: Ranks
) -> dict[str, float]:
    """Always in fp32: the figure is that of the exported weights, whatever the hardware."""
    model.eval()
    own = _add_up(
        task.statistics(model, examples)
        for batch in batches
        for examples in micro_batches(batch.examples, task.job.micro_tokens)
    )
    metrics = task.metrics(_add_up(ranks.gather(own)))
    return {f"valid/{name}": value for name, value in metrics.items()}


def _add_up(parts: Iterable[Statistics]) -> Statistics:
    total: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total[name] + value if name in total else value
    return total
