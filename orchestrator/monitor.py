"""Following the journal's rows, for the terminal and the summary."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from orchestrator.curves import Curves
from orchestrator.spec import Job
from orchestrator.terminal import Terminal, Update, time_left
from orchestrator.training.divergence import DivergenceWatch
from orchestrator.training.journal import TOTALS
from orchestrator.training.reports import Row


class Monitor:
    def __init__(self, job: Job, terminal: Terminal) -> None:
        self._terminal = terminal
        self._curves = Curves(job.train.steps or 0)
        self.watch = DivergenceWatch(job.branch.step + 1 if job.branch else 1, job.data.rotate)
        self.step = 0
        self.summed_up_at = 0  # the step of the last row of totals
        self._update: Update | None = None

    @property
    def metrics(self) -> dict[str, float]:
        return self._curves.latest

    def totals(self) -> dict[str, Any]:
        return {"curves": self._curves.totals(), "watch": self.watch.state()}

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Outside this, rows are taken in silence."""
        bar = self._terminal.progress("Step", steps := self._curves.steps, self.step)
        try:
            with bar if self.step < steps else nullcontext(lambda *_: None) as self._update:
                yield
        finally:
            self._update = None

    def add(self, row: Row) -> None:
        self.step = row["step"]
        self._curves.add(row)
        self.watch.add(row)
        if TOTALS in row:
            self.watch.load_state(row[TOTALS]["watch"])
            self.summed_up_at = self.step
        if not self._update:
            return
        if "note" in row:
            self._terminal.say_once(row["note"])
        elif "metrics" in row:
            self._terminal.say(f"Step {self.step}: {describe_metrics(row['metrics'])}")
        elif "train" in row:
            loss = row["train"]["loss"]
            parts = ["loss -" if loss is None else f"loss {loss:.3f}"]
            if not row["train"].get("warm_up"):
                speeds = self._curves.speeds()
                parts.append(f"{speeds['perf/tokens_per_second']:,.0f} tokens/s")
                if "perf/mfu" in speeds:
                    parts.append(f"{speeds['perf/mfu']:.0%} MFU")
                parts.append(time_left(self._curves.seconds_until_the_end(self.step)))
            self._update(self.step, "  ".join(parts))


def describe_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
