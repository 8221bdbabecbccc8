"""The way between the driver and one group of workers. It is an actor, so it imports little."""

import pickle
import time
from typing import Any

import ray

_ASK_SECONDS = 0.5


class Mailbox:
    """It passes letters on unopened, as opening them would import torch."""

    def __init__(self) -> None:
        self._letters: list[bytes] = []
        self._workers: list[Any] = []
        self._processes: list[bytes] = []
        self._pauses = False
        self._heard = time.monotonic()

    def join(self, worker: Any, process: bytes) -> None:
        self._workers.append(worker)
        self._processes.append(process)

    def processes(self) -> list[bytes]:
        return self._processes

    def post(self, letter: bytes) -> None:
        self._letters.append(letter)
        self._heard = time.monotonic()

    def wants_pause(self) -> bool:
        self._heard = time.monotonic()
        return self._pauses

    def collect(self, pauses: bool) -> tuple[list[bytes], float]:
        """The new letters, and for how many seconds the workers have been silent."""
        letters, self._letters, self._pauses = self._letters, [], pauses
        return letters, time.monotonic() - self._heard

    def kill_workers(self) -> None:
        for worker in self._workers:
            ray.kill(worker)


class MailboxLink:
    """A worker's `Link`."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox, self._pauses, self._due = mailbox, False, 0.0

    def join(self, process: object) -> None:
        worker = ray.get_runtime_context().current_actor
        ray.get(self._mailbox.join.remote(worker, pickle.dumps(process)))

    def post(self, report: object) -> None:
        sent = self._mailbox.post.remote(pickle.dumps(report))
        if not isinstance(report, dict):  # Only a step's row is too frequent to wait for.
            ray.get(sent)

    def wants_pause(self) -> bool:
        if time.monotonic() >= self._due:
            self._pauses = ray.get(self._mailbox.wants_pause.remote())
            self._due = time.monotonic() + _ASK_SECONDS
        return self._pauses
