"""A run's entry in MLflow. Every call here may block or fail, as the store may."""

import json
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from orchestrator.mlflow_database import BESIDE_DATABASE, database_file, prepared
from orchestrator.tasks import Table
from orchestrator.tracking import Address

_STATUS = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_IDENTITY = "samestep.run"
_LOGGED_THROUGH = "samestep.logged_through"
_PLACE = "samestep.folder"
_PARENT = "mlflow.parentRunId"
_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # or its page would show traces
_MAX_VALUE = 6000
_ONE_AT_A_TIME = threading.Lock()  # for matplotlib, which is not safe in threads
_OPENING: dict[str, threading.Lock] = defaultdict(threading.Lock)  # by store

Point = tuple[int, Mapping[str, float]]
"""A step, and the metrics measured at it."""


class Entry:
    def __init__(self, address: Address, known_id: str | None = None) -> None:
        """Finds or makes it, and its parent. `known_id` may be an earlier run's."""
        self._address = address
        with _OPENING[address.uri], prepared(address.uri, address.artifacts):
            self.client = mlflow.MlflowClient(address.uri, registry_uri=_registry(address.uri))
            self._run = self._known(known_id, address) or self._in_experiment(address)
            if self._run.data.tags.get(_PLACE) != address.place:
                self.client.set_tag(self._run.info.run_id, _PLACE, address.place, synchronous=True)
        self.id: str = self._run.info.run_id
        self._status: str = self._run.info.status
        self.experiment_id: str = self._run.info.experiment_id
        self.logged_through = int(self._run.data.tags.get(_LOGGED_THROUGH, -1))
        """A step through which MLflow has every metric of the journal, or -1."""
        self._last_steps: dict[str, int] | None = _last_steps(self._run)

    def set_status(self, status: str) -> None:
        """One that it has already keeps its time."""
        if (wanted := _STATUS.get(status, "RUNNING")) != self._status:
            update = self.client.update_run if wanted == "RUNNING" else self.client.set_terminated
            update(self.id, status=wanted)
            self._status = wanted

    def end_children(self) -> None:
        """Those that a kill has left running, and that nothing has resumed."""
        running = f"tags.`{_PARENT}` = '{self.id}' and attributes.status = 'RUNNING'"
        for child in self.client.search_runs([self.experiment_id], running):
            self.client.set_terminated(child.info.run_id, "KILLED")

    def add_child(self, name: str, key: str, start: float, seconds: float) -> "Entry":
        """A task that is over. `key` tells it from the entry's other children."""
        own = self._address
        address = replace(own, name=name, identity=f"{own.identity}-{key}", parent=own)
        child = self._in_experiment(address, start_time=int(start * 1000))
        self.client.set_terminated(child.info.run_id, "FINISHED", int((start + seconds) * 1000))
        return Entry(address, child.info.run_id)

    def link_to(self, run_id: str) -> str | None:
        """Within MLflow's pages. None if this store has no such run."""
        run = self._found(run_id)
        return run and f"#/experiments/{run.info.experiment_id}/runs/{run_id}"

    def add_dataset(self, name: str, digest: str, source: str, profile: Mapping[str, Any]) -> None:
        kind = "local" if source.startswith("/") else "external"
        place = json.dumps({"uri": source[:_MAX_VALUE]})
        dataset = Dataset(name, digest, kind, place, profile=json.dumps(profile))
        context = InputTag("mlflow.data.context", "train" if name.startswith("train") else "eval")
        self.client.log_inputs(self.id, [DatasetInput(dataset, [context])])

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
        all_tags = [RunTag(key, value[:_MAX_VALUE]) for key, value in {**changed, **tags}.items()]
        self.client.log_batch(self.id, params=params, tags=all_tags)

    def log(self, points: Iterable[Point]) -> None:
        """Skips the steps that are there already."""
        last_steps = self._last_steps
        if last_steps is None:
            last_steps = _last_steps(self.client.get_run(self.id))
        self._last_steps = None  # A call that fails may have stored any number of them.
        now = int(time.time() * 1000)
        metrics = []
        for step, values in points:
            for key, value in values.items():
                if step > last_steps.get(key, -1):
                    last_steps[key] = step
                    metrics.append(Metric(key, value, now, step))
        if metrics:
            self.client.log_batch(self.id, metrics=metrics, synchronous=True)
        self._last_steps = last_steps

    def mark_logged(self, step: int) -> None:
        """Record that `log` has been given the whole journal through `step`, and has returned."""
        if step > self.logged_through:
            self.client.set_tag(self.id, _LOGGED_THROUGH, str(step), synchronous=True)
            self.logged_through = step

    def attach(self, name: str, content: Any) -> None:
        """`content` is text, bytes or a matplotlib figure; for a JSON file, a table or plain data.

        It may also be a function that makes one of those.
        """
        # For good, since `catch_warnings` in one thread would undo another's filters.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        warnings.filterwarnings("ignore", module="mlflow")  # of its own use of pandas
        with _ONE_AT_A_TIME if name.endswith(".png") else nullcontext():
            content = content() if callable(content) else content
            if isinstance(content, Table):
                from pandas import DataFrame

                # MLflow would add to the table of a run that has been extended, and retype it.
                self.client.log_dict(self.id, {"columns": content.columns, "data": []}, name)
                rows = DataFrame(content.rows, columns=list(content.columns))
                self.client.log_table(self.id, rows, name)
            elif name.endswith(".json"):
                self.client.log_dict(self.id, content, name)
            elif isinstance(content, bytes):
                with tempfile.TemporaryDirectory() as scratch:
                    folder, _, file = name.rpartition("/")
                    Path(scratch, file).write_bytes(content)
                    self.client.log_artifact(self.id, str(Path(scratch, file)), folder or None)
            elif isinstance(content, str):
                self.client.log_text(self.id, content, name)
            else:
                self.client.log_figure(self.id, content, name)

    def _found(self, run_id: str) -> Any:
        """None if it has been deleted, or is in another store."""
        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _known(self, run_id: str | None, address: Address) -> Any:
        """None too if it was of a run that began afresh."""
        if not (run := run_id and self._found(run_id)):
            return None
        if run.data.tags.get(_IDENTITY) == address.identity:
            return run if _may_write(address, run) else None
        if run.info.status == "RUNNING":
            self.client.set_terminated(run.info.run_id, "KILLED")
        return None

    def _in_experiment(self, address: Address, start_time: int | None = None) -> Any:
        """The tag finds an entry that was made just before a kill, and so was never recorded."""
        if experiment := self.client.get_experiment_by_name(address.experiment):
            experiment_id = experiment.experiment_id
        else:
            location = address.artifacts.as_uri() if address.artifacts else None
            marks = _experiment_tags(address)
            experiment_id = self.client.create_experiment(address.experiment, location, marks)
        tags = {_IDENTITY: address.identity, _PLACE: address.place}
        same = f"tags.`{_IDENTITY}` = '{address.identity}'"
        for run in self.client.search_runs([experiment_id], same):
            if _may_write(address, run):
                return run
        if address.parent:
            tags[_PARENT] = self._in_experiment(address.parent).info.run_id
        return self.client.create_run(experiment_id, start_time, tags, address.name)


def _may_write(address: Address, run: Any) -> bool:
    """Of two folders that both seem to have been moved from one place, the first takes the run."""
    return run.data.tags.get(_PLACE) in (None, address.place, address.former_place)


def _last_steps(run: Any) -> dict[str, int]:
    """A run comes with each metric's point of the highest step."""
    return {point.key: point.step for point in run.data.to_proto().metrics}


def _experiment_tags(address: Address) -> dict[str, str]:
    file = database_file(address.uri)
    artifacts = address.artifacts
    if file and isinstance(artifacts, Path) and artifacts.parent.resolve() == file.parent.resolve():
        return _TRAINING | {BESIDE_DATABASE: ""}
    return _TRAINING


def _registry(uri: str) -> str | None:
    """Databricks has a registry of its own. Any other store is its own."""
    return None if uri.startswith("databricks") else uri
