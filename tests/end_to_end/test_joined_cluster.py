"""Jobs on a Ray that is already running. They share one."""

import os
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest

import orchestrator
from orchestrator.inference import predict
from orchestrator.local_ray import local_ray
from orchestrator.run_folder import RunFolder
from pipelines.errors import JobError
from tests.end_to_end.processes import SAMESTEP, Command, wait_until, write_job
from tests.support import (
    assert_same_weights,
    folder_of,
    labelled,
    scikit_scores,
    steps_of,
    write_lines,
)

EXACT = {
    "model.architecture": "modernbert",
    "train": {"steps": 140, "evaluate_every": 70, "precision": "fp32"},
}


@pytest.fixture(scope="module")
def cluster():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with local_ray(dashboard_port=port) as context:
        yield context


def test_a_submitted_worker_and_three_with_micro_batches_see_the_same_batches(
    cluster, job, output, tmp_path
):
    three = orchestrator.run(
        job, EXACT | {"name": "three", "cluster.workers": 3, "batch.micro_tokens": 64}
    )

    job |= {"name": "one", "train": EXACT["train"], "cluster": {"workers": 1}}
    write_job(job, tmp_path / "project")
    programs = Path(sys.executable).parent
    submit = [programs / "ray", "job", "submit", f"--address=http://{cluster.dashboard_url}"]
    entry = [programs / "samestep", "run", "one.yaml", "model.architecture=modernbert"]
    with Command([*submit, "--working-dir=project", "--", *entry], tmp_path) as command:
        assert "Joining Ray at" in command.finish()
    one = RunFolder(output / "one").summary()

    assert one["status"] == three["status"] == "finished"
    seen = [
        [(s, r["checksum"], r["tokens"]) for s, r in steps_of(output / name)]
        for name in ("one", "three")
    ]
    assert seen[0] == seen[1]
    assert len(seen[0]) == 140
    assert one["metrics"]["valid/loss"] == pytest.approx(three["metrics"]["valid/loss"], abs=1e-4)
    assert_same_weights(output / "one", output / "three", tolerance=1e-3)


def test_a_bad_record_deep_in_a_file_is_reported_once(cluster, job, tmp_path):
    rows = ['{"text": "' + "some words " * 100 + '"}'] * 4000
    job["data"]["train"] = str(write_lines(tmp_path / "deep.jsonl", [*rows, "oops"]))
    arguments = [*SAMESTEP, "run", write_job(job, tmp_path), "cluster.workers=1"]
    with Command(arguments, tmp_path, RAY_ADDRESS=cluster.address_info["address"]) as command:
        command.finish(code=2)
    joined, refusal = command.stderr.splitlines()
    assert joined.startswith("Joining Ray")
    assert "deep.jsonl, line 4001: not JSON" in refusal


def test_an_interrupted_caller_who_keeps_ray_leaves_no_worker_training(cluster, job, output):
    folder = RunFolder(output / job["name"])

    def interrupt():
        wait_until(folder.checkpoints.latest)
        os.kill(os.getpid(), signal.SIGINT)

    # A shell starts a background job with SIGINT ignored, and Python leaves it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        orchestrator.run(job, ["train.steps=100000", "cluster.workers=1", "data.valid=null"])
    with folder.claim():  # which would find the worker's lock taken
        assert folder.summary()["status"] == "stopped"


def test_a_loss_that_is_not_finite_comes_back_from_the_workers_as_a_message(cluster, job, output):
    with pytest.raises(JobError, match=r"^Step \d+: the \w+ is (nan|inf)"):
        orchestrator.run(job, ["train.lr=1e30", "cluster.workers=2", "data.valid=null"])
    assert RunFolder(output / job["name"]).summary()["status"] == "failed"


def test_three_workers_score_named_sets_and_run_out_of_patience_as_one_process_does(
    cluster, classifier, reviews, tmp_path
):
    few = write_lines(tmp_path / "few.csv", ["text,label", "0 a,bad", "0 b,good"])
    classifier["data"]["valid"] = {"many": reviews / "valid.csv", "few": few}
    classifier["train"] = {"steps": 10**5, "warmup_steps": 5, "lr": 1e-3, "precision": "fp32"}
    classifier["train"] |= {"evaluate_every": 10, "keep_best": "many/accuracy", "patience": 2}
    classifier["model"]["architecture"] = "modernbert"
    alone = orchestrator.run(classifier, ["name=alone"])
    three = orchestrator.run(classifier, ["cluster.workers=3"])

    assert three["out_of_patience"]
    assert (three["steps"], three["best_step"]) == (alone["steps"], alone["best_step"])
    scores = {name: value for name, value in three["metrics"].items() if name.startswith("valid")}
    assert scores == pytest.approx({name: alone["metrics"][name] for name in scores}, abs=1e-4)
    true = [label for _, label in labelled(reviews / "valid.csv")]
    predicted = [r["label"] for r in predict(folder_of(classifier), str(reviews / "valid.csv"))]
    expected = scikit_scores(true, predicted, "valid/many/")
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def assert_three_workers_equal_one_process(job, output, name, overrides):
    exact = {"train": {"steps": 30, "lr": 3e-3, "precision": "fp32"}, **overrides}
    alone = orchestrator.run(job, exact | {"name": f"{name}-alone"})["metrics"]
    three = orchestrator.run(job, exact | {"name": name, "cluster.workers": 3})["metrics"]
    scores = {key: value for key, value in three.items() if key.startswith("valid")}
    assert "valid/perplexity" in scores
    assert scores == pytest.approx({key: alone[key] for key in scores}, rel=1e-4)
    runs = output / name, output / f"{name}-alone"
    first, second = ([result["checksum"] for _, result in steps_of(run)] for run in runs)
    assert first == second
    assert_same_weights(*runs, tolerance=1e-3)


def test_three_workers_train_and_translate_as_one_process_does(cluster, translator, output):
    assert_three_workers_equal_one_process(
        translator, output, "digits", {"model.config.dropout": 0}
    )


def test_a_user_s_causal_task_reaches_workers_that_cannot_import_it(cluster, answers, output):
    assert_three_workers_equal_one_process(answers, output, "answers", {})
