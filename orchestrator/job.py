"""A job from its spec to its summary: prepare, train, evaluate, export, and resume any of them."""

from collections.abc import Mapping
from typing import Any

from orchestrator.cluster import Cluster, refuse_temporary_folders
from orchestrator.inputs import Inputs, evaluation_feed, training_feed
from orchestrator.monitor import Monitor
from orchestrator.results import Results
from orchestrator.run_folder import Record, RunFolder
from orchestrator.spec import BatchSize, Job
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal, quiet_libraries
from orchestrator.tracking import Tracker
from orchestrator.training.best import watched_metric
from orchestrator.training.loop import Assignment
from orchestrator.training.options import Schedule, default_warmup
from pipelines.cache import Corpus
from pipelines.order import Order
from pipelines.storage import write_text


def check_job(job: Job) -> dict[str, Any]:
    """Refuses what it can in seconds, and returns the statistics of a sample of the data."""
    inputs, terminal = Inputs.sampled(job), Terminal()
    statistics = inputs.glance(terminal)
    RunFolder(job.folder).refuse_changes(_with_defaults(inputs))
    for note in inputs.task.notes:
        terminal.say(note)
    return statistics


def prepare_job(job: Job) -> dict[str, Any]:
    """Fills the token cache, and returns the data's statistics."""
    terminal = Terminal()
    refuse_temporary_folders(job)
    inputs = Inputs.of(job, terminal)
    inputs.glance(terminal)
    with Cluster(job, job.cache / "ray.log", terminal) as cluster:
        return _statistics(inputs.corpora(cluster.map, terminal))


def run_job(job: Job) -> dict[str, Any]:
    quiet_libraries()
    terminal, folder = Terminal(), RunFolder(job.folder)
    refuse_temporary_folders(job)
    inputs = Inputs.of(job, terminal)
    folder.refuse_changes(_with_defaults(inputs))
    inputs.glance(terminal)  # Most bad data shows here, before the wait for Ray.
    with folder.claim(), Cluster(job, folder.ray_log, terminal) as cluster:
        corpora = inputs.corpora(cluster.map, terminal)
        earlier = folder.record()
        earlier_id = earlier.mlflow_run_id if earlier else None
        began = earlier.first_steps if earlier and folder.has_results else 0
        job = _with_length(_with_defaults(inputs), corpora["train"], began)
        steps, digests = job.train.steps or 0, inputs.digests(corpora)
        folder.refuse_changes(job, digests)

        if folder.is_finished_at(steps):
            summary = folder.summary()
            more = "Raise train.steps to extend it."
            ended = "Its train.patience ran out." if summary.get("out_of_patience") else more
            terminal.say(f"{folder.path} is finished. {ended}")
            return summary

        tracker = Tracker(
            job, earlier_id, resumes=folder.checkpoints.latest() > 0, terminal=terminal
        )
        columns = inputs.datasets["train"].columns
        folder.begin(job, Record(tracker.run_id, began or steps, digests, columns))
        for key, definition in inputs.trained_tokenizers.items():
            write_text(folder.trained_tokenizer(key), definition)
        summary = _train(inputs.task.resolved(job), corpora, cluster, tracker, terminal)
    terminal.say(f"Finished. The model is in {folder.model}.")
    return summary


def _train(
    task: Task, corpora: dict[str, Corpus], cluster: Cluster, tracker: Tracker, terminal: Terminal
) -> dict[str, Any]:
    """Trains from the last checkpoint on. However that ends, the summary and MLflow say so."""
    job, folder = task.job, RunFolder(task.job.folder)
    schedule, done, data = Schedule.of(job.train), folder.checkpoints.latest(), _statistics(corpora)
    feeds = {"train": training_feed(task, corpora["train"], range(done + 1, schedule.steps + 1))}
    feeds |= {split: evaluation_feed(task, corpora[split]) for split in job.data.validation}
    folder.journal.rewind(done)
    monitor = Monitor(folder.journal, schedule.steps, tracker, terminal)
    results = Results(task, folder, tracker, terminal)

    def summarize(status: str) -> dict[str, Any]:
        summary = {
            "status": status,
            "steps": monitor.step,
            **results.choice,
            "mlflow_run_id": tracker.run_id,
            "metrics": dict(sorted((monitor.metrics | results.metrics).items())),
            **({"signatures": task.signatures} if task.signatures and job.data.valid else {}),
            "data": data,
        }
        folder.write_summary(summary)
        return summary

    status = "failed"
    try:
        summarize("running")
        tracker.describe(job, data, task.signatures)
        results.begin(data, corpora["train"], feeds)
        if done:
            terminal.say(f"Resuming from step {done}.")
        train = cluster.trainer(Assignment(task, schedule, folder, done), feeds)
        with monitor.following():
            train()
        results.conclude(monitor.step)
        status = "finished"
    except (KeyboardInterrupt, SystemExit):
        status = "stopped"
        terminal.say(f"Stopped. The same command goes on from step {folder.checkpoints.latest()}.")
        raise
    finally:
        # MLflow first: a job whose summary says "finished" is never opened again.
        tracker.close(status)
        summary = summarize(status)
    return summary


def _with_defaults(inputs: Inputs) -> Job:
    """The job with the defaults that depend on its task and model written out."""
    job, task = inputs.job, inputs.task
    size, unit = job.step_size
    data = {"overflow": task.overflow, "cache": job.cache}
    train = {"lr": job.train.lr or task.default_lr, "keep_best": watched_metric(task)}
    return job.model_copy(
        update={
            "data": job.data.model_copy(update=data),
            "batch": BatchSize.model_validate({unit: size, "micro_tokens": job.micro_tokens}),
            "train": job.train.model_copy(update=train),
        }
    )


def _with_length(job: Job, corpus: Corpus, first_steps: int) -> Job:
    """And with those that depend on the size of its data."""
    steps, epochs, warmup = job.train.steps, job.train.epochs, job.train.warmup_steps
    if steps is None:
        steps = Order(corpus, *job.step_size, job.seed).steps_in(1 if epochs is None else epochs)
    if warmup is None:
        warmup = default_warmup(first_steps or steps, fresh=not job.model.pretrained)
    length = {"steps": steps, "epochs": None, "warmup_steps": warmup}
    return job.model_copy(update={"train": job.train.model_copy(update=length)})


def _statistics(corpora: Mapping[str, Corpus]) -> dict[str, Any]:
    return {split: corpus.statistics for split, corpus in corpora.items()}
