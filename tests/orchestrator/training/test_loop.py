"""The whole loop: how often it waits, what it saves around an evaluation, and what it measures."""

import gzip
import json
import warnings
from dataclasses import replace

import pytest
import torch

import orchestrator
from benchmarks.product import feed_of, inputs_of
from orchestrator.curves import Curves
from orchestrator.job import check_job
from orchestrator.job_file import load_job
from orchestrator.run_folder import RunFolder
from orchestrator.tasks.masked_lm import MaskedLM
from orchestrator.training import stepper
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.learner import Learner, QueuedStep
from orchestrator.training.loop import Assignment, train
from orchestrator.training.options import Schedule
from orchestrator.training.ranks import Ranks
from orchestrator.training.reports import Saved
from pipelines.errors import InputError
from tests.end_to_end.processes import wait_until
from tests.orchestrator.training.learning import CPU
from tests.support import assert_same_weights, folder_of, mlflow_client, steps_of

STEPS = 8


class Driver:
    """A `Link` that keeps the reports, and wants a pause from the step `pause_at` on."""

    def __init__(self, pause_at=None):
        self.reports, self.step, self._pause_at = [], 0, pause_at
        self.post = self.reports.append

    def wants_pause(self):
        return self._pause_at is not None and self.step >= self._pause_at

    def rows(self):
        return [row for row in self.reports if isinstance(row, dict) and "train" in row]


def run_loop(job, ranks, driver, before=lambda step: None, precision="fp32"):
    """Up to the step before the last, so that no driver need commit anything."""
    train_keys = {"steps": STEPS + 1, "lr": 1e-3, "warmup_steps": 0, "precision": precision}
    inputs = inputs_of(job | {"train": train_keys})
    feed = replace(feed_of(inputs), ranks=ranks.size)
    folder = RunFolder(inputs.job.folder)

    def batches():
        for batch in feed.local(ranks.rank):
            driver.step = batch.step
            before(batch.step)
            yield batch

    assignment = Assignment(inputs.task, Schedule.of(inputs.job.train), folder, 0, STEPS)
    train(assignment, batches(), {}, ranks, driver)
    return driver


def test_running_ahead_queues_a_step_before_it_waits_for_the_one_before(job, monkeypatch):
    expected = run_loop(job, CPU, Driver()).rows()
    events, queue, wait = [], Learner.queue, QueuedStep.wait
    monkeypatch.setattr(stepper, "runs_ahead", lambda ranks: True)
    monkeypatch.setattr(Learner, "queue", lambda *a: events.append(f"q{a[1].step}") or queue(*a))
    monkeypatch.setattr(QueuedStep, "wait", lambda q: events.append(f"w{q.batch.step}") or wait(q))
    rows = run_loop(job, CPU, Driver()).rows()
    assert " ".join(events) == "q1 q2 w1 q3 w2 q4 w3 q5 w4 q6 w5 q7 w6 q8 w7 w8"
    for name in ("loss", "checksum", "grad_norm"):
        assert [row["train"][name] for row in rows] == [row["train"][name] for row in expected]


def paused(job, runs_ahead, ranks):
    """The sizes of the loop's all-reduces, and the steps that it saved."""
    sizes, all_reduce = [], torch.distributed.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stepper, "runs_ahead", lambda ranks: runs_ahead)
        patch.setattr(
            "torch.distributed.all_reduce", lambda t: sizes.append(t.numel()) or all_reduce(t)
        )
        driver = run_loop(job, ranks, Driver(pause_at=3 if ranks.leads else None))
    return sizes, [report.step for report in driver.reports if isinstance(report, Saved)]


@pytest.mark.parametrize(("runs_ahead", "last"), [(False, 3), (True, 4)])
def test_all_ranks_pause_at_one_step_with_no_all_reduce_for_it(
    job, on_three_ranks, runs_ahead, last
):
    for sizes, saved in on_three_ranks(paused, job, runs_ahead):
        assert saved == [last]
        counts, gradient = sizes[:2]
        assert counts < 10 < gradient
        assert sizes == [counts, gradient] * last


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["bert", "modernbert", "gpt2", "llama", "mbart"])
def test_the_host_waits_for_a_gpu_only_for_the_step_before(job, causal, translator, architecture):
    job = {"gpt2": causal, "llama": causal, "mbart": translator}.get(architecture, job)
    config = {"n_embd": 32, "n_layer": 2, "n_head": 2} if architecture == "gpt2" else None
    job["model"] = {"architecture": architecture, "config": config or job["model"]["config"]}
    job["batch"]["micro_tokens"] = 128

    def watch(step):
        torch.cuda.set_sync_debug_mode("warn" if 2 <= step < STEPS else "default")

    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            driver = run_loop(job, Ranks(torch.device("cuda")), Driver(), watch, "bf16")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [(w.filename, w.lineno) for w in caught if "called a synchronizing" in str(w.message)]
    assert waits == []  # That for a step's event, of which the first test counts one, is not such.
    assert len(driver.rows()) == STEPS


