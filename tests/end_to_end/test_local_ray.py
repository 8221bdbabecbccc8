"""`samestep run` with the Ray that it starts itself."""

import ipaddress
import json
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from orchestrator.run_folder import RunFolder
from tests.end_to_end.processes import SAMESTEP, Command, wait_until, write_job
from tests.support import assert_same_weights, mlflow_client, steps_of


def assert_private(family):
    addresses, heads = set(), []
    for process in family:
        with suppress(psutil.NoSuchProcess):
            # A socket that is only bound, or is being closed, leads nowhere.
            sockets = (s for s in process.net_connections("tcp") if s.status != psutil.CONN_CLOSE)
            addresses |= {end.ip for s in sockets for end in (s.laddr, s.raddr) if end}
            if process.name() in ("gcs_server", "raylet") or "dashboard" in str(process.cmdline()):
                heads.append(process.environ())
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert len(heads) >= 3
    for variables in heads:
        assert variables["HOME"] != str(Path.home())
        assert Path(variables["HOME"], "ray_bootstrap_config.yaml").exists()
        assert (variables["RAY_AUTH_MODE"], variables["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")


def test_a_run_killed_past_its_first_epoch_ends_with_the_bits_of_a_calm_one(job, output, tmp_path):
    job |= {"cluster": {"workers": 2}, "train": {"steps": 300, "checkpoint_every": 25}}
    command, folder = [*SAMESTEP, "run", write_job(job, tmp_path)], RunFolder(output / job["name"])

    with Command(command, tmp_path) as killed:
        killed.wait_for(lambda: folder.checkpoints.latest() >= 25)
        assert_private(killed.family())
        # Until MLflow holds steps that the last checkpoint lacks, which must not be logged again.
        client, run_id = mlflow_client(output), folder.record().mlflow_run_id
        killed.wait_for(lambda: len(client.get_metric_history(run_id, "train/loss")) > 4)
        killed.process.kill()
        wait_until(lambda: not killed.family())
    assert 25 <= folder.checkpoints.latest() < 300

    with Command(command, tmp_path) as resumed:
        summary = json.loads(resumed.finish())
        assert not resumed.family()
    assert summary["data"]["train"]["tokens"] < 25 * 512
    assert "Resuming from step" in resumed.stderr
    assert all(word not in resumed.stderr for word in ("INFO", "WARNING", "pid=", "\x1b"))
    assert "pid=" in folder.ray_log.read_text()
    assert (summary["mlflow_run_id"], client.get_run(run_id).info.status) == (run_id, "FINISHED")
    logged = [point.step for point in client.get_metric_history(run_id, "train/loss")]
    assert sorted(logged) == [1, *range(10, 301, 10)]

    # The calm run comes from Python, in a program that imported Ray before we could set it up.
    program = "import ray, sys, orchestrator; orchestrator.run(sys.argv[1], ['name=calm'])"
    calm_folder = RunFolder(output / "calm")
    with Command([sys.executable, "-c", program, command[-1]], tmp_path) as calm:
        calm.wait_for(calm_folder.checkpoints.latest)
        assert_private(calm.family())
        assert calm.finish() == ""
        assert not calm.family()
    assert "INFO" not in calm.stderr
    assert_same_weights(folder.path, calm_folder.path)
    assert [(s, r["checksum"], r["loss"]) for s, r in steps_of(folder.path)] == [
        (s, r["checksum"], r["loss"]) for s, r in steps_of(calm_folder.path)
    ]


def test_a_long_run_starts_and_evaluates_until_sigterm_ends_every_process(job, output, tmp_path):
    # By its first evaluation, the training feed is as far ahead as it may be.
    train = {"steps": 10**7, "checkpoint_every": 40, "evaluate_every": 40}
    job |= {"cluster": {"workers": 3}, "batch": {"tokens": 4096}, "train": train}
    folder = RunFolder(output / job["name"])
    with Command([*SAMESTEP, "run", write_job(job, tmp_path)], tmp_path) as command:
        command.wait_for(folder.checkpoints.latest)
        command.process.terminate()
        command.finish(128 + signal.SIGTERM)
        assert not command.family()
    assert "Traceback" not in command.stderr
    assert folder.summary()["status"] == "stopped"
    assert mlflow_client(output).get_run(folder.record().mlflow_run_id).info.status == "KILLED"
