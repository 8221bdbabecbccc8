"""What fails in one process: signals, disks, checkpoints, the cache. tests/end_to_end kills."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from threading import Event

import pyarrow as pa
import pytest
import ray.exceptions
import torch

import orchestrator
from orchestrator.faults import Fault, judge
from orchestrator.inference import evaluate_run
from orchestrator.run_folder import RunFolder
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.learner import Learner
from pipelines.errors import InputError, JobError
from tests.support import (
    assert_same_weights,
    before_step,
    contents_of,
    flip_a_bit,
    folder_of,
    lines_of,
    mlflow_client,
    run_until,
    steps_of,
    write_lines,
)


@pytest.fixture(scope="module")
def calm(make_job):
    orchestrator.run(job := make_job("calm-faults"))
    return folder_of(job)


def assert_finishes_as(calm, job):
    orchestrator.run(job)
    assert_same_weights(folder_of(job), calm)
    assert [step for step, _ in steps_of(folder_of(job))] == list(range(1, 13))


@pytest.fixture
def hears_ctrl_c():
    """A shell starts a background job with SIGINT ignored, and Python leaves it so."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) == signal.default_int_handler


@pytest.mark.parametrize(
    ("numbers", "error", "saved"),
    [
        ([signal.SIGINT], KeyboardInterrupt, 8),
        ([signal.SIGTERM, signal.SIGTERM], SystemExit, 8),
        ([signal.SIGINT, signal.SIGINT], KeyboardInterrupt, 5),
    ],
)
def test_a_signal_lets_the_step_finish_and_a_second_ctrl_c_does_not(
    calm, job, output, hears_ctrl_c, numbers, error, saved
):
    with before_step(8, lambda: list(map(signal.raise_signal, numbers))), pytest.raises(error):
        orchestrator.run(job)
    folder = RunFolder(folder_of(job))
    assert (folder.summary()["status"], folder.checkpoints.latest()) == ("stopped", saved)
    assert mlflow_client(output).get_run(folder.summary()["mlflow_run_id"]).info.status == "KILLED"
    assert_finishes_as(calm, job)


def test_training_goes_on_while_a_checkpoint_is_written(calm, job, monkeypatch):
    write, at_step_9 = Checkpoints.write, Event()

    def write_late(*arguments):
        assert at_step_9.wait(60)
        return write(*arguments)

    monkeypatch.setattr(Checkpoints, "write", write_late)
    with before_step(9, at_step_9.set):
        assert run_until(10, job)["steps"] == 9
    assert RunFolder(folder_of(job)).checkpoints.steps() == [5]
    assert_finishes_as(calm, job)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-*", flip_a_bit),
        ("rank-*", lambda path: os.truncate(path, 100)),
        ("rank-*", os.unlink),
        ("commit.json", flip_a_bit),
        ("commit.json", lambda path: os.truncate(path, 0)),
    ],
)
def test_a_damaged_newest_checkpoint_costs_the_steps_since_the_one_before(
    calm, job, capsys, name, damage
):
    run_until(12, job)
    (file,) = folder_of(job).glob(f"checkpoints/step-00000010/{name}")
    damage(file)
    assert_finishes_as(calm, job)
    said = capsys.readouterr().err
    assert f"{file} is damaged" in said
    assert "Resuming from step 5." in said
    assert RunFolder(folder_of(job)).checkpoints.steps() == [5, 10, 12]


def test_a_damaged_line_of_the_journal_costs_no_other(job, capsys):
    run_until(8, job)
    lines = lines_of(journal := folder_of(job) / "metrics.jsonl")
    write_lines(journal, ("garbage{" if '"step": 1, "train"' in line else line for line in lines))
    orchestrator.run(job)
    assert [step for step, _ in steps_of(folder_of(job))] == list(range(2, 13))
    assert "metrics.jsonl: skipped 1 damaged" in capsys.readouterr().err


def test_a_damaged_summary_is_named(job):
    summary = orchestrator.run(job)
    file = write_lines(folder_of(job) / "summary.json", ['{"stat'])
    with pytest.raises(InputError, match=r"summary\.json is damaged\. Delete it"):
        orchestrator.run(job)
    file.unlink()
    assert orchestrator.run(job) == summary


