"""Following the journal while the workers train, for the terminal and for MLflow."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import islice

from orchestrator.curves import Curves
from orchestrator.terminal import Terminal, Update, time_left
from orchestrator.tracking import Tracker
from orchestrator.training.journal import Journal, Row

_POLL_SECONDS = 1.0
_ROWS_AT_ONCE = 1000


class Monitor:
    def __init__(self, journal: Journal, steps: int, tracker: Tracker, terminal: Terminal) -> None:
        """Takes in, without showing them, the rows that are there already."""
        self._journal, self._tracker, self._terminal = journal, tracker, terminal
        self._curves, self.step = Curves(steps), 0
        self._read(None)

    @property
    def metrics(self) -> dict[str, float]:
        return self._curves.latest

    @contextmanager
    def following(self) -> Iterator[None]:
        steps, done = self._curves.steps, threading.Event()
        bar = self._terminal.progress("Step", steps, self.step)
        with bar if self.step < steps else nullcontext(lambda *_: None) as update:

            def follow() -> None:
                while not done.wait(_POLL_SECONDS):
                    self._read(update)
                self._read(update)

            with ThreadPoolExecutor(1) as thread:
                follower = thread.submit(follow)
                try:
                    yield
                finally:
                    done.set()
            follower.result()

    def _read(self, update: Update | None) -> None:
        rows = self._journal.new_rows()
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            points = []
            for row in chunk:
                self.step = row["step"]
                points.append((self.step, self._curves.add(row)))
                if update:
                    self._show(row, update)
            self._tracker.log(points)

    def _show(self, row: Row, update: Update) -> None:
        if "note" in row:
            self._terminal.say(row["note"])
        elif "metrics" in row:
            self._terminal.say(f"Step {self.step}: {describe_metrics(row['metrics'])}")
        else:
            loss, speed = row["train"]["loss"], self.metrics["perf/tokens_per_second"]
            left = time_left((self._curves.steps - self.step) * self.metrics["perf/step_seconds"])
            update(
                self.step,
                f"loss {'-' if loss is None else f'{loss:.3f}'}  {speed:,.0f} tokens/s  {left}",
            )


def describe_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
