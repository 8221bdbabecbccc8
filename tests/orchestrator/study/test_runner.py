"""Whole studies, in this process. tests/end_to_end/test_study.py has one on Ray."""

import json
import statistics
from copy import deepcopy

import pytest

import orchestrator
from orchestrator.run_folder import RunFolder
from orchestrator.study.spec import load
from orchestrator.submit import pack
from orchestrator.terminal import Terminal
from pipelines.errors import InputError, JobError
from tests.support import (
    assert_same_weights,
    before_step,
    children_of,
    folder_of,
    mlflow_client,
    write_csv,
    write_lines,
)


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(make_study, tmp_path_factory):
    """With an empty cache, whichever tests have run before."""
    study = make_study("finished-study") | {
        "data": {"cache": str(tmp_path_factory.mktemp("cache"))}
    }
    return study, orchestrator.run(study)


def test_a_study_ends_with_the_mean_and_spread_of_its_runs(finished, capsys):
    study, summary = finished
    folder = folder_of(study)
    assert json.loads((folder / "summary.json").read_text()) == summary
    assert summary["status"] == "finished"
    runs = [RunFolder(folder / "tune" / f"seed={seed}").summary() for seed in (1, 2)]
    scores = [run["metrics"]["valid/accuracy"] for run in runs]
    assert scores[0] != scores[1]
    _, row = summary["results"]
    assert (row["mean"], row["std"]) == (statistics.fmean(scores), statistics.stdev(scores))
    assert summary["best"]["tune"] == f"tune/seed={1 + scores.index(max(scores))}"

    before = written(folder)
    assert orchestrator.run(study) == summary
    assert written(folder) == before
    table = capsys.readouterr().err.splitlines()[-1].split()
    assert table[:5] == ["tune", "valid/accuracy", "2", f"{row['mean']:.4f}", f"{row['std']:.4f}"]


def test_a_run_of_a_study_is_the_run_that_it_would_be_alone(finished, classifier):
    folder = folder_of(finished[0])
    alone = classifier | {"seed": 2, "model": {"pretrained": str(folder / "pretrain")}}
    orchestrator.run(alone, ["tokenizer=null", "train.steps=40"])
    assert_same_weights(folder_of(alone), folder / "tune" / "seed=2")


def test_mlflow_has_a_nested_run_for_each_run_and_preparation(finished, output):
    client, summary = mlflow_client(output), finished[1]
    children = children_of(client, summary["mlflow_run_id"])
    assert {name: run.info.status for name, run in children.items()} == dict.fromkeys(
        ["prepare pretrain", "prepare tune", "pretrain", "tune/seed=1", "tune/seed=2"], "FINISHED"
    )
    prepared = children["prepare tune"].data
    assert (
        prepared.metrics["prepare/tokens_per_second"]
        > 0
        == prepared.metrics["prepare/cached_share"]
    )
    assert prepared.tags["cache_served"] == "none"
    tags, first = children["tune/seed=1"].data.tags, children["pretrain"].info.run_id
    assert tags["started_from.run_id"] == first
    assert f"/runs/{first})" in tags["mlflow.note.content"]

    parent, mean = client.get_run(summary["mlflow_run_id"]), summary["results"][1]["mean"]
    assert (parent.info.status, parent.data.metrics["tune/valid/accuracy"]) == ("FINISHED", mean)
    assert f"| {mean:.4f} |" in parent.data.tags["mlflow.note.content"]
    artifacts = [artifact.path for artifact in client.list_artifacts(parent.info.run_id)]
    assert artifacts == ["results.json", "results.png", "study.yaml"]


def test_a_stopped_study_resumes_and_then_runs_only_what_is_new(study, finished, output):
    folder, client, starts = folder_of(study), mlflow_client(output), []

    def stop_in_the_second_run():
        starts.append(None)
        if len(starts) == 2:
            raise KeyboardInterrupt

    with before_step(8, stop_in_the_second_run), pytest.raises(KeyboardInterrupt):
        orchestrator.run(study)
    stopped = RunFolder(folder).summary()
    assert stopped["status"] == "stopped"
    assert [run["status"] for run in stopped["runs"].values()] == ["finished", "stopped", "waiting"]

    first = written(folder / "pretrain")
    summary = orchestrator.run(study)
    assert summary["results"] == finished[1]["results"]
    assert summary["mlflow_run_id"] == stopped["mlflow_run_id"]
    assert RunFolder(folder / "tune" / "seed=1").summary()["restarts"] == 1

    old = written(folder / "tune")
    study["stages"][1]["sweep"]["seed"].insert(0, 3)
    study["stages"].append(study["stages"][1] | {"name": "more", "sweep": None})
    assert len(orchestrator.run(study)["runs"]) == 5
    assert written(folder).items() >= (first | old).items()
    children = children_of(client, summary["mlflow_run_id"])
    assert [run.info.status for run in children.values()] == ["FINISHED"] * 7


def test_a_failed_run_stops_only_those_that_need_it(study, samestep, tmp_path, output):
    pretrain, tune = study["stages"]
    broken = pretrain | {"name": "broken", "train": {"lr": 1e30, "clip": 0}}
    after = tune | {"name": "after", "model": {"pretrained": "broken"}, "sweep": None}
    study["stages"] = [broken, after, pretrain]
    said = samestep("run", write_lines(tmp_path / "s.yaml", [json.dumps(study)]), code=1)
    assert "[after] Skipped, as no run of broken has finished." in said
    assert "Not in the results, as failed: broken." in said
    summary = RunFolder(folder_of(study)).summary()
    assert [run["status"] for run in summary["runs"].values()] == ["failed", "skipped", "finished"]
    assert "lower train.lr" in summary["runs"]["broken"]["error"]
    assert summary["status"] == "failed"
    assert mlflow_client(output).get_run(summary["mlflow_run_id"]).info.status == "FAILED"

    broken["train"] = {}
    assert orchestrator.run(study)["status"] == "finished"


