"""What a run's folder is to record when it starts, or goes on."""

from collections.abc import Mapping
from dataclasses import asdict, replace

from orchestrator.input_copies import store_copies
from orchestrator.inputs import Inputs
from orchestrator.own_settings import unset_keys
from orchestrator.plan import Plan
from orchestrator.run_changes import first_change
from orchestrator.run_folder import RunFolder
from orchestrator.run_identity import Identity
from orchestrator.run_record import FORMAT, Record
from pipelines.errors import InputError
from pipelines.feed import Feed, checksum
from pipelines.places import Place
from pipelines.storage import remove, write_text


def identity_of(plan: Plan, digests: Mapping[str, str]) -> Identity:
    """A run with no results yet begins afresh, as another, if its job has changed."""
    job = plan.task.job
    folder = RunFolder(job.folder)
    record = folder.record()
    if not record or (not folder.has_results and first_change(record, job, digests)):
        return Identity.new(folder.path)
    return Identity(record.id, record.place, record.former_place).at(folder.path, job, _id_at)


def begin(inputs: Inputs, plan: Plan, digests: Mapping[str, str], identity: Identity) -> None:
    """Write the run's record, its job and what it keeps of its inputs."""
    job = plan.task.job
    folder = RunFolder(job.folder)
    earlier = folder.record() if folder.has_results else None
    record = Record(
        id=identity.id,
        first_steps=plan.first_steps,
        inputs=digests,
        columns=inputs.datasets["train"].columns,
        order=plan.order.bookmark(),
        job=job.to_plain(),
        birth=identity.id,
        defaults=unset_keys(inputs.job.as_given, job),
        revision=inputs.job.as_given.model.revision,
        place=identity.place,
        former_place=identity.former_place,
    )
    if earlier:
        record = _going_on(record, earlier, folder)
    else:
        remove(folder.undone_journal)
        remove(folder.inputs)
    folder.begin(record)
    if copies := store_copies(job, folder):
        folder.write_record(replace(record, copies=copies))
    for key, definition in inputs.trained_tokenizers.items():
        write_text(folder.trained_tokenizer(key), definition)


def note_identity(folder: RunFolder, identity: Identity) -> None:
    """For a finished run, which changes nothing else."""
    record = folder.record()
    assert record
    record = replace(record, format=FORMAT, saved_step=_saved_step(record, folder))
    folder.write_record(replace(record, **asdict(identity)))


def require_recorded_batches(plan: Plan, step: int) -> None:
    """A run of format 1 has its settings in job.yaml alone, so only a batch shows an edit there."""
    folder = RunFolder(plan.task.job.folder)
    record = folder.record()
    branch = plan.task.job.branch
    is_own_step = step > (branch.step if branch else 0)
    if not (record and record.format == 1 and is_own_step and folder.journal.path.exists()):
        return
    first = branch.step + 1 if branch else 1
    rows = (row for row in folder.journal.new_rows() if "train" in row and row["step"] >= first)
    if not (row := next(rows, None)):
        return
    batch = Feed(plan.order, plan.task.recipe(training=True), range(0)).global_batch(row["step"])
    if checksum(batch) != row["train"]["checksum"]:
        raise InputError(
            f"{folder.path / 'job.yaml'}: it does not give the batch that step {row['step']} was "
            "trained on, so its seed, its batch or its task has been edited. Change that back, or "
            "start another run with name=NEW."
        )


def _going_on(record: Record, earlier: Record, folder: RunFolder) -> Record:
    return replace(
        record,
        defaults=earlier.defaults,
        revision=earlier.revision,
        copies=earlier.copies,
        saved_step=_saved_step(earlier, folder),
        birth=earlier.birth,
        model=earlier.model,
        exported_steps=earlier.exported_steps or folder.finished_steps,
    )


def _saved_step(record: Record, folder: RunFolder) -> int:
    return record.saved_step or folder.checkpoints.latest() or folder.finished_steps


def _id_at(path: Place) -> str | None:
    record = RunFolder(path).record()
    return record.id if record else None
