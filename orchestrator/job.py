"""A job from its spec to its summary: prepare, train, evaluate, export, and resume any of them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from orchestrator import ray_job
from orchestrator.cluster import Cluster
from orchestrator.folder_lock import Confirm
from orchestrator.inputs import Inputs, evaluation_feed, training_feed
from orchestrator.ledger import Ledger
from orchestrator.recovery import mending_the_cache, train_to_the_end
from orchestrator.results import Results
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
from pipelines.local_copies import growing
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
    inputs = Inputs.of(ray_job.settled(job), terminal := Terminal())
    inputs.glance(terminal)
    with Cluster(inputs.job, inputs.first_files, terminal, trains=False) as cluster:
        return _statistics(inputs.corpora(cluster.map, terminal))


def run_job(job: Job) -> dict[str, Any]:
    quiet_libraries()
    terminal, folder = Terminal(), RunFolder(job.folder)
    inputs = Inputs.of(ray_job.settled(job), terminal)
    folder.refuse_changes(_with_defaults(inputs))
    inputs.glance(terminal)  # Most bad data shows here, before the wait for Ray.
    with (
        folder.claim() as confirm,
        Cluster(inputs.job, inputs.first_files, terminal, trains=True) as cluster,
    ):
        corpora = inputs.corpora(cluster.map, terminal)
        earlier = folder.record()
        began = earlier.first_steps if earlier and folder.has_results else 0
        job = _with_length(_with_defaults(inputs), corpora["train"], began)
        steps, digests = job.train.steps or 0, inputs.digests(corpora)
        folder.refuse_changes(job, digests)

        if finished := folder.is_finished_at(steps) and folder.summary():
            more = "Raise train.steps to extend it."
            ended = "Its train.patience ran out." if finished.get("out_of_patience") else more
            terminal.say(f"{folder.path} is finished. {ended}")
            if PENDING not in finished:
                return finished
        elif job.cluster.workers != 0:
            cluster.connect()

        columns = inputs.datasets["train"].columns
        record = Record(folder.identity_for(job, digests), began or steps, digests, columns)
        folder.begin(job, record)
        for key, definition in inputs.trained_tokenizers.items():
            write_text(folder.trained_tokenizer(key), definition)

        task = inputs.task.resolved(job)
        with growing(folder.journal.path) as journal, stop_request() as stop:
            ledger = Ledger(folder, journal, Schedule.of(job.train), terminal)
            results = Results(task, ledger.journal, terminal)
            summary = Summary(task, record, _statistics(corpora), ledger, results, terminal)
            if finished:
                summary.open(finished)
                summary.close("finished")
                return summary.content
            with _summarized(summary, ledger, folder, confirm, terminal):
                _train(inputs, task, corpora, cluster, ledger, results, stop, terminal)
    terminal.say(f"Finished. The model is in {folder.model}.")
    return summary.content


@contextmanager
def _summarized(
    summary: Summary, ledger: Ledger, folder: RunFolder, confirm: Confirm, terminal: Terminal
) -> Iterator[None]:
    """However training ends, the summary and MLflow say so."""

    def before_commit() -> None:
        confirm()
        summary.update("running")

    ledger.before_commit, status = before_commit, "failed"
    ledger.rewind(folder.checkpoints.latest())
    summary.open()
    try:
        yield
        status = "finished"
    except (KeyboardInterrupt, SystemExit):
        status = "stopped"
        terminal.say(f"Stopped. The same command goes on from step {folder.checkpoints.latest()}.")
        raise
    finally:
        confirm()
        summary.close(status)


def _train(
    inputs: Inputs,
    task: Task,
    corpora: dict[str, Corpus],
    cluster: Cluster,
    ledger: Ledger,
    results: Results,
    stop: Stop,
    terminal: Terminal,
) -> None:
    job, folder, schedule = task.job, RunFolder(task.job.folder), Schedule.of(task.job.train)
    feeds = {"train": training_feed(task, corpora["train"], range(1, schedule.steps + 1))}
    feeds |= {split: evaluation_feed(task, corpora[split]) for split in job.data.validation}
    # The tracking address may hold a password, and no worker needs it.
    untracked = task.resolved(job.model_copy(update={"tracking": Tracking()}))
    whole = Assignment(untracked, schedule, folder, resume_from=0, until=schedule.steps)

    def train() -> None:
        ledger.baselines = results.baselines(corpora["train"], feeds)
        train_to_the_end(whole, feeds, cluster, ledger, stop, terminal)

    results.point_out_losses(_statistics(corpora))
    mending_the_cache(train, lambda: inputs.corpora(cluster.map, terminal), terminal)
    results.conclude(ledger.monitor.step, folder.checkpoints.best(ledger.monitor.step))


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
