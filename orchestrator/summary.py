"""A run's `summary.json` and its entry in MLflow, kept in step with how the run is going."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from orchestrator import ray_job
from orchestrator.folder_lock import Confirm
from orchestrator.ledger import Ledger
from orchestrator.results import Results
from orchestrator.run_folder import RunFolder
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal
from orchestrator.tracker import Tracker
from orchestrator.training.options import Schedule
from pipelines.local_copies import Growing

PENDING = "mlflow_pending"


class Summary:
    def __init__(
        self,
        task: Task,
        identity: str,
        data: Mapping[str, Any],
        journal: Growing,
        confirm: Confirm,
        terminal: Terminal,
    ) -> None:
        """`data` holds each data set's statistics."""
        self._task, self._data, self._confirm, self._terminal = task, data, confirm, terminal
        self._folder, self._journal, job = RunFolder(task.job.folder), journal, task.job
        self.ledger = Ledger(
            self._folder, journal.path, Schedule.of(job.train), terminal, self._note
        )
        self.results = Results(task, self.ledger.journal, terminal)
        self.content = self._folder.summary()
        known_id = self.content.get("mlflow_run_id")
        self._tracker = Tracker(job, identity, known_id, self.ledger.journal, terminal)
        self._tracker.describe(job, data, task.signatures)
        self._is_closed = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """However training ends, the summary and MLflow say so."""
        checkpoints, status = self._folder.checkpoints, "failed"
        self.ledger.rewind(checkpoints.latest())
        self._note()
        self.results.point_out_losses(self._data)
        self._tracker.start(self._take_id)
        try:
            yield
            status = "finished"
        except (KeyboardInterrupt, SystemExit):
            status = "stopped"
            self._terminal.say(
                f"Stopped. The same command goes on from step {checkpoints.latest()}."
            )
            raise
        finally:
            try:
                # The folder comes first, since a job that is told to stop may have only seconds.
                self._note(status)
            except OSError:
                if status != "failed":  # Otherwise it would hide why.
                    raise
            finally:
                self._close(status)

    def catch_up(self) -> None:
        """For a finished run, of which MLflow lacks a part."""
        self._tracker.start(self._take_id)
        self._close("finished")

    def _note(self, status: str = "running") -> None:
        task, results, job_id = self._task, self.results, ray_job.job_id()
        signatures = task.signatures if task.job.data.valid else {}
        with self.ledger.lock:
            self._confirm()
            self._journal.store()
            self.content = {
                "status": status,
                "steps": self.ledger.monitor.step,
                **results.choice,
                "mlflow_run_id": self.content.get("mlflow_run_id"),
                PENDING: True,
                **({"ray_job_id": job_id} if job_id else {}),
                "metrics": dict(sorted((self.ledger.monitor.metrics | results.metrics).items())),
                **({"signatures": signatures} if signatures else {}),
                "data": self._data,
            }
            self._folder.write_summary(self.content)

    def _close(self, status: str) -> None:
        try:
            if status == "finished":
                exported = self.content.get("best_step", self.content["steps"])
                for name, content in self.results.artifacts(exported).items():
                    self._tracker.attach(name, content)
        finally:
            has_all = self._tracker.close(status)
            with self.ledger.lock:
                self._is_closed = True
        if has_all and self.content["status"] == status:
            del self.content[PENDING]
            with suppress(OSError):  # The next run then only finds that nothing is missing.
                self._folder.write_summary(self.content)

    def _take_id(self, run_id: str) -> None:
        with self.ledger.lock:
            if self._is_closed:
                return
            self.content["mlflow_run_id"] = run_id
            self._folder.write_summary(self.content)
        if job_id := ray_job.job_id():
            ray_job.point_to(run_id)
            self._terminal.say_once(f"Ray's job {job_id} is MLflow's run {run_id}.")
