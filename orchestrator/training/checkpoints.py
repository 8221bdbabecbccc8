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

from orchestrator.tensor_files import is_complete
from orchestrator.training.best import Best
from orchestrator.training.ranks import Ranks
from pipelines.errors import JobError
from pipelines.places import Place, children, side_by_side
from pipelines.sources.records import group
from pipelines.storage import read_sealed, remove, write_bytes, write_sealed

FORMAT = 1
_FILE_BYTES = 1 << 29
_VERIFIED_BYTES = 1 << 28
_COMMIT = "commit.json"


class Rows(NamedTuple):
    """Of the tensor `name`, from row `first` on. One with no dimensions is whole."""

    name: str
    first: int
    values: torch.Tensor


class DamagedCheckpoint(JobError):
    """Its arguments are the step, and the file."""

    @property
    def step(self) -> int:
        return self.args[0]

    @property
    def file(self) -> Place:
        return self.args[1]

    def __str__(self) -> str:
        return f"{self.file} is damaged or gone, and the run needs it. Restore it."


@dataclass(frozen=True)
class Checkpoints:
    folder: Place

    def steps(self) -> list[int]:
        return sorted(step for step in self.begun() if self.has(step))

    def has(self, step: int) -> bool:
        return (self._path(step) / _COMMIT).exists()

    def latest(self) -> int:
        """The last step saved, or 0."""
        return next(filter(self.has, sorted(self.begun(), reverse=True)), 0)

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

    def flaw(self, step: int) -> Place | None:
        """Return a file of that checkpoint that is missing or damaged, if there is one.

        A large checkpoint is only tested for its files' lengths. Its workers verify the rest.
        """
        try:
            checksums = self._commit(step)["files"]
        except DamagedCheckpoint as damage:
            return damage.file
        files = [self._path(step) / name for name in checksums]
        for file, is_sound in zip(files, side_by_side(is_complete, files), strict=True):
            if not is_sound:
                return file
        if sum(file.stat().st_size for file in files) > _VERIFIED_BYTES:
            return None
        damaged = (f for f in files if self._sound(step, f.name, checksums[f.name]) is None)
        return next(damaged, None)

    def adopt(self, other: "Checkpoints", step: int) -> None:
        """Copies that one's checkpoint, without its choice of a best step."""
        files = other._commit(step)["files"]
        for name, checksum in files.items():
            if (content := other._sound(step, name, checksum)) is None:
                raise JobError(str(DamagedCheckpoint(step, other._path(step) / name)))
            write_bytes(self._path(step) / name, content)
        self.commit(step, files, asdict(Best()))

    def prune(self, step: int, keep: int, wanted: Sequence[int]) -> None:
        """Before `step`, leave only the `wanted`, the newest, and the best that those know.

        Later ones are left alone: the run has gone back from them, as they could not be read.
        """
        newest = [earlier for earlier in self.steps() if earlier <= step][-keep:]
        kept = {*newest, *wanted}
        for earlier in newest:
            with suppress(DamagedCheckpoint):
                kept.add(self.best(earlier).step)
        for old in self.begun():
            if old < step and old not in kept:
                # The commit goes first, so that a kill leaves no half that counts.
                remove(self._path(old) / _COMMIT)
                remove(self._path(old))

    def sweep(self, spare: Sequence[int]) -> None:
        """Remove what was never committed, but for the steps in `spare`."""
        for step in self.begun():
            if step not in spare and not self.has(step):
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

    def begun(self) -> list[int]:
        """Return the steps that have a folder, whether or not it is committed."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in children(self.folder))
        return [int(name[1]) for name in names if name]

    def _path(self, step: int) -> Place:
        return self.folder / f"step-{step:08d}"