@pytest.mark.parametrize("keep_best", [None, "loss"])
def test_a_failed_evaluation_keeps_its_checkpoint_and_is_made_up_for(job, keep_best, monkeypatch):
    job["train"] |= {"evaluate_every": 5, "keep_best": keep_best, "keep_checkpoints": 1}
    job["train"] |= {"lr": 0.3, "warmup_steps": 0}
    expected = orchestrator.run(calm := job | {"name": f"{job['name']}-calm"})
    run, metrics = RunFolder(folder_of(job)), MaskedLM.metrics

    def fail_at_step_10(task, statistics):
        if steps_of(run.path)[-1][0] == 10:
            raise ZeroDivisionError
        return metrics(task, statistics)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MaskedLM, "metrics", fail_at_step_10)
        orchestrator.run(job)
    assert run.checkpoints.steps() == [5, 10]
    assert orchestrator.run(job).get("best_step") == expected.get("best_step")

    def evaluations(folder):
        rows = RunFolder(folder).journal.new_rows()
        return [(row["step"], row["metrics"]) for row in rows if "metrics" in row]

    assert evaluations(run.path) == evaluations(folder_of(calm))
    assert run.checkpoints.best(12) == RunFolder(folder_of(calm)).checkpoints.best(12)
    assert_same_weights(run.path, folder_of(calm))


@pytest.mark.parametrize("slower", ["write", "evaluation"])
def test_a_commit_has_its_step_s_evaluation_whichever_ends_first(job, slower, monkeypatch):
    job["train"] |= {"steps": 5, "keep_best": "loss"}
    run, write, metrics = RunFolder(folder_of(job)), Checkpoints.write, MaskedLM.metrics

    def late_write(*arguments):
        wait_until(lambda: any("metrics" in row for row in run.journal.new_rows()))
        return write(*arguments)

    def late_metrics(*arguments):
        wait_until(run.checkpoints.latest)
        return metrics(*arguments)

    if slower == "write":
        monkeypatch.setattr(Checkpoints, "write", late_write)
    else:
        monkeypatch.setattr(MaskedLM, "metrics", late_metrics)
    orchestrator.run(job)
    best = run.checkpoints.best(5)
    assert (best.step, best.awaits_evaluation) == (5, False)


def test_a_profile_is_in_the_log_the_run_and_mlflow_and_changes_nothing(job, output, capsys):
    orchestrator.run(calm := job | {"name": "unprofiled"})
    summary = orchestrator.run(job, ["train.profile=[2, 4]"])
    table = capsys.readouterr().err.partition("Steps 2 to 4")[2]
    optimizer = "Optimizer.step#AdamW.step"
    assert "calls a step" in table and "aten::" in table
    trace = gzip.decompress((folder_of(job) / "profile" / "steps-2-4.json.gz").read_bytes())
    assert [event.get("name") for event in json.loads(trace)["traceEvents"]].count(optimizer) == 3
    stored = mlflow_client(output).list_artifacts(summary["mlflow_run_id"], "profile")
    assert {file.path for file in stored} == {f"profile/steps-2-4.{e}" for e in ("json.gz", "txt")}
    assert_same_weights(folder_of(job), folder_of(calm))


@pytest.mark.parametrize("steps", ["[6, 4]", "[1, 500]", "[13, 14]", "[0, 1]", "7"])
def test_steps_that_cannot_be_profiled_are_refused(job, steps):
    with pytest.raises(InputError, match=r"train\.profile"):
        check_job(load_job(job, [f"train.profile={steps}"]))


def test_a_profile_leaves_evaluation_out_and_says_when_its_steps_have_passed(job, capsys):
    orchestrator.run(job, ["train.profile=[2, 4]", "train.evaluate_every=3"])
    traces = sorted((folder_of(job) / "profile").iterdir())
    assert [trace.name for trace in traces] == ["steps-2-3.json.gz", "steps-4-4.json.gz"]
    assert not any(b"argmax" in gzip.decompress(trace.read_bytes()) for trace in traces)
    orchestrator.run(job, ["train.profile=[2, 4]", "train.steps=13"])
    assert "Choose later steps" not in capsys.readouterr().err
    orchestrator.run(job, ["train.profile=[7, 8]", "train.steps=14"])
    assert "the run is at step 13. Choose later steps" in capsys.readouterr().err


def test_speeds_are_for_each_worker_and_leave_out_the_step_that_compiles():
    row = {"loss": 1, "targets": 9, "tokens": 100, "padding": 0, "lr": 1, "grad_norm": 1}
    row |= {"flops": 8e14, "workers": 4, "peak_tflops": 1000, "peak_memory": 3e9}
    curves = Curves(steps=3)
    curves.add({"step": 1, "train": row | {"seconds": 60, "waited": 0, "warm_up": True}})
    curves.add({"step": 2, "train": row | {"seconds": 0.25, "waited": 0}})
    metrics = curves.add({"step": 3, "train": row | {"seconds": 0.75, "waited": 0.01}})
    expected = {"tokens_per_second": 200, "tflops": 400, "mfu": 0.4, "data_wait_share": 0.01}
    expected |= {"peak_memory_gb": 3}
    assert {name: metrics[f"perf/{name}"] for name in expected} == pytest.approx(expected)
    assert metrics["train/tokens"] == 300
