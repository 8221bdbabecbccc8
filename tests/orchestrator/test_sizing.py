"""Defaults that follow the sizes of the corpus, the model and the cluster."""

import re

import pytest

import orchestrator
from benchmarks.product import feed_of, inputs_of
from orchestrator.job_file import load_job
from orchestrator.run_folder import RunFolder
from orchestrator.sizing import underfed
from orchestrator.training.process import worker_environment
from tests.support import aligned, folder_of, run_until, write_lines


def order_of(job):
    return feed_of(inputs_of(job)).order


@pytest.mark.parametrize(
    ("batch", "workers", "on_gpus", "problem"),
    [
        ({"tokens": 4096}, 16, False, "only about 2 of the 16 workers"),
        ({"examples": 3}, 16, True, "only about 3 of the 16 workers"),
        ({"tokens": 3600}, 2, False, "only about 1 of the 2 workers"),
        ({"tokens": 4096}, 1, True, "about 4,096 tokens a step"),
        ({"examples": 16}, 16, True, "about 2,048 tokens a step"),
    ],
)
def test_underfed_workers_are_pointed_out_and_the_advice_feeds_them(
    causal, batch, workers, on_gpus, problem
):
    words = {"format": "synthetic", "words": 50, "records": 8, "length": 2048}
    job = causal | {"data": {"train": words, "max_length": 2048}, "tokenizer": None}
    warning = underfed(order_of(job | {"batch": batch}), workers, on_gpus)
    assert problem in warning
    unit, size = re.search(r"batch\.(\w+)=(\d+)", warning).groups()
    assert underfed(order_of(job | {"batch": {unit: int(size)}}), workers, on_gpus) is None


@pytest.fixture
def large_validation(job, tmp_path, prose):
    """With 32 tokens a step, its 500 steps are far fewer tokens than these."""
    job["data"]["valid"] = str(write_lines(tmp_path / "valid.txt", prose[:400]))
    return job | {"batch": {"tokens": 32}, "train": {"steps": 4, "evaluate_every": 2}}


def test_a_validation_set_too_large_for_the_steps_is_sampled_until_the_end(large_validation):
    job = large_validation
    assert "sample/valid/loss" in orchestrator.run(job)["metrics"]
    assert RunFolder(folder_of(job)).settings()["train.evaluate_examples"] == 256
    whole = orchestrator.run(job, [f"name={job['name']}-all", "train.evaluate_examples=All"])
    assert "sample/valid/loss" not in whole["metrics"]
    assert whole["metrics"]["valid/loss"] == orchestrator.run(job)["metrics"]["valid/loss"]


def test_a_run_from_before_that_default_goes_on_evaluating_everything(large_validation):
    job = large_validation
    job["train"] |= {"keep_best": "loss", "checkpoint_every": 2}
    run_until(4, job, ["train.evaluate_examples=all"])
    stored = folder_of(job) / "job.yaml"
    stored.write_text(stored.read_text().replace("  evaluate_examples: all\n", ""))
    assert "evaluate_examples" not in stored.read_text()
    assert "sample/valid/loss" not in orchestrator.run(job)["metrics"]


@pytest.mark.parametrize(
    ("files", "options", "width", "batch", "lr", "valid"),
    [
        (1, [], 128, 4096, 3e-3, 0.037),
        (1, ["--size", "Base"], 768, 4096, 5.3e-5, 0.037),
        (100, ["--size", "base"], 768, 1 << 18, 4.2e-4, 0.0084),
        (600, [], 768, 1 << 19, 6e-4, 0.0014),
    ],
)
def test_init_sizes_the_job_for_the_corpus(
    samestep, tmp_path, files, options, width, batch, lr, valid
):
    first = write_lines(tmp_path / "corpus" / "0.txt", ["word " * 19 + "end."] * 200_000)  # 20 MB
    for number in range(1, files):
        first.with_stem(str(number)).hardlink_to(first)
    samestep("init", "causal_lm", first.parent, "--to", tmp_path / "job.yaml", *options)
    job = load_job(tmp_path / "job.yaml")
    assert job.model.config["hidden_size"] == width
    assert (job.batch.tokens, job.train.lr, job.data.valid) == (batch, lr, valid)


@pytest.mark.parametrize("size", ["small", "base", "large"])
@pytest.mark.parametrize("task", ["masked_lm", "causal_lm", "translation"])
def test_every_size_passes_check(samestep, task, size, files, parallel, tmp_path):
    data = aligned(parallel, "train").values() if task == "translation" else [files / "train.txt"]
    samestep("init", task, *data, "--size", size, "--to", tmp_path / "job.yaml")
    assert "tokens" in samestep("check", tmp_path / "job.yaml", f"output={tmp_path}")


def test_a_size_that_cannot_be_is_refused(samestep, files, reviews):
    assert "Did you mean base" in samestep(
        "init", "causal_lm", files / "train.txt", "--size", "basse", code=2
    )
    table = reviews / "train.csv"
    assert "pretrained model" in samestep("init", "classification", table, "--size", "base", code=2)


def test_init_s_advice_can_be_followed_and_it_refuses_no_text(samestep, tmp_path):
    table, job = write_lines(tmp_path / "a.csv", ["one two,1", "three,2"]), tmp_path / "job.yaml"
    assert "columns: [...]" in samestep("init", "masked_lm", table, "--to", job, code=2)
    source = f"{{path: {table}, columns: [text, score]}}"
    assert "no folder" in samestep("init", "masked_lm", source, "--to", job / "a.yaml", code=2)
    samestep("init", "masked_lm", source, "--to", job)
    assert list(load_job(job).data.train[0].columns) == ["text", "score"]
    assert "no text" in samestep("init", "masked_lm", write_lines(tmp_path / "b.txt", []), code=2)


def test_a_gpu_s_worker_keeps_the_usual_heap_and_a_cpu_s_sees_no_gpu(monkeypatch):
    assert worker_environment(on_gpu=False)["CUDA_VISIBLE_DEVICES"] == ""
    assert not any("MALLOC" in name or "VISIBLE" in name for name in worker_environment(True))
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    assert worker_environment(True) == {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
