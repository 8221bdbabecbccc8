"""What a run shows in MLflow, and its model there."""

import json
import shutil
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import orchestrator
from orchestrator import markdown
from orchestrator.inference import evaluate_run, predict
from orchestrator.run_folder import RunFolder
from pipelines.errors import InputError
from tests.support import folder_of, mlflow_client, run_until, write_csv, write_lines

TEXTS = ["1 the [MASK] of a class", "", "2 é <b>$x$</b> 7 [MASK]"]


@pytest.fixture
def registry(output, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{output}/mlflow.db")


def artifact(client, summary, name):
    root = client.get_run(summary["mlflow_run_id"]).info.artifact_uri
    return Path(root.removeprefix("file://"), name)


@pytest.mark.parametrize("kind", ["job", "classifier", "prompt", "translator", "causal"])
def test_a_registered_model_predicts_what_predict_does(request, kind, registry, tmp_path, output):
    job = request.getfixturevalue(kind) | {"tracking": {"register": kind}}
    summary = orchestrator.run(job)
    assert summary["registered"] == {kind: 1}
    expected = list(predict(folder_of(job), str(write_lines(tmp_path / "input.txt", TEXTS))))
    shutil.rmtree(folder_of(job))

    model = mlflow.pyfunc.load_model(f"models:/{kind}/1")
    assert model.predict(TEXTS) == expected
    assert model.metadata.signature.outputs.input_names() == list(expected[0])
    samples = json.loads(artifact(mlflow_client(output), summary, "samples.json").read_text())
    assert {row[0] for row in samples["data"]} == {12}


def test_a_model_reads_its_columns_by_name(classifier, tmp_path):
    rows = [["premise", "hypothesis", "label"], *[["a b", "c", "x"], ["d", "e f", "y"]] * 9]
    source = {"path": str(write_csv(tmp_path / "pairs.csv", rows)), "text": rows[0][:2]}
    orchestrator.run(classifier, {"data.train": source, "data.valid": None})
    model = mlflow.pyfunc.load_model(folder_of(classifier) / "model")
    frame = pd.read_csv(source["path"])[["label", "hypothesis", "premise"]]
    assert model.predict(frame) == list(predict(folder_of(classifier), source["path"]))

    orchestrator.run(single := classifier | {"name": "single-column"})
    with pytest.raises(InputError, match=r'first column is "label"\. Give "text" first'):
        mlflow.pyfunc.load_model(folder_of(single) / "model").predict(frame)


def test_the_weights_are_stored_once_however_they_are_registered(job, tmp_path, output):
    job["seed"], client = 987, mlflow_client(output)
    orchestrator.run(job)
    for name in ("first", "second", "second"):
        summary = orchestrator.run(job, [f"tracking.register={name}"])
    assert summary["registered"] == {"first": 1, "second": 1}
    weights = (folder_of(job) / "model" / "model.safetensors").read_bytes()
    stored = (output / "mlartifacts").rglob("*.safetensors")
    assert sum(path.read_bytes() == weights for path in stored) == 1

    longer = orchestrator.run(job, ["tracking.register=second", "train.steps=13"])
    assert longer["registered"] == {"second": 2}
    first = client.get_model_version_download_uri("second", "1").removeprefix("file://")
    assert Path(first, "model.safetensors").read_bytes() == weights


def test_a_run_shows_its_data_its_machine_and_its_restarts(job, output, files):
    job["train"]["evaluate_every"], client = 4, mlflow_client(output)
    run_until(7, job)
    run_until(9, job, error=ValueError)
    summary, folder = orchestrator.run(job), RunFolder(folder_of(job))
    run = client.get_run(summary["mlflow_run_id"])
    assert run.data.metrics["perf/restarts"] == summary["restarts"] == 2
    assert run.data.metrics["system/worker_memory_usage_megabytes"] > 50
    assert run.data.metrics["prepare/tokens"] == sum(
        one["tokens"] for one in summary["data"].values()
    )

    train, valid = sorted((one.dataset for one in run.inputs.dataset_inputs), key=lambda d: d.name)
    assert (train.name, train.digest) == ("train", folder.record().inputs["data.train"])
    assert json.loads(valid.source) == {"uri": str(files / "valid.txt")}
    for picture in ("data/lengths.png", "data/batch.png"):
        assert artifact(client, summary, picture).read_bytes().startswith(b"\x89PNG")
    samples = json.loads(artifact(client, summary, "samples.json").read_text())
    assert list(dict.fromkeys(row[0] for row in samples["data"])) == [12, 8, 4]

    card = (folder.model / "README.md").read_text()
    assert f"{summary['metrics']['valid/loss']:.4f}" in card
    assert str(files) not in card + (folder.model / "MLmodel").read_text()


def test_the_stored_job_reproduces_the_run_as_its_description_says(job, output):
    summary = orchestrator.run(job)
    stored = artifact(mlflow_client(output), summary, "job.yaml")
    assert (
        orchestrator.run(stored, ["name=again"])["metrics"]["valid/loss"]
        == summary["metrics"]["valid/loss"]
    )


@pytest.mark.parametrize(
    "text", ["![x](http://a/b)", "`", "a`` <img src=x> `", "a\n\n# b", "a | b", "\\", "$x$ *y*"]
)
def test_users_text_in_a_description_stays_text(text):
    page = markdown.table(["name", "after"], [[markdown.code(text), "end"]])
    tokens = MarkdownIt("commonmark").enable("table").parse(page)
    cells = [[child.type for child in token.children] for token in tokens if token.children]
    assert cells == [["text"], ["text"], ["code_inline"], ["text"]]


@pytest.mark.parametrize("keep_best", [None, "loss"])
def test_a_capped_evaluation_is_of_a_fixed_sample_and_the_last_is_whole(
    classifier, output, keep_best
):
    classifier["train"] |= {"evaluate_every": 3, "evaluate_examples": 20, "lr": 0.1}
    summary = orchestrator.run(classifier, {"train.keep_best": keep_best})
    whole = evaluate_run(folder_of(classifier), None)
    assert {name: summary["metrics"][name] for name in whole} == pytest.approx(whole)

    rows = [r for r in RunFolder(folder_of(classifier)).journal.new_rows() if "metrics" in r]
    labels = []
    for row in rows[:-1]:
        counts = pd.DataFrame(row["details"]["sample/valid"]).groupby(0)[2].sum()
        labels.append(counts.to_dict())
    assert labels == [labels[0]] * 4
    assert (len(labels[0]), sum(labels[0].values())) == (
        3,
        20,
    )  # though the file is sorted by label
    if keep_best:
        best = min(rows[:-1], key=lambda row: row["metrics"]["sample/valid/loss"])
        assert summary["best_step"] == best["step"] < 12
    tracked = mlflow_client(output).get_run(summary["mlflow_run_id"]).data.metrics
    assert tracked["valid/loss"] == pytest.approx(whole["valid/loss"])


def test_a_task_that_cannot_show_its_examples_still_trains(job, tmp_path, output):
    code = ["from orchestrator.tasks.masked_lm import MaskedLM", "class Mute(MaskedLM):"]
    file = write_lines(tmp_path / "mute.py", [*code, "    show = samples = lambda *_: {}['gone']"])
    summary = orchestrator.run(job, {"task": {"type": "mute:Mute", "file": file}})
    assert summary["status"] == "finished"
    for name, method in (("samples.json", "samples"), ("data/batch.json", "show")):
        table = artifact(mlflow_client(output), summary, name).read_text()
        assert f"Mute.{method}: KeyError('gone')" in table
