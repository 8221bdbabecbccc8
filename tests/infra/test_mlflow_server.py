"""The server of infra/mlflow.yaml, on PostgreSQL and on loopback. `make test-slow` runs this."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests

from orchestrator.run_folder import RunFolder
from tests.end_to_end.processes import SAMESTEP, Command, write_job
from tests.infra.manifests import container_of, environment, find
from tests.support import folder_of, missing, steps_of

pytestmark = pytest.mark.slow

SECRETS = {
    key: secrets.token_hex(16) for key in ("admin-password", "database-password", "csrf-key")
}
PASSWORD = SECRETS["admin-password"]
MLFLOW = container_of(find("Deployment", "mlflow")["spec"]["template"])
POSTGRES = container_of(find("StatefulSet", "mlflow-postgres")["spec"]["template"])
HEAD = container_of(find("RayCluster", "samestep")["spec"]["headGroupSpec"]["template"])
SEARCH = "/api/2.0/mlflow/experiments/search?max_results=1"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def status(url, **options):
    try:
        return requests.get(url, timeout=60, **options).status_code
    except requests.ConnectionError:
        return None


@pytest.fixture(scope="module")
def database():
    """Its address. It is set up as the postgres image would, from the container's variables."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    programs = found[-1].parent if found else missing("needs Debian's postgresql")
    given, port = environment(POSTGRES, SECRETS.get), free_port()
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.

    # That user cannot enter pytest's folders.
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def run(program, *arguments):
            env = {"PGDATA": f"{folder}/data", "PGHOST": "127.0.0.1", "PGPORT": str(port)}
            env |= {"PGUSER": given["POSTGRES_USER"], "PGPASSWORD": given["POSTGRES_PASSWORD"]}
            subprocess.run(
                [programs / program, *arguments], cwd=folder, env=env, user=user, check=True
            )

        Path(folder, "password").write_text(given["POSTGRES_PASSWORD"])
        if user:
            shutil.chown(folder, user)
            shutil.chown(f"{folder}/password", user)
        login = [f"--username={given['POSTGRES_USER']}", "--pwfile=password"]
        run("initdb", *login, "--encoding=UTF8", "--no-sync", given["POSTGRES_INITDB_ARGS"])
        run("pg_ctl", "start", "--log=log", "--options=-h 127.0.0.1 -k '' -F")
        stack.callback(run, "pg_ctl", "stop", "--mode=immediate")
        run("createdb", given["POSTGRES_DB"])
        yield f"127.0.0.1:{port}"


class Server(Command):
    """The container's command, variables and files, moved to this machine."""

    def __init__(self, database, folder):
        port = free_port()
        self.address, self.artifacts = f"127.0.0.1:{port}", folder / "artifacts"
        self.url = f"http://{self.address}"
        here = {
            "--host=0.0.0.0": "--host=127.0.0.1",
            "--port=5000": f"--port={port}",
            "mlflow-postgres:5432": database,
            "/etc/mlflow": str(folder),
            "/var/lib/mlflow": str(self.artifacts),
        }

        def moved(text):
            for old, new in here.items():
                text = text.replace(old, new)
            return text

        for name, text in find("ConfigMap", "mlflow")["data"].items():
            (folder / name).write_text(moved(text))
        variables = {k: moved(v) for k, v in environment(MLFLOW, SECRETS.get).items()}
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command = [moved(word) for word in MLFLOW["command"]]
        assert "--host=127.0.0.1" in command
        super().__init__(command, folder, **variables)


@pytest.fixture(scope="module")
def server(database, tmp_path_factory):
    with Server(database, tmp_path_factory.mktemp("mlflow")) as server:
        probe = server.url + MLFLOW["readinessProbe"]["httpGet"]["path"]
        # The kubelet calls a pod by its address, which is not among the allowed hosts.
        server.wait_for(lambda: status(probe, headers={"Host": "10.1.2.3:5000"}) == 200)
        yield server


