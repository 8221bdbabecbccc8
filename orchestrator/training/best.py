"""Which evaluation has been the best so far, and whether to wait for a better one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from orchestrator.tasks import Task
from orchestrator.training.evaluation import SAMPLE
from pipelines.errors import InputError, suggest


@dataclass(frozen=True)
class Best:
    """A checkpoint holds this, so a resumed run chooses and stops as a calm one does."""

    step: int = 0  # 0 until there is one, and in a run without train.keep_best
    score: float = 0.0  # higher is better
    misses: int = 0  # evaluations since
    awaits_evaluation: bool = False  # whether the checkpoint's own step has yet to be judged

    def after(self, step: int, metrics: Mapping[str, float], task: Task) -> Self:
        if not task.job.train.keep_best:
            return replace(self, awaits_evaluation=False)
        score = score_of(metrics, task)
        if self.step and score <= self.score:
            return replace(self, misses=self.misses + 1, awaits_evaluation=False)
        return type(self)(step, score)

    def exhausts(self, patience: int | None) -> bool:
        return patience is not None and self.misses >= patience


def score_of(metrics: Mapping[str, float], task: Task) -> float:
    """Return the metric that `train.keep_best` names, with a sign that makes higher better."""
    name = str(task.job.train.keep_best)
    value = metrics[name if name in metrics else SAMPLE + name]
    return value * task.metric_signs[name.rpartition("/")[2]]


def watched_metric(task: Task) -> str | None:
    """The full name of the metric that the job's `keep_best` or `patience` asks for."""
    train = task.job.train
    if not (train.keep_best or train.patience):
        return None
    key = "train.keep_best" if train.keep_best else "train.patience"
    return metric_named((train.keep_best or "loss").removeprefix(SAMPLE), key, task)


def metric_named(given: str, key: str, task: Task) -> str:
    """The full name of a validation metric that the job gives under `key`."""
    if not (sets := task.job.data.validation):
        raise InputError(f"{key}: it needs validation data. Set data.valid.")
    names = [f"{split}/{metric}" for split in sets for metric in task.metric_signs]
    matches = [name for name in names if name == given] or [
        name for name in names if f"/{name}".lower().endswith(f"/{given}".lower())
    ]
    key = key.replace("patience", "keep_best")
    if len(matches) > 1:
        raise InputError(f"{key}: name one of {', '.join(matches)}.")
    if not matches:
        raise InputError(f"{key}: there is no metric {given}. {suggest(given, names)}")
    return matches[0]
