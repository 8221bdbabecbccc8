"""Jobs on a Ray that is already running. They share one."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest
import ray
from ray.job_submission import JobSubmissionClient
from safetensors.torch import load

import orchestrator
from orchestrator.inference import predict
from orchestrator.job import prepare_job
from orchestrator.job_file import load_job
from orchestrator.local_ray import environment
from orchestrator.run_folder import RunFolder
from orchestrator.spec import ClusterOptions
from orchestrator.supply import Supply
from orchestrator.terminal import Terminal
from pipelines.errors import InputError, JobError
from pipelines.ray_data import map_in_order
from tests.end_to_end.nodes import extra_node
from tests.end_to_end.processes import SAMESTEP, Command, add_shadows, wait_until, write_job
from tests.orchestrator.fake_hub import NAME, fake_hub, use
from tests.support import (
    assert_same_weights,
    folder_of,
    free_port,
    labelled,
    mlflow_client,
    scikit_scores,
    steps_of,
    write_lines,
)

EXACT = {
    "model.architecture": "modernbert",
    "train": {"steps": 140, "evaluate_every": 70, "precision": "fp32", "checkpoint_every": 5},
}
PROGRAMS = Path(sys.executable).parent
# A task that does as the file `gate` says, and takes two steps a second until that is "open".
GATED = """
import ctypes, os, signal, time
import orchestrator
from orchestrator.tasks.masked_lm import MaskedLM

class Gated(MaskedLM):
    @property
    def notes(self):
        return [f"Running {orchestrator.__file__}."]

    def loss(self, model, examples):
        from beside import gate

        order = gate.read_text()
        time.sleep(0.5 * (order != "open"))
        if os.environ.get("RANK") != "1":
            return super().loss(model, examples)
        if order == "crash":
            gate.write_text("hang")
            ctypes.string_at(0)
        if order == "hang":
            gate.write_text("mistake")
            os.kill(os.getpid(), signal.SIGSTOP)
        assert order != "mistake", "a bug of the user's"
        return super().loss(model, examples)
"""


@pytest.fixture(scope="module")
def one(cluster, make_job, output):
    """A calm run of one worker."""
    orchestrator.run(make_job("one"), EXACT | {"cluster.workers": 1})
    return output / "one"


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").touch()
    return tmp_path / "gate"


@pytest.fixture
def project(job, files, gate, tmp_path):
    """A user's folder, with job.yaml, a task of their own, and the data under relative paths."""
    folder = shutil.copytree(files, tmp_path / "project")
    (folder / "gated.py").write_text(GATED)
    write_lines(folder / "beside.py", ["from pathlib import Path", f"gate = Path({str(gate)!r})"])
    job |= {"task": "gated:Gated", "tokenizer": "tokenizer.json", "train": EXACT["train"]}
    job["data"] |= {"train": "train.*", "valid": "valid.txt"}
    job["model"]["architecture"] = "modernbert"
    write_lines(folder / "job.yaml", [json.dumps(job)])
    return folder


def assert_agrees(run, calm):
    batches = [[(s, r["checksum"], r["tokens"]) for s, r in steps_of(each)] for each in (run, calm)]
    assert batches[0] == batches[1]
    assert len(batches[0]) == 140
    ours, theirs = (RunFolder(each).summary() for each in (run, calm))
    assert ours["status"] == theirs["status"] == "finished"
    assert ours["metrics"]["valid/loss"] == pytest.approx(theirs["metrics"]["valid/loss"], abs=1e-4)
    assert_same_weights(run, calm, tolerance=1e-3)
    print(
        f"The weights differ by at most {largest_difference(run, calm):.1e}.", file=sys.__stdout__
    )


def largest_difference(*runs):
    ours, theirs = (load((run / "model" / "model.safetensors").read_bytes()) for run in runs)
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)


def test_three_workers_with_micro_batches_see_the_batches_of_one(one, job):
    orchestrator.run(job, EXACT | {"cluster.workers": 3, "batch.micro_tokens": 64})
    assert_agrees(folder_of(job), one)


