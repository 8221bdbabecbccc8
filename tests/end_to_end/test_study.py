"""A study on the Ray that it starts itself."""

import json
import signal

import pytest

import orchestrator
from orchestrator.run_folder import RunFolder
from tests.end_to_end.processes import SAMESTEP, Command, write_job
from tests.support import assert_same_weights, children_of, folder_of, mlflow_client, steps_of


def test_a_study_that_is_killed_in_its_second_stage_goes_on_from_there(study, output, tmp_path):
    study |= {"cluster": {"workers": 1}}
    study["stages"][1]["train"] |= {"steps": 600, "checkpoint_every": 50}
    command, folder = [*SAMESTEP, "run", write_job(study, tmp_path)], folder_of(study)
    runs = [RunFolder(folder / "tune" / f"seed={seed}") for seed in (1, 2)]
    with Command(command, tmp_path) as first:
        first.wait_for(lambda: any(run.checkpoints.latest() for run in runs))
        assert [run.summary()["status"] for run in runs] == ["running", "running"]  # side by side
        first.process.kill()
        first.finish(-signal.SIGKILL)
    pretrained = steps_of(folder / "pretrain")

    with Command(command, tmp_path) as second:
        summary = json.loads(second.finish())
        assert not second.family()
    assert (first.stderr.count("Starting Ray"), second.stderr.count("Starting Ray")) == (1, 1)
    assert "[pretrain]" not in second.stderr
    assert "Resuming from step" in second.stderr
    assert steps_of(folder / "pretrain") == pretrained

    client = mlflow_client(output)
    parent = client.get_run(summary["mlflow_run_id"])
    named = client.search_runs([parent.info.experiment_id], f"run_name = '{study['name']}'")
    children = children_of(client, parent.info.run_id)
    assert [run.info.status for run in (*named, *children.values())] == ["FINISHED"] * 6
    history = client.get_metric_history(children["tune/seed=1"].info.run_id, "train/loss")
    assert [point.step for point in history] == [1, *range(10, 601, 10)]


@pytest.mark.slow
def test_runs_side_by_side_save_at_ctrl_c_and_end_with_the_bits_of_a_run_alone(
    job, output, tmp_path
):
    job |= {"cluster": {"workers": 1}, "train": {"steps": 900, "evaluate_every": 50}}
    command = [*SAMESTEP, "run", write_job(job, tmp_path), "sweep.seed=[1, 2, 3]"]
    with Command(command, tmp_path) as first:
        first.wait_for(lambda: first.stderr.count("Step 50: ") == 2)
        first.process.send_signal(signal.SIGINT)
        first.finish(128 + signal.SIGINT)
        assert not first.family()
    assert "Traceback" not in first.stderr
    stopped = RunFolder(folder_of(job)).summary()
    assert [run["status"] for run in stopped["runs"].values()] == ["stopped"] * 3
    runs = [RunFolder(folder_of(job) / f"seed={seed}") for seed in (1, 2)]
    assert all(run.checkpoints.latest() == run.summary()["steps"] >= 50 for run in runs)
    children = children_of(mlflow_client(output), stopped["mlflow_run_id"])
    assert [children[f"seed={seed}"].info.status for seed in (1, 2)] == ["KILLED"] * 2

    orchestrator.run(job, ["sweep.seed=[1, 2]"])
    orchestrator.run(job, ["name=alone-on-ray"])
    assert_same_weights(runs[0].path, output / "alone-on-ray")
