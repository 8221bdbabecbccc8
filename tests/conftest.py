import os

import pytest
from hypothesis import settings

from jobs.python_help import paragraphs
from orchestrator.tokenizer import as_stock, for_data
from pipelines.tokenizer_training import TrainedTokenizer
from tests.support import TINY, write_lines

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("RAY_ADDRESS", None)  # The tests start their own Ray, and never join the user's.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def prose():
    return paragraphs()


@pytest.fixture(scope="session")
def stock_tokenizer(prose):
    return as_stock(TrainedTokenizer(train="wordpiece", size=400).fit(prose))


@pytest.fixture(scope="session")
def tokenizer(stock_tokenizer):
    return for_data(stock_tokenizer)


@pytest.fixture(scope="session")
def files(tmp_path_factory, prose, stock_tokenizer):
    """About 5,000 tokens to train on, some to validate on, and a tokenizer.json."""
    folder = tmp_path_factory.mktemp("files")
    write_lines(folder / "train.txt", prose[:70])
    write_lines(folder / "valid.txt", prose[70:110])
    stock_tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def output(tmp_path_factory):
    """One output for most runs, since making an MLflow database takes seconds."""
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="session")
def make_job(files, output):
    return lambda name: {
        "name": name,
        "output": str(output),
        "task": {"type": "masked_lm"},
        "data": {
            "train": str(files / "train.txt"),
            "valid": str(files / "valid.txt"),
            "max_length": 32,
        },
        "tokenizer": str(files / "tokenizer.json"),
        "model": {"architecture": "bert", "config": dict(TINY)},
        "batch": {"tokens": 512},
        "train": {"steps": 12, "checkpoint_every": 5},
        "cluster": {"workers": 0},
    }


@pytest.fixture
def job(make_job, tmp_path):
    """A job of a second or so, without Ray, under a name of its own."""
    return make_job(tmp_path.name)