def test_a_store_that_fails_for_a_while_is_tried_again(calm, job, monkeypatch, capsys):
    failing = []

    def fails_once(method):
        def call(*arguments):
            if failing and failing[0] == method.__name__:
                raise OSError(f"AWS Error NETWORK_CONNECTION in {failing.pop(0)}")
            return method(*arguments)

        return call

    for name in ("commit", "latest", "write"):
        monkeypatch.setattr(Checkpoints, name, fails_once(getattr(Checkpoints, name)))
    plan = iter([["commit", "latest", "write"]])
    with before_step(3, lambda: failing.extend(next(plan, []))):
        assert_finishes_as(calm, job)
    assert capsys.readouterr().err.count("NETWORK_CONNECTION") == 3


def test_a_checkpoint_from_a_later_release_is_not_taken_for_a_damaged_one(job):
    run_until(8, job)
    marker = write_lines(
        folder_of(job) / "checkpoints/step-00000005/commit.json", ['{"format": 9}']
    )
    with pytest.raises(InputError, match="Upgrade Samestep"):
        orchestrator.run(job)
    assert marker.exists()


def test_a_damaged_best_checkpoint_gives_way_to_the_best_that_is_left(classifier, capsys):
    classifier["train"] |= {"steps": 400, "evaluate_every": 1, "checkpoint_every": 1, "patience": 2}
    best = orchestrator.run(classifier)["best_step"]
    run = RunFolder(folder_of(classifier))
    losses = {
        r["step"]: r["metrics"]["valid/loss"] for r in run.journal.new_rows() if "metrics" in r
    }
    (file,) = run.path.glob(f"checkpoints/step-{best:08d}/rank-*")
    for expected in (min(best + 1, best + 2, key=losses.get), best):
        flip_a_bit(file)  # The second flip restores it.
        shutil.rmtree(run.model)
        summary = orchestrator.run(classifier)
        assert summary["best_step"] == expected
        assert summary["metrics"]["valid/loss"] == pytest.approx(losses[expected])
        assert evaluate_run(run.path, None)["valid/loss"] == pytest.approx(losses[expected])
    assert capsys.readouterr().err.count(f"that of step {best}, is lost") == 1


@contextmanager
def away(files, tmp_path):
    moves = [(file, tmp_path / f"away-{number}") for number, file in enumerate(files)]
    assert moves
    for file, elsewhere in moves:
        file.rename(elsewhere)
    yield
    for file, elsewhere in moves:
        elsewhere.rename(file)


@pytest.mark.parametrize(
    "pattern", ["checkpoints/*/rank-*", "checkpoints/*/commit.json", "checkpoints", "run.json"]
)
def test_with_no_readable_checkpoint_a_run_stops_and_changes_nothing(calm, job, tmp_path, pattern):
    run_until(12, job)
    before = contents_of(folder_of(job))
    with away(list(folder_of(job).glob(pattern)), tmp_path):
        for overrides in ([], ["train.steps=20"]):
            with pytest.raises(InputError, match="Restore"):
                orchestrator.run(job, overrides)
    assert contents_of(folder_of(job)) == before
    assert_finishes_as(calm, job)


@pytest.mark.parametrize("pattern", ["rank-*", "commit.json"])
def test_falling_back_to_an_earlier_checkpoint_can_be_undone(calm, job, tmp_path, capsys, pattern):
    run_until(12, job)
    with away(list(folder_of(job).glob(f"checkpoints/step-00000010/{pattern}")), tmp_path):
        run_until(8, job, ["train.checkpoint_every=1", "train.keep_checkpoints=1"])
    assert RunFolder(folder_of(job)).checkpoints.steps() == [7, 10]
    assert_finishes_as(calm, job)
    assert "Resuming from step 10." in capsys.readouterr().err
    assert not RunFolder(folder_of(job)).undone_journal.exists()


def test_workers_find_the_damage_in_a_checkpoint_too_large_for_the_driver(calm, job, monkeypatch):
    monkeypatch.setattr("orchestrator.training.checkpoints._VERIFIED_BYTES", 0)
    run_until(12, job)
    files = list(folder_of(job).glob("checkpoints/*/rank-*"))
    for file in files:
        flip_a_bit(file)
    with pytest.raises(InputError, match="no other checkpoint can be read"):
        orchestrator.run(job)
    for file in files:
        flip_a_bit(file)
    assert_finishes_as(calm, job)


