"""The training loop, for every task, on every rank. It takes any iterator of batches."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from orchestrator.run_folder import MODEL_MARKER, RunFolder
from orchestrator.tasks import Task
from orchestrator.training.best import Best
from orchestrator.training.evaluation import ValidationSets, evaluate
from orchestrator.training.learner import Learner, require_finite
from orchestrator.training.options import Schedule
from orchestrator.training.ranks import Ranks
from orchestrator.training.reports import Ended, Link
from orchestrator.training.saver import Saver
from pipelines.feed import Batch
from pipelines.storage import atomic


@dataclass(frozen=True)
class Assignment:
    """All that a worker is told."""

    task: Task
    schedule: Schedule
    folder: RunFolder
    resume_from: int  # a checkpoint's step, or 0
    until: int  # the last step that these workers are fed


def train(
    assignment: Assignment,
    batches: Iterable[Batch],
    valid: ValidationSets,
    ranks: Ranks,
    link: Link,
) -> None:
    task, schedule, checkpoints = (
        assignment.task,
        assignment.schedule,
        assignment.folder.checkpoints,
    )
    step, patience = assignment.resume_from, schedule.options.patience
    learner, best = Learner(task, schedule, ranks), checkpoints.best(step)
    if step:
        learner.load(checkpoints, step)

    def record(**content: Any) -> None:
        if ranks.leads:
            link.post({"step": step, **content})

    def validate() -> dict[str, float]:
        with learner.sharding.whole() as model:
            evaluation = evaluate(task, model, valid, ranks)
        require_finite(step, evaluation.metrics)
        record(**asdict(evaluation))
        return evaluation.metrics

    for note in [*task.notes, *learner.notes, _describe(learner)]:
        record(note=note)
    with Saver(learner, checkpoints, link) as saver:
        for batch, asked, given in _timed(() if best.exhausts(patience) else batches):
            step, result = batch.step, learner.step(batch)
            times = {"seconds": time.perf_counter() - asked, "waited": given - asked}
            record(train=asdict(result) | times)
            if valid and schedule.evaluates_at(step):
                best = best.after(step, validate(), task)
            pauses = ranks.any(ranks.leads and link.wants_pause())
            ends = pauses or step == assignment.until or best.exhausts(patience)
            if ends or schedule.saves_at(step) or best.step == step:
                saver.save(step, best)
            if ends:
                break
            saver.check()
    if valid and schedule.steps == 0:
        validate()
    if finished := step == schedule.steps or best.exhausts(patience):
        _export(step, learner, best, assignment.folder, link)
    link.post(Ended(finished))


def _export(step: int, learner: Learner, best: Best, folder: RunFolder, link: Link) -> None:
    while learner.ranks.leads and step and not folder.checkpoints.has(step):
        link.wants_pause()  # which ends the wait if the driver is gone
        time.sleep(0.05)
    if best.misses:
        learner.ranks.any(False)  # The others wait for that commit here.
        learner.load(folder.checkpoints, best.step)
    with learner.sharding.whole() as model:
        if learner.ranks.leads:
            with atomic(folder.model, MODEL_MARKER) as scratch:
                learner.task.export(model, scratch)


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
    precision, held = "bf16" if learner.bf16 else "fp32", ", sharded" * learner.is_sharded
    compiled = ", compiled" * learner.is_compiled
    return f"{count:,} parameters{frozen}, in {precision} on {workers}{held}{compiled}."
