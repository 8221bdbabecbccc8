"""Which changes to its job a run can go on with."""

import shlex
from bisect import bisect_left
from collections.abc import Mapping

from orchestrator.run_folder import RunFolder
from orchestrator.run_place import output_and_name
from orchestrator.run_record import Record
from orchestrator.spec import Job, flatten
from orchestrator.training.options import Schedule, Training
from pipelines.errors import InputError

# These keys do not alter the result...
_FREE = (
    *("name", "output", "cluster", "tracking", "data.cache", "batch.micro_tokens"),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.keep_steps"),
    *("train.activation_checkpointing", "train.compile", "train.profile"),
    "train.stop_on_divergence",
)
# ...and nor do these, unless the run keeps its best model.
_OF_EVALUATION = ("train.evaluate_every", "train.evaluate_examples")
# These inputs are compared by content. Each may change those after it, so the first that differs is
# the cause.
_INPUTS = ("task.file", "model.pretrained", "tokenizer", "data.train", "data.valid")
# These say where inputs are too. Their content counts as the tokenizer's, or has been taken over.
_OTHER_LOCATIONS = ("tokenizer.source", "tokenizer.target", "branch.run")
# A job may leave these open until its data has been counted.
_COUNTED = ("train.steps", "train.epochs", "train.warmup_steps", "train.evaluate_examples")


def is_free(key: str) -> bool:
    return key in _FREE or key.partition(".")[0] in _FREE


def refuse_changes(job: Job, inputs: Mapping[str, str] | None = None) -> None:
    """Check as much as is known: `job` may leave its length open, and `inputs` come later."""
    folder = RunFolder(job.folder)
    record = folder.record()
    if not (record and folder.has_results):
        return
    if change := first_change(record, job, inputs):
        raise InputError(
            f"{folder.path}, {change}. Change it back to go on with the run, or start another "
            f"with name=NEW.{_branching(folder, change)}"
        )
    if job.train.steps is not None and job.train.steps < record.job["train"]["steps"]:
        _require_same_rates(job, folder, record)


def first_change(record: Record, job: Job, inputs: Mapping[str, str] | None) -> str | None:
    """Describe the first change that would alter the result, but for the run's length."""
    before = flatten(record.job)
    now = flatten(job.to_plain())
    for key in dict.fromkeys([*before, *now]):
        old = before.get(key)
        new = now.get(key)
        if old != new and not _may_change(key, before, now):
            old, new = ("unset" if value is None else value for value in (old, new))
            return f"{key}: it is {new}, but this run has {old}"
    if not inputs:
        return None
    imports = inputs.get("task.imports")
    if record.inputs.get("task.imports", imports) != imports:  # Format 1 did not note them.
        return "task.file: the modules that it imports are not what this run was made with"
    for key in _INPUTS:
        if inputs.get(key) != record.inputs.get(key):
            return f"{key}: its content is not what this run was made with"
    if inputs.get("mixture") != record.inputs.get("mixture"):
        return "data.train: its sources are not divided and weighted as this run's were"
    return None


def branch_command(folder: RunFolder, step: int) -> str:
    """Return the command that starts another run from that checkpoint, under a free name."""
    branch = f'branch={{run: "{folder.path}", step: {step}}}'
    return f"{new_run_command(folder)} {shlex.quote(branch)}"


def new_run_command(folder: RunFolder) -> str:
    output, name = output_and_name(folder.path)
    stem = name.replace("/", "-")[:70]
    names = (f"{stem}-{number}" for number in range(2, 1_000_000))
    free = next(one for one in names if not (output / one).exists())
    return shlex.join(["samestep", "run", str(folder.path / "job.yaml"), f"name={free}"])


def _may_change(key: str, before: Mapping[str, object], now: Mapping[str, object]) -> bool:
    if is_free(key) or key in _INPUTS + _OTHER_LOCATIONS or key.startswith("data.valid."):
        return True
    if key in _OF_EVALUATION and not now.get("train.keep_best"):
        return True
    if key == "train.warmup_steps" and not before["train.steps"]:  # It has had no warm-up.
        return True
    is_open = key not in before or key not in now
    if key == "model.revision":  # Format 1 did not pin it.
        return is_open
    return key == "train.steps" or (key in _COUNTED and is_open)


def _branching(folder: RunFolder, change: str) -> str:
    if not change.startswith(("train.lr", "train.warmup_steps", "train.schedule", "batch.")):
        return ""
    step = folder.summary().get("sound_step", folder.checkpoints.latest())
    if not 0 < step < folder.settings()["train.steps"]:
        return ""
    return f" To go on from step {step} with the change, add it to: {branch_command(folder, step)}"


def _require_same_rates(job: Job, folder: RunFolder, record: Record) -> None:
    """A shorter run must have had the same learning rates so far.

    A schedule of fewer steps is nowhere higher, and falls behind for good once it has. So it is
    enough to compare the last step.
    """
    reached = max(folder.checkpoints.latest(), folder.finished_steps)
    stored = Training.model_validate(record.job["train"])
    branched_at = job.branch.step if job.branch else 0
    assert job.train.steps is not None and stored.steps is not None

    def rate(steps: int) -> float:
        return Schedule.of(stored.model_copy(update={"steps": steps}), branched_at).lr(reached)

    lengths = range(max(reached, branched_at + 1), stored.steps + 1)
    if job.train.steps in lengths and rate(job.train.steps) == rate(stored.steps):
        return
    if job.train.steps == reached == record.exported_steps:  # an extension that has not begun
        return
    fewest = lengths[bisect_left(lengths, rate(stored.steps), key=rate)]
    raise InputError(
        f"{folder.path}, train.steps: this run is at step {reached}, and a run of "
        f"{job.train.steps} steps would not have had its learning rates so far. Give {fewest} or "
        "more, or start another with name=NEW."
    )
