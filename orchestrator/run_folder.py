"""A run's folder: what is in it, and who may write to it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator import exported_model
from orchestrator.exported_model import MODEL_MARKER
from orchestrator.folder_lock import Confirm, locked
from orchestrator.job_file import overridden, read_mapping, validated, with_task_file
from orchestrator.run_migration import from_format_1
from orchestrator.run_place import at_its_place
from orchestrator.run_record import FORMAT, Record
from orchestrator.spec import Job, flatten
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.journal import JournalReader
from orchestrator.user_task import require_task_file
from orchestrator.yaml_text import dump_yaml
from pipelines.errors import InputError
from pipelines.places import Place, children
from pipelines.storage import read_json, read_versioned, remove_partial, write_json, write_text

PENDING = "mlflow_pending"  # in a summary, until MLflow has everything


@dataclass(frozen=True)
class RunFolder:
    path: Place

    @property
    def model(self) -> Place:
        return self.path / "model"

    @property
    def inputs(self) -> Place:
        return self.path / "inputs"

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
    def undone_journal(self) -> Place:
        return self.path / ".undone.jsonl"

    @property
    def has_model(self) -> bool:
        return (self.model / MODEL_MARKER).exists()

    @property
    def has_saved(self) -> bool:
        """Whether it has ever had a checkpoint, which may be missing now."""
        if not (record := self.record()):
            return False
        if record.saved_step or self.checkpoints.latest():
            return True
        if record.format > 1:
            return False
        # Format 1 did not note it. Its summary shows whether it got past a step that it saves.
        due = min([record.job["train"]["checkpoint_every"], *self.checkpoints.begun()])
        return bool(self.finished_steps or self._steps() > due)

    @property
    def birth(self) -> str:
        """What tells this run from another that is trained in its place. Empty if there is none."""
        record = self.record()
        return record.birth if record else ""

    @property
    def has_results(self) -> bool:
        return self.has_saved or bool(self.record() and self.has_model)

    @property
    def finished_steps(self) -> int:
        """The number of steps with which it finished, or 0."""
        return self._steps() if self.summary().get("status") == "finished" else 0

    def record(self) -> Record | None:
        path = self.path / "run.json"
        if not path.is_file():
            return None
        try:
            stored = read_versioned(path, FORMAT)
            if stored["format"] == 1:
                return from_format_1(stored, self._job_file())
            return Record(**stored)
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{path} is damaged. Restore it, or choose another name.") from None

    def write_record(self, record: Record) -> None:
        write_json(self.path / "run.json", asdict(record))

    def note_checkpoint(self, step: int) -> None:
        """From now on, the run never starts again from its first step."""
        if record := self.record():
            self.write_record(replace(record, saved_step=step))

    def note_export(self, steps: int) -> None:
        if record := self.record():
            listing = exported_model.listing_of(self.model)
            self.write_record(replace(record, model=listing, exported_steps=steps))

    def damaged_model_file(self) -> Place | None:
        """Return a file of the exported model that is missing or damaged, if there is one."""
        record = self.record()
        assert record
        is_own_task = ":" in record.job["task"]["type"]
        listing = record.model or exported_model.listing_in_format_1(is_own_task)
        return exported_model.damaged_file(self.model, listing)

    def job(self, task_file: Path | None = None) -> Job:
        """Return the run's job. Which code it names is taken from job.yaml, which people read."""
        record = self.record()
        assert record
        origin = self.path / "job.yaml"
        tree = at_its_place(record.job, self.path)
        if ":" in tree["task"]["type"]:
            shown = flatten(self._job_file())
            if not task_file:
                require_task_file(shown.get("task.file"), origin)
            file = str(task_file) if task_file else shown.get("task.file")
            tree = overridden(tree, {"task.type": shown.get("task.type"), "task.file": file})
            if isinstance(self.path, Path):
                tree = with_task_file(tree, self.path)
        elif task_file:
            raise InputError(f"--task-file: {self.path} has a built-in task. Remove the option.")
        return validated(tree, str(origin))

    def settings(self) -> dict[str, Any]:
        """Return the job's dotted keys, unchecked: what they name may have moved."""
        record = self.record()
        assert record
        return flatten(record.job)

    def summary(self) -> dict[str, Any]:
        path = self.path / "summary.json"
        try:
            return dict(read_json(path)) if path.exists() else {}
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and `run` writes it anew.") from None

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_json(self.path / "summary.json", summary)

    def begin(self, record: Record) -> None:
        self.write_record(record)
        write_text(self.path / "job.yaml", dump_yaml(record.job))

    @contextmanager
    def claim(self) -> Iterator[Confirm]:
        """Make this process the folder's only driver."""
        with locked(self.path) as confirm:
            foreign = [p for p in children(self.path) if p != self.ray_log and p.name[0] != "."]
            if (self.path / "study.json").exists():
                raise InputError(
                    f"{self.path} is a study, and is not a run. Give the job its stages or its "
                    "sweep again, or choose another name."
                )
            if foreign and not self.record():
                raise InputError(
                    f"{self.path} holds {foreign[0].name} but no run.json, so it is not a run. "
                    "Restore that file if it is one, or choose another name."
                )
            remove_partial(self.path)
            yield confirm

    def _steps(self) -> int:
        return int(self.summary().get("steps", 0))

    def _job_file(self) -> dict[str, Any]:
        if not (path := self.path / "job.yaml").is_file():
            raise InputError(f"{path} is missing. Restore it, or choose another name.")
        return read_mapping(path)


def own_or_parent(job: Job) -> RunFolder:
    """Return the job's folder or, for a branch with no results yet, that of its parent."""
    folder = RunFolder(job.folder)
    if job.branch and not folder.has_results:
        return RunFolder(job.branch.run)
    return folder
