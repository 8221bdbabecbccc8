"""A run that goes on from another's checkpoint, with its optimizer and its place in the data."""

import re
from collections.abc import Mapping

from orchestrator.inputs import make_task, training_order
from orchestrator.run_folder import RunFolder
from orchestrator.run_record import Record
from orchestrator.spec import Branch, Job, flatten
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal
from pipelines.cache import Corpus
from pipelines.errors import InputError, listing
from pipelines.order import Order

# What the checkpoint's tensors were made for.
_FIXED = re.compile(
    r"task\.(type|labels|template|verbalizer|freeze_backbone)|train\.optimizer"
    r"|model\.(architecture|revision|config\.(?!.*(drop|rope|_coef)).*)"
)
# These may change in a model that has no weights for its positions.
_POSITIONS = re.compile(r"model\.config\..*(max_\w*position\w*|n_positions|max_seq_len)")


def parent_of(branch: Branch) -> RunFolder:
    """Which must still have the checkpoint."""
    if not (parent := RunFolder(branch.run)).record():
        raise InputError(
            f"branch.run: {branch.run} is not a run. Give its folder, as in runs/NAME."
        )
    if not parent.checkpoints.has(branch.step):
        kept = listing(map(str, parent.checkpoints.steps()))
        raise InputError(
            f"branch.step: {branch.run} has no checkpoint of step {branch.step}; it has {kept}. "
            "Choose one of those. A run keeps the steps in its train.keep_steps."
        )
    return parent


def require_fit(task: Task, parent: RunFolder, digests: Mapping[str, str]) -> None:
    """`digests` are of as many of the job's inputs as are known."""
    job = task.job
    record = parent.record()
    assert record
    now = flatten(job.to_plain())
    before = {"model.revision": job.model.revision} | parent.settings()  # Format 1 pinned none.
    changed = [
        key for key in before | now if _FIXED.fullmatch(key) and before.get(key) != now.get(key)
    ]
    if changed and all(map(_POSITIONS.fullmatch, changed)) and _has_shapes_of(task, record):
        changed = []
    contents = (key for key in ("tokenizer", "model.pretrained") if key in digests)
    changed += [key for key in contents if digests[key] != record.inputs.get(key)]
    if changed:
        raise InputError(
            f"{changed[0]}: a branch keeps that of the run that it goes on from. Change it back, "
            "or start from that run's weights alone, with model.pretrained."
        )


def _has_shapes_of(task: Task, parent: Record) -> bool:
    job = task.job
    model = job.model.model_copy(update={"config": parent.job["model"]["config"]})
    data = job.data.model_copy(update={"max_length": parent.job["data"]["max_length"]})
    as_parent = job.model_copy(update={"model": model, "data": data, "branch": None})
    blueprints = [
        getattr(one, "blueprint", None) for one in (task, make_task(as_parent, task.tokenizer))
    ]
    return bool(
        blueprints[0] and blueprints[1] and blueprints[0].shapes() == blueprints[1].shapes()
    )


def order_of(job: Job, corpus: Corpus, terminal: Terminal) -> Order:
    """A branch that has begun needs its parent no longer."""
    order, own = training_order(job, corpus), RunFolder(job.folder)
    if not job.branch:
        return order
    if own.has_results and (record := own.record()):
        return order.going_on(record.order, 0)[0]
    record = parent_of(job.branch).record()
    assert record
    order, new = order.going_on(record.order, job.branch.step)
    if new:
        names = listing(job.data.source_names[source] for source in new)
        terminal.say_once(f"New to this branch, and so read from the start of an epoch: {names}.")
    return order
