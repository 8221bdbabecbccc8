"""Writing a rank's part of each checkpoint while training goes on."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Self

from orchestrator.training.best import Best
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.learner import Learner
from orchestrator.training.reports import Link, Saved


class Saver:
    """A context manager, which on exit waits for the last write."""

    def __init__(self, learner: Learner, checkpoints: Checkpoints, link: Link) -> None:
        self._learner, self._checkpoints, self._link = learner, checkpoints, link
        self._thread = ThreadPoolExecutor(1)
        self._write: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if not kind:
            self.check()

    def save(self, step: int, best: Best) -> None:
        if self._write:
            self._write.result()  # One copy at a time bounds the memory.
        share, ranks = self._learner.snapshot(step), self._learner.ranks

        def write() -> None:
            files = self._checkpoints.write(step, ranks.rank, share)
            self._link.post(Saved(step, ranks.size, files, asdict(best)))

        self._write = self._thread.submit(write)

    def check(self) -> None:
        """Raises what a write has raised, so that no run trains on with a full disk."""
        if self._write and self._write.done():
            self._write.result()
