"""The id by which MLflow knows a folder. It stays through a move, and a copy gets its own."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.spec import Job
from orchestrator.tracking import local_uri, tracking_uri
from pipelines.errors import InputError
from pipelines.places import Place, place


@dataclass(frozen=True)
class Identity:
    id: str
    place: str
    former_place: str = ""  # where the folder was moved from

    @classmethod
    def new(cls, folder: Place) -> Self:
        return cls(uuid.uuid4().hex, _real(folder))

    def at(self, folder: Place, job: Job, id_at: Callable[[Place], str | None]) -> "Identity":
        """Return the identity of the stored folder that now lies at `folder`.

        `id_at` gives the id of the run or the study at some place, if there is one.
        """
        if not self.place:
            return Identity(self.id, _real(folder))
        earlier = place(self.place)
        if _real(earlier) == _real(folder):
            return Identity(self.id, _real(folder), self.former_place)
        try:
            is_copy = id_at(earlier) == self.id and not _is_mounted_twice(earlier, folder)
        except (InputError, OSError):  # The original is damaged, or not ours to read.
            is_copy = True
        if is_copy and not _has_another_database(job, earlier):
            return Identity.new(folder)
        return Identity(self.id, _real(folder), self.place)


def _has_another_database(job: Job, earlier: Place) -> bool:
    """Return whether the job is tracked in an output that does not hold the original."""
    if not isinstance(job.output, Path) or tracking_uri(job) != local_uri(job.output):
        return False
    return not _real(earlier).startswith(f"{_real(job.output)}/")


def _is_mounted_twice(earlier: Place, folder: Place) -> bool:
    return isinstance(earlier, Path) and isinstance(folder, Path) and earlier.samefile(folder)


def _real(folder: Place) -> str:
    return str(folder.resolve() if isinstance(folder, Path) else folder)
