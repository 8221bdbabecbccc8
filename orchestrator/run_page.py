"""What a run's page in MLflow shows beside its curves: its job, its data and its origin."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from orchestrator import ray_job
from orchestrator.inputs import few_examples
from orchestrator.job_file import to_yaml
from orchestrator.markdown import code
from orchestrator.plan import Plan
from orchestrator.run_folder import RunFolder
from orchestrator.spec import Job, flatten
from orchestrator.tasks import Table
from orchestrator.terminal import marked
from orchestrator.tracker import Tracker
from pipelines.errors import InputError, one_line
from pipelines.places import place

if TYPE_CHECKING:
    from orchestrator.mlflow_entry import Entry

DESCRIPTION = "mlflow.note.content"
_PACKAGES = ("samestep", "torch", "transformers", "tokenizers", "ray", "pyarrow", "numpy", "mlflow")
_SHOWN_EXAMPLES = 8


def introduce(tracker: Tracker, plan: Plan, preparation: Mapping[str, float] | None) -> None:
    """`preparation` holds the metrics of filling the cache, unless a study tracks that."""
    job, statistics = plan.task.job, plan.statistics
    counts = {k: v for k, v in flatten(statistics, "data.").items() if not isinstance(v, list)}
    tags = {f"signature.{metric}": one for metric, one in plan.task.signatures.items()}

    def describe(entry: "Entry") -> None:
        origin, link = _origin(job, entry)
        note = {DESCRIPTION: _description(job, link)}
        entry.describe(flatten(job.to_plain()) | counts, tags | common_tags() | origin | note)
        entry.log([(0, preparation or {})])

    tracker.send(describe)
    tracker.send(lambda entry: add_datasets(entry, plan))
    tracker.attach("job.yaml", to_yaml(job))
    skipped = [
        [split, r] for split, s in statistics.items() for r in s.get("malformed_records", ())
    ]
    if skipped:
        tracker.attach("data/malformed.json", Table(["set", "record"], skipped))


def show_data(tracker: Tracker, plan: Plan) -> None:
    from orchestrator import pictures

    few = few_examples(plan.corpora["train"], plan.task.recipe(training=True), _SHOWN_EXAMPLES)
    try:
        shown = [marked(plan.task.show(one)) for one in few.drop_columns("length").to_pylist()]
    except Exception as error:  # A user's task may inherit a method that does not suit it.
        shown = [marked(f"{type(plan.task).__name__}.show: {one_line(repr(error))}")]
    lengths = {split: corpus.tally.lengths for split, corpus in plan.corpora.items()}
    tracker.attach("data/lengths.png", lambda: pictures.lengths(lengths))
    tracker.attach("data/batch.png", lambda: pictures.examples(shown))
    tracker.attach("data/batch.json", Table(["example"], [[one.plain] for one in shown]))


def add_datasets(entry: "Entry", plan: Plan) -> None:
    """A digest is that of the examples, so it is the same wherever the files lie."""
    data = plan.task.job.data
    for split, sources in ({"train": data.train} | data.validation).items():
        corpus = plan.corpora[split]
        profile = {name: corpus.statistics[name] for name in ("records", "examples", "tokens")}
        entry.add_dataset(split, corpus.digest, ", ".join(one.location for one in sources), profile)


def common_tags() -> dict[str, str]:
    tags = {"version.python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):  # A submitted Samestep is not installed.
            tags[f"version.{package}"] = version(package)
    return tags | ({"ray.job_id": job_id} if (job_id := ray_job.job_id()) else {})


def summary_of(job: Job, origin: str) -> str:
    """One sentence. `origin` is Markdown."""
    (size, unit), steps = job.step_size, job.train.steps
    start = f"a fresh {code(job.model.architecture)}" if job.model.architecture else origin
    if job.branch:
        start = f"step {job.branch.step:,} of {origin}"
    return f"{code(job.task.type)}, from {start}, to step {steps:,} with {size:,} {unit} a step."


def _origin(job: Job, entry: "Entry") -> tuple[dict[str, str], str]:
    """Tags that say what the run started from, and that in Markdown."""
    if not (given := str(job.branch.run) if job.branch else job.model.pretrained):
        return {}, ""
    run, run_id = given.removesuffix("/model"), None
    with suppress(InputError):
        is_run = run.startswith(("/", "s3://")) and (folder := RunFolder(place(run))).record()
        run_id = folder.summary().get("mlflow_run_id") if is_run else None
    if not (run_id and (link := entry.link_to(run_id))):
        return {"started_from": given}, code(given)
    name = run.removeprefix(f"{job.output}/")
    return {"started_from": name, "started_from.run_id": run_id}, f"[{code(name)}]({link})"


def _description(job: Job, origin: str) -> str:
    return (
        f"{summary_of(job, origin)} Its folder is {code(job.folder)}.\n\n"
        "To reproduce it, download `job.yaml` from its artifacts and run "
        "`samestep run job.yaml name=again`. Each step then has the same batch, on any number of "
        "workers; `samestep inspect job.yaml --step N` shows it."
    )
