"""A run's model in MLflow. Its files are stored once, and the registry only points to them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from mlflow.entities import LoggedModelOutput
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from orchestrator.mlflow_entry import Entry
from pipelines.local_copies import on_disk
from pipelines.places import Place

_STEPS = "samestep.steps"  # An extended run has a model for each time that it finished.


def log_model(entry: Entry, folder: Place, steps: int) -> str:
    """Returns its id."""
    client, tags = entry.client, {_STEPS: str(steps)}
    same = f"source_run_id = '{entry.id}' AND tags.`{_STEPS}` = '{steps}'"
    found = client.search_logged_models([entry.experiment_id], same)
    model = next(iter(found), None) or client.create_logged_model(
        entry.experiment_id, "model", entry.id, tags
    )
    if model.status != "READY":
        with tempfile.TemporaryDirectory() as scratch:
            client.log_model_artifacts(model.model_id, str(on_disk(folder, Path(scratch))))
        outputs = client.get_run(entry.id).outputs
        if model.model_id not in (
            one.model_id for one in (outputs.model_outputs if outputs else ())
        ):
            client.log_outputs(entry.id, [LoggedModelOutput(model.model_id, steps)])
        client.finalize_logged_model(model.model_id, "READY")
    return str(model.model_id)


def register(entry: Entry, model_id: str, name: str) -> int:
    """Returns its version."""
    client = entry.client
    # Given models:/ID, a database's registry would look for it in the process's default store.
    source = client.get_logged_model(model_id).artifact_location
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if "ALREADY_EXISTS" not in f"{error.error_code} {error}":
            raise
    for version in _versions(entry, name):
        if version.source in (source, f"models:/{model_id}"):
            return int(version.version)
    return int(client.create_model_version(name, source, entry.id, model_id=model_id).version)


def _versions(entry: Entry, name: str) -> Iterator[ModelVersion]:
    """Unity Catalog takes no filter but the name."""
    token = None
    while True:
        page = entry.client.search_model_versions(f"name = '{name}'", page_token=token)
        yield from page
        token = page.token
        if not token:
            return
