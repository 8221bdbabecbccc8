"""A job from its spec to its summary: prepare, train, evaluate, export, and resume any of them."""

from typing import Any

from orchestrator import branches, ray_job
from orchestrator.cluster import Cluster
from orchestrator.connection import Connection
from orchestrator.folder_lock import Confirm
from orchestrator.input_digests import input_digests
from orchestrator.inputs import Inputs, evaluation_feeds, few_examples
from orchestrator.mending import mending_the_cache
from orchestrator.model_files import write_model_files
from orchestrator.model_trial import try_model
from orchestrator.own_settings import as_begun
from orchestrator.plan import Plan, with_defaults
from orchestrator.recovery import train_to_the_end
from orchestrator.results import say_malformed
from orchestrator.resuming import require_last_checkpoint, resume_step
from orchestrator.run_changes import refuse_changes
from orchestrator.run_folder import PENDING, RunFolder
from orchestrator.run_notes import train_notes
from orchestrator.run_page import introduce, show_data
from orchestrator.run_start import begin, identity_of, note_identity, require_recorded_batches
from orchestrator.signals import Stop, stop_request
from orchestrator.spec import NAMES_A_FOLDER, Job, Tracking
from orchestrator.summary import Summary
from orchestrator.terminal import Terminal, quiet_libraries
from orchestrator.tracking import Address
from orchestrator.training.loop import Assignment
from orchestrator.training.options import Schedule
from pipelines.errors import InputError
from pipelines.feed import Feed
from pipelines.local_copies import growing
from pipelines.remote import S3Path

_WATCHED_EXAMPLES = 8


def check_job(job: Job) -> dict[str, Any]:
    """Refuses what it can in seconds, and returns the statistics of a sample of the data."""
    _require_a_place(job)
    terminal = Terminal()
    inputs = Inputs.sampled(as_begun(job))
    statistics = _checked(inputs, terminal)
    say_malformed(statistics, terminal)
    for note in (*inputs.task.notes, *train_notes(inputs.job)):
        terminal.say(note)
    return statistics


def prepare_job(job: Job) -> dict[str, Any]:
    """Fills the token cache, and returns the data's statistics."""
    with ray_job.settled(job) as job:
        _require_a_place(job)
        inputs = Inputs.of(as_begun(job), terminal := Terminal())
        inputs.glance(terminal)
        with (
            Connection(job.cache, terminal) as ray,
            Cluster(job, inputs.first_files, ray, terminal, trains=False) as cluster,
        ):
            plan = Plan.of(inputs, inputs.corpora(cluster.map, terminal), terminal)
    say_malformed(plan.statistics, terminal)
    return plan.statistics


def run_job(job: Job) -> dict[str, Any]:
    quiet_libraries()
    terminal = Terminal()
    with ray_job.settled(job) as job:
        _require_a_place(job)
        job = as_begun(job)
        inputs = Inputs.of(job, terminal)
        _checked(inputs, terminal)  # before the wait for Ray
        with (
            RunFolder(job.folder).claim() as confirm,
            Connection(job.folder, terminal) as ray,
            Cluster(job, inputs.first_files, ray, terminal, trains=True) as cluster,
        ):
            run = Run(inputs, cluster, confirm, terminal)
            with stop_request() as stop:
                return run.finish(stop)


