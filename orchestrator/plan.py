"""What follows from a job and its counted data: its defaults, its length and its order."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from orchestrator.branches import order_of
from orchestrator.inputs import Inputs
from orchestrator.run_folder import RunFolder
from orchestrator.settings_tree import set_leaf
from orchestrator.sizing import evaluation_sample
from orchestrator.spec import Job
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal
from orchestrator.training.best import watched_metric
from orchestrator.training.options import default_warmup
from pipelines.cache import Corpus
from pipelines.errors import InputError
from pipelines.order import Order


@dataclass(frozen=True)
class Plan:
    task: Task  # whose job has every default written out
    corpora: dict[str, Corpus]
    order: Order
    first_steps: int  # as planned when training began, which for a branch was in its parent

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        corpora: dict[str, Corpus],
        terminal: Terminal,
        order: Order | None = None,
    ) -> Self:
        """`order` stands in for that of a branch whose parent has yet to run."""
        job, folder = with_defaults(inputs), RunFolder(inputs.job.folder)
        order, train = order or order_of(job, corpora["train"], terminal), job.train
        steps = train.steps
        if steps is None:
            steps = order.steps_in(1 if train.epochs is None else train.epochs)
        if job.branch and steps <= job.branch.step:
            raise InputError(
                f"train.epochs: they end at step {steps}, and a branch counts on from "
                f"branch.step, {job.branch.step}. Give more, or give train.steps."
            )
        earlier = folder if folder.has_results else job.branch and RunFolder(job.branch.run)
        record = earlier.record() if earlier else None
        first_steps, warmup = (record and record.first_steps) or steps, train.warmup_steps
        if warmup is None:
            warmup = default_warmup(first_steps, fresh=not job.model.pretrained)
        length = {"steps": steps, "epochs": None, "warmup_steps": warmup}
        _require_profiled_steps(job, steps)
        sample = train.evaluate_examples
        if sample is None and folder.has_results:
            sample = folder.settings()["train.evaluate_examples"]
        elif sample is None:
            valid = [corpora[split].tally for split in job.data.validation]
            sample = evaluation_sample(job, order.step_tokens, valid)
        train = train.model_copy(update=length | {"evaluate_examples": sample})
        job = job.model_copy(update={"train": train})
        return cls(inputs.task.resolved(job), corpora, order, first_steps)

    @property
    def steps(self) -> int:
        return self.task.job.train.steps or 0

    @cached_property
    def statistics(self) -> dict[str, Any]:
        """By data set."""
        statistics = {split: corpus.statistics for split, corpus in self.corpora.items()}
        if len(self.corpora["train"].sources) > 1:
            statistics["train"]["sources"] = self._sources()
        return statistics

    def _sources(self) -> dict[str, dict[str, float]]:
        """Each one's tokens, its share of what the job reads, and how often that goes over it."""
        data, repeats = self.task.job.data, self.order.repeats(self.steps)
        tokens = [source.tally.tokens for source in self.corpora["train"].sources]
        read = [size * times for size, times in zip(tokens, repeats, strict=True)]
        parts = data.weights or (read if any(read) else tokens)
        return {
            name: {"tokens": size, "share": part / sum(parts), "epochs": times}
            for name, size, part, times in zip(
                data.source_names, tokens, parts, repeats, strict=True
            )
        }


def _require_profiled_steps(job: Job, steps: int) -> None:
    if job.train.profile and job.train.profile[0] > steps:
        raise InputError(f"train.profile: the run ends at step {steps}. Choose earlier steps.")


def with_defaults(inputs: Inputs) -> Job:
    """The job with the defaults that depend on its task and model written out."""
    job, task = inputs.job, inputs.task
    if job.train.steps is not None:
        _require_profiled_steps(job, job.train.steps)
    size, unit = job.step_size
    data = {"overflow": task.overflow, "cache": job.cache}
    train = {"lr": job.train.lr or task.default_lr, "keep_best": watched_metric(task)}
    config = deepcopy(job.model.config)
    if blueprint := getattr(task, "blueprint", None):
        for key, value in blueprint.sized.items():
            set_leaf(config, key, value)
    return job.model_copy(
        update={
            "model": job.model.model_copy(update={"config": config}),
            "data": job.data.model_copy(update=data),
            "batch": job.batch.model_copy(update={unit: size}),
            "train": job.train.model_copy(update=train),
        }
    )
