"""The training loop, for every task, on every rank. It takes any iterator of batches."""

import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from orchestrator.run_folder import RunFolder
from orchestrator.tasks import Task
from orchestrator.training.best import Best
from orchestrator.training.evaluation import ValidationSets, evaluate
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
    assignment: Assignment, batches: Iterable[Batch], valid: ValidationSets, ranks: Ranks
) -> None:
    with assignment.folder.writing() if ranks.leads else nullcontext():
        _train(assignment, batches, valid, ranks)


def _train(
    assignment: Assignment, batches: Iterable[Batch], valid: ValidationSets, ranks: Ranks
) -> None:
    task, schedule, folder = assignment.task, assignment.schedule, assignment.folder
    learner, best = Learner(task, schedule, ranks), folder.checkpoints.best(assignment.resume_from)
    if assignment.resume_from:
        folder.checkpoints.load(assignment.resume_from, learner.model, learner.optimizer)

    def record(step: int, **content: Any) -> None:
        if ranks.leads:
            folder.journal.append(step, **content)

    def validate(step: int) -> dict[str, float]:
        evaluation = evaluate(task, learner.model, valid, ranks)
        require_finite(step, evaluation.metrics)
        record(step, **asdict(evaluation))
        return evaluation.metrics

    for note in [*task.notes, *learner.notes, _describe(learner)]:
        record(assignment.resume_from, note=note)
    patience = schedule.options.patience
    for batch, asked, given in _timed(() if best.exhausts(patience) else batches):
        result = learner.step(batch)
        times = {"seconds": time.perf_counter() - asked, "waited": given - asked}
        record(batch.step, train=asdict(result) | times)
        if valid and schedule.evaluates_at(batch.step):
            best = best.after(batch.step, validate(batch.step), task)
        if schedule.saves_at(batch.step) or best.step == batch.step or best.exhausts(patience):
            _save(batch.step, learner, best, folder)
        if best.exhausts(patience):
            break
    if valid and schedule.steps == 0:
        validate(0)
    if ranks.leads:
        _export(learner, best, folder)


def _save(step: int, learner: Learner, best: Best, folder: RunFolder) -> None:
    largest = sum(weights.detach().abs().max().item() for weights in learner.model.parameters())
    require_finite(step, {"size of the weights": largest})
    if learner.ranks.leads:
        folder.journal.sync()
        folder.checkpoints.save(step, learner.model, learner.optimizer, best)
        folder.checkpoints.prune(learner.schedule.options.keep_checkpoints)


def _export(learner: Learner, best: Best, folder: RunFolder) -> None:
    if best.misses:
        folder.checkpoints.load(best.step, learner.model, learner.optimizer)
    with atomic(folder.model) as scratch:
        learner.task.export(learner.model, scratch)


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
    learning = sum(weights.numel() for weights in learner.optimizer.parameters.values())
    frozen = f", of which {learning:,} learn" if learning < count else ""
    return f"{count:,} parameters{frozen}, in {'bf16' if learner.bf16 else 'fp32'} on {workers}."
