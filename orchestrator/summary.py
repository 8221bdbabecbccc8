"""A run's `summary.json` and its entry in MLflow, kept in step with how the run is going."""

from collections.abc import Mapping
from typing import Any

from orchestrator import ray_job
from orchestrator.ledger import Ledger
from orchestrator.results import Results
from orchestrator.run_folder import Record, RunFolder
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal
from orchestrator.tracker import Tracker

PENDING = "mlflow_pending"


class Summary:
    def __init__(
        self,
        task: Task,
        record: Record,
        data: Mapping[str, Any],
        ledger: Ledger,
        results: Results,
        terminal: Terminal,
    ) -> None:
        self._task, self._ledger, self._results, self._terminal = task, ledger, results, terminal
        self._folder, self._identity, self._data = RunFolder(task.job.folder), record.id, data
        self._known_id = self._folder.summary().get("mlflow_run_id")
        self._is_open = False
        self.content: dict[str, Any] = {}

    def open(self, finished: Mapping[str, Any] | None = None) -> None:
        """`finished` is the summary of a run that has only MLflow left to tell."""
        job, terminal = self._task.job, self._terminal
        self._tracker = Tracker(job, self._identity, self._known_id, self._ledger.journal, terminal)
        self._tracker.describe(job, self._data, self._task.signatures)
        self.content, self._is_open = dict(finished or {}), True
        self.update("running")
        self._tracker.start(self._take_id)

    def update(self, status: str) -> None:
        if self.content.get("status") == "finished":
            return
        task, results = self._task, self._results
        with self._ledger.lock:
            monitor, job_id = self._ledger.monitor, ray_job.job_id()
            self.content = {
                "status": status,
                "steps": monitor.step,
                **results.choice,
                "mlflow_run_id": self._known_id,
                PENDING: True,
                **({"ray_job_id": job_id} if job_id else {}),
                "metrics": dict(sorted((monitor.metrics | results.metrics).items())),
                **(
                    {"signatures": task.signatures}
                    if task.signatures and task.job.data.valid
                    else {}
                ),
                "data": self._data,
            }
            self._folder.write_summary(self.content)

    def close(self, status: str) -> None:
        """The folder comes first, since a job that is told to stop may have only seconds."""
        try:
            self.update(status)
            if status == "finished":
                exported = self.content.get("best_step", self.content["steps"])
                for name, content in self._results.artifacts(exported).items():
                    self._tracker.attach(name, content)
        finally:
            is_tracked = self._tracker.close(status)
            with self._ledger.lock:
                self._is_open = False
        if is_tracked:
            del self.content[PENDING]
            self._folder.write_summary(self.content)

    def _take_id(self, run_id: str) -> None:
        with self._ledger.lock:
            if not self._is_open:
                return
            self._known_id = self.content["mlflow_run_id"] = run_id
            self._folder.write_summary(self.content)
        if job_id := ray_job.job_id():
            ray_job.point_to(run_id)
            self._terminal.say_once(f"Ray's job {job_id} is MLflow's run {run_id}.")
