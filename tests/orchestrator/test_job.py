"""Whole jobs, in this process. tests/end_to_end has the same on Ray."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import transformers

import orchestrator
from orchestrator.job import check_job
from orchestrator.job_file import load_job
from orchestrator.run_folder import RunFolder
from pipelines.errors import InputError, JobError
from tests.support import (
    ROOT,
    assert_same_weights,
    folder_of,
    hub,
    mlflow_client,
    run_until,
    shared,
    steps_of,
    write_lines,
    write_lmdb,
)


def test_a_run_leaves_its_summary_in_its_folder_and_in_mlflow(job, output, capsys):
    summary = orchestrator.run(job, {"train.steps": 25})
    folder, client = folder_of(job), mlflow_client(output)
    assert json.loads((folder / "summary.json").read_text()) == summary
    assert (summary["status"], summary["steps"], summary["data"]["train"]["records"]) == (
        "finished",
        25,
        70,
    )
    assert RunFolder(folder).checkpoints.steps() == [15, 20, 25]

    tracked = client.get_run(summary["mlflow_run_id"])
    assert tracked.info.status == "FINISHED"
    aside = ("system/", "prepare/", "perf/restarts")
    curves = {name: v for name, v in tracked.data.metrics.items() if not name.startswith(aside)}
    assert curves == pytest.approx(summary["metrics"])
    assert tracked.data.params.items() >= {"train.lr": "0.003", "data.train.records": "70"}.items()
    assert tracked.data.tags["version.transformers"] == transformers.__version__
    artifacts = [artifact.path for artifact in client.list_artifacts(tracked.info.run_id)]
    assert artifacts == ["data", "job.yaml", "samples.json"]
    curve = {p.step: p.value for p in client.get_metric_history(tracked.info.run_id, "train/loss")}
    last = [result for _, result in steps_of(folder)[20:]]
    assert list(curve) == [1, 10, 20, 25]
    assert curve[25] == pytest.approx(
        sum(r["loss"] * r["targets"] for r in last) / sum(r["targets"] for r in last)
    )

    printed = capsys.readouterr()
    assert printed.out == ""
    assert "has not beaten the unigram or the context-blind baseline" in printed.err


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_stopped_run_resumes_to_the_same_bits_in_the_same_mlflow_run(job, output, optimizer):
    job["train"] = {
        "steps": 30,
        "checkpoint_every": 8,
        "evaluate_every": 10,
        "optimizer": optimizer,
    }
    calm = job | {"name": f"calm-{optimizer}"}
    expected = orchestrator.run(calm)
    stopped, client = run_until(23, job), mlflow_client(output)
    assert expected["data"]["train"]["tokens"] < 16 * 512  # so it resumes past the first epoch
    assert (stopped["status"], stopped["steps"]) == ("stopped", 22)
    assert client.get_run(stopped["mlflow_run_id"]).info.status == "KILLED"

    summary = orchestrator.run(job)
    assert_same_weights(folder_of(job), folder_of(calm))
    assert summary["mlflow_run_id"] == stopped["mlflow_run_id"]
    assert [step for step, _ in steps_of(folder_of(job))] == list(range(1, 31))
    for key in ("train/loss", "valid/loss", "valid/unigram_loss"):
        histories = (
            client.get_metric_history(s["mlflow_run_id"], key) for s in (summary, expected)
        )
        resumed, straight = ([(p.step, p.value) for p in history] for history in histories)
        assert resumed == straight


def test_a_finished_job_does_nothing_and_more_steps_extend_it(job, output):
    first, model = orchestrator.run(job), folder_of(job) / "model"
    written = model.stat().st_ino
    assert orchestrator.run(folder_of(job) / "job.yaml") == orchestrator.run(job) == first
    assert model.stat().st_ino == written

    longer = orchestrator.run(
        job, ["train.steps=40", "batch.micro_tokens=64", "train.evaluate_every=7"]
    )
    assert (longer["steps"], longer["mlflow_run_id"]) == (40, first["mlflow_run_id"])
    assert [step for step, _ in steps_of(folder_of(job))] == list(range(1, 41))
    assert (
        mlflow_client(output).get_run(first["mlflow_run_id"]).data.tags["resumed.train.steps"]
        == "40"
    )


def test_a_finished_run_without_checkpoints_is_not_trained_over(job):
    summary = orchestrator.run(job)
    shutil.rmtree(folder_of(job) / "checkpoints")
    assert orchestrator.run(job) == summary
    with pytest.raises(InputError, match="has lost its last checkpoint"):
        orchestrator.run(job, ["train.steps=40"])


@pytest.fixture(scope="module")
def finished(make_job):
    orchestrator.run(job := make_job("finished"))
    return job


@pytest.mark.parametrize(
    "override",
    [
        "seed=2",
        "train.lr=1e-4",
        "train.steps=11",
        "train.warmup_steps=5",
        "task.mask_prob=0.3",
        "data.max_length=24",
        "data.valid=null",
        "batch.tokens=256",
        "model.config.hidden_dropout_prob=0",
    ],
)
def test_a_change_that_would_alter_the_result_is_refused_by_key(finished, override):
    before = {path: path.stat().st_mtime_ns for path in folder_of(finished).rglob("[!.]*")}
    with pytest.raises(InputError, match=f"{override.split('=')[0]}: .* name=NEW"):
        orchestrator.run(finished, [override])
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_inputs_are_compared_by_content_and_not_by_place(finished, files, tmp_path):
    moved = shutil.copy(files / "train.txt", tmp_path / "moved.txt")
    assert orchestrator.run(finished, {"data.train": moved})["status"] == "finished"
    moved.write_bytes(moved.read_bytes().replace(b"the", b"a", 1))
    with pytest.raises(InputError, match=r"data\.train: its content is not"):
        orchestrator.run(finished, {"data.train": moved})
    with pytest.raises(InputError, match="tokenizer: its content is not"):
        orchestrator.run(
            finished, {"tokenizer": write_lines(tmp_path / "dict.txt", ["[UNK]", "the", "."])}
        )


def test_a_run_with_a_trained_tokenizer_outlives_its_cache_and_its_place(job, tmp_path):
    job["tokenizer"] = {"train": "bpe", "size": 300}
    job["data"] |= {"valid": 0.2, "cache": tmp_path / "cache"}
    orchestrator.run(calm := job | {"name": "calm-bpe"})
    run_until(8, job)
    shutil.rmtree(tmp_path / "cache")
    folder_of(job).rename(folder_of(moved := job | {"name": "moved-bpe"}))
    orchestrator.run(moved)
    assert_same_weights(folder_of(moved), folder_of(calm))


def test_a_run_that_failed_before_any_checkpoint_may_be_corrected(job, output):
    with pytest.raises(JobError, match="Step 2: the loss is nan"):
        orchestrator.run(job, ["train.lr=1e30"])
    folder = RunFolder(folder_of(job))
    failed = folder.summary()
    assert failed["status"] == "failed"
    assert mlflow_client(output).get_run(failed["mlflow_run_id"]).info.status == "FAILED"
    assert not folder.checkpoints.steps()
    assert not folder.model.exists()
    assert orchestrator.run(job)["mlflow_run_id"] != failed["mlflow_run_id"]


def test_what_a_kill_leaves_half_written_is_ignored(job):
    run_until(8, job)
    folder = folder_of(job)
    write_lines(folder / "checkpoints" / "step-00000010" / ".commit.json.abc.partial", ["{"])
    with (folder / "metrics.jsonl").open("a") as journal:
        journal.write('{"step": 8, "tra')
    assert orchestrator.run(job)["steps"] == 12
    assert [step for step, _ in steps_of(folder)] == list(range(1, 13))
    assert not list(folder.rglob("*.partial"))


def test_validation_data_with_no_target_is_refused_before_training(job):
    with pytest.raises(InputError, match="no token is masked"):
        orchestrator.run(job, ["task.mask_prob=1e-12"])
    assert not steps_of(folder_of(job))


def test_a_tokenizer_that_does_not_know_the_text_is_refused(job, tmp_path):
    words = write_lines(tmp_path / "dict.txt", ["262 9", "286 5"])
    with pytest.raises(InputError, match=r"data\.train: the tokenizer does not know 100%"):
        orchestrator.run(job, {"tokenizer": words, "data.valid": None})


def test_validation_on_a_training_file_is_pointed_out(job, capsys):
    orchestrator.run(job, {"data.valid": job["data"]["train"]})
    assert "train.txt is in data.train too" in capsys.readouterr().err


def test_two_runs_cannot_write_to_one_folder(job):
    with (
        RunFolder(folder_of(job)).claim(),
        pytest.raises(InputError, match="in use by another run"),
    ):
        orchestrator.run(job)


def test_a_folder_that_is_not_a_run_is_left_alone(job):
    mine = write_lines(folder_of(job) / "model" / "notes.txt", ["mine"])
    with pytest.raises(InputError, match="is not a run"):
        orchestrator.run(job)
    assert mine.read_text() == "mine\n"


def test_a_run_from_a_later_release_is_refused(job):
    write_lines(folder_of(job) / "run.json", ['{"format": 99}'])
    with pytest.raises(InputError, match="Upgrade Samestep"):
        orchestrator.run(job)


def test_no_steps_from_a_pretrained_run_reproduce_its_validation_loss(finished, job):
    job |= {"model": {"pretrained": folder_of(finished)}, "tokenizer": None, "seed": 9}
    summary = orchestrator.run(job, ["train.steps=0"])
    assert summary["metrics"]["valid/loss"] == pytest.approx(
        orchestrator.run(finished)["metrics"]["valid/loss"]
    )
    assert_same_weights(folder_of(job), folder_of(finished))
    assert orchestrator.run(job, ["train.steps=20"])["steps"] == 20


def test_epochs_set_the_steps_and_validation_is_optional(job):
    summary = orchestrator.run(job, ["train.epochs=2", "batch.examples=50", "data.valid=null"])
    assert summary["steps"] == -(-2 * summary["data"]["train"]["examples"] // 50)
    assert not [name for name in summary["metrics"] if name.startswith("valid")]


def test_the_unicore_job_gives_the_batches_of_the_same_text_under_berts_tokenizer(
    job, prose, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "data" / "unicore").mkdir(parents=True)
    (folder / "dict.txt").symlink_to(shared("dictionaries/unicore-dict.txt"))
    for split, records in (("train", prose[:70]), ("valid", prose[70:110])):
        write_lmdb(folder / f"{split}.lmdb", map(pickle.dumps, records))
    small = {key: job[key] for key in ("output", "model", "batch", "cluster")} | {"train.steps": 3}
    orchestrator.run(ROOT / "jobs" / "unicore.yaml", small)
    as_text = {
        "name": job["name"],
        "data.train": job["data"]["train"],
        "tokenizer": hub("google-bert/bert-base-uncased"),
    }
    orchestrator.run(ROOT / "jobs" / "unicore.yaml", small | as_text)
    assert_same_weights(Path(job["output"], "unicore"), folder_of(job))


def test_another_architecture_trains_padded_and_says_so(job, capsys):
    job["model"] = {
        "architecture": "distilbert",
        "config": {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 32},
    }
    assert 0 < orchestrator.run(job)["metrics"]["perf/padding_share"] < 0.25
    assert "distilbert runs on length-sorted padded micro-batches" in capsys.readouterr().err


def test_an_output_with_awkward_characters_holds_its_own_database(job, tmp_path):
    output = tmp_path / "my runs é 100%25 #1 ?[a]"
    orchestrator.run(job, {"output": output, "train.steps": 1})
    assert list(tmp_path.iterdir()) == [output]
    assert (output / "mlflow.db").exists()
    assert len(list(output.glob("mlartifacts/**/job.yaml"))) == 1


def test_a_column_that_is_not_read_is_refused_or_pointed_out(job, reviews, tmp_path, capsys):
    table = shutil.copy(reviews / "train.csv", tmp_path / "table.txt")
    with pytest.raises(InputError, match=r"text names a column.* format: csv"):
        orchestrator.run(job, {"data.train": {"path": table, "text": "text"}})
    source = {"path": table, "text": "text", "format": "csv", "label": "label"}
    assert orchestrator.run(job, {"data.train": source})["data"]["train"]["records"] == 450
    assert "the source's label is not read" in capsys.readouterr().err


def test_a_file_of_lines_that_is_read_as_paragraphs_is_pointed_out(job, prose, tmp_path, capsys):
    lines = write_lines(tmp_path / "lines.txt", [text[:40] for text in prose[:150]])
    check_job(load_job(job, {"data.train": {"path": lines, "format": "paragraphs"}}))
    assert "lines.txt has no blank line" in capsys.readouterr().err


def test_a_partial_rotation_is_refused_where_the_model_would_ignore_it(causal):
    causal["model"]["config"]["partial_rotary_factor"] = 0.5
    with pytest.raises(InputError, match="partial_rotary_factor: llama always rotates"):
        check_job(load_job(causal))
    assert check_job(load_job(causal, ["model.architecture=phi"]))


def test_a_task_that_imports_its_own_pipelines_is_told_of_the_clash(answers):
    write_lines(answers.parent / "pipelines" / "clean.py", [""])
    task = answers.with_suffix(".py")
    task.write_text(f"from pipelines import clean\n{task.read_text()}")
    with pytest.raises(InputError, match="Samestep's own pipelines, and not the one beside it"):
        load_job(answers)
