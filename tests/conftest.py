import io
import json
import logging
import os
import random
import signal
import sys
import uuid

import pytest
import torch
from hypothesis import settings

from jobs.python_help import paragraphs
from orchestrator.cli import main
from orchestrator.local_ray import environment
from orchestrator.tokenizer import as_stock, for_data
from pipelines.places import place
from pipelines.tokenizer_training import TrainedTokenizer
from tests.support import (
    ROOT,
    TINY,
    TINY_SEQ2SEQ,
    aligned,
    free_port,
    lines_of,
    write_csv,
    write_lines,
)

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["STORAGE_EMULATOR_HOST"] = "http://127.0.0.1:9"  # No test may ask Google's own servers.
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("RAY_ADDRESS", None)  # The tests start their own Ray, and never join the user's.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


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


@pytest.fixture(scope="session")
def parallel(tmp_path_factory):
    """Digits, and their names: a language that a tiny model learns in seconds."""
    folder, draw = tmp_path_factory.mktemp("parallel"), random.Random(0)
    names = ["null", "eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"]
    for split, count in (("train", 600), ("valid", 23)):
        rows = [draw.sample(range(10), draw.randint(1, 5)) for _ in range(count)]
        write_lines(folder / f"{split}.src", [" ".join(map(str, row)) for row in rows])
        write_lines(folder / f"{split}.tgt", [" ".join(names[n] for n in row) for row in rows])
    # The target's padding id is a word of the source, and no special token has the same id in both.
    write_lines(folder / "src.txt", [f"{digit} 7" for digit in range(10)])
    write_lines(
        folder / "tgt.txt", ["</s>", "<unk>", *names[:4], "<pad>", *names[4:], "<s>", "zehn"]
    )
    return folder


@pytest.fixture(scope="session")
def make_translator(make_job, parallel):
    return lambda name: (
        make_job(name)
        | {
            "task": {"type": "translation"},
            "data": {s: aligned(parallel, s) for s in ("train", "valid")} | {"max_length": 16},
            "tokenizer": {"source": str(parallel / "src.txt"), "target": str(parallel / "tgt.txt")},
            "model": {"architecture": "mbart", "config": dict(TINY_SEQ2SEQ)},
            "batch": {"examples": 32},
        }
    )


@pytest.fixture
def translator(make_translator, tmp_path):
    return make_translator(tmp_path.name)


@pytest.fixture
def causal(job):
    return job | {
        "task": {"type": "causal_lm"},
        "model": {"architecture": "llama", "config": dict(TINY)},
    }


@pytest.fixture
def answers(causal, parallel, tmp_path):
    """The task that the docs show, in a file beside the job."""
    page = (ROOT / "docs" / "own-tasks.md").read_text("utf-8")
    (tmp_path / "answers.py").write_text(page.split("```python\n")[1].split("```")[0])
    rows = zip(*(lines_of(path) for path in aligned(parallel, "train").values()), strict=True)
    table = write_csv(tmp_path / "questions.csv", [("text", "answer"), *rows])
    data = {"train": str(table), "valid": 0.1, "max_length": 32}
    job = causal | {"task": {"type": "answers:Answers"}, "data": data}
    return write_lines(tmp_path / "answers.yaml", [json.dumps(job)])


@pytest.fixture(scope="session")
def s3_server():
    """moto's, on loopback. From here on every client in the tests' processes goes to it."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    with environment(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy-secret-key",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL_S3=None,
        AWS_SESSION_TOKEN=None,
        AWS_PROFILE=None,
    ):
        yield
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    import boto3

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "copies"))
    monkeypatch.setattr("orchestrator.folder_lock.BEAT_SECONDS", 0.4)
    boto3.client("s3").create_bucket(Bucket=(name := uuid.uuid4().hex))
    return place(f"s3://{name}")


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


@pytest.fixture(scope="session")
def make_study(make_job, make_classifier):
    """Pretraining with a tokenizer of its own, and then a classifier with two seeds."""

    def make_study(name):
        job, classifier = make_job(name), make_classifier(name)
        pretrain = {key: job[key] for key in ("task", "data", "model", "batch")}
        pretrain |= {"name": "pretrain", "tokenizer": {"train": "wordpiece", "size": 300}}
        tune = {key: classifier[key] for key in ("task", "data", "batch")}
        tune |= {
            "name": "tune",
            "model": {"pretrained": "pretrain"},
            "train": {"lr": 3e-3, "steps": 40},
        }
        shared = {key: job[key] for key in ("name", "output", "train", "cluster")}
        return shared | {"stages": [pretrain, tune | {"sweep": {"seed": [1, 2]}}]}

    return make_study


@pytest.fixture
def study(make_study, tmp_path):
    return make_study(tmp_path.name)
