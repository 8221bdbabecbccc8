"""The training loop, for every task, on every rank. It takes any iterator of batches."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from orchestrator.exported_model import MODEL_MARKER
from orchestrator.run_folder import RunFolder
from orchestrator.tasks import Task
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.divergence import require_finite
from orchestrator.training.evaluation import SAMPLE, ValidationSets, evaluate, samples
from orchestrator.training.learner import Learner
from orchestrator.training.options import Schedule
from orchestrator.training.profiling import Profiler
from orchestrator.training.ranks import Ranks
from orchestrator.training.reports import Ended, Link
from orchestrator.training.saver import Saver
from orchestrator.training.stepper import Stepper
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
    micro_tokens: int | None = None  # in place of the job's, after running out of memory
    best_step: int | None = None  # to export in place of the best, whose checkpoint is lost


def train(
    assignment: Assignment,
    batches: Iterable[Batch],
    valid: ValidationSets,
    ranks: Ranks,
    link: Link,
) -> None:
    task, schedule, folder = assignment.task, assignment.schedule, assignment.folder
    checkpoints = folder.checkpoints
    patience = schedule.options.patience
    step = assignment.resume_from
    learner = Learner(task, schedule, ranks, assignment.micro_tokens)
    best = checkpoints.best(step)
    if step:
        learner.load(checkpoints, step)

    def record(**content: Any) -> None:
        if ranks.leads:
            link.post({"step": step, **content})

    def validate(sets: ValidationSets, **marks: bool) -> dict[str, float]:
        started = time.perf_counter()
        with learner.sharding.whole() as model:
            evaluation = evaluate(task, model, sets, ranks)
            watched = assignment.watched
            rows = samples(task, model, watched, ranks) if ranks.leads and watched else []
        require_finite(step, evaluation.metrics)
        record(**asdict(evaluation), samples=rows, seconds=time.perf_counter() - started, **marks)
        return evaluation.metrics

    whole = {split: batches for split, batches in valid.items() if not split.startswith(SAMPLE)}
    sampled = {split: batches for split, batches in valid.items() if split not in whole}
    for note in [*task.notes, *learner.notes, _describe(learner)]:
        record(note=note)
    stepper = Stepper(learner, link)
    profiler = Profiler(schedule.options.profile, step, folder.path, ranks, link)
    with Saver(learner, checkpoints, link, step) as saver, profiler:
        if best.awaits_evaluation:
            best = best.after(step, validate(sampled or whole), task)
            saver.save(step, best)
        for batch in stepper.timed(() if best.exhausts(patience) else batches):
            step = batch.step
            stepper.take(batch)
            evaluates = bool(valid) and schedule.evaluates_at(step)
            ends = stepper.wants_pause or step == assignment.until
            saves = ends or schedule.saves_at(step)
            saver.check()
            if not (saves or evaluates or profiler.turns_after(step)):
                continue

            stepper.finish()
            profiler.stop_after(step)
            if saves:  # before the evaluation, which may fail
                saver.save(step, replace(best, awaits_evaluation=evaluates))
            if evaluates:
                best = best.after(step, validate(sampled or whole), task)
                ends = ends or best.exhausts(patience)
                if saves or ends or best.step == step:
                    saver.save(step, best)
            if ends:
                break
            profiler.start_after(step)
    if finished := step == schedule.steps or best.exhausts(patience):
        _return_to(assignment.best_step or best.step or step, step, learner, checkpoints, link)
        if valid and (sampled or step == assignment.resume_from):
            validate(whole, exported=True)
        _export(learner, folder)
    link.post(Ended(finished))


def _return_to(
    best_step: int, step: int, learner: Learner, checkpoints: Checkpoints, link: Link
) -> None:
    """Load the weights of `best_step`, once the last `step` has been committed."""
    while learner.ranks.leads and step and not checkpoints.has(step):
        link.wants_pause()  # which ends the wait if the driver is gone
        time.sleep(0.05)
    if best_step != step:
        learner.ranks.any(False)  # The others wait for that commit here.
        learner.load(checkpoints, best_step)


def _export(learner: Learner, folder: RunFolder) -> None:
    with learner.sharding.whole() as model:
        if learner.ranks.leads:
            with atomic(folder.model, MODEL_MARKER) as scratch:
                learner.task.export(model, scratch)


def _describe(learner: Learner) -> str:
    ranks = learner.ranks
    count = sum(weights.numel() for weights in learner.model.parameters())
    learning = sum(weights.numel() for weights in learner.optimizer.parameters.values())
    device = "CPU" if ranks.device.type == "cpu" else torch.cuda.get_device_name(ranks.device)
    workers = f"{ranks.size} {device} {'worker' if ranks.size == 1 else 'workers'}"

    traits = [f"{count:,} parameters"]
    if learning < count:
        traits.append(f"of which {learning:,} learn")
    traits.append(f"in {'bf16' if learner.bf16 else 'fp32'} on {workers}")
    if learner.is_sharded:
        traits.append("sharded")
    if learner.is_compiled:
        traits.append("compiled")
    if ranks.device.type == "cuda":
        traits.append(f"in micro-batches of up to {learner.micro_batch.tokens:,} tokens")
    return f"{', '.join(traits)}."
