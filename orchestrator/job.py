"""A job from its spec to its summary: prepare, train, evaluate, export, and resume any of them."""

from collections.abc import Mapping
from typing import Any

from orchestrator import ray_job
from orchestrator.cluster import Cluster
from orchestrator.folder_lock import Confirm
from orchestrator.inputs import Inputs, evaluation_feed, training_feed
from orchestrator.recovery import mending_the_cache, train_to_the_end
from orchestrator.run_folder import Record, RunFolder
from orchestrator.signals import Stop, stop_request
from orchestrator.spec import BatchSize, Job, Tracking
from orchestrator.summary import PENDING, Summary
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal, quiet_libraries
from orchestrator.training.best import watched_metric
from orchestrator.training.loop import Assignment
from orchestrator.training.options import Schedule, default_warmup
from pipelines.cache import Corpus
from pipelines.errors import InputError
from pipelines.local_copies import growing
from pipelines.order import Order
from pipelines.places import S3Path
from pipelines.storage import write_text


def check_job(job: Job) -> dict[str, Any]:
    """Refuses what it can in seconds, and returns the statistics of a sample of the data."""
    _require_buckets(job)
    inputs, terminal = Inputs.sampled(job), Terminal()
    statistics = inputs.glance(terminal)
    RunFolder(job.folder).refuse_changes(_with_defaults(inputs))
    for note in inputs.task.notes:
        terminal.say(note)
    return statistics


def prepare_job(job: Job) -> dict[str, Any]:
    """Fills the token cache, and returns the data's statistics."""
    with ray_job.settled(job) as job:
        _require_buckets(job)
        inputs = Inputs.of(job, terminal := Terminal())
        inputs.glance(terminal)
        with Cluster(job, inputs.first_files, terminal, trains=False) as cluster:
            return _statistics(inputs.corpora(cluster.map, terminal))


def run_job(job: Job) -> dict[str, Any]:
    quiet_libraries()
    terminal, folder = Terminal(), RunFolder(job.folder)
    with ray_job.settled(job) as job:
        _require_buckets(job)
        inputs = Inputs.of(job, terminal)
        folder.refuse_changes(_with_defaults(inputs))
        inputs.glance(terminal)  # Most bad data shows here, before the wait for Ray.
        cluster = Cluster(job, inputs.first_files, terminal, trains=True)
        with folder.claim() as confirm, cluster:
            return _run(inputs, cluster, confirm, terminal)


def _run(inputs: Inputs, cluster: Cluster, confirm: Confirm, terminal: Terminal) -> dict[str, Any]:
    folder, corpora = RunFolder(inputs.job.folder), inputs.corpora(cluster.map, terminal)
    earlier = folder.record()
    began = earlier.first_steps if earlier and folder.has_results else 0
    job = _with_length(_with_defaults(inputs), corpora["train"], began)
    steps, digests = job.train.steps or 0, inputs.digests(corpora)
    folder.refuse_changes(job, digests)
    identity = folder.identity_for(job, digests)

    if is_finished := folder.is_finished_at(steps):
        stored, more = folder.summary(), "Raise train.steps to extend it."
        ended = "Its train.patience ran out." if stored.get("out_of_patience") else more
        terminal.say(f"{folder.path} is finished. {ended}")
        if PENDING not in stored:
            return stored
    else:
        cluster.require_workers()
        folder.begin(
            job, Record(identity, began or steps, digests, inputs.datasets["train"].columns)
        )
        for key, definition in inputs.trained_tokenizers.items():
            write_text(folder.trained_tokenizer(key), definition)

    task = inputs.task.resolved(job)
    with growing(folder.journal.path) as journal:
        summary = Summary(task, identity, _statistics(corpora), journal, confirm, terminal)
        if is_finished:
            summary.catch_up()
            return summary.content
        with stop_request() as stop, summary.running():
            mending_the_cache(
                lambda: _train(task, corpora, cluster, summary, stop, terminal),
                lambda: inputs.corpora(cluster.map, terminal),
                terminal,
            )
    terminal.say(f"Finished. The model is in {folder.model}.")
    return summary.content


def _train(
    task: Task,
    corpora: dict[str, Corpus],
    cluster: Cluster,
    summary: Summary,
    stop: Stop,
    terminal: Terminal,
) -> None:
    job, folder, schedule = task.job, RunFolder(task.job.folder), Schedule.of(task.job.train)
    feeds = {"train": training_feed(task, corpora["train"], range(1, schedule.steps + 1))}
    feeds |= {split: evaluation_feed(task, corpora[split]) for split in job.data.validation}
    # The tracking address may hold a password, and no worker needs it.
    untracked = task.resolved(job.model_copy(update={"tracking": Tracking()}))
    whole = Assignment(untracked, schedule, folder, resume_from=0, until=schedule.steps)

    ledger, results = summary.ledger, summary.results
    ledger.baselines = results.baselines(corpora["train"], feeds)
    train_to_the_end(whole, feeds, cluster, ledger, stop, terminal)
    results.conclude(ledger.monitor.step, folder.checkpoints.best(ledger.monitor.step))


def _require_buckets(job: Job) -> None:
    for key, folder in (("output", job.output), ("data.cache", job.cache)):
        if isinstance(folder, S3Path) and not folder.bucket.exists():
            raise InputError(
                f"{key}: there is no bucket {folder.bucket}. Create it, or name another."
            )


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
