"""Checkpoints: a folder for each step, which counts once its `commit.json` is there.

    step-00000500/model.safetensors        by parameter name
    step-00000500/optimizer.safetensors    by parameter name and key, as in NAME/exp_avg
    step-00000500/commit.json              the format's version, the step, and the best so far

There is no state of the data order or of a random generator to keep: both follow from the step.
"""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, load_model, save_file, save_model

from orchestrator.training.best import Best
from orchestrator.training.optimizers import Optimizer
from pipelines.errors import JobError, one_line
from pipelines.storage import atomic, read_versioned, write_json

FORMAT = 1


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def steps(self) -> list[int]:
        markers = self.folder.glob("step-*[0-9]/commit.json")
        return sorted(int(marker.parent.name.removeprefix("step-")) for marker in markers)

    def latest(self) -> int:
        """The last step saved, or 0."""
        return max(self.steps(), default=0)

    def best(self, step: int) -> Best:
        """As of the checkpoint of `step`, or of none for 0."""
        return Best(**self._commit(step)["best"]) if step else Best()

    def save(self, step: int, model: torch.nn.Module, optimizer: Optimizer, best: Best) -> None:
        with atomic(self._path(step)) as scratch:
            scratch.mkdir()
            save_model(model, str(scratch / "model.safetensors"))
            save_file(optimizer.state(), scratch / "optimizer.safetensors")
            write_json(
                scratch / "commit.json", {"format": FORMAT, "step": step, "best": asdict(best)}
            )

    def prune(self, keep: int) -> None:
        """Leaves the newest, and for each of those the best one that it knows."""
        steps = self.steps()
        kept = {*steps[-keep:], *(self.best(step).step for step in steps[-keep:])}
        for old in (step for step in steps if step not in kept):
            # Renamed first, so that a kill leaves no half of a checkpoint under a good name.
            shutil.rmtree(self._path(old).rename(self.folder / f".{old}.partial"))

    def load(self, step: int, model: torch.nn.Module, optimizer: Optimizer) -> None:
        path = self._path(step)
        self._commit(step)
        try:
            load_model(model, path / "model.safetensors")
            optimizer.restore(load_file(path / "optimizer.safetensors"))
        except (SafetensorError, OSError) as error:
            raise JobError(
                f"{path} is damaged: {one_line(error)}. Delete it to resume from an earlier step."
            ) from None

    def _commit(self, step: int) -> dict[str, Any]:
        if not (marker := self._path(step) / "commit.json").exists():
            raise JobError(f"{marker.parent} is gone, and the run needs it. Restore it.")
        return read_versioned(marker, FORMAT)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"