def test_a_submitted_job_outlives_a_node_and_takes_a_new_one(
    cluster, one, job, project, gate, output
):
    address, folder = f"http://{cluster.dashboard_url}", RunFolder(folder_of(job))
    submit = [PROGRAMS / "ray", "job", "submit", f"--address={address}", "--working-dir=."]
    entry = [PROGRAMS / "samestep", "run", "job.yaml", "cluster.workers=[1, 2]"]

    def steps_after(words):
        """Since the latest group of workers said that."""
        rows = list(folder.journal.new_rows()) if folder.journal.path.exists() else []
        starts = [at for at, row in enumerate(rows) if "CPU worker" in row.get("note", "")]
        return starts and words in rows[starts[-1]]["note"] and len(rows) - starts[-1] > 1

    with ExitStack() as stack:
        _, kill = stack.enter_context(extra_node(num_cpus=2))
        command = stack.enter_context(Command([*submit, "--", *entry], project))
        command.wait_for(lambda: folder.checkpoints.latest() and steps_after("2 CPU workers"))
        killed = time.monotonic()
        kill()
        command.wait_for(lambda: steps_after("1 CPU worker"))
        print(f"Training went on {time.monotonic() - killed:.0f} s after the node was killed.")
        stack.enter_context(extra_node(num_cpus=2))
        command.wait_for(lambda: steps_after("2 CPU workers"))
        gate.write_text("open")
        log = command.finish()
    assert "Joining Ray at" in log
    assert (log.count("Retry 1 of 3"), log.count("room for more workers")) == (1, 1)
    assert_agrees(folder.path, one)

    summary = folder.summary()
    tags = mlflow_client(output).get_run(summary["mlflow_run_id"]).data.tags
    submitted = JobSubmissionClient(address).get_job_info(tags["ray.job_id"])
    assert submitted.metadata["mlflow_run_id"] == summary["mlflow_run_id"]
    assert all(
        Path(source["path"]).is_relative_to(output) for source in folder.settings()["data.train"]
    )


def test_two_sharded_workers_on_s3_are_stopped_and_one_finishes_their_job(
    cluster, one, job, project, gate, bucket, output, samestep, monkeypatch
):
    monkeypatch.chdir(project)
    (bucket / "corpus" / "train.txt").upload(project / "train.txt")
    address, folder = f"http://{cluster.dashboard_url}", RunFolder(bucket / "runs" / job["name"])
    submit = ["submit", "job.yaml", f"--address={address}", f"output={bucket}/runs"]
    submit += [f"data.train={bucket}/corpus", f"tracking.uri=sqlite:///{output}/mlflow.db"]
    submit += ["train.checkpoint_every=1000"]
    (job_id,) = samestep(*submit, "cluster={workers: 2, sharding: fsdp}", "--no-wait").split()

    client = JobSubmissionClient(address)
    wait_until(
        lambda: (
            "Step 1/140" in client.get_job_logs(job_id)
            or client.get_job_status(job_id).is_terminal()
        )
    )
    time.sleep(3)
    subprocess.run([PROGRAMS / "ray", "job", "stop", f"--address={address}", job_id], check=True)
    log, stopped = client.get_job_logs(job_id), folder.summary()
    assert "2 CPU workers, sharded" in log
    assert re.search(r"Running \S+/py_modules_files/", log)
    assert stopped["status"] == "stopped"
    assert stopped["steps"] == steps_of(folder.path)[-1][0] == folder.checkpoints.latest()
    assert mlflow_client(output).get_run(stopped["mlflow_run_id"]).info.status == "KILLED"

    gate.write_text("open")
    summary = json.loads(samestep(*submit, "cluster.workers=1"))
    assert summary == folder.summary()
    assert summary["mlflow_run_id"] == stopped["mlflow_run_id"]
    assert_agrees(folder.path, one)
    assert "pid=" in folder.ray_log.read_text("utf-8")
    scores = json.loads(samestep("evaluate", folder.path, "--task-file=gated.py"))
    assert scores["valid/loss"] == pytest.approx(summary["metrics"]["valid/loss"])


def test_submit_exits_as_its_job_does_and_keeps_a_password_out_of_rays_records(
    cluster, project, samestep, monkeypatch
):
    monkeypatch.chdir(project)
    address, secret = f"http://{cluster.dashboard_url}", "hunter2hunter2"
    uri = f"tracking.uri=http://me:{secret}@127.0.0.1:{free_port()}"
    log = samestep("submit", "job.yaml", f"--address={address}", uri, "cluster.workers=64", code=2)
    assert "cluster.workers: 64 need 16 CPUs" in log
    assert secret not in log + str(JobSubmissionClient(address).list_jobs())
    logs = Path(cluster.address_info["session_dir"], "logs").rglob("*.*")
    assert not [path for path in logs if path.is_file() and secret.encode() in path.read_bytes()]

    arguments = [*SAMESTEP, "submit", "job.yaml", f"--address={address}", "data.valid=s3://a/b"]
    with Command(arguments, project, RAY_AUTH_TOKEN="0" * 64) as command:
        command.finish(code=2)
    assert "token is missing or wrong" in command.stderr
    nowhere = f"--address=http://127.0.0.1:{free_port()}"
    assert "Check the address" in samestep("submit", "job.yaml", nowhere, code=1)


@pytest.mark.slow
def test_a_submitted_study_runs_on_s3(cluster, study, bucket, tmp_path, output):
    study |= {"output": str(bucket / "runs"), "cluster": {"workers": 1}}
    study["tracking"] = {"uri": f"sqlite:///{output}/mlflow.db", "experiment": "on-s3"}
    study["stages"][1]["tracking"] = {"register": "submitted"}
    address = f"--address=http://{cluster.dashboard_url}"
    with Command([*SAMESTEP, "submit", write_job(study, tmp_path), address], tmp_path) as command:
        summary = json.loads(command.finish())
    assert summary == RunFolder(folder_of(study)).summary()
    assert [run["status"] for run in summary["runs"].values()] == ["finished"] * 3
    assert summary["runs"][summary["best"]["tune"]]["registered"] == {"submitted": 1}


