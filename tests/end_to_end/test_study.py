"""A study on the Ray that it starts itself."""

import json
import signal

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

    # Neither the kill nor the run beside it has left a trace.
    orchestrator.run(runs[0].path / "job.yaml", ["name=alone-on-ray"])
    assert_same_weights(runs[0].path, output / "alone-on-ray")
