"""A run's entry in MLflow. Every call here may block or fail, as the store may."""

import json
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from orchestrator.spec import Job
from orchestrator.tasks import Table
from pipelines.places import Place

_STATUS = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_IDENTITY = "samestep.run"
_MAX_VALUE = 6000

Point = tuple[int, Mapping[str, float]]
"""A step, and the metrics measured at it."""


class Entry:
    def __init__(
        self, uri: str, job: Job, identity: str, known_id: str | None, artifacts: Place | None
    ) -> None:
        """Finds or makes the entry of the run `identity`. `known_id` may be an earlier run's."""
        is_sqlite = uri.startswith("sqlite") and isinstance(artifacts, Path)
        # Two jobs that create one SQLite database at once would both migrate it.
        with (
            FileLock(f"{artifacts.parent}/.mlflow.lock")
            if artifacts and is_sqlite
            else nullcontext()
        ):
            self._client = mlflow.MlflowClient(uri)
            self._run = self._known(known_id, identity) or self._in_experiment(
                job, identity, artifacts
            )
        self.id: str = self._run.info.run_id
        self._last_steps = {
            key: max(point.step for point in self._client.get_metric_history(self.id, key))
            for key in self._run.data.metrics
        }

    def set_status(self, status: str) -> None:
        if status in _STATUS:
            self._client.set_terminated(self.id, _STATUS[status])
        else:
            self._client.update_run(self.id, status="RUNNING")

    def describe(self, settings: Mapping[str, Any], tags: Mapping[str, str]) -> None:
        values = {
            key: (value if isinstance(value, str) else json.dumps(value))[:_MAX_VALUE]
            for key, value in settings.items()
        }
        # A parameter cannot change, so a resumed run's new values become tags.
        logged = self._run.data.params
        params = [Param(key, value) for key, value in values.items() if key not in logged]
        changed = {
            f"resumed.{k}": v
            for k, v in values.items()
            if k in logged and (logged[k] != v or f"resumed.{k}" in self._run.data.tags)
        }
        all_tags = [RunTag(*tag) for tag in {**changed, **tags}.items()]
        self._client.log_batch(self.id, params=params, tags=all_tags)

    def log(self, points: Iterable[Point]) -> None:
        """Skips the steps that are there already. After a failure, open the entry anew."""
        now, metrics = int(time.time() * 1000), []
        for step, values in points:
            for key, value in values.items():
                if step > self._last_steps.get(key, -1):
                    self._last_steps[key] = step
                    metrics.append(Metric(key, value, now, step))
        if metrics:
            self._client.log_batch(self.id, metrics=metrics)

    def attach(self, name: str, content: Any) -> None:
        """`content` is text or a matplotlib figure, or for a JSON file a table or plain data."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            warnings.filterwarnings("ignore", module="mlflow")  # of its own use of pandas
            if isinstance(content, Table):
                from pandas import DataFrame

                # MLflow would add to the table of a run that has been extended, and retype it.
                self._client.log_dict(self.id, {"columns": content.columns, "data": []}, name)
                rows = DataFrame(content.rows, columns=list(content.columns))
                self._client.log_table(self.id, rows, name)
            elif name.endswith(".json"):
                self._client.log_dict(self.id, content, name)
            elif isinstance(content, str):
                self._client.log_text(self.id, content, name)
            else:
                self._client.log_figure(self.id, content, name)

    def _known(self, run_id: str | None, identity: str) -> Any:
        """None if it has been deleted, is in another store, or was of a run that began afresh."""
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        if not run or run.info.lifecycle_stage != "active":
            return None
        if run.data.tags.get(_IDENTITY) == identity:
            return run
        if run.info.status == "RUNNING":
            self._client.set_terminated(run.info.run_id, "KILLED")
        return None

    def _in_experiment(self, job: Job, identity: str, artifacts: Place | None) -> Any:
        """The tag finds an entry that was made just before a kill, and so was never recorded."""
        if experiment := self._client.get_experiment_by_name(job.tracking.experiment):
            experiment_id = experiment.experiment_id
        else:
            location = artifacts.as_uri() if artifacts else None
            experiment_id = self._client.create_experiment(job.tracking.experiment, location)
        if found := self._client.search_runs([experiment_id], f"tags.`{_IDENTITY}` = '{identity}'"):
            return found[0]
        return self._client.create_run(experiment_id, tags={_IDENTITY: identity}, run_name=job.name)
