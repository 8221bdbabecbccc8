"""What each release stored opens whole. store.py makes a folder for each set of format versions."""

import json
import shutil
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import orchestrator
from orchestrator import model_files, run_record
from orchestrator.inference import evaluate_run, predict
from orchestrator.job_file import read_mapping
from orchestrator.study import folder as study_folder
from orchestrator.training import checkpoints
from pipelines import cache
from pipelines.errors import InputError
from tests.support import steps_of

STORED = sorted(Path(__file__).parent.glob("[0-9]*"), key=lambda folder: int(folder.name))
HALFWAY = sorted(Path(__file__).parent.glob("halfway-*/runs/[a-z]*/"))
VERSIONS = {
    "runs/stopped/run.json": run_record.FORMAT,
    "runs/stopped/checkpoints/*/commit.json": checkpoints.FORMAT,
    "runs/study/study.json": study_folder.FORMAT,
    "runs/.cache/shards/*.json": cache.FORMAT,
}


@pytest.fixture(params=STORED, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch, output):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{output}/formats.db")
    return json.loads(Path("expected.json").read_text())


def test_todays_versions_have_a_stored_folder():
    for pattern, version in VERSIONS.items():
        assert json.loads(next(STORED[-1].glob(pattern)).read_text())["format"] == version
    manifest = read_mapping(STORED[-1] / "runs/study/second/model/MLmodel")
    assert manifest["flavors"]["samestep"]["format"] == model_files.FORMAT


@pytest.mark.parametrize("overrides", [[], ["name=branch", "branch={run: runs/stopped, step: 4}"]])
def test_a_stopped_run_goes_on_from_its_checkpoint_and_its_cache(expected, overrides, capsys):
    shards = set(Path("runs/.cache").rglob("*"))
    orchestrator.run("stopped.yaml", overrides)
    assert "from step 4" in capsys.readouterr().err
    assert set(Path("runs/.cache").rglob("*")) == shards
    rows = [row for _, row in steps_of(Path("runs", "branch" if overrides else "stopped"))]
    checksums, losses = zip(*expected["steps"], strict=True)
    assert tuple(row["checksum"] for row in rows) == checksums
    assert [row["loss"] for row in rows] == pytest.approx(losses, abs=1e-4)


def test_a_finished_study_stays_finished_and_its_model_predicts_the_same(expected):
    summary = json.loads(Path("runs/study/summary.json").read_text())
    assert orchestrator.run("study.yaml") == summary
    loss = summary["runs"]["second"]["metrics"]["valid/loss"]
    assert evaluate_run("runs/study/second", None)["valid/loss"] == pytest.approx(loss, abs=1e-5)
    model = mlflow.pyfunc.load_model("runs/study/second/model")
    for results in (predict("runs/study/second", "b.csv"), model.predict(pd.read_csv("b.csv"))):
        for result, stored in zip(results, expected["predictions"], strict=True):
            assert result["scores"] == pytest.approx(stored["scores"], abs=1e-5)


@pytest.mark.parametrize("pattern", list(VERSIONS)[:3])
def test_what_a_later_release_stored_is_refused(expected, pattern):
    file = next(Path().glob(pattern))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="has format 99"):
        orchestrator.run(f"{Path(pattern).parts[1]}.yaml")


@pytest.mark.parametrize("file", ["{}.yaml", "runs/{}/job.yaml"])
@pytest.mark.parametrize("stored", HALFWAY, ids=lambda run: f"{run.parts[-3]}-{run.name}")
def test_a_run_of_each_task_goes_on_with_its_own_batches_in_another_place(
    stored, file, tmp_path, monkeypatch, output, capsys
):
    monkeypatch.chdir(shutil.copytree(stored.parents[1], tmp_path / "copy"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{output}/formats.db")
    expected = json.loads(Path("expected.json").read_text())[stored.name]
    summary = orchestrator.run(file.format(stored.name))
    assert "Resuming from step 4" in capsys.readouterr().err
    rows = [row for _, row in steps_of(Path("runs", stored.name))]
    checksums, losses = zip(*expected["steps"], strict=True)
    assert tuple(row["checksum"] for row in rows) == checksums
    assert [row["loss"] for row in rows] == pytest.approx(losses, abs=1e-4)
    assert summary["metrics"].get("valid/loss") == pytest.approx(expected["valid/loss"], abs=1e-4)
    assert orchestrator.run(f"{stored.name}.yaml", ["train.steps=9"])["steps"] == 9


def test_an_edit_of_a_stored_job_is_refused(expected):
    file = Path("runs/stopped/job.yaml")
    file.write_text(file.read_text().replace("seed: 1", "seed: 2"))
    with pytest.raises(InputError, match="seed"):
        orchestrator.run(file)
