"""Small jobs and corpora that many tests share."""

import os
from pathlib import Path

import lmdb
import pytest
import torch
from safetensors.torch import load_file

from orchestrator.run_folder import RunFolder
from pipelines.cache import build
from pipelines.dataset import Dataset
from pipelines.recipes.masked_lm import MaskedLMOptions, MaskedLMRecipe
from pipelines.sources.discovery import Source

ROOT = Path(__file__).parent.parent
TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def missing(reason):
    """A laptop may lack data and models. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    return path if path.exists() else missing(f"needs ../shared/data/{name}")


def hub(name):
    from huggingface_hub import snapshot_download

    files = ["config.json", "tok*", "vocab*", "merges.txt", "model.safetensors"]
    try:
        snapshot_download(name, allow_patterns=files)
    except Exception as error:
        missing(f"needs {name} from the Hugging Face hub: {type(error).__name__}")
    return name


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def write_lmdb(path, values, subdir=False):
    with lmdb.open(str(path), subdir=subdir) as environment, environment.begin(write=True) as rows:
        for number, value in enumerate(values):
            rows.put(str(number).encode(), value)
    return path


def dataset(path, share=None, **source):
    return Dataset.of("data.train", [Source(path=str(path), **source)], ["text"], share)


def texts(path, **source):
    return [t for records in dataset(path, **source).records() for t in records["text"].to_pylist()]


def recipe(tokenizer, max_length=32, overflow="split", **options):
    return MaskedLMRecipe(
        MaskedLMOptions(type="masked_lm", **options), tokenizer, max_length, overflow
    )


def corpus_of(folder, lines, recipe):
    return build(folder / "cache", dataset(write_lines(folder / "corpus.txt", lines)), recipe)


def steps_of(run):
    """Each step's result, from the run's journal."""
    return [(r["step"], r["train"]) for r in RunFolder(run).journal.new_rows() if "train" in r]


def assert_same_weights(run, other, tolerance=0.0):
    weights = [load_file(folder / "model" / "model.safetensors") for folder in (run, other)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def mlflow_client(output):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{output}/mlflow.db")
