"""Writing a rank's part of each checkpoint while training goes on."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Self

from orchestrator.training.best import Best
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.learner import Learner
from orchestrator.training.reports import Evaluated, Link, Saved

_COMMIT_SECONDS = 60  # for which a rank that has failed waits for the others' writes


class Saver:
    """A context manager, which on exit waits for the last write."""

    def __init__(self, learner: Learner, checkpoints: Checkpoints, link: Link, step: int) -> None:
        """`step` is that of the checkpoint which the learner comes from, or 0."""
        self._step = step  # the last that was saved
        self._is_evaluating = False
        self._learner, self._checkpoints, self._link = learner, checkpoints, link
        self._thread = ThreadPoolExecutor(1)
        self._write: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if not kind:
            self.check()
        elif self._is_evaluating and issubclass(kind, Exception):
            self._await_commit()

    def save(self, step: int, best: Best) -> None:
        """Of a step that is saved already, only `best` is stored anew."""
        ranks = self._learner.ranks
        self._is_evaluating = False
        if step == self._step:
            if ranks.leads:
                self._link.post(Evaluated(step, asdict(best)))
            return
        if self._write:
            self._write.result()  # One copy at a time bounds the memory.
        share = self._learner.snapshot(step)
        self._step = step
        self._is_evaluating = best.awaits_evaluation

        def write() -> None:
            files = self._checkpoints.write(step, ranks.rank, share)
            self._link.post(Saved(step, ranks.size, files, asdict(best)))

        self._write = self._thread.submit(write)

    def check(self) -> None:
        """Raises what a write has raised, so that no run trains on with a full disk."""
        if self._write and self._write.done():
            self._write.result()

    def _await_commit(self) -> None:
        """Once this rank's failure is known, the others are killed, and their parts with them."""
        if not self._write or self._write.exception():
            return
        deadline = time.monotonic() + _COMMIT_SECONDS
        while not self._checkpoints.has(self._step) and time.monotonic() < deadline:
            time.sleep(0.05)
