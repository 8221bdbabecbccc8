"""Whole jobs through Ray and MLflow, and what their models then do."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import orchestrator
from benchmarks.product import feed_of, inputs_of
from orchestrator.inputs import evaluation_feed
from orchestrator.job_file import read_job
from orchestrator.local_ray import local_ray
from orchestrator.run_folder import RunFolder
from orchestrator.terminal import Terminal
from orchestrator.training.learner import Learner
from orchestrator.training.options import Schedule
from orchestrator.training.ranks import Ranks
from tests.end_to_end.processes import SAMESTEP, Command, write_job
from tests.support import ROOT, folder_of, mlflow_client, steps_of, write_lines

DEVICE = Ranks.current().device
ON_GPU = DEVICE.type == "cuda"


@pytest.fixture
def wikitext(data, tmp_path):
    """The shipped job, on one worker."""
    job = read_job(ROOT / "jobs" / "wikitext2.yaml", {})
    job |= {"name": "wikitext", "output": str(tmp_path), "cluster": {"workers": 1}}
    job["data"] |= {split: str(data / "wikitext2" / f"{split}.txt") for split in ("train", "valid")}
    if not ON_GPU:
        job["data"] |= {"train": job["data"]["valid"], "valid": 0.05}
        job["tokenizer"]["size"] = 1024
        job["train"]["steps"] = 200
        job["batch"]["tokens"] = 1024
    return job


def assert_ran_on_the_device(folder):
    notes = " ".join(row.get("note", "") for row in RunFolder(folder).journal.new_rows())
    assert f"on 1 {torch.cuda.get_device_name() if ON_GPU else 'CPU'} worker" in notes


@torch.no_grad()
def stock_loss(job):
    """Of the exported model, padded and in fp32, on the run's own validation masks."""
    inputs = inputs_of(job)
    feed = evaluation_feed(inputs.task, inputs.corpus("valid", map, Terminal()))
    examples = [example for batch in feed.local() for example in batch.examples.to_pylist()]
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder_of(job) / "model").to(DEVICE)
    total = count = 0
    for start in range(0, len(examples), 64):
        some = examples[start : start + 64]
        ids, labels = (
            pad_sequence([torch.tensor(one[name]) for one in some], True, -100).long().to(DEVICE)
            for name in ("input_ids", "labels")
        )
        if targets := (labels != -100).sum().item():
            loss = model(input_ids=ids.clamp(min=0), attention_mask=ids >= 0, labels=labels).loss
            total += loss.item() * targets
            count += targets
    return total / count


def test_a_masked_model_learns_and_stock_agrees(wikitext, tmp_path, report):
    with Command([*SAMESTEP, "run", write_job(wikitext, tmp_path)], tmp_path) as command:
        metrics = json.loads(command.finish())["metrics"]
    rows = list(RunFolder(folder_of(wikitext)).journal.new_rows())
    training = sum(row["train"]["seconds"] for row in rows if "train" in row)
    evaluations = [round(row["seconds"], 2) for row in rows if "metrics" in row]
    stock = stock_loss(wikitext)
    report(loss=metrics["valid/loss"], stock_loss=stock)
    report(context_blind_loss=metrics["valid/context_blind_loss"])
    report(training_seconds=training, evaluation_seconds=evaluations)

    assert_ran_on_the_device(folder_of(wikitext))
    assert metrics["valid/loss"] == pytest.approx(stock, abs=0.005)
    assert metrics["valid/loss"] < metrics[f"valid/{'context_blind' if ON_GPU else 'unigram'}_loss"]


def test_a_killed_run_resumes_with_the_same_batches(job, tmp_path, report):
    steps = 800 if ON_GPU else 300
    job |= {"train": {"steps": steps, "checkpoint_every": 50}, "cluster": {"workers": 1}}
    run = RunFolder(folder_of(job))
    command = [*SAMESTEP, "run", write_job(job, tmp_path)]
    with Command(command, tmp_path) as killed:  # Leaving this sends all its processes SIGKILL.
        killed.wait_for(run.checkpoints.latest)
    resumed_from = run.checkpoints.latest()
    with Command(command, tmp_path) as resumed:
        summary = json.loads(resumed.finish())
    calm = job | {"name": "calm", "cluster": {"workers": 0}}
    orchestrator.run(calm)

    ours, expected = ([row for _, row in steps_of(folder_of(one))] for one in (job, calm))
    gap = max(abs(one["loss"] - other["loss"]) for one, other in zip(ours, expected, strict=True))
    report(resumed_from=resumed_from, steps=len(ours), largest_gap_in_loss=gap)
    assert_ran_on_the_device(run.path)
    assert 0 < resumed_from < steps == len(ours)
    assert f"Resuming from step {resumed_from}." in resumed.stderr
    assert [row["checksum"] for row in ours] == [row["checksum"] for row in expected]
    assert gap < 0.05
    assert mlflow_client(job["output"]).get_run(summary["mlflow_run_id"]).info.status == "FINISHED"


@pytest.fixture(scope="module")
def ray():
    with local_ray():
        yield


@pytest.mark.parametrize(
    ("fixture", "auto_class"),
    [
        pytest.param("job", "AutoModelForMaskedLM", id="encoder-masked_lm"),
        pytest.param("classifier", "AutoModelForSequenceClassification", id="encoder-classifier"),
        pytest.param("prompt", "AutoModelForMaskedLM", id="encoder-prompt"),
        pytest.param("causal", "AutoModelForCausalLM", id="decoder-causal_lm"),
        pytest.param("translator", "AutoModelForSeq2SeqLM", id="decoder-translation"),
    ],
)
def test_a_task_goes_from_prepare_to_predict(fixture, auto_class, ray, request, samestep, tmp_path):
    job = request.getfixturevalue(fixture) | {"cluster": {"workers": 1}}
    path, folder = write_job(job, tmp_path), folder_of(job)
    samestep("prepare", path)
    trained = json.loads(samestep("run", path))["metrics"]
    assert_ran_on_the_device(folder)

    evaluated = json.loads(samestep("evaluate", folder))
    assert evaluated["valid/loss"] == pytest.approx(trained["valid/loss"], abs=1e-3)
    texts = ["1 [MASK] 3", "2 [MASK]"] if fixture == "job" else ["1 2 3", "2 4"]
    predictions = samestep("predict", folder, write_lines(tmp_path / "texts.txt", texts))
    assert [bool(json.loads(line)) for line in predictions.splitlines()] == [True, True]
    _, loading = getattr(transformers, auto_class).from_pretrained(
        folder / "model", output_loading_info=True
    )
    assert not loading["missing_keys"]


def loss_curve(job, device, **train):
    """Means of ten steps."""
    steps = 200 if ON_GPU else 20
    inputs = inputs_of(job | {"train": {"steps": steps, "lr": 2e-3, "warmup_steps": 50} | train})
    learner = Learner(inputs.task, Schedule.of(inputs.job.train), Ranks(device))
    losses = [learner.step(batch).loss for batch in feed_of(inputs).local()]
    return np.reshape(losses, (-1, 10)).mean(1)


def test_a_bf16_loss_curve_follows_the_cpu_s_in_fp32(wikitext, report):
    wikitext["batch"]["tokens"] = 2048
    exact = loss_curve(wikitext, torch.device("cpu"), precision="fp32")
    ours = loss_curve(wikitext, DEVICE, precision="bf16", compile=ON_GPU)
    gap = float(np.abs(ours - exact).max())
    report(first_loss=float(exact[0]), last_loss=float(exact[-1]), largest_gap=gap)
    assert gap < 0.02 * (exact[0] - exact[-1])
