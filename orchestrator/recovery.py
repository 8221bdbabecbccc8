"""Training to the end, through as many groups of workers as failures and new nodes make it take."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.branches import parent_of
from orchestrator.cluster import Cluster
from orchestrator.faults import Fault, foreseen, judge
from orchestrator.ledger import Ledger
from orchestrator.resuming import resume_step
from orchestrator.run_changes import branch_command, new_run_command
from orchestrator.signals import Stop
from orchestrator.terminal import Terminal
from orchestrator.training.best import Best, score_of
from orchestrator.training.checkpoints import DamagedCheckpoint
from orchestrator.training.divergence import Diverged
from orchestrator.training.loop import Assignment
from orchestrator.training.micro_batching import SmallerMicroBatches
from pipelines.errors import JobError
from pipelines.feed import Feed
from pipelines.places import Place


def train_to_the_end(
    whole: Assignment,
    feeds: Mapping[str, Feed],
    cluster: Cluster,
    ledger: Ledger,
    stop: Stop,
    terminal: Terminal,
) -> Best:
    """Return which step was exported. `whole` and `feeds` are as for a run of all its steps."""
    folder = whole.folder
    retries = whole.task.job.cluster.retries
    failures = 0
    flaws: dict[int, Place] = {}  # by step, a file that the workers could not read
    while True:
        stop.raise_if_asked()
        commits = ledger.commits
        try:
            if done := resume_step(folder, terminal, flaws):
                terminal.say(f"Resuming from step {done}.")
            elif branch := whole.task.job.branch:
                terminal.say(f"Branching from step {branch.step} of {branch.run}.")
                ledger.take_over(parent_of(branch), branch.step)
                done = branch.step
            feed = feeds["train"].after(done)
            assignment = replace(whole, resume_from=done, until=feed.steps.stop - 1)
            with ledger.following(done):
                cluster.train(assignment, {**feeds, "train": feed}, ledger, stop)
            if ledger.ended and ledger.ended[0].finished:
                best = folder.checkpoints.best(ledger.checkpoint)
                return replace(best, step=whole.best_step or best.step)
            failures = 0
        except SmallerMicroBatches as smaller:
            terminal.say(str(smaller))
            whole = replace(whole, micro_tokens=smaller.args[0])
        except Diverged as diverged:
            raise Diverged(
                f"{diverged}, so the run has stopped. {_advice(whole, ledger)}"
            ) from None
        except DamagedCheckpoint as damage:
            flaws[damage.step] = damage.file
            if damage.step == ledger.checkpoint:
                whole = replace(whole, best_step=None)
            else:
                whole = replace(whole, best_step=_next_best(whole, ledger, flaws))
                terminal.say(
                    f"{damage.file} is damaged or missing, so the best model, that of step "
                    f"{damage.step}, is lost. Step {whole.best_step} is the best that is left."
                )
        except (Fault, OSError) as error:
            if not isinstance(fault := judge(error), Fault):
                raise foreseen(error) or error from None
            stop.raise_if_asked()
            failures = 1 if ledger.commits > commits else failures + 1
            if failures > retries:
                raise JobError(
                    f"{fault}. That was try {failures} without a new checkpoint, and "
                    f"cluster.retries is {retries}. The details are in {cluster.log}, and the same "
                    "command goes on from the last checkpoint."
                ) from None
            terminal.say(f"{fault}. Retry {failures} of {retries}.")


def _next_best(whole: Assignment, ledger: Ledger, flaws: Mapping[int, Place]) -> int:
    """Return the step with the best evaluation among those that still have a checkpoint."""
    left = set(whole.folder.checkpoints.steps()) - flaws.keys()
    rows = ledger.journal.newest_first("metrics")
    scores = {
        row["step"]: score_of(row["metrics"], whole.task)
        for row in rows
        if row["step"] in left and not row.get("exported")
    }
    return max(sorted(scores), key=scores.__getitem__, default=ledger.checkpoint)


def _advice(whole: Assignment, ledger: Ledger) -> str:
    """Say how to go on: at a third of the rate, or at the model's default if that is lower."""
    if not ledger.monitor.step:
        return (
            "No update had been made, so the cause is in the first weights or the data, and not in "
            "train.lr."
        )
    rate = min(whole.schedule.peak_lr / 3, whole.task.default_lr)
    lower = f"train.lr={rate:.1e}"
    if step := ledger.sound_checkpoint():
        return (
            f"The checkpoint of step {step} is from before that. To go on from it at a lower "
            f"train.lr:\n  {branch_command(whole.folder, step)} {lower}"
        )
    without_branch = " branch=null" if whole.task.job.branch else ""
    return (
        "No checkpoint is from before that. To start again at a lower train.lr:\n"
        f"  {new_run_command(whole.folder)}{without_branch} {lower}"
    )
