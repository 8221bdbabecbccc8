"""The driver's books: it puts the workers' reports into the journal, and commits checkpoints."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from orchestrator.monitor import Monitor
from orchestrator.run_folder import RunFolder
from orchestrator.spec import Job
from orchestrator.terminal import Terminal
from orchestrator.training.journal import TOTALS, Journal
from orchestrator.training.reports import Ended, Evaluated, Report, Row, Saved

STEPS_BETWEEN_TOTALS = 1000


class Ledger:
    def __init__(
        self,
        job: Job,
        journal: Path,
        terminal: Terminal,
        before_commit: Callable[[], None],
        on_start: Callable[[], None],
    ) -> None:
        """`before_commit` must store the journal, which a checkpoint may never be ahead of."""
        self._job = job
        self._folder = RunFolder(job.folder)
        self._checkpoints = self._folder.checkpoints
        self._terminal = terminal
        self._before_commit = before_commit
        self._on_start = on_start
        self._saved: dict[int, list[Saved]] = defaultdict(list)
        self._evaluated: dict[int, dict[str, Any]] = {}  # by step, the best for a coming commit
        self.journal = Journal(journal, self._folder.undone_journal)
        self.monitor = Monitor(job, terminal)
        self.lock = threading.RLock()  # In one process, reports come from two threads.
        self.baselines: Mapping[str, float] = {}
        self.checkpoint = 0  # the step that the workers came from, or have last committed
        self.commits = self.starts = 0
        self.ended: list[Ended] = []

    def rewind(self, step: int) -> None:
        """Go back to the checkpoint of `step`."""
        with self.lock:
            if damaged := self.journal.rewind(step):
                self._terminal.say_once(f"metrics.jsonl: skipped {damaged:,} damaged lines.")
            self.monitor = Monitor(self._job, self._terminal)
            for row in self.journal.reader(step).new_rows():
                self.monitor.add(row)
            if self.monitor.step < step:
                self._terminal.say_once(
                    f"metrics.jsonl lacks steps {self.monitor.step + 1:,} to {step:,}, and so will "
                    "the run's curves."
                )
                self.monitor.step = step
            self._sum_up_if_due()
            self.checkpoint = step
            self._saved.clear()
            self._evaluated.clear()
            self.ended.clear()

    def take_over(self, parent: RunFolder, step: int) -> None:
        """Make that run's checkpoint, and the steps that led to it, this one's own."""
        with self.lock:
            self.rewind(0)
            if parent.journal.path.exists():
                rows = takewhile(lambda row: row["step"] <= step, parent.journal.new_rows())
                self.journal.extend(row for row in rows if "train" in row)
            self._before_commit()
            self._checkpoints.adopt(parent.checkpoints, step)
            self._folder.note_checkpoint(step)

    @contextmanager
    def following(self, step: int) -> Iterator[None]:
        """Around the work of one group of workers, who start from the checkpoint of `step`."""
        self.rewind(step)
        self.starts += 1
        self._on_start()
        if any(name not in self.monitor.metrics for name in self.baselines):
            self.post({"step": step, "baselines": self.baselines})
        earlier = self._checkpoints.begun()
        try:
            with self.monitor.showing():
                yield
        finally:
            with suppress(OSError):  # On a full disk, this makes room for the summary.
                self._checkpoints.sweep(spare=earlier)

    def post(self, report: Report) -> None:
        with self.lock:
            if isinstance(report, Saved):
                self._note(report)
            elif isinstance(report, Evaluated):
                self._revise(report)
            elif isinstance(report, Ended):
                self.ended.append(report)
            else:
                self._add(report)

    def sound_checkpoint(self) -> int:
        """Return the newest checkpoint from before the run diverged, or 0."""
        if self.monitor.watch.is_high:
            return self._before_the_rise()
        # A value was not finite. A step's loss only shows that the weights before it were sound.
        earlier = (step for step in self._checkpoints.steps() if step < self.monitor.step)
        return max(earlier, default=0)

    def _before_the_rise(self) -> int:
        """Return the newest checkpoint up to the last sound step, if possible one before it."""
        last = self.monitor.watch.sound_through
        steps = self._checkpoints.steps()
        if proven := [step for step in steps if step < last]:
            return proven[-1]
        return last if last in steps else 0

    def _add(self, row: Row) -> None:
        self.journal.append(row)
        self.monitor.add(row)
        if "train" not in row:
            return
        self._sum_up_if_due()
        options = self._job.train
        if options.stop_on_divergence:
            exports_now = row["step"] == options.steps and not options.keep_best
            self.monitor.watch.require_convergence(exports_now=exports_now)

    def _sum_up_if_due(self) -> None:
        if self.monitor.step >= self.monitor.summed_up_at + STEPS_BETWEEN_TOTALS:
            row = {"step": self.monitor.step, TOTALS: self.monitor.totals()}
            self.journal.append(row)
            self.monitor.summed_up_at = self.monitor.step

    def _note(self, saved: Saved) -> None:
        self._saved[saved.step].append(saved)
        if len(self._saved[saved.step]) < saved.ranks:
            return
        parts = self._saved.pop(saved.step)
        self._before_commit()
        files = {name: checksum for part in parts for name, checksum in part.files.items()}
        best = self._evaluated.pop(saved.step, saved.best)
        self._checkpoints.commit(saved.step, files, best)
        self.checkpoint = saved.step
        self._folder.note_checkpoint(saved.step)
        self.commits += 1
        self.journal.forget_undone(saved.step)
        if not best["awaits_evaluation"]:  # which may yet show that the older ones are better
            self._prune(best["step"])

    def _revise(self, evaluated: Evaluated) -> None:
        if evaluated.step != self.checkpoint:  # Some ranks are still writing.
            self._evaluated[evaluated.step] = evaluated.best
            return
        self._before_commit()
        self._checkpoints.revise(evaluated.step, evaluated.best)
        self._prune(evaluated.best["step"])

    def _prune(self, best_step: int) -> None:
        options = self._job.train
        wanted = [*options.keep_steps, best_step]
        if self.monitor.watch.is_rising and self.checkpoint != options.steps:
            wanted.append(self._before_the_rise())
        self._checkpoints.prune(self.checkpoint, options.keep_checkpoints, wanted)
