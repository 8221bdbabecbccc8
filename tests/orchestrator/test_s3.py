"""Against moto's server. tests/end_to_end has a job on Ray with S3."""

import json
import pickle

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import orchestrator
from orchestrator.folder_lock import locked
from orchestrator.run_folder import RunFolder
from pipelines.errors import InputError, JobError
from pipelines.storage import write_text
from tests.support import (
    assert_same_weights,
    before_step,
    dataset,
    folder_of,
    mlflow_client,
    run_until,
    steps_of,
    texts,
    write_csv,
    write_lines,
    write_lmdb,
)


def upload(folder, place):
    for file in folder.rglob("*"):
        if file.is_file():
            (place / file.relative_to(folder).as_posix()).upload(file)
    return place


@pytest.fixture
def on_s3(job, files, bucket, output):
    data = upload(files, bucket / "my data é")
    return job | {
        "output": f"{bucket}/runs/",
        "data": job["data"] | {"train": f"{data}/train.*", "valid": f"{data}/valid.txt"},
        "tokenizer": f"{data}/tokenizer.json",
        "tracking": {"uri": f"sqlite:///{output}/mlflow.db", "experiment": bucket.name},
    }


def test_a_job_whose_data_and_output_are_on_s3_resumes_and_finishes(job, on_s3, output, samestep):
    expected = orchestrator.run(job)
    assert run_until(8, on_s3, ["train.keep_checkpoints=2"])["status"] == "stopped"
    summary = orchestrator.run(folder := f"{folder_of(on_s3)}/job.yaml")
    run = folder_of(on_s3)
    assert summary == orchestrator.run(folder) == RunFolder(run).summary()
    assert summary["metrics"]["valid/loss"] == expected["metrics"]["valid/loss"]
    assert_same_weights(run, folder_of(job))
    assert [step for step, _ in steps_of(run)] == list(range(1, 13))
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        "step-00000010",
        "step-00000012",
    ]
    tracked = mlflow_client(output).get_run(summary["mlflow_run_id"]).info
    assert (tracked.status, "mlflow_pending" in summary) == ("FINISHED", False)
    assert tracked.artifact_uri.startswith(f"{on_s3['output']}mlartifacts/")

    assert json.loads(samestep("evaluate", run)) == json.loads(samestep("evaluate", folder_of(job)))
    reused = on_s3 | {"name": "reused", "model": {"pretrained": str(run)}, "tokenizer": None}
    orchestrator.run(reused, ["train.steps=0"])
    assert_same_weights(folder_of(reused), run)

    orchestrator.run(on_s3, ["train.steps=15"])
    orchestrator.run(job, ["train.steps=15"])
    assert_same_weights(run, folder_of(job))


def test_with_no_tracking_uri_the_database_is_in_the_current_folder(
    on_s3, output, tmp_path, monkeypatch
):
    (tmp_path / "runs").symlink_to(output)
    monkeypatch.chdir(tmp_path)
    summary = orchestrator.run(on_s3, ["tracking=null", "train.steps=1"])
    assert mlflow_client(output).get_run(summary["mlflow_run_id"]).info.status == "FINISHED"


def test_every_format_gives_the_records_of_its_local_file(bucket, prose, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.dataset.PIECE_BYTES", 5000)
    lines, folder = prose[:60], tmp_path / "data"
    write_lines(folder / "a.txt", lines)
    write_lines(folder / "a.jsonl", (json.dumps({"text": line}) for line in lines))
    write_csv(folder / "a.csv", [["text"], *([line] for line in lines)])
    pyarrow.parquet.write_table(pa.table({"text": lines}), folder / "a.parquet", row_group_size=20)
    pyarrow.feather.write_feather(pa.table({"text": lines}), folder / "a.arrow", chunksize=20)
    write_lmdb(folder / "a.lmdb", map(pickle.dumps, lines))
    upload(folder, bucket)
    for ending in ("txt", "jsonl", "csv", "parquet", "arrow", "lmdb"):
        assert texts(bucket / f"a.{ending}") == lines


@pytest.mark.parametrize("pattern", ["", "*.txt", "**/*.txt", "b/*", "b*", "*/[cd].txt", "b.txt"])
def test_folders_and_globs_find_what_they_do_on_a_disk(bucket, tmp_path, pattern):
    for name in ("a.txt", "b.txt", "b/c.txt", "b/e/d.txt", "b-x/d.txt", "_SUCCESS", ".git/f.txt"):
        write_lines(tmp_path / "data" / name, [name])
    upload(tmp_path / "data", bucket / "data")
    assert texts(f"{bucket}/data/{pattern}") == texts(f"{tmp_path}/data/{pattern}")


def test_an_object_that_is_replaced_is_tokenized_anew(bucket):
    write_text(bucket / "a.txt", "one")
    before = dataset(bucket / "a.txt").key
    write_text(bucket / "a.txt", "two")
    assert dataset(bucket / "a.txt").key != before


def test_what_is_missing_is_named(on_s3, bucket):
    for override, message in [
        ("output=s3://no-such-bucket/runs", "output: there is no bucket s3://no-such-bucket"),
        ("data.train=s3://no-such-bucket/a.txt", "data.train: there is no bucket"),
        (f"data.train={bucket}/my data é/trian.txt", "does not exist. Did you mean train.txt"),
        (f"tokenizer={bucket}/dict.txt", "tokenizer: s3://.*/dict.txt does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            orchestrator.run(on_s3, [override])


def test_a_live_driver_keeps_its_folder_and_a_dead_one_does_not(bucket):
    with locked(bucket / "run"), pytest.raises(InputError, match="in use by another run"):
        locked(bucket / "run").__enter__()
    write_text(bucket / "run" / ".driver.lock", "of a driver that was killed")
    with locked(bucket / "run") as confirm:
        confirm()
    assert not (bucket / "run" / ".driver.lock").exists()


def test_a_driver_that_has_lost_its_folder_commits_nothing_more(on_s3, monkeypatch):
    monkeypatch.setattr("orchestrator.folder_lock.BEAT_SECONDS", 8)
    run = RunFolder(folder_of(on_s3))
    with (
        before_step(3, lambda: write_text(run.path / ".driver.lock", "of another driver")),
        pytest.raises(JobError, match="Another run has taken"),
    ):
        orchestrator.run(on_s3)
    assert not run.checkpoints.steps()
