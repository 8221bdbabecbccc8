"""A run's copies of its pretrained model's config and of its tokenizers, in its `inputs/`.

A checkpoint has all the weights. So with these a run needs neither its parent nor the hub.
"""

from pathlib import Path

from orchestrator.pretrained import model_files, tokenizer_files
from orchestrator.run_folder import RunFolder
from orchestrator.run_record import Record
from orchestrator.settings_tree import leaves
from orchestrator.spec import Job, is_hub_name
from pipelines.places import place
from pipelines.storage import write_bytes

MODEL = "model.pretrained"
_KEYS = (MODEL, "tokenizer", "tokenizer.source", "tokenizer.target")
_FILES = (
    *("config.json", "generation_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer*.json", "vocab*.json", "vocab*.txt", "merges.txt", "dict.txt", "tekken.json"),
    *("*.model", "*.spm", "*.codes", "*.tiktoken", "chat_template.*"),
    *("target_tokenizer/*", "additional_chat_templates/*"),
)


def store_copies(job: Job, folder: RunFolder) -> dict[str, list[str]]:
    """Copy the files that the job opens. Return their names, by the job's key."""
    copies = {}
    for key, location in _locations(job).items():
        opened = model_files(job.model) if key == MODEL else tokenizer_files(job, key, location)
        if opened.is_file():
            files = {f"{key}-{opened.name}": opened}
        else:
            found = (file for pattern in _FILES for file in opened.glob(pattern) if file.is_file())
            files = {f"{key}/{file.relative_to(opened)}": file for file in found}
        for name, file in files.items():
            if (copy := folder.inputs / name) != file:
                write_bytes(copy, file.read_bytes())
        copies[key] = sorted(files)
    return copies


def with_copies(job: Job, given: Job, keeper: RunFolder | None) -> Job:
    """Return the job with its hub commit pinned, and reading the copies that `keeper` has."""
    record = keeper.record() if keeper else None
    copies = {}
    if keeper and record:
        job = _as_recorded(job, record)
        same = _locations(job).items() & _locations_in(record).items()
        for key, location in same:
            # The weights of a run that has no checkpoint are still those of its origin.
            is_needed = key == MODEL and not keeper.has_saved
            is_users_file = key != MODEL and _is_users_file(location)
            is_other_revision = key == MODEL and job.model.revision != _revision_in(record)
            if not (is_needed or is_users_file or is_other_revision):
                copies[key] = _whole_copy(keeper, record, key)
    job = job.reading({key: copy for key, copy in copies.items() if copy}, given)
    if job.model.pretrained and is_hub_name(job.model.pretrained) and not job.model.copy_at:
        return _with_model(job, revision=model_files(job.model).name)
    return job


def _as_recorded(job: Job, record: Record) -> Job:
    """Spell the origin as the record does, where the job names the same in another way."""
    stored = _locations_in(record)
    given = _locations(job)
    same = {key for key in given.keys() & stored.keys() if _names(job, record, given[key], key)}
    if "tokenizer" in same and not _is_users_file(given["tokenizer"]):
        job = job.model_copy(update={"tokenizer": stored["tokenizer"]})
    if MODEL in same and record.copies.get(MODEL) and record.saved_step:
        job = _with_model(job, pretrained=stored[MODEL])
    if MODEL in same and job.model.revision in (None, record.revision):
        job = _with_model(job, revision=_revision_in(record))
    return job


def _names(job: Job, record: Record, given: str, key: str) -> bool:
    """Return whether `given` is the record's input, which may be gone or have moved along."""
    stored = _locations_in(record)[key]
    if is_hub_name(stored):
        return given == stored
    moved_along = stored.replace(f"{record.job['output']}/", f"{job.output}/", 1)
    spellings = {str(place(given)), str(place(given) / "model")}
    return not spellings.isdisjoint({stored, moved_along})


def _is_users_file(location: str) -> bool:
    """Return whether it is there, and is no run's model. An edit of such a tokenizer is refused."""
    if is_hub_name(location):
        return False
    return place(location).exists() and not (place(location).parent / "run.json").exists()


def _whole_copy(keeper: RunFolder, record: Record, key: str) -> str | None:
    names = record.copies.get(key)
    if names and all((keeper.inputs / name).exists() for name in names):
        return str(keeper.inputs / Path(names[0]).parts[0])
    return None


def _locations(job: Job) -> dict[str, str]:
    return {key: value for key, value in leaves(job.to_plain()).items() if key in _KEYS}


def _locations_in(record: Record) -> dict[str, str]:
    return {key: value for key, value in leaves(record.job).items() if key in _KEYS}


def _revision_in(record: Record) -> str | None:
    return record.job["model"].get("revision")


def _with_model(job: Job, **changes: str | None) -> Job:
    return job.model_copy(update={"model": job.model.model_copy(update=changes)})