def test_a_crashed_and_a_hung_worker_are_replaced_and_a_user_s_bug_is_not_retried(
    cluster, project, gate, monkeypatch, capsys
):
    monkeypatch.chdir(project)
    gate.write_text("crash")
    with pytest.raises(JobError, match="AssertionError: a bug of the user's"):
        orchestrator.run("job.yaml", ["cluster={workers: 2, timeout: 10}", "data.valid=null"])
    crashed, hung = re.findall(".*Retry.*", capsys.readouterr().err)
    assert re.match(r"Worker 1, process \d+ on \S+ was ended by SIGSEGV\.", crashed)
    assert "no progress for 10 s" in hung


def test_a_cluster_with_gpu_nodes(cluster, job, tmp_path):
    """Ray is told of GPUs that are not there, so nothing can be trained."""
    options, terminal = ClusterOptions(workers=(1, 8), wait=1), Terminal()
    with extra_node(num_cpus=2, num_gpus=3) as (node, _):
        ran_on = map_in_order(lambda _: ray.get_runtime_context().get_node_id(), [1, 2], 0)
        assert node not in list(ran_on)

        supply = Supply(options, terminal, trains=True)
        assert (supply.await_workers(lambda: None), supply.for_each(3)["GPU"]) == (3, 1)
        with pytest.raises(InputError, match=r"4 need 4 GPUs\. The cluster has 3, and cannot grow"):
            Supply(ClusterOptions(workers=4), terminal, trains=True)
        among_three = Supply(options, terminal, trains=True)
        assert (among_three.take_share(3) * 3, among_three.await_workers(lambda: None)) == (1, 1)

        # For the other node's processes this path leads elsewhere, as a local disk's would.
        with (
            chdir(tmp_path),
            pytest.raises(InputError, match=r"data\.cache: the node \S+ cannot see"),
        ):
            orchestrator.run(job, ["data.cache=/proc/self/cwd/cache", "cluster.workers=1"])
    with pytest.raises(JobError, match="After 1 s the cluster has 0 of the 1 GPU for 1 worker"):
        supply.await_workers(lambda: None)


def test_a_node_without_the_token_of_a_gated_model_is_found_before_tokenizing(
    cluster, one, job, tmp_path, monkeypatch
):
    job |= {"model": {"pretrained": NAME}, "tokenizer": None, "cluster": {"workers": 1}}
    job["data"]["cache"] = tmp_path / "tokens"
    with fake_hub(one / "model") as hub:
        hub.token = "hf_dummy"
        theirs = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "theirs")}
        with ExitStack() as stack:
            with environment(**theirs, HF_TOKEN=None, HF_HUB_OFFLINE=None, HF_HUB_CACHE=None):
                stack.enter_context(extra_node(num_cpus=1, num_gpus=1))
            use(hub, tmp_path / "ours", monkeypatch)
            monkeypatch.setenv("HF_TOKEN", hub.token)
            with pytest.raises(InputError, match=r"is gated\..*Set HF_TOKEN\. .*on the node"):
                orchestrator.run(job)
    assert not (tmp_path / "tokens" / "shards").exists()


def test_a_bad_record_deep_in_a_file_is_reported_once(cluster, job, tmp_path):
    rows = ['{"text": "' + "some words " * 100 + '"}'] * 4000
    job["data"]["train"] = str(write_lines(tmp_path / "deep.jsonl", [*rows, "oops"]))
    add_shadows(tmp_path)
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
    assert folder.summary()["status"] == "stopped"
    assert folder.summary()["steps"] == folder.checkpoints.latest()
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def test_a_shard_that_the_feed_finds_damaged_is_made_anew(cluster, job, tmp_path, capsys):
    job["data"] |= {"valid": None, "cache": tmp_path}  # so that the driver reads no shard
    prepare_job(load_job(job))
    (shard,) = tmp_path.glob("shards/*.arrow")
    sound = shard.read_bytes()
    shard.write_bytes(sound[:5000] + bytes([sound[5000] ^ 1]) + sound[5001:])
    assert orchestrator.run(job, ["cluster.workers=1"])["status"] == "finished"
    assert f"{shard} in the token cache is damaged" in capsys.readouterr().err
    assert shard.read_bytes() == sound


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
    code = answers.with_suffix(".py")
    write_lines(code.with_name("marks.py"), ["IGNORED = -100"])
    code.write_text("import marks\n" + code.read_text().replace("[-100]", "[marks.IGNORED]"))
    assert_three_workers_equal_one_process(answers, output, "answers", {})
