"""Bringing a run's journal to MLflow, in a thread, so that no server can hold training up."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from orchestrator.curves import Curves
from orchestrator.tasks import Table
from orchestrator.terminal import Terminal
from orchestrator.tracking import SETTINGS, Address
from orchestrator.training.journal import TOTALS, Journal
from orchestrator.training.reports import Row
from pipelines.errors import one_line
from pipelines.places import Place

if TYPE_CHECKING:
    from orchestrator.mlflow_entry import Entry

_ROWS_AT_ONCE, _SAMPLED_EVALUATIONS = 1000, 50
_POLL_SECONDS, RETRY_SECONDS = 1.0, 10.0
SILENCE_SECONDS = 15.0  # for which a job that has ended waits for a server's answer


Call = Callable[["Entry"], object]


class Tracker:
    """Whatever it could not send follows from the run's folder, so a later one sends it."""

    def __init__(self, address: Address, known_id: str | None, terminal: Terminal) -> None:
        os.environ.update({name: os.environ.get(name, value) for name, value in SETTINGS.items()})
        from orchestrator.mlflow_entry import Entry

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        self._uri, self._open, self._terminal = (
            address.uri,
            lambda: Entry(address, known_id),
            terminal,
        )
        self._entry: Entry | None = None
        self._journal: Journal | None = None
        self._calls: list[Call] = []
        self._status, self._ends, self._answered = "running", threading.Event(), time.monotonic()
        self._is_down = self._has_sent_all = False

    def follow(self, journal: Journal, steps: int, folder: Place) -> None:
        """`folder` is the run's, and holds the files that the journal names."""
        self._journal, self._steps, self._folder = journal, steps, folder

    def start(self, on_open: Callable[[str], None], *, runs: bool = True) -> None:
        """`on_open` gets the entry's id, from the other thread."""
        self._runs = runs
        self._thread = threading.Thread(target=self._keep_sending, args=[on_open], daemon=True)
        self._thread.start()

    def send(self, call: Call) -> None:
        """It is made again if it fails, and so must do no harm twice."""
        self._calls.append(call)

    def upload(self, call: Call) -> None:
        """As `send`, for one that may take long. Its connection has a time-out of its own."""

        def patiently(entry: "Entry") -> None:
            self._answered = math.inf
            try:
                call(entry)
            finally:
                self._answered = time.monotonic()

        self.send(patiently)

    def attach(self, name: str, content: Any) -> None:
        self.send(lambda entry: entry.attach(name, content))

    def close(self, status: str) -> bool:
        """Tries once more, and says whether MLflow now has everything."""
        self._status, self._answered = status, max(self._answered, time.monotonic())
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
            is_last, was_down = self._ends.is_set(), self._is_down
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
            # A first failure may be one dropped connection, so even the last is tried again.
            if is_last and (self._has_sent_all or was_down):
                return
            self._ends.wait(RETRY_SECONDS if self._is_down else _POLL_SECONDS)

    def _send(self, on_open: Callable[[str], None], is_last: bool) -> None:
        entry, self._entry = self._entry, None  # It is kept only if its metrics arrive.
        if not entry:
            on_open((entry := self._open()).id)
            if self._runs:
                entry.set_status("running")
            self._rewinds = -1
        if self._journal:
            self._send_journal(entry, self._journal)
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

    def _send_journal(self, entry: "Entry", journal: Journal) -> None:
        has_samples = False
        while True:
            self._answered = time.monotonic()
            with journal.lock:
                if self._rewinds != journal.rewinds:
                    self._read_from(entry.logged_through, journal)
                rows = list(islice(self._reader.new_rows(), _ROWS_AT_ONCE))
            entry.log([(row["step"], self._curves.add(row)) for row in rows])
            if summed_up := [row["step"] for row in rows if TOTALS in row]:
                entry.mark_logged(summed_up[-1])
            for row in (row for row in rows if row.get("samples")):
                self._samples[row["step"]], has_samples = row["samples"], True
            for row in (row for row in rows if "profile" in row):
                self.upload(partial(self._send_profile, row))
            if len(rows) < _ROWS_AT_ONCE:
                break
        if has_samples and self._send_samples not in self._calls:
            self.send(self._send_samples)

    def _read_from(self, step: int, journal: Journal) -> None:
        """Start again at the totals of `step`, before which MLflow has every metric."""
        self._rewinds = journal.rewinds
        self._reader = journal.reader(max(step, 0))
        self._curves = Curves(self._steps)
        evaluations = journal.newest_first("samples")
        self._samples: dict[int, list[Any]] = {row["step"]: row["samples"] for row in evaluations}

    def _send_profile(self, row: Row, entry: "Entry") -> None:
        name = row["profile"]
        entry.attach(name.replace(".json.gz", ".txt"), row["note"])
        with suppress(FileNotFoundError):  # Traces are large, and people delete them.
            entry.attach(name, (self._folder / name).read_bytes())

    def _send_samples(self, entry: "Entry") -> None:
        """The newest first, and of a long run's evaluations only some."""
        steps = sorted(self._samples, reverse=True)
        steps = steps[:: math.ceil(len(steps) / _SAMPLED_EVALUATIONS) or 1]
        if rows := [{"step": step, **row} for step in steps for row in self._samples[step]]:
            entry.attach("samples.json", Table.of(rows))
