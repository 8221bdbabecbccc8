"""What a run says beyond its curves: baselines, which step it exported, and that step's scores."""

from collections.abc import Mapping
from typing import Any

from orchestrator.monitor import describe_metrics
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal
from orchestrator.training.best import Best
from orchestrator.training.journal import Journal
from orchestrator.training.reports import Row
from pipelines.cache import Corpus
from pipelines.feed import Feed


class Results:
    def __init__(self, task: Task, journal: Journal, terminal: Terminal) -> None:
        self._task, self._journal, self._terminal = task, journal, terminal
        self._baselines: dict[str, dict[str, float]] = {}  # by set and name
        self.metrics: dict[str, float] = {}  # In the summary these replace the curves' last points.
        self.choice: dict[str, Any] = {}  # the summary's keys for train.keep_best

    def point_out_losses(self, data: Mapping[str, Any]) -> None:
        """`data` holds each data set's statistics."""
        for split, statistics in data.items():
            if cut := statistics["truncated"]:
                share = statistics["truncated_rate"]
                self._terminal.say(f"{split}: {share:.1%} of the examples ({cut:,}) are cut.")
            if count := statistics["too_long"]:
                self._terminal.say(f"{split}: skipped {count:,} over data.max_length.")
        say_malformed(data, self._terminal)

    def baselines(self, train: Corpus, feeds: Mapping[str, Feed]) -> dict[str, float]:
        for split in self._task.job.data.validation:
            batches = (batch.examples for batch in feeds[split].local())
            self._baselines[split] = self._task.baselines(train, batches)
        return {
            f"{split}/{name}_loss": loss
            for split, losses in self._baselines.items()
            for name, loss in losses.items()
        }

    def conclude(self, last_step: int, best: Best) -> None:
        if not (evaluation := self._evaluation(last_step, best.step)):
            return
        self.metrics = scores = evaluation["metrics"]
        for split, baselines in self._baselines.items():
            if baselines:
                self._terminal.say(_verdict(split, scores[f"{split}/loss"], baselines))
        say_signatures(self._task, self._terminal)
        if not best.step:
            return
        ran_out = best.exhausts(self._task.job.train.patience)
        self.choice = {"best_step": best.step, "out_of_patience": ran_out}
        self._journal.append({"step": last_step, "best": {"step": best.step, **scores}})
        if ran_out:
            self._terminal.say(f"Stopped at step {last_step}, as train.patience ran out.")
        self._terminal.say(f"The model is that of step {best.step}: {describe_metrics(scores)}")

    def artifacts(self, last_step: int, best_step: int) -> dict[str, Any]:
        """Of the exported model's evaluation."""
        return {
            f"{split}/{name}": content
            for split, details in self._evaluation(last_step, best_step).get("details", {}).items()
            for name, content in self._task.artifacts(details).items()
        }

    def _evaluation(self, last_step: int, best_step: int) -> Row:
        """Return the row of the exported model's evaluation, or an empty one."""
        for row in self._journal.newest_first("metrics"):
            step = last_step if row.get("exported") else best_step or last_step
            if row["step"] == step:
                return row
        return {}


def say_malformed(data: Mapping[str, Any], terminal: Terminal) -> None:
    for split, statistics in data.items():
        for record in statistics.get("malformed_records", ()):
            terminal.say_once(f"{split}: skipped {record}")
        if count := statistics.get("unlabelled"):
            terminal.say_once(
                f"{split}: skipped {count:,} whose ClassLabel is -1, and so no label."
            )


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
