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
from orchestrator.terminal import Terminal
from orchestrator.training.journal import Journal
from orchestrator.training.options import Schedule
from orchestrator.training.reports import Ended, Evaluated, Report, Saved


class Ledger:
    def __init__(
        self,
        folder: RunFolder,
        journal: Path,
        schedule: Schedule,
        terminal: Terminal,
        before_commit: Callable[[], None],
        on_start: Callable[[], None],
    ) -> None:
        """`before_commit` must store the journal, which a checkpoint may never be ahead of."""
        self._checkpoints, self._before_commit = folder.checkpoints, before_commit
        self._schedule, self._terminal, self._on_start = schedule, terminal, on_start
        self._saved: dict[int, list[Saved]] = defaultdict(list)
        self._evaluated: dict[int, dict[str, Any]] = {}  # by step, the best for a coming commit
        self.journal, self.monitor = Journal(journal), Monitor(schedule.steps, terminal)
        self.lock = threading.RLock()  # In one process, reports come from two threads.
        self.baselines: Mapping[str, float] = {}
        self.commits = self.starts = 0
        self.ended: list[Ended] = []

    def rewind(self, step: int) -> None:
        """To the checkpoint of `step`."""
        with self.lock:
            self._checkpoints.sweep()
            if damaged := self.journal.rewind(step):
                self._terminal.say_once(f"metrics.jsonl: skipped {damaged:,} damaged lines.")
            self.monitor = Monitor(self._schedule.steps, self._terminal)
            for row in self.journal.reader().new_rows():
                self.monitor.add(row)
            self._saved.clear()
            self._evaluated.clear()
            self.ended.clear()

    def take_over(self, parent: RunFolder, step: int) -> None:
        """Makes that run's checkpoint, and the steps that led to it, this one's own."""
        with self.lock:
            self.rewind(0)
            rows = takewhile(lambda row: row["step"] <= step, parent.journal.new_rows())
            self.journal.extend(row for row in rows if "train" in row)
            self._before_commit()
            self._checkpoints.adopt(parent.checkpoints, step)

    @contextmanager
    def following(self, step: int) -> Iterator[None]:
        """Around the work of one group of workers, who start from the checkpoint of `step`."""
        self.rewind(step)
        self.starts += 1
        self._on_start()
        if any(name not in self.monitor.metrics for name in self.baselines):
            self.post({"step": step, "baselines": self.baselines})
        try:
            with self.monitor.showing():
                yield
        finally:
            with suppress(OSError):
                self._checkpoints.sweep()  # On a full disk, this makes room for the summary.

    def post(self, report: Report) -> None:
        with self.lock:
            if isinstance(report, Saved):
                self._note(report)
            elif isinstance(report, Evaluated):
                self._revise(report)
            elif isinstance(report, Ended):
                self.ended.append(report)
            else:
                self.journal.append(report)
                self.monitor.add(report)

    def _note(self, saved: Saved) -> None:
        self._saved[saved.step].append(saved)
        if len(self._saved[saved.step]) < saved.ranks:
            return
        parts = self._saved.pop(saved.step)
        self._before_commit()
        files = {name: checksum for part in parts for name, checksum in part.files.items()}
        best = self._evaluated.pop(saved.step, saved.best)
        self._checkpoints.commit(saved.step, files, best)
        self.commits += 1
        if not best["awaits_evaluation"]:  # which may yet show that the older ones are better
            self._prune()

    def _revise(self, evaluated: Evaluated) -> None:
        if not self._checkpoints.has(evaluated.step):  # Some ranks are still writing.
            self._evaluated[evaluated.step] = evaluated.best
            return
        self._before_commit()
        self._checkpoints.revise(evaluated.step, evaluated.best)
        self._prune()

    def _prune(self) -> None:
        options = self._schedule.options
        self._checkpoints.prune(options.keep_checkpoints, options.keep_steps)