def run(job, folder, *overrides, **variables):
    """All that the command printed."""
    with Command(
        [*SAMESTEP, "run", write_job(job, folder), *overrides], folder, **variables
    ) as one:
        return one.finish() + one.stderr


def entry_of(job, server):
    from mlflow import MlflowClient

    client = MlflowClient(f"http://admin:{PASSWORD}@{server.address}")
    experiment = client.get_experiment_by_name("samestep").experiment_id
    (entry,) = client.search_runs([experiment], f"run_name = '{job['name']}'")
    return client, entry


def test_a_job_is_tracked_and_its_password_is_kept_nowhere(server, job, tmp_path):
    job["tracking"] = {"register": "served"}
    printed = run(job, tmp_path, f"tracking.uri=http://admin:{PASSWORD}@{server.address}")

    client, entry = entry_of(job, server)
    assert entry.info.status == "FINISHED"
    losses = client.get_metric_history(entry.info.run_id, "train/loss")
    assert (losses[0].step, losses[-1].step) == (1, job["train"]["steps"])
    assert losses[0].value == pytest.approx(steps_of(folder_of(job))[0][1]["loss"])
    summary = RunFolder(folder_of(job)).summary()
    assert entry.data.metrics["valid/loss"] == summary["metrics"]["valid/loss"]

    assert summary["registered"] == {"served": 1}
    assert len(list(server.artifacts.rglob("model.safetensors"))) == 1
    assert entry.info.artifact_uri.startswith("mlflow-artifacts:")
    fetched = Path(client.download_artifacts(entry.info.run_id, "job.yaml", str(tmp_path)))
    assert fetched.read_text() == (folder_of(job) / "job.yaml").read_text()
    assert list(server.artifacts.glob(f"*/{entry.info.run_id}/artifacts/job.yaml"))

    assert entry.data.params["tracking.uri"] == f"http://admin:***@{server.address}"
    assert PASSWORD not in printed + str(entry.to_dictionary())
    files = [*folder_of(job).rglob("*"), *server.artifacts.rglob("*")]
    assert not [path for path in files if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def test_the_variables_of_the_ray_head_log_in(server, job, tmp_path):
    variables = environment(HEAD, SECRETS.get) | {"MLFLOW_TRACKING_URI": server.url}
    run(job, tmp_path, f"tracking.uri={server.url}", **variables)
    assert entry_of(job, server)[1].info.status == "FINISHED"


def test_a_job_with_a_wrong_password_trains_and_does_not_print_it(server, job, tmp_path):
    printed = run(job, tmp_path, f"tracking.uri=http://admin:mistyped@{server.address}")
    assert RunFolder(folder_of(job)).summary()["mlflow_pending"]
    assert "401" in printed
    assert "mistyped" not in printed


@pytest.mark.parametrize("path", ["/", SEARCH, "/api/2.0/mlflow-artifacts/artifacts"])
def test_a_client_needs_the_password(server, path):
    logins = [None, ("admin", "mistyped"), ("admin", PASSWORD)]
    assert [status(server.url + path, auth=login) for login in logins] == [401, 401, 200]


def test_the_server_answers_to_the_name_that_the_ray_head_calls(server):
    name = environment(HEAD, SECRETS.get)["MLFLOW_TRACKING_URI"].removeprefix("http://")
    answers = [
        status(server.url + SEARCH, auth=("admin", PASSWORD), headers={"Host": host})
        for host in (name, "other.example")
    ]
    assert answers == [200, 403]


def test_the_database_needs_its_password_even_on_loopback(database):
    import psycopg

    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(f"postgresql://mlflow@{database}/mlflow")


def test_the_server_has_no_secret_in_a_command_line_or_its_log(server):
    commands = [" ".join(process.cmdline()) for process in server.family()]
    assert any("uvicorn" in command for command in commands)
    shown = server.stderr + " ".join(commands)
    assert not [key for key, secret in SECRETS.items() if secret in shown]
