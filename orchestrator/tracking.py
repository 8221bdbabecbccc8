"""A run's entry in MLflow. Only the driver writes it."""

import json
import logging
import os
import platform
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from orchestrator.job_file import to_yaml
from orchestrator.spec import ARTIFACTS, DATABASE, Job, flatten, hide_passwords
from orchestrator.tasks import Table
from orchestrator.terminal import Terminal
from pipelines.errors import InputError, JobError, one_line

SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # By default each call to a server that is down blocks for about four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_PACKAGES = ("samestep", "torch", "transformers", "tokenizers", "ray", "pyarrow", "numpy", "mlflow")
_MAX_VALUE = 6000

Point = tuple[int, Mapping[str, float]]
"""A step, and the metrics measured at it."""


def local_uri(output: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(output / DATABASE)).render_as_string()


def serve(output: Path, port: int) -> None:
    """Becomes an MLflow server on the local runs, reachable from this machine only."""
    if not (output / DATABASE).is_file():
        raise InputError(f"{output} holds no {DATABASE}. Run a job first, or name its output.")
    Terminal().say(f"MLflow is starting at http://127.0.0.1:{port}. Ctrl-C ends it.")
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri={local_uri(output)}"]
    command += [f"--artifacts-destination={output / ARTIFACTS}"]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, command, SETTINGS | quiet | os.environ)


class Tracker:
    """Once it is open, a fault in tracking is reported and never stops the training."""

    def __init__(self, job: Job, earlier_id: str | None, *, resumes: bool, terminal: Terminal):
        """Goes on with the entry `earlier_id` if the job `resumes`; otherwise makes a new one."""
        os.environ.update({name: os.environ.get(name, value) for name, value in SETTINGS.items()})
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        self._job, self._terminal, self._has_failed = job, terminal, False
        self._uri = job.tracking.uri or local_uri(job.output)
        # Two jobs that create one SQLite database at once would both migrate it.
        lock = nullcontext() if job.tracking.uri else FileLock(job.output / ".mlflow.lock")
        try:
            with lock:
                self._client = mlflow.MlflowClient(self._uri)
                self._run = self._open(earlier_id, resumes)
            history = self._client.get_metric_history
            self._last_steps = {
                key: max(point.step for point in history(self.run_id, key))
                for key in self._run.data.metrics
            }
        except Exception as error:  # each kind of store fails in its own way
            raise JobError(f"tracking: {self._explain(error)}. Check tracking.uri.") from None

    @property
    def run_id(self) -> str:
        return self._run.info.run_id

    def describe(self, job: Job, data: Mapping[str, Any], signatures: Mapping[str, str]) -> None:
        from mlflow.entities import Param, RunTag

        values = {
            key: (value if isinstance(value, str) else json.dumps(value))[:_MAX_VALUE]
            for key, value in (flatten(job.to_plain()) | flatten(dict(data), "data.")).items()
        }
        # A parameter cannot change, so a resumed run's new values become tags.
        logged = self._run.data.params
        params = [Param(key, value) for key, value in values.items() if key not in logged]
        tags = {
            f"resumed.{k}": v
            for k, v in values.items()
            if k in logged and (logged[k] != v or f"resumed.{k}" in self._run.data.tags)
        }
        tags |= {f"version.{package}": version(package) for package in _PACKAGES}
        tags |= {f"signature.{metric}": signature for metric, signature in signatures.items()}
        tags["version.python"] = platform.python_version()
        with self._guard():
            self._client.log_batch(
                self.run_id, params=params, tags=[RunTag(*t) for t in tags.items()]
            )
        with self._guard():
            self._client.log_text(self.run_id, to_yaml(job), "job.yaml")

    def log(self, points: Sequence[Point]) -> None:
        """Skips the steps that are there already, which a resumed run does again."""
        from mlflow.entities import Metric

        now, metrics = int(time.time() * 1000), []
        for step, values in points:
            for key, value in values.items():
                if step > self._last_steps.get(key, -1):
                    self._last_steps[key] = step
                    metrics.append(Metric(key, value, now, step))
        if metrics:
            with self._guard():
                self._client.log_batch(self.run_id, metrics=metrics)

    def attach(self, name: str, content: Any) -> None:
        """`content` is a matplotlib figure, or for a JSON file a table or plain data."""
        with self._guard(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            warnings.filterwarnings("ignore", module="mlflow")  # of its own use of pandas
            if isinstance(content, Table):
                from pandas import DataFrame

                # MLflow would add to the table of a run that has been extended, and retype it.
                self._client.log_dict(self.run_id, {"columns": content.columns, "data": []}, name)
                rows = DataFrame(content.rows, columns=list(content.columns))
                self._client.log_table(self.run_id, rows, name)
            elif name.endswith(".json"):
                self._client.log_dict(self.run_id, content, name)
            else:
                self._client.log_figure(self.run_id, content, name)

    def close(self, status: str) -> None:
        with self._guard():
            self._client.set_terminated(self.run_id, _STATUS[status])

    def _open(self, earlier_id: str | None, resumes: bool) -> Any:
        earlier = self._find(earlier_id) if earlier_id else None
        if earlier and resumes:
            self._client.update_run(earlier.info.run_id, status="RUNNING")
            return earlier
        if earlier and earlier.info.status == "RUNNING":
            self._client.set_terminated(earlier.info.run_id, "KILLED")
        tracking = self._job.tracking
        if experiment := self._client.get_experiment_by_name(tracking.experiment):
            experiment_id = experiment.experiment_id
        else:
            is_server = self._uri.startswith(("http", "databricks"))
            artifacts = None if is_server else (self._job.output / ARTIFACTS).as_uri()
            experiment_id = self._client.create_experiment(tracking.experiment, artifacts)
        return self._client.create_run(experiment_id, run_name=self._job.name)

    def _find(self, run_id: str) -> Any:
        """None if the entry has been deleted, or is in another store."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self._terminal.say(f"{self._explain(error)}. metrics.jsonl keeps the metrics.")
            self._has_failed = True

    def _explain(self, error: Exception) -> str:
        reason = one_line(hide_passwords(str(error)))
        return f"MLflow at {hide_passwords(self._uri)} failed: {reason}"