class Run:
    """A job whose folder has been claimed. Making one prepares its data."""

    def __init__(
        self, inputs: Inputs, cluster: Cluster, confirm: Confirm, terminal: Terminal
    ) -> None:
        self._inputs = inputs
        self._cluster = cluster
        self._confirm = confirm
        self._terminal = terminal
        self._folder = folder = RunFolder(inputs.job.folder)
        self._plan = plan = Plan.of(inputs, inputs.corpora(cluster.map, terminal), terminal)
        job = plan.task.job
        digests = input_digests(plan.task, plan.corpora)
        refuse_changes(job, digests)
        if job.branch and not folder.has_results:
            branches.require_fit(plan.task, branches.parent_of(job.branch), digests)

        earlier = folder.record()
        self._identity = identity_of(plan, digests)
        is_new = not earlier or earlier.id != self._identity.id
        self._goes_on = folder.has_results or not is_new
        has_ended = self._has_ended()
        damaged_file = folder.damaged_model_file() if has_ended else None
        self.is_finished = has_ended and not damaged_file
        if not has_ended:
            require_last_checkpoint(folder)
        if not self.is_finished:
            self._resumes_from = resume_step(folder, terminal)
            require_recorded_batches(plan, self._resumes_from)
            for note in train_notes(job):
                terminal.say_once(note)
            cluster.require_workers()
        if damaged_file:
            terminal.say(f"{damaged_file} is damaged or missing, so the model is exported again.")
        if is_new and folder.has_results:
            terminal.say(f"{folder.path} is a copy of a run, so it gets an MLflow run of its own.")
            folder.write_summary(folder.summary() | {"mlflow_run_id": None, PENDING: True})
        if not self.is_finished:
            begin(inputs, plan, digests, self._identity)
        elif not self.is_idle:
            note_identity(folder, self._identity)

    @property
    def is_idle(self) -> bool:
        """Whether it is finished, and MLflow lacks nothing of it."""
        stored, name = self._folder.summary(), self._inputs.job.tracking.register_as
        is_registered = name is None or name in stored.get("registered", {})
        return self.is_finished and is_registered and PENDING not in stored

    def _has_ended(self) -> bool:
        summary = self._folder.summary()
        is_at_its_end = summary.get("out_of_patience") or summary.get("steps") == self._plan.steps
        return bool(self._goes_on and summary.get("status") == "finished" and is_at_its_end)

    def finish(self, stop: Stop, study: Address | None = None) -> dict[str, Any]:
        """Does what is left, and returns the summary."""
        folder, terminal, plan = self._folder, self._terminal, self._plan
        if self.is_finished and not study:
            more = "Raise train.steps to extend it."
            ended = (
                "Its train.patience ran out." if folder.summary().get("out_of_patience") else more
            )
            terminal.say(f"{folder.path} is finished. {ended}")
        if self.is_idle:
            return folder.summary()
        address = Address.of(plan.task.job, self._identity, study)
        with growing(folder.journal.path) as journal:
            summary = Summary(plan, address, journal, self._confirm, terminal, self._goes_on)
            introduce(summary.tracker, plan, None if study else self._inputs.preparation)
            if self.is_finished:
                show_data(summary.tracker, plan)
                summary.catch_up()
                return summary.content
            with summary.running(self._resumes_from):
                mending_the_cache(
                    lambda: self._train(summary, stop),
                    terminal,
                    rebuild=lambda: self._inputs.corpora(self._cluster.map, terminal),
                )
        terminal.say(f"Finished. The model is in {folder.model}.")
        return summary.content

    def _train(self, summary: Summary, stop: Stop) -> None:
        plan, folder, ledger, results = self._plan, self._folder, summary.ledger, summary.results
        task, job, corpora = plan.task, plan.task.job, plan.corpora
        show_data(summary.tracker, plan)
        feeds = {"train": Feed(plan.order, task.recipe(training=True), range(1, plan.steps + 1))}
        feeds |= evaluation_feeds(task, corpora)
        watched = None
        if split := next(iter(job.data.validation), None):
            watched = few_examples(corpora[split], feeds[split].recipe, _WATCHED_EXAMPLES)
        # The tracking address may hold a password, and no worker needs it.
        untracked = task.resolved(job.model_copy(update={"tracking": Tracking()}))
        schedule = Schedule.of(job.train, job.branch.step if job.branch else 0)
        whole = Assignment(untracked, schedule, folder, 0, schedule.steps, watched)

        ledger.baselines = results.baselines(corpora["train"], feeds)
        best = train_to_the_end(whole, feeds, self._cluster, ledger, stop, self._terminal)
        step = ledger.monitor.step
        results.conclude(step, best)
        columns = self._inputs.datasets["train"].columns
        write_model_files(folder.model, plan, columns, best.step or step, results.metrics)
        folder.note_export(step)


def require_buckets(job: Job) -> None:
    for key, folder in (("output", job.output), ("data.cache", job.cache)):
        if isinstance(folder, S3Path) and not folder.bucket.exists():
            raise InputError(
                f"{key}: there is no bucket {folder.bucket}. Create it, or name another."
            )


def _require_a_place(job: Job) -> None:
    require_buckets(job)
    if "/" in job.name and not RunFolder(job.folder).record():  # as a run of a study has
        raise InputError(f"name: {NAMES_A_FOLDER}")


def _checked(inputs: Inputs, terminal: Terminal) -> dict[str, Any]:
    """Most mistakes show here. Returns the statistics of a sample of the data."""
    job, folder = with_defaults(inputs), RunFolder(inputs.job.folder)
    refuse_changes(job)
    if not folder.finished_steps:
        resume_step(folder, terminal)
    if job.branch and not folder.has_results:
        branches.require_fit(inputs.task.resolved(job), branches.parent_of(job.branch), {})
    statistics = inputs.glance(terminal)
    if not folder.finished_steps:
        try_model(inputs.task)
    return statistics