def test_a_stage_takes_a_sweeps_best_run_and_no_result_stands_in_for_a_better_one(study, output):
    pretrain, tune = study["stages"]
    tune["sweep"] = {"seed": [1]}
    pretrain |= {"sweep": {"train.lr": [1e-5, 1e-4]}, "tracking": {"register": study["name"]}}
    earlier = orchestrator.run(study)
    assert earlier["runs"]["tune/seed=1"]["started_from"] == "pretrain/train.lr=0.0001"

    kept = written(folder_of(study) / "tune")
    pretrain["sweep"]["train.lr"].append(3e-3)
    tune["sweep"]["seed"].append(2)
    summary = orchestrator.run(study)
    for seed in (1, 2):
        assert summary["runs"][f"tune~2/seed={seed}"]["started_from"] == "pretrain/train.lr=0.003"
    assert written(folder_of(study) / "tune") == kept
    assert orchestrator.run(study) == summary

    versions = mlflow_client(output).search_model_versions(f"name = '{study['name']}'")
    bests = [s["runs"][s["best"]["pretrain"]]["mlflow_run_id"] for s in (earlier, summary)]
    assert {one.version: one.run_id for one in versions} == dict(enumerate(bests, start=1))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.valid=/no/such.csv", "data.valid: /no/such.csv does not exist"),
        ("data.max_length=600", "data.max_length: 600 is beyond the model's 512"),
        ("model.config.hidden_size=64", "it changes the shape of the pretrained"),
        ("rank_by=bleu", "rank_by: there is no metric bleu"),
        ("model.pretrained=pretrian", "there is no stage pretrian. Did you mean pretrain?"),
    ],
)
def test_a_mistake_in_the_last_stage_is_found_before_the_first_trains(
    study, samestep, tmp_path, override, message
):
    file = write_lines(tmp_path / "s.yaml", [json.dumps(study)])
    for command in ("check", "run"):
        said = samestep(command, file, f"stages.tune.{override}", code=2)
        assert "s.yaml, tune/seed=1, " in said
        assert message in said
    assert not folder_of(study).exists()


def test_a_bad_record_deep_in_the_last_stages_data_costs_no_training(study, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.dataset.PIECE_BYTES", 1000)
    rows = [["text", "label"], *[["a text", "good"]] * 400, ["a text", "god"]]
    study["stages"][1]["data"]["valid"] = str(write_csv(tmp_path / "valid.csv", rows))
    with pytest.raises(InputError, match=r"tune/seed=1, .*valid\.csv, row 402"):
        orchestrator.run(study)
    assert not (folder_of(study) / "pretrain").exists()


def test_a_study_and_a_run_do_not_take_each_others_folder(finished, job, samestep):
    name = finished[0]["name"]
    with pytest.raises(InputError, match="is not a run"):
        orchestrator.run(job | {"name": name})
    with pytest.raises(InputError, match="name: it names a folder"):
        orchestrator.run(job | {"name": f"{name}/new"})
    orchestrator.run(job, ["train.steps=0"])
    with pytest.raises(InputError, match="is a single run, and is not a study"):
        orchestrator.run(job, ["sweep.seed=[1]"])
    said = samestep("predict", folder_of(finished[0]) / "tune", "-", code=2)
    assert f"{name}/{finished[1]['best']['tune']}" in said


def test_a_changed_stage_is_refused_as_a_changed_job_is(finished):
    with pytest.raises(InputError, match=r"tune/seed=1, .*train\.lr: it is 0\.1"):
        orchestrator.run(finished[0], ["stages.tune.train.lr=0.1"])


def test_a_sweep_on_a_plain_job_fails_as_a_whole_only_at_its_end(job):
    with pytest.raises(JobError, match="1 of the study's 2 runs failed"):
        orchestrator.run(job | {"sweep": {"train.lr": [1e30, 1e-3]}})
    assert RunFolder(folder_of(job)).summary()["best"] == {job["name"]: "train.lr=0.001"}


def test_inspect_and_prepare_reach_a_stage_whose_parent_has_not_run(
    finished, study, samestep, tmp_path
):
    file = write_lines(tmp_path / "s.yaml", [json.dumps(study)])
    run = folder_of(finished[0]) / "tune" / "seed=2"
    expected = samestep("inspect", run / "job.yaml", "--step", 3, "--json")
    assert samestep("inspect", file, "--stage", "tune/seed=2", "--step", 3, "--json") == expected
    prepared = json.loads(samestep("prepare", file, "--json"))
    assert prepared["tune"] == RunFolder(run).summary()["data"]
    assert not folder_of(study).exists()


def test_a_packed_study_gives_the_same_batches_from_its_own_folder(
    study, samestep, tmp_path, monkeypatch, reviews
):
    study["stages"][1]["sweep"] = {"data.train": [str(reviews / "valid.csv")]}
    study["tracking"] = {"uri": "http://me:hunter2@127.0.0.1:9"}
    file = write_lines(tmp_path / "s.yaml", [json.dumps(study)])
    expected = samestep("inspect", file, "--stage", "tune", "--json")
    (folder := tmp_path / "packed").mkdir()
    command = pack(load(deepcopy(study)), folder, Terminal())
    stored = (folder / "job.yaml").read_text()
    assert str(reviews) not in stored
    assert "hunter2" not in stored + command
    monkeypatch.chdir(folder)
    assert samestep("inspect", "job.yaml", "--stage", "tune", "--json") == expected
