"""The training loop, for every task, on every rank. It takes any iterator of batches."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from orchestrator.run_folder import MODEL_MARKER, RunFolder
from orchestrator.tasks import Task
from orchestrator.training.best import Best
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.evaluation import SAMPLE, ValidationSets, evaluate
from orchestrator.training.gauge import Gauge
from orchestrator.training.learner import Learner, require_finite
from orchestrator.training.options import Schedule
from orchestrator.training.ranks import Ranks
from orchestrator.training.reports import Ended, Link
from orchestrator.training.saver import Saver
from pipelines.errors import one_line
from pipelines.feed import Batch
from pipelines.recipes import Examples
from pipelines.storage import atomic


@dataclass(frozen=True)
class Assignment:
    """All that a worker is told."""

    task: Task
    schedule: Schedule
    folder: RunFolder
    resume_from: int  # a checkpoint's step, or 0
    until: int  # the last step that these workers are fed
    watched: Examples | None = None  # of the validation data, whose predictions are kept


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

    def validate(sets: ValidationSets, **marks: bool) -> dict[str, float]:
        with learner.sharding.whole() as model, torch.no_grad():
            evaluation, watched = evaluate(task, model, sets, ranks), assignment.watched
            samples = _samples(task, model, watched) if ranks.leads and watched else []
        require_finite(step, evaluation.metrics)
        record(**asdict(evaluation), samples=samples, **marks)
        return evaluation.metrics

    whole = {split: batches for split, batches in valid.items() if not split.startswith(SAMPLE)}
    sampled = {split: batches for split, batches in valid.items() if split not in whole}
    gauge = Gauge(ranks.device)
    for note in [*task.notes, *learner.notes, _describe(learner)]:
        record(note=note)
    with Saver(learner, checkpoints, link) as saver:
        for batch, asked, given in _timed(() if best.exhausts(patience) else batches):
            step, result = batch.step, learner.step(batch)
            times = {"seconds": time.perf_counter() - asked, "waited": given - asked}
            record(train=asdict(result) | times | _by_source(task, batch))
            if ranks.leads and gauge.is_due():
                record(system=gauge.read())
            if valid and schedule.evaluates_at(step):
                best = best.after(step, validate(sampled or whole), task)
            pauses = ranks.any(ranks.leads and link.wants_pause())
            ends = pauses or step == assignment.until or best.exhausts(patience)
            if ends or schedule.saves_at(step) or best.step == step:
                saver.save(step, best)
            if ends:
                break
            saver.check()
    if finished := step == schedule.steps or best.exhausts(patience):
        _return_to_best(step, learner, best, checkpoints, link)
        if valid and (sampled or step == assignment.resume_from):
            validate(whole, exported=True)
        _export(learner, assignment.folder)
    link.post(Ended(finished))


def _return_to_best(
    step: int, learner: Learner, best: Best, checkpoints: Checkpoints, link: Link
) -> None:
    """Once the last step has been committed."""
    while learner.ranks.leads and step and not checkpoints.has(step):
        link.wants_pause()  # which ends the wait if the driver is gone
        time.sleep(0.05)
    if best.misses:
        learner.ranks.any(False)  # The others wait for that commit here.
        learner.load(checkpoints, best.step)


def _export(learner: Learner, folder: RunFolder) -> None:
    with learner.sharding.whole() as model:
        if learner.ranks.leads:
            with atomic(folder.model, MODEL_MARKER) as scratch:
                learner.task.export(model, scratch)


def _samples(task: Task, model: torch.nn.Module, examples: Examples) -> list[dict[str, Any]]:
    """A user's task may inherit a method that does not suit it, which must not cost the run."""
    try:
        return task.samples(model, examples)
    except Exception as error:
        return [{"error": f"{type(task).__name__}.samples: {one_line(repr(error))}"}]


def _by_source(task: Task, batch: Batch) -> dict[str, Any]:
    if not batch.source_tokens:
        return {}
    return {"sources": dict(zip(task.job.data.source_names, batch.source_tokens, strict=True))}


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
