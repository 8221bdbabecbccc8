"""Digests of what a job's inputs hold, by which a run knows them wherever they lie."""

from pathlib import Path

from orchestrator.run_folder import own_or_parent
from orchestrator.spec import Job, readable
from orchestrator.tasks import Task
from orchestrator.user_task import code_digest, imports_digest
from pipelines.cache import Corpus
from pipelines.storage import content_digest, digest


def input_digests(task: Task, corpora: dict[str, Corpus]) -> dict[str, str]:
    """Return a digest for each key that names an input."""
    job = task.job
    valid = {split: corpus.digest for split, corpus in corpora.items() if split != "train"}
    digests = {"data.train": corpora["train"].digest, "data.valid": digest(valid)}
    if job.data.weights or job.data.rotate:
        shares = [round(weight / sum(job.data.weights), 12) for weight in job.data.weights]
        digests["mixture"] = digest(shares, [one.blocks for one in corpora["train"].sources])
    digests["tokenizer"] = digest(task.tokenizer.get_vocab())
    if job.model.pretrained:
        digests["model.pretrained"] = _recorded_digest(job) or _model_digest(job.model.pretrained)
    return digests | code_digests(task)


def code_digests(task: Task) -> dict[str, str]:
    """Return the digests of a user's own task and of the modules that it imports."""
    if ":" not in task.job.task.type:
        return {}
    return {"task.file": code_digest(task), "task.imports": imports_digest(task) or ""}


def _recorded_digest(job: Job) -> str | None:
    """Return the digest of the first weights, if a checkpoint has taken their place."""
    keeper = own_or_parent(job)
    record = keeper.record()
    if not (record and keeper.has_saved):
        return None
    # Without a copy, a parent run still has the same config and tokenizer after an extension.
    stored = record.job["model"].get("pretrained")
    is_same_run = stored == job.model.pretrained and str(stored).endswith("/model")
    return record.inputs.get("model.pretrained") if job.model.copy_at or is_same_run else None


def _model_digest(location: str) -> str:
    if not (path := Path(readable(location, "model.pretrained"))).is_absolute():
        return location
    files = (file for kind in ("config.json", "*.safetensors", "*.bin") for file in path.glob(kind))
    return digest(sorted(map(content_digest, files)))
