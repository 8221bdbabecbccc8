"""A run that goes on from another's checkpoint, with its optimizer and its place in the data."""

import re
from collections.abc import Mapping

from orchestrator.inputs import training_order
from orchestrator.run_folder import RunFolder
from orchestrator.spec import Branch, Job, flatten
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal
from pipelines.cache import Corpus
from pipelines.errors import InputError, listing
from pipelines.order import Order

# What the checkpoint's tensors were made for.
_FIXED = re.compile(
    r"task\.(type|labels|template|verbalizer|freeze_backbone)|train\.optimizer"
    r"|model\.(architecture|config\.(?!.*(drop|rope)).*)"
)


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
    before, now, record = parent.settings(), flatten(job.to_plain()), parent.record()
    assert record
    changed = [
        key for key in before | now if _FIXED.fullmatch(key) and before.get(key) != now.get(key)
    ]
    contents = (key for key in ("tokenizer", "model.pretrained") if key in digests)
    changed += [key for key in contents if digests[key] != record.inputs.get(key)]
    if changed:
        raise InputError(
            f"{changed[0]}: a branch keeps that of the run that it goes on from. Change it back, "
            "or start from that run's weights alone, with model.pretrained."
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
