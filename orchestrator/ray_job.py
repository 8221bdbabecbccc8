"""What changes when this process is the entry point of a job that was submitted to Ray."""

import json
import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from orchestrator.spec import Job
from orchestrator.terminal import Terminal
from orchestrator.tracking import artifact_root, tracking_uri
from orchestrator.uploads import Settling, relocated
from pipelines.errors import InputError
from pipelines.places import Place, place

SHARED = "Give an absolute path that every node mounts, or s3://BUCKET/PATH."


def job_id() -> str | None:
    return _config().get("metadata", {}).get("job_submission_id")


@contextmanager
def settled(given: Settling) -> Iterator[Settling]:
    """A submitted job runs in a copy of its working folder, which Ray later deletes.

    Nothing may be written there, and the inputs that lie there are kept in the cache.
    """
    if not _config().get("runtime_env", {}).get("working_dir"):
        yield given
        return
    jobs: list[Job] = (
        [given] if isinstance(given, Job) else [outline.job for outline in given.outlines]
    )
    job, lost = jobs[0], "lies in the Ray job's temporary folder, and would be lost with it."
    for key, folder in (("output", job.output), *(("data.cache", one.cache) for one in jobs)):
        if _is_temporary(folder):
            raise InputError(f"{key}: it {lost} {SHARED}")
    scheme, _, database = tracking_uri(job).partition(":///")
    is_lost = scheme.startswith("sqlite") and _is_temporary(place(unquote(database)))
    if is_lost or _is_temporary(artifact_root(job)):
        raise InputError(f"tracking.uri: MLflow's database {lost} Give an MLflow server's address.")
    kept = relocated(given, lambda _, files: _is_temporary(files[0]), job.cache / "uploads")
    with chdir("/"):  # Each node that shares this one's disk deletes the copy, and makes it anew.
        yield kept


def point_to(mlflow_run_id: str, terminal: Terminal) -> None:
    """Adds to the Ray job's metadata, which Ray's own interface sets only at submission."""
    if not job_id():
        return
    terminal.say_once(f"Ray's job {job_id()} is MLflow's run {mlflow_run_id}.")
    from ray._private.ray_constants import KV_NAMESPACE_JOB
    from ray.dashboard.modules.job.common import JobInfoStorageClient
    from ray.experimental import internal_kv

    if not internal_kv._internal_kv_initialized():  # as when a finished job only catches up
        return
    key = JobInfoStorageClient.JOB_DATA_KEY.format(job_id=job_id())
    if stored := internal_kv._internal_kv_get(key, namespace=KV_NAMESPACE_JOB):
        info = json.loads(stored)
        info["metadata"] = (info.get("metadata") or {}) | {"mlflow_run_id": mlflow_run_id}
        internal_kv._internal_kv_put(key, json.dumps(info), namespace=KV_NAMESPACE_JOB)


def _config() -> dict[str, Any]:
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))


def _is_temporary(path: Place | None) -> bool:
    return isinstance(path, Path) and path.resolve().is_relative_to(Path.cwd())
