"""Where a job is tracked, and MLflow's own pages on the local runs."""

import os
import sqlite3
import sys
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from orchestrator.spec import ARTIFACTS, DATABASE, Job
from orchestrator.terminal import Terminal
from pipelines.errors import InputError, hide_passwords
from pipelines.places import Place

if TYPE_CHECKING:
    from orchestrator.run_identity import Identity

SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # By default each call to a server that is down blocks for about four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@dataclass(frozen=True)
class Address:
    """Of a run or a study in MLflow."""

    uri: str = field(repr=False)
    experiment: str
    artifacts: Place | None  # None if a server chooses the place
    name: str
    identity: str  # by which it is found again, whether or not its id was ever recorded
    parent: "Address | None" = None
    place: str = ""  # of the one folder that may write to it
    former_place: str = ""  # from which that folder was moved, and may take the entry along

    @classmethod
    def of(cls, job: Job, identity: "Identity", study: "Address | None" = None) -> Self:
        name = job.name.partition("/")[2] if study else job.name
        uri = tracking_uri(job)
        experiment = job.tracking.experiment
        if uri.startswith("databricks") and not experiment.startswith("/"):
            experiment = f"/Shared/{experiment}"  # Its experiments are paths in the workspace.
        return cls(
            uri,
            experiment,
            artifact_root(job),
            name,
            identity.id,
            study,
            identity.place,
            identity.former_place,
        )


def tracking_uri(job: Job) -> str:
    """With its password, which a stored job lacks and the environment may then supply."""
    given, preset = job.tracking.uri, os.environ.get("MLFLOW_TRACKING_URI")
    if preset and given in (None, hide_passwords(preset)):
        return preset
    return given or local_uri(_local_output(job))


def artifact_root(job: Job) -> Place | None:
    if (uri := tracking_uri(job)) == local_uri(_local_output(job)):
        return _local_output(job) / ARTIFACTS
    is_database = uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))
    return job.output / ARTIFACTS if is_database else None


def _local_output(job: Job) -> Path:
    """SQLite cannot live on S3."""
    return job.output if isinstance(job.output, Path) else Path("runs").absolute()


def local_uri(output: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(output / DATABASE)).render_as_string()


def serve(output: Path, port: int) -> None:
    """Becomes an MLflow server on the local runs, reachable from this machine only."""
    if not (output / DATABASE).is_file():
        raise InputError(f"{output} holds no {DATABASE}. Run a job first, or name its output.")
    from orchestrator.mlflow_database import follow_move

    with suppress(sqlite3.Error):  # A folder that may only be read still shows its metrics.
        follow_move(output / DATABASE, output / ARTIFACTS)
    Terminal().say(f"MLflow is starting. Ctrl-C ends it. Open {_runs_page(output, port)}")
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri={local_uri(output)}"]
    command += [f"--artifacts-destination={output / ARTIFACTS}"]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.chdir("/")  # The server imports from its current folder, where a file may shadow a library.
    os.execve(sys.executable, command, SETTINGS | quiet | os.environ)


def _runs_page(output: Path, port: int) -> str:
    """Of the newest run's experiment. MLflow's own first page is about tracing agents."""
    newest = "SELECT experiment_id FROM runs ORDER BY start_time DESC LIMIT 1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(output / DATABASE)) as database:
        for (experiment,) in database.execute(newest):
            page = f"experiments/{experiment}/runs?workflowType=machine_learning"
            return f"http://127.0.0.1:{port}/#/{page}"
    return f"http://127.0.0.1:{port}"
