"""Following the journal's rows, for the terminal and the summary."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from orchestrator.curves import Curves
from orchestrator.terminal import Terminal, Update, time_left
from orchestrator.training.reports import Row


class Monitor:
    def __init__(self, steps: int, terminal: Terminal) -> None:
        self._terminal, self._curves, self.step = terminal, Curves(steps), 0
        self._update: Update | None = None

    @property
    def metrics(self) -> dict[str, float]:
        return self._curves.latest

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
