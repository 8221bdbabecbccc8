"""Training to the end, through as many groups of workers as failures and new nodes make it take."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.branches import parent_of
from orchestrator.cluster import Cluster
from orchestrator.faults import Fault, foreseen, judge
from orchestrator.ledger import Ledger
from orchestrator.signals import Stop
from orchestrator.terminal import Terminal
from orchestrator.training.checkpoints import DamagedCheckpoint
from orchestrator.training.loop import Assignment
from orchestrator.training.micro_batching import SmallerMicroBatches
from pipelines.errors import JobError
from pipelines.feed import Feed


def train_to_the_end(
    whole: Assignment,
    feeds: Mapping[str, Feed],
    cluster: Cluster,
    ledger: Ledger,
    stop: Stop,
    terminal: Terminal,
) -> None:
    """`whole` and `feeds` are as for a run from its first step to its last."""
    checkpoints, retries, failures = whole.folder.checkpoints, whole.task.job.cluster.retries, 0
    while True:
        stop.raise_if_asked()
        commits = ledger.commits
        try:
            if done := checkpoints.latest():
                terminal.say(f"Resuming from step {done}.")
            elif branch := whole.task.job.branch:
                terminal.say(f"Branching from step {branch.step} of {branch.run}.")
                ledger.take_over(parent_of(branch), done := branch.step)
            feed = feeds["train"].after(done)
            assignment = replace(whole, resume_from=done, until=feed.steps.stop - 1)
            with ledger.following(done):
                cluster.train(assignment, {**feeds, "train": feed}, ledger, stop)
            if ledger.ended and ledger.ended[0].finished:
                return
            failures = 0
        except SmallerMicroBatches as smaller:
            terminal.say(str(smaller))
            whole = replace(whole, micro_tokens=smaller.args[0])
        except DamagedCheckpoint as damage:
            if damage.args[0] != done:
                raise
            terminal.say(
                f"{damage.args[1]} is damaged, so the checkpoint of step {done} is not used."
            )
            checkpoints.set_aside(done)
            if not checkpoints.latest():
                terminal.say("There is no earlier one, so training starts from its first step.")
        except (Fault, OSError) as error:
            if not isinstance(fault := judge(error), Fault):
                raise foreseen(error) or error from None
            stop.raise_if_asked()
            failures = 1 if ledger.commits > commits else failures + 1
            if failures > retries:
                raise JobError(
                    f"{fault}. That was try {failures} without a new checkpoint, and "
                    f"cluster.retries is {retries}. If workers are killed for their memory, lower "
                    f"batch.micro_tokens. The details are in {cluster.log}, and the same "
                    "command goes on from the last checkpoint."
                ) from None
            terminal.say(f"{fault}. Retry {failures} of {retries}.")
