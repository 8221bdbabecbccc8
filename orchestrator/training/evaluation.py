"""One pass over validation data, with the same result on any number of ranks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator.tasks import Statistics, Task
from orchestrator.training.ranks import Ranks
from pipelines.feed import Batch, micro_batches

SAMPLE = "sample/"  # before the name of a set, for its sample under train.evaluate_examples

ValidationSets = Mapping[str, Callable[[], Iterable[Batch]]]
"""By name, as in "valid" or "valid/matched", what gives a pass over this rank's share."""


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]  # as in "valid/matched/loss"
    details: dict[str, Any]  # for each set, the task's own


@torch.no_grad()
def evaluate(task: Task, model: torch.nn.Module, sets: ValidationSets, ranks: Ranks) -> Evaluation:
    """Always in fp32: the figures are those of the exported weights, whatever the hardware."""
    model.eval()
    metrics, details = dict[str, float](), {}
    for split, batches in sets.items():
        own = _add_up(
            task.statistics(model, examples)
            for batch in batches()
            for examples in micro_batches(batch.examples, task.job.micro_tokens)
        )
        statistics = _add_up(ranks.gather(own))
        metrics |= {f"{split}/{name}": value for name, value in task.metrics(statistics).items()}
        details[split] = task.details(statistics)
    return Evaluation(metrics, details)


def _add_up(parts: Iterable[Statistics]) -> Statistics:
    total: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total[name] + value if name in total else value
    return total
