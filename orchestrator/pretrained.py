"""Where the files of a job's pretrained model and of its tokenizer lie on this machine."""

from pathlib import Path

from orchestrator import hub
from orchestrator.spec import Job, Model, readable


def model_files(model: Model) -> Path:
    """Return the folder that holds the pretrained model's config and tokenizer."""
    return _local(model.copy_at or str(model.pretrained), model.revision, "model.pretrained")


def model_weights(model: Model) -> Path | None:
    """Return the folder that holds its weights too, or None if a checkpoint will supply them."""
    if model.copy_at:
        return None
    return _local(str(model.pretrained), model.revision, "model.pretrained", weights=True)


def tokenizer_files(job: Job, key: str, location: str) -> Path:
    """Return the file or folder of the tokenizer that the job names under `key`."""
    return _local(job.copies.get(key, location), None, key)


def _local(location: str, revision: str | None, key: str, *, weights: bool = False) -> Path:
    path = Path(readable(location, key))
    return path if path.is_absolute() else hub.snapshot(location, revision, key, weights=weights)
