"""A run's folder: what is in it, who may write to it, and which jobs may go on with it."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.folder_lock import Confirm, locked
from orchestrator.job_file import load_job, read_mapping, to_yaml
from orchestrator.spec import Job, flatten
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.journal import JournalReader
from orchestrator.user_task import require_task_file
from pipelines.errors import InputError
from pipelines.order import Bookmark
from pipelines.places import Place, children
from pipelines.storage import read_json, read_versioned, remove_partial, write_json, write_text

FORMAT = 1
MODEL_MARKER = "config.json"  # Without it, model/ does not count.

# These keys do not alter the result...
_FREE = ("name", "output", "cluster", "tracking", "data.cache", "batch.micro_tokens")
_FREE_IN_TRAIN = (
    *("checkpoint_every", "keep_checkpoints", "keep_steps"),
    *("activation_checkpointing", "compile", "profile"),
)
# ...and these say where inputs are, which are compared by content instead. Each may change those
# after it, so the first that differs is the cause.
_LOCATIONS = ("task.file", "model.pretrained", "tokenizer", "data.train", "data.valid")
# These are locations too. Their content counts as the tokenizer's, or has been taken over.
_OTHER_LOCATIONS = ("tokenizer.source", "tokenizer.target", "branch.run")
# A job may leave these open until its data has been counted.
_COUNTED = ("train.steps", "train.epochs", "train.warmup_steps", "train.evaluate_examples")
# What a run had whose job.yaml lacks the key.
_BEFORE_THEY_WERE_WRITTEN = {
    "train.evaluate_examples": "all",
    "train.aux_loss": True,
    "data.split_by": "normalized",
}


@dataclass(frozen=True)
class Record:
    """`run.json`: what a run must remember beyond its spec."""

    id: str  # by which MLflow knows the run
    first_steps: int  # as planned when training began; the default warm-up stays with these
    inputs: Mapping[str, str]  # a digest of what each of `_LOCATIONS` held
    columns: Mapping[str, str]  # as found in the training data; other data is read alike
    order: Bookmark  # by which a branch finds the run's place in the data
    format: int = FORMAT


@dataclass(frozen=True)
class RunFolder:
    path: Place

    @property
    def model(self) -> Place:
        return self.path / "model"

    def trained_tokenizer(self, key: str) -> Place:
        """`key` is the job's: tokenizer, or tokenizer.source or tokenizer.target."""
        return self.path / f"{key}.json"

    @property
    def ray_log(self) -> Place:
        return self.path / "ray.log"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def journal(self) -> JournalReader:
        return JournalReader(self.path / "metrics.jsonl")

    @property
    def has_model(self) -> bool:
        return (self.model / MODEL_MARKER).exists()

    @property
    def has_results(self) -> bool:
        return bool(self.record() and (self.checkpoints.latest() or self.has_model))

    def record(self) -> Record | None:
        path = self.path / "run.json"
        try:
            return Record(**read_versioned(path, FORMAT)) if path.is_file() else None
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or choose another name.") from None

    def job(self, task_file: Path | None = None) -> Job:
        if task_file:
            return load_job(self.path / "job.yaml", {"task.file": task_file})
        require_task_file(self.settings().get("task.file"), self.path / "job.yaml")
        return load_job(self.path / "job.yaml")

    def settings(self) -> dict[str, Any]:
        """The job's dotted keys, unchecked: what they name may have moved."""
        return _BEFORE_THEY_WERE_WRITTEN | flatten(read_mapping(self.path / "job.yaml"))

    def summary(self) -> dict[str, Any]:
        path = self.path / "summary.json"
        try:
            return dict(read_json(path)) if path.exists() else {}
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and `run` writes it anew.") from None

    def is_finished_at(self, steps: int) -> bool:
        summary = self.summary()
        if not (self.has_model and summary.get("status") == "finished"):
            return False
        if summary.get("out_of_patience"):
            return True
        if steps != summary["steps"] > self.checkpoints.latest():
            raise InputError(
                f"{self.path} has lost its last checkpoint, so it cannot be extended. "
                f"Start another run from its weights, with model.pretrained={self.path}."
            )
        return steps == summary["steps"]

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_json(self.path / "summary.json", summary)

    def identity_for(self, job: Job, inputs: Mapping[str, str]) -> str:
        """A run with no results yet begins afresh, as another, if its job has changed."""
        record = self.record()
        if record and (self.path / "job.yaml").exists():
            is_same = self.has_results or not self._change(record, job, inputs)
            return record.id if is_same else uuid.uuid4().hex
        return uuid.uuid4().hex

    def begin(self, job: Job, record: Record) -> None:
        write_json(self.path / "run.json", asdict(record))
        write_text(self.path / "job.yaml", to_yaml(job))

    @contextmanager
    def claim(self) -> Iterator[Confirm]:
        """Makes this process the folder's only driver."""
        with locked(self.path) as confirm:
            foreign = [p for p in children(self.path) if p != self.ray_log and p.name[0] != "."]
            if (self.path / "study.json").exists():
                raise InputError(
                    f"{self.path} is a study, and is not a run. Give the job its stages or its "
                    "sweep again, or choose another name."
                )
            if foreign and not self.record():
                raise InputError(
                    f"{self.path} holds {foreign[0].name}, and is not a run. Choose another name."
                )
            remove_partial(self.path)
            yield confirm

    def refuse_changes(self, job: Job, inputs: Mapping[str, str] | None = None) -> None:
        """Checks as much as is known: `job` may leave `_COUNTED` open, and `inputs` come later."""
        record = self.record() if self.has_results else None
        if record and (change := self._change(record, job, inputs)):
            raise InputError(
                f"{self.path}, {change}. Change it back to go on with the run, "
                "or start another with name=NEW."
            )

    def _change(self, record: Record, job: Job, inputs: Mapping[str, str] | None) -> str | None:
        """The first that would alter the result."""
        for key in _LOCATIONS:
            if inputs and inputs.get(key) != record.inputs.get(key):
                return f"{key}: its content is not what this run was made with"
        before, now = self.settings(), flatten(job.to_plain())
        if inputs and inputs.get("mixture") != record.inputs.get("mixture"):
            return "data.train: its sources are not divided and weighted as this run's were"
        # With keep_best, it matters which steps are evaluated, and on what.
        evaluating = () if job.train.keep_best else ("evaluate_every", "evaluate_examples")
        in_train = [*_FREE_IN_TRAIN, *evaluating]
        free = [*_FREE, *(f"train.{key}" for key in in_train)]
        sections = tuple(f"{key}." for key in (*free, "data.valid"))
        for key in before | now:
            old, new = before.get(key), now.get(key)
            is_free = key in (*free, *_LOCATIONS, *_OTHER_LOCATIONS) or key.startswith(sections)
            is_open = key in _COUNTED and (old is None or new is None)
            extends = key == "train.steps" and not is_open and now[key] > before[key]
            # A run of no steps has had no warm-up.
            starts = key == "train.warmup_steps" and not before["train.steps"]
            if old != new and not (is_free or is_open or extends or starts):
                old, new = ("unset" if value is None else value for value in (old, new))
                return f"{key}: it is {new}, but this run has {old}"
        return None
