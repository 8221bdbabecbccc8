"""Bringing a run's journal to MLflow, in a thread, so that no server can hold training up."""

import logging
import os
import platform
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from typing import TYPE_CHECKING, Any

from orchestrator import ray_job
from orchestrator.curves import Curves
from orchestrator.job_file import to_yaml
from orchestrator.spec import Job, flatten
from orchestrator.terminal import Terminal
from orchestrator.tracking import SETTINGS, artifact_root, tracking_uri
from orchestrator.training.journal import Journal
from pipelines.errors import one_line

if TYPE_CHECKING:
    from orchestrator.mlflow_entry import Entry

_PACKAGES = ("samestep", "torch", "transformers", "tokenizers", "ray", "pyarrow", "numpy", "mlflow")
_ROWS_AT_ONCE = 1000
_POLL_SECONDS, RETRY_SECONDS = 1.0, 10.0
SILENCE_SECONDS = 15.0  # for which a job that has ended waits for a server's answer


class Tracker:
    """Whatever it could not send follows from the run's folder, so a later one sends it."""

    def __init__(
        self, job: Job, identity: str, known_id: str | None, journal: Journal, terminal: Terminal
    ) -> None:
        os.environ.update({name: os.environ.get(name, value) for name, value in SETTINGS.items()})
        from orchestrator.mlflow_entry import Entry

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        self._uri, self._steps = tracking_uri(job), job.train.steps or 0
        self._open = lambda: Entry(self._uri, job, identity, known_id, artifact_root(job))
        self._journal, self._terminal = journal, terminal
        self._entry: Entry | None = None
        self._calls: list[Callable[[Entry], None]] = []
        self._status, self._ends, self._answered = "running", threading.Event(), time.monotonic()
        self._is_down = self._has_sent_all = False

    def start(self, on_open: Callable[[str], None]) -> None:
        """`on_open` gets the entry's id, from the other thread."""
        self._thread = threading.Thread(target=self._keep_sending, args=[on_open], daemon=True)
        self._thread.start()

    def describe(self, job: Job, data: Mapping[str, Any], signatures: Mapping[str, str]) -> None:
        settings = flatten(job.to_plain()) | flatten(dict(data), "data.")
        tags = {f"signature.{metric}": signature for metric, signature in signatures.items()}
        tags["version.python"] = platform.python_version()
        for package in _PACKAGES:
            with suppress(PackageNotFoundError):  # A submitted Samestep is not installed.
                tags[f"version.{package}"] = version(package)
        if job_id := ray_job.job_id():
            tags["ray.job_id"] = job_id
        self._calls.append(lambda entry: entry.describe(settings, tags))
        self.attach("job.yaml", to_yaml(job))

    def attach(self, name: str, content: Any) -> None:
        self._calls.append(lambda entry: entry.attach(name, content))

    def close(self, status: str) -> bool:
        """Tries once more, and says whether MLflow now has everything."""
        self._status, self._answered = status, time.monotonic()
        self._ends.set()
        while self._thread.is_alive() and (
            self._uri.startswith("sqlite") or time.monotonic() < self._answered + SILENCE_SECONDS
        ):
            self._thread.join(0.05)
        if not self._has_sent_all:
            self._terminal.say(
                f"MLflow at {self._uri} lacks part of this run. The next `run` sends it."
            )
        return self._has_sent_all

    def _keep_sending(self, on_open: Callable[[str], None]) -> None:
        while True:
            is_last = self._ends.is_set()
            try:
                self._send(on_open, is_last)
            except Exception as error:  # each kind of store fails in its own way
                if not self._is_down:
                    self._terminal.say(
                        f"MLflow at {self._uri} failed: {one_line(error)}. The job goes on, and "
                        "its metrics wait in its folder."
                    )
                self._is_down = True
            else:
                if self._is_down:
                    self._terminal.say(f"MLflow at {self._uri} is back, and has caught up.")
                self._is_down, self._has_sent_all = False, is_last
            if is_last:
                return
            self._ends.wait(RETRY_SECONDS if self._is_down else _POLL_SECONDS)

    def _send(self, on_open: Callable[[str], None], is_last: bool) -> None:
        entry, self._entry = self._entry, None  # It is kept only if its metrics arrive.
        if not entry:
            on_open((entry := self._open()).id)
            entry.set_status("running")
            self._rewinds = -1
        self._send_curves(entry)
        self._entry, errors = entry, []
        # An artifact store that is down must not keep the parameters or the status back.
        for call in list(self._calls):
            try:
                call(entry)
            except Exception as error:
                errors.append(error)
            else:
                self._calls.remove(call)
                self._answered = time.monotonic()
        if is_last:
            entry.set_status(self._status)
        if errors:
            raise errors[0]

    def _send_curves(self, entry: "Entry") -> None:
        while True:
            self._answered = time.monotonic()
            with self._journal.lock:
                if self._rewinds != self._journal.rewinds:
                    self._rewinds = self._journal.rewinds
                    self._reader, self._curves = self._journal.reader(), Curves(self._steps)
                rows = list(islice(self._reader.new_rows(), _ROWS_AT_ONCE))
            entry.log([(row["step"], self._curves.add(row)) for row in rows])
            if len(rows) < _ROWS_AT_ONCE:
                return
