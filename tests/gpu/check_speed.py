"""Whole jobs, timed. A speed is reported, and never fails a check."""

import pytest
import torch

from benchmarks.cases import cases
from benchmarks.peer import Peer
from benchmarks.product import inputs_of
from benchmarks.turns import apart
from orchestrator.curves import Curves
from orchestrator.job_file import read_job
from orchestrator.run_folder import RunFolder
from tests.end_to_end.processes import SAMESTEP, Command, write_job
from tests.support import ROOT, TINY, mlflow_client

ON_GPU = torch.cuda.is_available()
TOY_CONFIGS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "modernbert-base": TINY,
    "llama-1b": TINY,
}


def timed_run(job, steps, folder, to_the_end=True):
    """Runs `samestep run`, and gives its figures. The last step is profiled, and not timed."""
    train = {"steps": steps + 1, "profile": [steps + 1] * 2, "compile": ON_GPU}
    job = job | {"name": "timed", "output": str(folder), "cluster": {"workers": 1}}
    job["train"] = job.get("train", {}) | train
    run = RunFolder(folder / "timed")
    with Command([*SAMESTEP, "run", write_job(job, folder)], folder) as command:
        if to_the_end:
            command.finish()
        else:
            command.wait_for(lambda: "calls a step" in command.stderr)

    rows = list(run.journal.new_rows())
    curves = Curves(steps)
    for row in (row for row in rows if row["step"] <= steps):
        curves.add(row)
    assert curves.latest["perf/padding_share"] == 0
    figures = {name.removeprefix("perf/"): value for name, value in curves.speeds().items()}
    notes = [row["note"] for row in rows if "note" in row]
    first_step = next(row["train"] for row in rows if "train" in row)
    return figures | {
        "timed_steps": steps - 1,
        "first_step_seconds": first_step["seconds"],
        "notes": notes[:-1],
        "profile": notes[-1].splitlines()[1:],
    }


@pytest.mark.parametrize("name", TOY_CONFIGS)
def test_a_shipped_job(name, tmp_path, report):
    job = read_job(ROOT / "jobs" / f"{name}.yaml", {})
    steps = 6 if name == "llama-1b" else 12
    if not ON_GPU:
        job["data"]["train"] |= {"words": 500, "records": 64, "length": 64}
        job["data"]["max_length"] = 64
        job["model"]["config"] = job["model"].get("config", {}) | TOY_CONFIGS[name]
        job["batch"] = {"tokens": 256}
    # Saving and exporting a billion weights would take as long as the rest of the check.
    to_the_end = name != "llama-1b"
    report(**timed_run(job, steps, tmp_path, to_the_end))

    if to_the_end:
        run_id = RunFolder(tmp_path / "timed").summary()["mlflow_run_id"]
        client = mlflow_client(tmp_path)
        assert client.get_run(run_id).data.metrics["perf/tflops"] > 0
        assert len(client.list_artifacts(run_id, "profile")) == 2


@pytest.fixture
def paragraphs(data, tmp_path):
    """ModernBERT-base on WikiText-2's paragraphs, with a vocabulary that suits tensor cores."""
    case = cases(data, {"train": "wordpiece", "size": 30464})["modernbert-base"]
    job = case.job | {"name": "peer", "output": str(tmp_path), "train": {"precision": "bf16"}}
    if not ON_GPU:
        job["data"] |= {"train": str(data / "wikitext2" / "valid.txt"), "max_length": 64}
        job["tokenizer"]["size"] = 1024
        job["model"]["config"] |= TINY
        job["batch"] = {"tokens": 1024}
    return job, case


def trainer_speed(job, set_up, steps, passes):
    return Peer(inputs_of(job)).speed(set_up, steps, passes, seed=1)


def test_trainer_fills_its_compile_cache(paragraphs):
    """Compiling takes Trainer minutes, which other checks can share if they are not timed."""
    job, _ = paragraphs
    assert trainer_speed(job, "concatenated", steps=2, passes=1) > 0


def test_beside_trainer(paragraphs, tmp_path, report):
    job, case = paragraphs
    ours = timed_run(job, case.steps, tmp_path)
    report(**ours)
    for set_up, steps in case.peer_steps.items():
        theirs = apart(trainer_speed, job, set_up, steps, case.peer_passes)
        report(
            **{f"trainer_{set_up}": theirs, f"over_{set_up}": ours["tokens_per_second"] / theirs}
        )
