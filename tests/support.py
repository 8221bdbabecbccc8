"""Small jobs and corpora that many tests share."""

import csv
import os
import shutil
import socket
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import lmdb
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load

import orchestrator
from benchmarks.product import feed_of
from orchestrator.inputs import Inputs
from orchestrator.job_file import load_job
from orchestrator.run_folder import RunFolder
from orchestrator.terminal import Terminal
from orchestrator.training.learner import Learner
from pipelines.cache import build
from pipelines.dataset import Dataset
from pipelines.places import place
from pipelines.recipes.classification import ClassificationOptions
from pipelines.recipes.masked_lm import MaskedLMOptions, MaskedLMRecipe
from pipelines.sources.records import File, Records
from pipelines.sources.source import Source

ROOT = Path(__file__).parent.parent
MASKED = MaskedLMOptions(type="masked_lm")
TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
TINY_SEQ2SEQ = {"d_model": 32, "max_position_embeddings": 64} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 64}.items()
}


def missing(reason):
    """A laptop may lack data and models. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    return path if path.exists() else missing(f"needs ../shared/data/{name}")


def case(name, folder):
    """A copy in `folder` of a small made-up input, with its job.yaml."""
    path = ROOT.parent / "shared" / "cases" / name
    if not path.exists():
        missing(f"needs ../shared/cases/{name}")
    copy = shutil.copytree(path, folder / name, copy_function=shutil.copyfile)
    for inner in (copy, *copy.glob("*/")):
        inner.chmod(0o755)
    return copy


def hub(name):
    from huggingface_hub import snapshot_download

    files = ["config.json", "tok*", "vocab*", "merges.txt", "model.safetensors"]
    try:
        snapshot_download(name, allow_patterns=files)
    except Exception as error:
        missing(f"needs {name} from the Hugging Face hub: {type(error).__name__}")
    return name


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def lines_of(path):
    return Path(path).read_text("utf-8").splitlines()


def aligned(folder, stem, source="src", target="tgt"):
    return {"source": f"{folder}/{stem}.{source}", "target": f"{folder}/{stem}.{target}"}


def write_lmdb(path, values, subdir=False):
    with lmdb.open(str(path), subdir=subdir) as environment, environment.begin(write=True) as rows:
        for number, value in enumerate(values):
            rows.put(str(number).encode(), value)
    return path


def dataset(path, share=None, task=MASKED, **source):
    data = Dataset.of("data.train", [Source(path=str(path), **source)], task.fields)
    return replace(data, share=share)


def texts(path, **source):
    return [text for records in dataset(path, **source).records() for text in records["text"]]


def labelled(path, **source):
    """Each record's text, or two texts, and its label."""
    chunks = dataset(path, task=ClassificationOptions(type="classification"), **source).records()
    return [row for chunk in chunks for row in zip(*chunk.texts, chunk["label"], strict=True)]


def records(**fields):
    cells = pa.record_batch({name: pa.array(one, pa.string()) for name, one in fields.items()})
    file = File(Path("a.csv"), "a.csv", "csv", {name: name for name in fields})
    return Records(cells, file, range(2, len(cells) + 2), "row {}".format)


def write_csv(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, **dialect).writerows(rows)
    return path


def recipe(tokenizer, max_length=32, overflow="split", **options):
    return MaskedLMRecipe(
        MaskedLMOptions(type="masked_lm", **options), tokenizer, max_length, overflow
    )


def corpus_of(folder, lines, recipe):
    return build(folder / "cache", dataset(write_lines(folder / "corpus.txt", lines)), recipe)


def examples_of(order, step):
    return order.select(range(step, step + 1)).examples


def joined(packing):
    """Its examples as one, which lets them see each other."""
    tokens = packing and packing.lengths.sum(keepdims=True)
    return packing and replace(packing, lengths=tokens, longest=int(tokens[0]))


def steps_of(run):
    """Each step's result, from the run's journal."""
    return [(r["step"], r["train"]) for r in RunFolder(run).journal.new_rows() if "train" in r]


def contents_of(folder):
    """Of each file, by its name there. The lock is no content."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def assert_same_weights(run, other, tolerance=0.0):
    weights = [
        load((folder / "model" / "model.safetensors").read_bytes()) for folder in (run, other)
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def mlflow_client(output):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{output}/mlflow.db")


def task_of(job, *overrides):
    return Inputs.sampled(load_job(job, overrides)).task


def batch_of(job, *overrides, step=1):
    return feed_of(Inputs.of(load_job(job, overrides), Terminal())).global_batch(step).to_pylist()


def folder_of(job):
    return place(job["output"]) / job["name"]


@contextmanager
def before_step(step, act):
    take_step = Learner.queue

    def act_and_step(learner, batch, *others):
        if batch.step == step:
            act()
        return take_step(learner, batch, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "queue", act_and_step)
        yield


def run_until(step, job, overrides=(), error=KeyboardInterrupt):
    def fail():
        raise error

    with before_step(step, fail), pytest.raises(error):
        orchestrator.run(job, overrides)
    return RunFolder(folder_of(job)).summary()


def scikit_scores(true, predicted, prefix=""):
    from sklearn import metrics

    return {
        f"{prefix}accuracy": metrics.accuracy_score(true, predicted),
        f"{prefix}macro_f1": metrics.f1_score(true, predicted, average="macro"),
        f"{prefix}matthews": metrics.matthews_corrcoef(true, predicted),
    }


def children_of(client, run_id):
    """By name, which none may have twice."""
    experiment = client.get_run(run_id).info.experiment_id
    runs = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{run_id}'")
    assert len({run.info.run_name for run in runs}) == len(runs)
    return {run.info.run_name: run for run in runs}
