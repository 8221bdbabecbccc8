"""Giving a job what its run began with: its defaults, its hub commit and its copies of inputs."""

from contextlib import suppress

from pydantic import ValidationError

from orchestrator.input_copies import with_copies
from orchestrator.job_file import ALTERNATIVES, Tree
from orchestrator.run_changes import is_free
from orchestrator.run_folder import own_or_parent
from orchestrator.run_record import Record
from orchestrator.settings_tree import leaves, set_leaf
from orchestrator.spec import Job

# Leaving one of these out never lets a checkpoint go.
_KEEPING = ("train.keep_steps", "train.keep_checkpoints")
# The plan works these out from the data, and keeps those that a run must keep.
_PLANNED = ("train.steps", "train.warmup_steps", "train.evaluate_examples")
# These defaults follow from keys that a branch may change.
_FOLLOWING = ("batch.tokens", "train.keep_best", "train.lr")


def as_begun(job: Job) -> Job:
    """Return the job as its run knows it. A new branch goes by the run that it starts from."""
    keeper = own_or_parent(job)
    record = keeper.record()
    if not (record and keeper.has_results):
        return with_copies(job, job, None)

    keys = [key for key in record.defaults if key not in _PLANNED and not is_free(key)]
    if keeper.path == job.folder:
        keys += _KEEPING
    else:
        keys = [key for key in keys if key not in _FOLLOWING]
        keys = _without_other_sources(keys, job, record)
    return with_copies(_with_values(job, record, keys), job, keeper)


def unset_keys(given: Job, planned: Job) -> list[str]:
    """Return the keys for which `planned` has a default that `given` left open."""
    return sorted(leaves(planned.to_plain()).keys() - leaves(_as_given(given)).keys())


def _with_values(job: Job, record: Record, keys: list[str]) -> Job:
    """Take from the record those of `keys` that the job leaves unset."""
    tree = _as_given(job)
    given = leaves(tree)
    now = leaves(job.to_plain())
    stored = leaves(record.job)
    sections = {key.rpartition(".")[0] for key in now} | {"batch", "model.config"}
    ruled_out = {key for pair in ALTERNATIVES if pair & given.keys() for key in pair}
    taken = [
        key
        for key in keys
        if key not in given
        and key not in ruled_out
        and key.rpartition(".")[0] in sections
        and stored.get(key) != now.get(key)
    ]
    if not taken:
        return job
    for key in taken:
        set_leaf(tree, key, stored.get(key))
    with suppress(ValidationError):  # The job has changed, which is refused by key later on.
        return Job.model_validate(tree).model_copy(update={"tracking": job.tracking})
    return job


def _without_other_sources(keys: list[str], job: Job, record: Record) -> list[str]:
    """Leave out the keys of each source in whose place a branch names another."""
    now = leaves(job.to_plain())
    stored = leaves(record.job)
    changed = {key for key in now if now[key] != stored.get(key)}
    others = {key.rpartition(".")[0] for key in changed if key.endswith((".path", ".source"))}
    return [key for key in keys if key.rpartition(".")[0] not in others]


def _as_given(job: Job) -> Tree:
    return job.model_dump(mode="json", exclude_unset=True, exclude_none=True)
