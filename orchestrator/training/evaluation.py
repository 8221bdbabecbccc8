"""One pass over validation data, with the same result on any number of ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator.models.attention import without_cudnn_attention
from orchestrator.tasks import Statistics, Task
from orchestrator.training.micro_batching import MicroBatchSize
from orchestrator.training.precision import evaluates_in_bf16
from orchestrator.training.ranks import Ranks
from pipelines.errors import one_line
from pipelines.feed import Batch, micro_batches
from pipelines.recipes import Examples

SAMPLE = "sample/"  # before the name of a set, for its sample under train.evaluate_examples
_GPU_MICRO_TOKENS = 1 << 15

ValidationSets = Mapping[str, Callable[[], Iterable[Batch]]]
"""By name, as in "valid" or "valid/matched", what gives a pass over this rank's share."""


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]  # as in "valid/matched/loss"
    details: dict[str, Any]  # for each set, the task's own


def evaluate(task: Task, model: torch.nn.Module, sets: ValidationSets, ranks: Ranks) -> Evaluation:
    job = task.job
    tokens = job.micro_tokens
    if ranks.device.type == "cuda" and not job.batch.micro_tokens:
        tokens = max(tokens, _GPU_MICRO_TOKENS)
    micro_batch = MicroBatchSize(tokens, job.longest_example)

    def statistics_of(examples: Examples) -> Statistics:
        def in_passes(tokens: int) -> Statistics:
            return _add_up(task.statistics(model, some) for some in micro_batches(examples, tokens))

        return micro_batch.fit(in_passes, int(examples["length"].to_numpy().sum()))

    metrics, details = dict[str, float](), {}
    for split, batches in sets.items():
        with _inferring(task, model, ranks.device):
            own = _add_up(statistics_of(batch.examples) for batch in batches())
        statistics = _add_up(ranks.gather(own))
        metrics |= {f"{split}/{name}": value for name, value in task.metrics(statistics).items()}
        details[split] = task.details(statistics)
    return Evaluation(metrics, details)


def samples(
    task: Task, model: torch.nn.Module, examples: Examples, ranks: Ranks
) -> list[dict[str, Any]]:
    """A user's task may inherit a method that does not suit it, which must not cost the run."""
    try:
        with _inferring(task, model, ranks.device):
            return task.samples(model, examples)
    except Exception as error:
        return [{"error": f"{type(task).__name__}.samples: {one_line(repr(error))}"}]


@contextmanager
def _inferring(task: Task, model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    model.eval()
    in_bf16 = evaluates_in_bf16(task.job.train, device, model)
    with (
        torch.no_grad(),
        torch.autocast(device.type, torch.bfloat16, enabled=in_bf16),
        without_cudnn_attention(),
    ):
        yield


def _add_up(parts: Iterable[Statistics]) -> Statistics:
    total: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total[name] + value if name in total else value
    return total
