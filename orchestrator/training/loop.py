"""The training loop, for every task, on every rank. It takes any iterator of batches."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from orchestrator.run_folder import RunFolder
from orchestrator.tasks import Task
from orchestrator.training.evaluation import evaluate
from orchestrator.training.learner import Learner, require_finite
from orchestrator.training.options import Schedule
from orchestrator.training.ranks import Ranks
from pipelines.feed import Batch
from pipelines.storage import atomic


@dataclass(frozen=True)
class Assignment:
    """All that a worker is told."""

    task: Task
    schedule: Schedule
    folder: RunFolder
    resume_from: int  # a checkpoint's step, or 0


def train(
    assignment: Assignment,
    batches: Iterable[Batch],
    valid_batches: Callable[[], Iterable[Batch]] | None,
    ranks: Ranks,
) -> None:
    with assignment.folder.writing() if ranks.leads else nullcontext():
        _train(assignment, batches, valid_batches, ranks)


def _train(
    assignment: Assignment,
    batches: Iterable[Batch],
    valid_batches: Callable[[], Iterable[Batch]] | None,
    ranks: Ranks,
) -> None:
    task, schedule, folder = assignment.task, assignment.schedule, assignment.folder
    learner = Learner(task, schedule, ranks)
    if assignment.resume_from:
        folder.checkpoints.load(assignment.resume_from, learner.model, learner.optimizer)

    def record(step: int, **content: Any) -> None:
        if ranks.leads:
            folder.journal.append(step, **content)

    def validate(step: int) -> None:
        if valid_batches:
            metrics = evaluate(task, learner.model, valid_batches(), ranks)
            require_finite(step, metrics)
            record(step, metrics=metrics)

    for note in [*learner.notes, _describe(learner)]:
        record(assignment.resume_from, note=note)
    for batch, asked, given in _timed(batches):
        result = learner.step(batch)
        times = {"seconds": time.perf_counter() - asked, "waited": given - asked}
        record(batch.step, train=asdict(result) | times)
        if schedule.evaluates_at(batch.step):
            validate(batch.step)
        if schedule.saves_at(batch.step):
            _save(batch.step, learner, folder)
    if schedule.steps == 0:
        validate(0)
    if ranks.leads:
        with atomic(folder.model) as scratch:
            task.export(learner.model, scratch)


def _save(step: int, learner: Learner, folder: RunFolder) -> None:
    largest = sum(weights.detach().abs().max().item() for weights in learner.model.parameters())
    require_finite(step, {"size of the weights": largest})
    if learner.ranks.leads:
        folder.journal.sync()
        keep = learner.schedule.options.keep_checkpoints
        folder.checkpoints.save(step, learner.model, learner.optimizer, keep)


def _timed(batches: Iterable[Batch]) -> Iterator[tuple[Batch, float, float]]:
    """Each batch, when it was asked for, and when it came. The feed's start-up is not counted."""
    asked = None
    for batch in batches:
        given = time.perf_counter()
        yield batch, asked or given, given
        asked = time.perf_counter()


def _describe(learner: Learner) -> str:
    ranks, count = learner.ranks, sum(weights.numel() for weights in learner.model.parameters())
    workers = f"{ranks.size} {ranks.device.type.upper()} worker{'s' * (ranks.size > 1)}"
    return f"{count:,} parameters, in {'bf16' if learner.bf16 else 'fp32'} on {workers}."