def test_a_restart_reads_only_the_end_of_the_journal(calm, job, monkeypatch, capsys):
    """Its first lines are spoilt, which only a restart that read them could notice."""
    monkeypatch.setattr("orchestrator.ledger.STEPS_BETWEEN_TOTALS", 4)
    run_until(12, job)
    lines = lines_of(journal := folder_of(job) / "metrics.jsonl")
    write_lines(journal, ("garbage{" if json.loads(one)["step"] < 8 else one for one in lines))
    metrics = orchestrator.run(job)["metrics"]
    expected = RunFolder(calm).summary()["metrics"]
    assert "damaged" not in capsys.readouterr().err
    for name in ("train/tokens", "train/loss", "valid/unigram_loss"):
        assert metrics[name] == expected[name]


@contextmanager
def file_size_limit():
    """Yields what sets it. A write past it fails in the kernel, as on a full disk."""
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, earlier[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


def test_a_full_disk_ends_the_run_at_its_last_good_checkpoint(calm, job):
    run_until(8, job)
    with (
        file_size_limit() as fill,
        before_step(8, fill),
        pytest.raises(JobError, match=r"File too large: '.*/step-00000010/.*'\. Make room"),
    ):
        orchestrator.run(job)
    assert [path.name for path in folder_of(job).glob("checkpoints/*")] == ["step-00000005"]
    assert RunFolder(folder_of(job)).summary()["status"] == "failed"
    assert_finishes_as(calm, job)


def change_a_count(manifest):
    tokens = pa.ipc.open_file(manifest.read_bytes()).get_batch(0)["tokens"].to_numpy()
    manifest.write_bytes(manifest.read_bytes().replace(tokens.tobytes(), (tokens - 1).tobytes()))


@pytest.mark.parametrize(
    ("kind", "damage"), [("shards/*.arrow", flip_a_bit), ("corpora/*.arrow", change_a_count)]
)
def test_a_damaged_cache_is_made_anew_and_never_trained_on(
    calm, job, samestep, tmp_path, kind, damage
):
    job["data"]["cache"] = str(tmp_path / "sound")
    samestep("prepare", write_lines(tmp_path / "job.yaml", [json.dumps(job)]))
    job["data"]["cache"] = shutil.copytree(tmp_path / "sound", tmp_path / "cache")
    for file in (tmp_path / "cache").glob(kind):
        damage(file)
    assert_finishes_as(calm, job)
    for file in (tmp_path / "sound").glob(kind):
        assert (
            tmp_path / "cache" / file.relative_to(tmp_path / "sound")
        ).read_bytes() == file.read_bytes()


def test_running_out_of_memory_names_the_micro_batch(job):
    with (
        before_step(2, lambda: torch.empty(1 << 60, dtype=torch.uint8)),
        pytest.raises(JobError, match=r"out of memory\. Lower batch\.micro_tokens"),
    ):
        orchestrator.run(job)


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        (torch.distributed.DistBackendError("NCCL error: unhandled system error"), True),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True),
        (ray.exceptions.WorkerCrashedError(), True),
        (OSError("AWS Error NETWORK_CONNECTION during GetObject operation"), True),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
        (RuntimeError("Distributed package doesn't have NCCL built in"), False),
        (
            RuntimeError("CUDA error: no kernel image is available for execution on the device"),
            False,
        ),
        (RuntimeError("CUDA error: CUDA driver version is insufficient for CUDA runtime"), False),
        (
            RuntimeError("CUDA error: the provided PTX was compiled with an unsupported toolchain"),
            False,
        ),
        (RuntimeError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!"), False),
        (FileNotFoundError("a file that the user's task opens"), False),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), False),
        (ray.exceptions.RayTaskError("f", "", KeyError("text")), False),
        (torch.OutOfMemoryError("CUDA out of memory"), False),
        (ray.exceptions.OutOfMemoryError("killed by the memory monitor"), False),
        (InputError("a bad record"), False),
    ],
)
def test_only_what_may_pass_is_retried(error, is_retried):
    assert isinstance(judge(error), Fault) == is_retried


def test_retries_are_counted_from_the_last_new_checkpoint(calm, job, monkeypatch, capsys):
    take_step, failing = Learner.queue, [3, 3, 7, 7, 11, 11, 11]

    def step(learner, batch, *others):
        if failing and failing[0] == batch.step:
            failing.pop(0)
            raise Fault("It broke")
        return take_step(learner, batch, *others)

    monkeypatch.setattr(Learner, "queue", step)
    with pytest.raises(JobError, match=r"It broke\. That was try 3 .* cluster\.retries is 2"):
        orchestrator.run(job, ["cluster.retries=2"])
    assert capsys.readouterr().err.count("It broke. Retry 2 of 2.") == 3
    assert_finishes_as(calm, job)
