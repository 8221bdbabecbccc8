"""Against moto's server. tests/end_to_end has a job on Ray with S3."""

import itertools
import json
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import orchestrator
from benchmarks.flaky_store import FlakyStore
from orchestrator.folder_lock import locked
from orchestrator.run_folder import RunFolder
from pipelines.errors import InputError, JobError
from pipelines.remote import Refused, Unreachable
from pipelines.storage import remove, write_text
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


@pytest.fixture
def flaky(bucket, monkeypatch):
    """The clients' own few retries are off, so that each failure reaches ours."""
    monkeypatch.setattr("pipelines.retries.FIRST_PAUSE_SECONDS", 0.001)
    with FlakyStore(os.environ["AWS_ENDPOINT_URL"]) as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        once = pa.fs.AwsStandardS3RetryStrategy(max_attempts=1)
        system = pa.fs.S3FileSystem(endpoint_override=store.url, retry_strategy=once)
        monkeypatch.setattr("pipelines.remote._s3", lambda *_: system)
        yield store


@pytest.mark.parametrize("status", [503, 500, 429])
def test_every_kind_of_request_outlasts_a_burst_of_errors(bucket, flaky, tmp_path, status):
    file = bucket / "folder" / "a.txt"
    requests = [
        (lambda: write_text(file, "text"), None),
        (lambda: file.read_bytes(), b"text"),
        (lambda: file.stat().st_size, 4),
        (lambda: bool(file.etag()), True),
        (lambda: list(file.parent.iterdir()), [file]),
        (lambda: file.download(tmp_path / "a") or (tmp_path / "a").read_text(), "text"),
        (lambda: remove(file.parent), None),
        (file.exists, False),
    ]
    for number, (request, expected) in enumerate(requests, start=1):
        flaky.fail(5, status)
        assert request() == expected
        assert flaky.failed == 5 * number


@pytest.mark.parametrize("failing", range(4))
def test_an_upload_in_parts_arrives_whole_or_says_that_it_failed(
    bucket, flaky, tmp_path, monkeypatch, failing
):
    monkeypatch.setattr("pipelines.remote._PART_BYTES", 5 << 20)
    (tmp_path / "large").write_bytes(content := os.urandom(6 << 20))
    requests = itertools.count()
    flaky.fail(1, 403, lambda _: next(requests) == failing)
    with pytest.raises(Refused, match="large could not be written"):
        (bucket / "large").upload(tmp_path / "large")
    assert not (bucket / "large").exists()

    requests = itertools.count()
    flaky.fail(1, 503, lambda _: next(requests) == failing)
    (bucket / "large").upload(tmp_path / "large")
    assert (bucket / "large").read_bytes() == content


def test_a_run_on_a_store_that_often_fails_ends_as_a_calm_one(job, on_s3, flaky, capsys):
    orchestrator.run(job)
    requests = itertools.count()
    short_reads = set()

    def is_unlucky(request):
        first, _, last = request.headers.get("range", "bytes=0-99")[6:].partition("-")
        if int(last) - int(first) < 10 and request.path not in short_reads:
            short_reads.add(request.path)
            return True
        return "mlartifacts" not in request.path and next(requests) % 13 == 0

    flaky.fail(10**6, only=is_unlucky)
    assert orchestrator.run(on_s3)["restarts"] == 0
    assert any("/shards/" in path for path in short_reads)
    assert "Retry" not in capsys.readouterr().err
    assert_same_weights(folder_of(on_s3), folder_of(job))


def test_a_refusal_is_not_retried_and_an_endless_outage_is_not_damage(
    bucket, flaky, prose, tmp_path, monkeypatch
):
    pyarrow.parquet.write_table(pa.table({"text": prose[:60]}), tmp_path / "a.parquet")
    (bucket / "a.parquet").upload(tmp_path / "a.parquet")
    flaky.fail(100, 403)
    with pytest.raises(Refused, match=r"a\.parquet could not be read: .*ACCESS_DENIED"):
        (bucket / "a.parquet").read_bytes()
    assert flaky.failed == 1

    flaky.fail(0)
    data = dataset(bucket / "a.parquet")
    monkeypatch.setattr("pipelines.retries.PATIENCE_SECONDS", 0)
    # Its pages start at the fifth byte, so this spares the footer.
    flaky.fail(100, only=lambda request: request.headers.get("range", "").startswith("bytes=4-"))
    with pytest.raises(Unreachable, match="try again later"):
        list(data.records())


@pytest.mark.parametrize("was_held", [False, True])
def test_of_two_drivers_only_one_gets_the_folder_however_slow_a_write_is(bucket, flaky, was_held):
    if was_held:
        write_text(bucket / "run" / ".driver.lock", "of a driver that was killed")
    writes = itertools.count()
    other_holds = threading.Event()
    is_writing = threading.Event()

    def delay_the_first_write(request):
        if request.method == "PUT" and next(writes) == 0:
            is_writing.set()
            other_holds.wait()

    flaky.before_forwarding = delay_the_first_write
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        slow = threads.submit(stack.enter_context, locked(bucket / "run"))
        is_writing.wait()
        try:
            confirm = stack.enter_context(locked(bucket / "run"))
        finally:
            other_holds.set()
        with pytest.raises(InputError, match="in use by another run"):
            slow.result()
        confirm()


@pytest.mark.parametrize(("status", "takes_effect"), [(503, True), (501, False)])
def test_the_lease_outlasts_a_lost_answer_and_a_store_without_conditions(
    bucket, flaky, monkeypatch, status, takes_effect
):
    monkeypatch.setattr("orchestrator.lease._SETTLE_SECONDS", 0)
    flaky.fail(1, status, lambda r: "if-none-match" in r.headers, after_forwarding=takes_effect)
    with locked(bucket / "run") as confirm:
        confirm()
    assert flaky.failed == 1
    assert not (bucket / "run" / ".driver.lock").exists()
