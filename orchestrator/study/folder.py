"""A study's folder: its record, its summary, and where each of its runs lies."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

from orchestrator.folder_lock import Confirm, locked
from orchestrator.run_folder import PENDING, RunFolder
from orchestrator.run_identity import Identity
from orchestrator.spec import Job
from pipelines.errors import InputError
from pipelines.places import Place, children, place
from pipelines.storage import read_versioned, remove_partial, write_json

FORMAT = 2


@dataclass(frozen=True)
class StudyRecord:
    """`study.json`: what a study must remember beyond its runs."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # by which MLflow knows it
    # By a stage and the stages that it needs, each set of their runs that it has started from.
    origins: dict[str, list[Any]] = field(default_factory=dict)
    preparations: dict[str, Any] = field(default_factory=dict)  # by the key of what each made
    place: str = ""  # where the folder lay when it last ran
    former_place: str = ""  # where it was moved from
    format: int = FORMAT

    @property
    def identity(self) -> Identity:
        return Identity(self.id, self.place, self.former_place)

    def generation(self, lineage: str, origin: Any) -> int:
        """From 0. A run is never overwritten, so a stage with a new origin gets another folder."""
        earlier = self.origins.get(lineage, [])
        return earlier.index(origin) if origin in earlier else len(earlier)

    def remember(self, lineage: str, origin: Any) -> bool:
        """Whether it is new."""
        if is_new := origin not in self.origins.get(lineage, []):
            self.origins.setdefault(lineage, []).append(origin)
        return is_new


@dataclass(frozen=True)
class StudyFolder:
    path: Place

    def record(self) -> StudyRecord:
        """A new one, if the folder is free."""
        path = self.path / "study.json"
        if not path.is_file():
            if foreign := [
                p for p in children(self.path) if p.name[0] != "." and p.name != "ray.log"
            ]:
                kind = (
                    "is a single run"
                    if RunFolder(self.path).record()
                    else f"holds {foreign[0].name}"
                )
                raise InputError(f"{self.path} {kind}, and is not a study. Choose another name.")
            return StudyRecord()
        try:
            record = StudyRecord(**read_versioned(path, FORMAT))
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or choose another name.") from None
        return self._from_format_1(record) if record.format == 1 else record

    def _from_format_1(self, record: StudyRecord) -> StudyRecord:
        """Format 1 knew the runs that others started from by their names and steps alone."""
        for origin in chain.from_iterable(record.origins.values()):
            for parent in origin:
                parent.append(RunFolder(self.path / parent[0]).birth)
        return replace(record, format=FORMAT)

    def record_here(self, job: Job) -> StudyRecord:
        """Return the record for where the folder lies now. A copy of a study gets its own id."""
        record = self.record()
        stored = replace(record.identity, place=record.place or self._place_of_its_runs())
        identity = stored.at(self.path, job, _id_at)
        moved = replace(record, **asdict(identity))
        if identity.id != record.id:
            self.write_summary(self.summary() | {"mlflow_run_id": None, PENDING: True})
        if stored.place and identity.place != str(place(stored.place)):
            self.write_record(moved)
        return moved

    def _place_of_its_runs(self) -> str:
        """Format 1 did not note the study's own place."""
        for pattern in ("*/run.json", "*/*/run.json"):
            for file in self.path.glob(pattern):
                settings = RunFolder(file.parent).settings()
                return f"{settings['output']}/{settings['name'].partition('/')[0]}"
        return ""

    def write_record(self, record: StudyRecord) -> None:
        write_json(self.path / "study.json", asdict(record))

    def summary(self) -> dict[str, Any]:
        return RunFolder(self.path).summary()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        RunFolder(self.path).write_summary(summary)

    @contextmanager
    def claim(self) -> Iterator[Confirm]:
        with locked(self.path) as confirm:
            remove_partial(self.path)
            yield confirm

    def hint(self) -> str | None:
        """For someone who wanted one run, if this is a study or a stage with a sweep."""
        for folder, stage in (
            (self.path, None),
            (self.path.parent, self.path.name.partition("~")[0]),
        ):
            if (folder / "study.json").is_file():
                best = StudyFolder(folder).summary().get("best", {})
                runs = [f"{folder}/{run}" for name, run in best.items() if stage in (None, name)]
                return f"The best of each stage: {', '.join(runs)}." if runs else None
        return None


def _id_at(path: Place) -> str | None:
    return StudyFolder(path).record().id if (path / "study.json").is_file() else None
