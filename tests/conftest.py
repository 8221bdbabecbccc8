import io
import os
import random
import signal
import sys

import pytest
from hypothesis import settings

from jobs.python_help import paragraphs
from orchestrator.cli import main
from orchestrator.tokenizer import as_stock, for_data
from pipelines.tokenizer_training import TrainedTokenizer
from tests.support import TINY, write_csv, write_lines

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


@pytest.fixture(scope="session")
def reviews(tmp_path_factory, prose):
    """Tables sorted by label. A word in the text tells the label, though not always rightly."""
    folder, draw = tmp_path_factory.mktemp("reviews"), random.Random(0)
    clues, words = {"bad": "0", "good": "1", "$so_so$": "2"}, " ".join(prose[:50]).split()
    for name, count in (("train.csv", 150), ("valid.csv", 31)):
        rows = [["id", "text", "label"]]
        for label, clue in clues.items():
            for _ in range(count):
                told = clue if draw.random() < 0.85 else draw.choice("012")
                text = " ".join([told, *draw.sample(words, draw.randint(1, 9))])
                rows.append([len(rows), text, label])
        write_csv(folder / name, rows)
    return folder


@pytest.fixture(scope="session")
def make_classifier(make_job, reviews):
    data = {"train": str(reviews / "train.csv"), "valid": str(reviews / "valid.csv")}
    return lambda name: (
        make_job(name)
        | {
            "task": {"type": "classification"},
            "data": data | {"max_length": 32},
            "batch": {"examples": 32},
            "train": {"steps": 12, "checkpoint_every": 5, "lr": 3e-3},
        }
    )


@pytest.fixture
def classifier(make_classifier, tmp_path):
    return make_classifier(tmp_path.name)


@pytest.fixture
def prompt(classifier):
    verbalizer = {"bad": "a", "good": ["b", "c"], "$so_so$": "d"}
    template = "{soft:2} {text} it is {mask} {soft}."
    return classifier | {"task": {"type": "prompt", "template": template, "verbalizer": verbalizer}}


@pytest.fixture
def samestep(monkeypatch, capsys):
    """Runs a command in this process, and gives its output; or, if it fails, its message."""

    def samestep(*arguments, code=0, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["samestep", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == code, printed.err
        return printed.err if code else printed.out

    handler = signal.getsignal(signal.SIGTERM)
    yield samestep
    signal.signal(signal.SIGTERM, handler)
