"""What a run says beyond its curves: baselines, which step it exported, and that step's scores."""

from collections.abc import Mapping
from typing import Any

from orchestrator.monitor import describe_metrics
from orchestrator.run_folder import RunFolder
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal
from orchestrator.tracking import Tracker
from pipelines.cache import Corpus
from pipelines.feed import Feed


class Results:
    def __init__(self, task: Task, folder: RunFolder, tracker: Tracker, terminal: Terminal) -> None:
        self._task, self._folder, self._tracker, self._terminal = task, folder, tracker, terminal
        self._baselines: dict[str, dict[str, float]] = {}  # by set and name
        self.metrics: dict[str, float] = {}  # In the summary these replace the curves' last points.
        self.choice: dict[str, Any] = {}  # the summary's keys for train.keep_best

    def begin(self, data: Mapping[str, Any], train: Corpus, feeds: Mapping[str, Feed]) -> None:
        """`data` holds each data set's statistics."""
        for split, statistics in data.items():
            if cut := statistics["truncated"]:
                share = statistics["truncated_rate"]
                self._terminal.say(f"{split}: {share:.1%} of the examples ({cut:,}) are cut.")
            if count := statistics["too_long"]:
                self._terminal.say(f"{split}: skipped {count:,} over data.max_length.")
        for split in self._task.job.data.validation:
            batches = (batch.examples for batch in feeds[split].local())
            losses = self._baselines[split] = self._task.baselines(train, batches)
            self.metrics |= {f"{split}/{name}_loss": loss for name, loss in losses.items()}
        self._tracker.log([(0, self.metrics)])

    def conclude(self, last_step: int) -> None:
        if not self._task.job.data.validation:
            return
        best = self._folder.checkpoints.best(last_step)
        step, rows = best.step or last_step, self._folder.journal.new_rows()
        *_, evaluation = (row for row in rows if row["step"] == step and "metrics" in row)
        self.metrics |= (scores := evaluation["metrics"])
        for split, details in evaluation["details"].items():
            for name, content in self._task.artifacts(details).items():
                self._tracker.attach(f"{split}/{name}", content)
            if baselines := self._baselines[split]:
                self._terminal.say(_verdict(split, scores[f"{split}/loss"], baselines))
        say_signatures(self._task, self._terminal)
        if not best.step:
            return
        ran_out = best.exhausts(self._task.job.train.patience)
        self.choice = {"best_step": step, "out_of_patience": ran_out}
        kept = {f"best/{name}": score for name, score in scores.items()}
        self._tracker.log([(last_step, {"best/step": step, **kept})])
        if ran_out:
            self._terminal.say(f"Stopped at step {last_step}, as train.patience ran out.")
        self._terminal.say(f"The model is that of step {step}: {describe_metrics(scores)}")


def say_signatures(task: Task, terminal: Terminal) -> None:
    for metric, signature in task.signatures.items():
        terminal.say(f"The signature of {metric} is {signature}")


def _verdict(split: str, loss: float, baselines: Mapping[str, float]) -> str:
    names = {name.replace("_", "-"): baseline for name, baseline in baselines.items()}
    listed = ", ".join(f"{name} {baseline:.3f}" for name, baseline in names.items())
    verdict = f"{split}/loss is {loss:.3f}. Baselines: {listed}."
    if unbeaten := [name for name, baseline in names.items() if loss >= baseline]:
        verdict += (
            f" The model has not beaten the {' or the '.join(unbeaten)} baseline, so nothing shows "
            "that it has learned from context. Train longer, or on more data."
        )
    return verdict
