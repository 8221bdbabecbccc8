"""`samestep run` with the Ray that it starts itself."""

import ipaddress
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import fault_campaign
from benchmarks.fault_campaign import Kill
from orchestrator.run_folder import RunFolder
from tests.end_to_end.processes import SAMESTEP, Command, write_job
from tests.support import mlflow_client, steps_of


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


def test_a_run_whose_processes_are_killed_ends_as_a_calm_one(tmp_path):
    """A short campaign. The calm run's program imported Ray before we could set it up."""
    kills = [
        Kill("preparing", -1, "data task"),
        Kill("saving", 41, "worker"),
        Kill("training", 195, "driver"),
    ]
    storm = fault_campaign.Storm(tmp_path / "storm")
    assert storm.weather(kills) == kills

    program = "import ray, orchestrator; orchestrator.run('job.yaml')"
    calm_folder = fault_campaign.write_job(tmp_path / "calm").parent
    with Command([sys.executable, "-c", program], calm_folder) as calm:
        calm.wait_for(RunFolder(calm_folder / "runs" / "campaign").checkpoints.latest)
        assert_private(calm.family())
        assert calm.finish() == ""
        assert not calm.family()

    expected = fault_campaign.outcome(calm_folder)
    assert fault_campaign.outcome(tmp_path / "storm") == expected
    assert expected["MLflow's runs"] == [("FINISHED", True)]
    logged = [step for key, step, _ in expected["MLflow's history"] if key == "train/loss"]
    assert logged == [1, *range(10, 301, 10)]

    log, folder = storm.log.read_text(), RunFolder(tmp_path / "storm" / "runs" / "campaign")
    assert folder.summary()["data"]["train"]["tokens"] < 25 * 512  # so it resumes past an epoch
    assert (log.count("Retry 1 of 3"), log.count("Resuming from step")) == (1, 2)
    assert "died without an error of its own, as by SIGKILL. Retry 1" in log
    assert all(word not in log + calm.stderr for word in ("INFO", "WARNING", "pid=", "\x1b"))
    assert "pid=" in folder.ray_log.read_text()
    assert not storm.survivors()


def test_a_long_run_evaluates_and_saves_its_step_when_all_its_processes_are_signalled(
    job, output, tmp_path
):
    # By its first evaluation, the training feed is as far ahead as it may be.
    train = {"steps": 10**7, "checkpoint_every": 10**6, "evaluate_every": 40}
    job |= {"cluster": {"workers": 3}, "batch": {"tokens": 4096}, "train": train}
    folder = RunFolder(output / job["name"])
    arguments = [*SAMESTEP, "run", write_job(job, tmp_path)]
    # The feed stands still while the workers start and evaluate, and only cluster.timeout counts.
    with Command(arguments, tmp_path, RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S="0.01") as command:
        command.wait_for(lambda: "Step 40: valid/loss" in command.stderr)
        assert_private(family := command.family())
        for process in family:
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("ray::"):
                    assert process.nice() <= psutil.Process().nice()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGHUP)
                process.terminate()
        command.finish(128 + signal.SIGTERM)
        assert not command.family()
    assert "Traceback" not in command.stderr
    assert "Retry" not in command.stderr
    summary = folder.summary()
    assert summary["status"] == "stopped"
    assert folder.checkpoints.steps() == [summary["steps"]] == [steps_of(folder.path)[-1][0]]
    assert mlflow_client(output).get_run(summary["mlflow_run_id"]).info.status == "KILLED"
