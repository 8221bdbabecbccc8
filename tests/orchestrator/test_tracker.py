"""A real MLflow server, behind a port that the tests open and shut."""

import json
import socket
import socketserver
import sys
import threading
from contextlib import suppress

import pytest
from mlflow import MlflowClient

import orchestrator
from orchestrator.run_folder import RunFolder
from orchestrator.tracking import local_uri
from tests.end_to_end.processes import Command, wait_until
from tests.support import before_step, folder_of, free_port, mlflow_client, run_until

PASSWORD = "hunter2hunter2"


def answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@pytest.fixture(scope="module")
def server(tmp_path_factory, make_job, output):
    """Its port. It serves the tests' own database, which saves making another."""
    orchestrator.run(make_job("before-the-server"), ["train.steps=0"])
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri={local_uri(output)}"]
    with Command(command, folder, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false") as running:
        running.wait_for(lambda: answers(port))
        yield port


class Door(socketserver.ThreadingTCPServer):
    """Passes connections on to the server while it is open, and otherwise drops them."""

    daemon_threads, is_open, drops_once = True, False, None

    def finish_request(self, client, _):
        def pump(source, sink):
            with suppress(OSError):
                while (data := source.recv(1 << 16)) and self.is_open:
                    if self.drops_once and self.drops_once in data:
                        self.drops_once = None
                        break
                    sink.sendall(data)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

        with socket.create_connection(("127.0.0.1", self.behind)) as server:
            threading.Thread(target=pump, args=(server, client), daemon=True).start()
            pump(client, server)


@pytest.fixture
def door(server, monkeypatch):
    monkeypatch.setattr("orchestrator.tracker.RETRY_SECONDS", 0.1)
    with Door(("127.0.0.1", 0), None) as door:
        door.behind, door.uri = server, f"http://me:{PASSWORD}@127.0.0.1:{door.server_address[1]}"
        threading.Thread(target=door.serve_forever, daemon=True).start()
        yield door
        door.shutdown()


def tracked(job, output):
    """All that MLflow holds of the job's only entry, but for times."""
    client = mlflow_client(output)
    experiments = [one.experiment_id for one in client.search_experiments()]
    (run,) = client.search_runs(experiments, f"run_name = '{job['name']}'")
    assert run.info.run_id == RunFolder(folder_of(job)).summary()["mlflow_run_id"]
    assert PASSWORD not in str(run.to_dictionary())
    history = [
        (key, point.step, point.value)
        for key in run.data.metrics
        for point in client.get_metric_history(run.info.run_id, key)
        if not key.startswith(("perf/", "prepare/", "system/"))
    ]
    return run.info.status, run.data.params["train.steps"], sorted(history)


@pytest.fixture(scope="module")
def calm(make_classifier, output):
    job = make_classifier("calm-tracked")
    job["train"] |= {"steps": 40, "evaluate_every": 10, "keep_best": "accuracy"}
    orchestrator.run(job)
    return job, tracked(job, output)


@pytest.fixture
def job(calm, door, tmp_path):
    return calm[0] | {"name": tmp_path.name, "tracking": {"uri": door.uri, "experiment": "served"}}


def test_a_server_that_comes_and_goes_gets_one_whole_history(calm, job, door, output, capsys):
    said = []

    def switch(is_open, news):
        door.is_open = is_open
        wait_until(lambda: said.append(capsys.readouterr().err) or news in "".join(said))
        assert PASSWORD not in "".join(said)
        said.clear()

    with (
        before_step(12, lambda: switch(False, "The job goes on") or switch(True, "is back")),
        before_step(13, lambda: setattr(door, "is_open", False)),
        before_step(33, lambda: switch(False, "The job goes on") or switch(True, "is back")),
    ):
        summary = orchestrator.run(job)
    assert "mlflow_pending" not in summary
    assert tracked(job, output) == calm[1]


def test_a_connection_that_drops_as_the_job_ends_is_tried_again(calm, job, door, output):
    door.is_open, door.drops_once = True, b"FINISHED"
    summary = orchestrator.run(job)
    assert door.drops_once is None
    assert "mlflow_pending" not in summary
    assert tracked(job, output) == calm[1]


def test_what_a_server_missed_goes_with_the_next_run(
    calm, job, door, server, output, capsys, monkeypatch
):
    door.is_open = True
    run_until(18, job)
    door.is_open = False
    waiting = orchestrator.run(job)
    assert (waiting["status"], waiting["mlflow_pending"]) == ("finished", True)
    assert tracked(job, output)[0] == "KILLED"

    door.is_open, written = True, (folder_of(job) / "model").stat().st_ino
    monkeypatch.setenv("MLFLOW_TRACKING_URI", door.uri)  # for the password that job.yaml lacks
    summary = orchestrator.run(folder_of(job) / "job.yaml")
    assert summary | {"mlflow_pending": True} == waiting != summary
    assert (folder_of(job) / "model").stat().st_ino == written
    assert tracked(job, output) == calm[1]
    files = MlflowClient(f"http://127.0.0.1:{server}").list_artifacts(
        summary["mlflow_run_id"], "valid"
    )
    assert "valid/confusion_matrix.png" in [file.path for file in files]
    assert PASSWORD not in capsys.readouterr().err
    stored = (path.read_bytes() for path in folder_of(job).rglob("*") if path.is_file())
    assert not any(PASSWORD.encode() in content for content in stored)


def test_a_server_that_never_answers_holds_no_step_up(calm, job, monkeypatch):
    monkeypatch.setattr("orchestrator.tracker.SILENCE_SECONDS", 0.2)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "100000")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        summary = orchestrator.run(
            job, [f"tracking.uri=http://127.0.0.1:{silent.getsockname()[1]}"]
        )
    assert (summary["steps"], summary["mlflow_run_id"], summary["mlflow_pending"]) == (
        40,
        None,
        True,
    )


def test_on_databricks_the_experiment_is_a_path_in_the_workspace(
    calm, job, server, output, tmp_path, monkeypatch
):
    """Databricks speaks the same REST API as the server does."""
    monkeypatch.setenv("DATABRICKS_HOST", f"http://127.0.0.1:{server}")
    monkeypatch.setenv("DATABRICKS_TOKEN", "dummy")
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    client = mlflow_client(output)
    experiment = client.create_experiment("/Shared/served", tmp_path.as_uri())
    summary = orchestrator.run(job, ["tracking.uri=databricks"])
    assert "mlflow_pending" not in summary
    assert client.get_run(summary["mlflow_run_id"]).info.experiment_id == experiment
    assert tracked(job, output) == calm[1]


def test_an_entry_whose_id_was_never_recorded_is_found_again(calm, output, tmp_path):
    run_until(3, job := calm[0] | {"name": tmp_path.name})
    (folder_of(job) / "summary.json").unlink()
    orchestrator.run(job)
    assert tracked(job, output) == calm[1]


@pytest.mark.parametrize(
    "uri",
    [
        f"postgresql://me:{PASSWORD}@db/mlflow",
        f"https://{PASSWORD}@host",
        f"postgresql://db/mlflow?user=me&password={PASSWORD}",
        f"https://host/?access_token={PASSWORD}",
    ],
)
def test_a_mistake_near_a_secret_does_not_show_it(samestep, calm, tmp_path, uri):
    (file := tmp_path / "job.yaml").write_text(json.dumps(calm[0]))
    for override in (
        uri,
        f"tracking={uri}",
        f"tracking.uri=[{uri!r}]",
        f"data.train={uri}",
        f"output={uri}",
    ):
        assert PASSWORD[:6] not in samestep("check", file, override, code=2)
