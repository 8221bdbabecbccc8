"""Checkpoints: a folder for each step, which counts once its `commit.json` is there.

    step-00000500/rank-00003-0-ID.safetensors   some rows of some tensors, each as NAME@FIRST_ROW
    step-00000500/commit.json                   the format, the step, the best so far, the files

A tensor is a weight, by its name, or the optimizer's state for one, as in NAME/exp_avg. There is no
state of the data order or of a random generator to keep: both follow from the step. No file is
written twice, so a worker that outlives its driver cannot spoil the work of the next.
"""

import re
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import safetensors.torch
import torch

from orchestrator.training.best import Best
from orchestrator.training.ranks import Ranks
from pipelines.errors import JobError
from pipelines.places import Place, children
from pipelines.sources.records import group
from pipelines.storage import read_sealed, remove, write_bytes, write_sealed

FORMAT = 1
_FILE_BYTES = 1 << 29
_COMMIT, _DAMAGED = "commit.json", "damaged"


class Rows(NamedTuple):
    """Of the tensor `name`, from row `first` on. One with no dimensions is whole."""

    name: str
    first: int
    values: torch.Tensor


class DamagedCheckpoint(JobError):
    """Its arguments are the step, and the file."""

    def __str__(self) -> str:
        return f"{self.args[1]} is damaged or gone, and the run needs it. Restore it."


@dataclass(frozen=True)
class Checkpoints:
    folder: Place

    def steps(self) -> list[int]:
        return sorted(step for step in self._begun() if self.has(step))

    def has(self, step: int) -> bool:
        return (self._path(step) / _COMMIT).exists()

    def latest(self) -> int:
        """The last step saved, or 0."""
        return next(filter(self.has, sorted(self._begun(), reverse=True)), 0)

    def best(self, step: int) -> Best:
        """As of the checkpoint of `step`, or of none for 0."""
        return Best(**self._commit(step)["best"]) if step else Best()

    def write(self, step: int, rank: int, share: Sequence[Rows]) -> dict[str, int]:
        """A rank's part. Returns each file's checksum."""
        files = {}
        for number, some in enumerate(group(share, lambda rows: rows.values.nbytes, _FILE_BYTES)):
            content = safetensors.torch.save({f"{r.name}@{r.first}": r.values for r in some})
            name = f"rank-{rank:05d}-{number}-{uuid.uuid4().hex[:8]}.safetensors"
            write_bytes(self._path(step) / name, content)
            files[name] = zlib.crc32(content)
        return files

    def commit(self, step: int, files: Mapping[str, int], best: Mapping[str, Any]) -> None:
        listed = dict(sorted(files.items()))
        content = {"format": FORMAT, "step": step, "best": best, "files": listed}
        write_sealed(self._path(step) / _COMMIT, content)
        for stray in children(self._path(step)):
            if stray.name not in (*files, _COMMIT):
                remove(stray)

    def revise(self, step: int, best: Mapping[str, Any]) -> None:
        """Replaces a committed checkpoint's best so far."""
        self.commit(step, self._commit(step)["files"], best)

    def read(self, step: int, ranks: Ranks) -> Iterator[Rows]:
        """Gives all of it to every rank. The ranks take turns, so that each file is read once."""
        files = list(self._commit(step)["files"].items())
        for start in range(0, len(files), ranks.size):
            turn = files[start : start + ranks.size]
            own = self._sound(step, *turn[ranks.rank]) if ranks.rank < len(turn) else None
            for reader, (name, _) in enumerate(turn):
                if (content := ranks.from_rank(reader, own)) is None:
                    raise DamagedCheckpoint(step, self._path(step) / name)
                for key, values in safetensors.torch.load(content).items():
                    tensor, _, first = key.rpartition("@")
                    yield Rows(tensor, int(first), values)

    def set_aside(self, step: int) -> None:
        """It no longer counts, but its files stay until the run has passed it."""
        write_bytes(self._path(step) / _DAMAGED, b"")
        remove(self._path(step) / _COMMIT)

    def adopt(self, other: "Checkpoints", step: int) -> None:
        """Copies that one's checkpoint, without its choice of a best step."""
        files = other._commit(step)["files"]
        for name, checksum in files.items():
            if (content := other._sound(step, name, checksum)) is None:
                raise JobError(str(DamagedCheckpoint(step, other._path(step) / name)))
            write_bytes(self._path(step) / name, content)
        self.commit(step, files, asdict(Best()))

    def prune(self, keep: int, wanted: Sequence[int] = ()) -> None:
        """Leaves the `wanted`, the newest, and for each of those the best one that it knows."""
        newest = self.steps()[-keep:]
        kept = {*newest, *wanted}
        for step in newest:
            with suppress(DamagedCheckpoint):
                kept.add(self.best(step).step)
        for old in (step for step in self._begun() if step < newest[-1] and step not in kept):
            remove(self._path(old) / _COMMIT)  # first, so that a kill leaves no half that counts
            remove(self._path(old))

    def sweep(self) -> None:
        """Removes what was never committed. Only while no worker is at work."""
        for step in self._begun():
            if not (self.has(step) or (self._path(step) / _DAMAGED).exists()):
                with suppress(OSError):  # A worker that is being killed may add a file.
                    remove(self._path(step))

    def _sound(self, step: int, name: str, checksum: int) -> bytes | None:
        with suppress(FileNotFoundError):
            if zlib.crc32(content := (self._path(step) / name).read_bytes()) == checksum:
                return content
        return None

    def _commit(self, step: int) -> dict[str, Any]:
        try:
            return read_sealed(marker := self._path(step) / _COMMIT, FORMAT)
        except (FileNotFoundError, ValueError):
            raise DamagedCheckpoint(step, marker) from None

    def _begun(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in children(self.folder))
        return [int(name[1]) for name in names if name]

    def _path(self, step: int) -> Place:
        return self.folder / f"step-{step:08d}"
