"""A run's `summary.json` and its entry in MLflow, kept in step with how the run is going."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from orchestrator import ray_job
from orchestrator.folder_lock import Confirm
from orchestrator.ledger import Ledger
from orchestrator.plan import Plan
from orchestrator.results import Results
from orchestrator.run_folder import PENDING, RunFolder
from orchestrator.terminal import Terminal
from orchestrator.tracker import Tracker
from orchestrator.tracking import Address
from orchestrator.training.divergence import Diverged
from pipelines.local_copies import Growing

if TYPE_CHECKING:
    from orchestrator.mlflow_entry import Entry


class Summary:
    def __init__(
        self,
        plan: Plan,
        address: Address,
        journal: Growing,
        confirm: Confirm,
        terminal: Terminal,
        goes_on: bool,
    ) -> None:
        """`goes_on` is false if what the folder holds was of a run that this one replaces."""
        self._task, self._data, self._confirm = plan.task, plan.statistics, confirm
        self._folder, self._journal, job = RunFolder(plan.task.job.folder), journal, plan.task.job
        self._terminal = terminal
        self.ledger = Ledger(job, journal.path, terminal, self._note, self._count_start)
        self.results = Results(plan.task, self.ledger.journal, terminal)
        self.content = stored = self._folder.summary()
        self.tracker = Tracker(address, stored.get("mlflow_run_id"), terminal)
        self.tracker.follow(self.ledger.journal, plan.steps, self._folder.path)
        was_cut_short = stored.get("status", "finished") != "finished"
        self._earlier_restarts = stored.get("restarts", 0) + was_cut_short if goes_on else 0
        self._is_closed, self._is_nested = False, bool(address.parent)
        self._divergence: dict[str, int] = {}

    @property
    def _restarts(self) -> int:
        """How often workers have started but for the first time, and but for an extension."""
        return int(self._earlier_restarts + max(0, self.ledger.starts - 1))

    @contextmanager
    def running(self, step: int) -> Iterator[None]:
        """However training from the checkpoint of `step` ends, the summary and MLflow say so."""
        status = "failed"
        self.ledger.rewind(step)
        self._note()
        self.results.point_out_losses(self._data)
        self.tracker.start(self._take_id)
        try:
            yield
            status = "finished"
        except (KeyboardInterrupt, SystemExit):
            status = "stopped"
            step = self.ledger.checkpoint
            self._terminal.say(f"Stopped. The same command goes on from step {step}.")
            raise
        except Diverged:
            self._divergence = {"sound_step": self.ledger.sound_checkpoint()}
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
        self.content[PENDING] = True
        self._send_restarts()
        self.tracker.start(self._take_id, runs=False)
        self._close("finished")

    def _count_start(self) -> None:
        self._send_restarts()
        if self.ledger.starts > 1:
            self._note()

    def _send_restarts(self) -> None:
        """A step may see several, so each count is its own step."""
        counts = [(count, {"perf/restarts": count}) for count in range(self._restarts + 1)]
        self.tracker.send(lambda entry: entry.log(counts))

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
                **self._divergence,
                "restarts": self._restarts,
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
                steps = self.content["steps"], self.content.get("best_step", 0)
                for name, content in self.results.artifacts(*steps).items():
                    self.tracker.attach(name, content)
                self.ledger.journal.forget_undone()
                if self._task.job.tracking.log_model:
                    self.tracker.upload(self._send_model)
        finally:
            has_all = self.tracker.close(status)
            with self.ledger.lock:
                self._is_closed = True
        if has_all and self.content["status"] == status:
            del self.content[PENDING]
            with suppress(OSError):  # The next run then only finds that nothing is missing.
                self._folder.write_summary(self.content)

    def _send_model(self, entry: "Entry") -> None:
        from orchestrator.mlflow_models import log_model, register

        model_id = log_model(entry, self._folder.model, self.content["steps"])
        if name := self._task.job.tracking.register_as:
            version = register(entry, model_id, name)
            with self.ledger.lock:
                self.content.setdefault("registered", {})[name] = version
            self._terminal.say_once(f"The model is models:/{name}/{version} in MLflow.")

    def _take_id(self, run_id: str) -> None:
        with self.ledger.lock:
            if self._is_closed:
                return
            self.content["mlflow_run_id"] = run_id
            self._folder.write_summary(self.content)
        if not self._is_nested:
            ray_job.point_to(run_id, self._terminal)
