import json

import pytest

import orchestrator
from orchestrator.job_file import load_job
from pipelines import dataset as datasets
from pipelines.dataset import Dataset
from pipelines.errors import InputError
from tests.support import ROOT, batch_of, folder_of, task_of

SHIPPED = ROOT / "jobs" / "synthetic-translation.yaml"
SMALL = {"format": "synthetic", "words": 50, "records": 200, "length": 9, "target_length": 12}


def synthetic(job, **source):
    return job | {"tokenizer": None, "data": {"train": SMALL | source, "max_length": 16}}


def test_the_shipped_job_has_fairseq_s_defaults_with_exact_lengths_and_a_shift(tmp_path):
    (defaults,) = load_job(SHIPPED, ["data.train={format: synthetic}"]).data.train
    assert load_job(SHIPPED).data.train == (defaults,)
    assert (defaults.words, defaults.records) == (49_996, 100_000)
    overrides = [f"output={tmp_path}", "data.train.records=500", "batch.tokens=600"]
    assert task_of(SHIPPED, *overrides).blueprint.config.vocab_size == 50_000
    batch = batch_of(SHIPPED, *overrides)
    assert len(batch) == 10
    for example in batch:
        source, given, labels = (example[k] for k in ("input_ids", "decoder_input_ids", "labels"))
        assert (example["length"], len(source), len(given), len(labels)) == (60, 30, 30, 30)
        assert (given, labels[-1]) == ([0, *labels[:-1]], 2)
        assert min(source[1:-1] + labels[:-1]) >= 4


@pytest.mark.parametrize(("kind", "tokens"), [("translator", 21), ("causal", 9), ("job", 9)])
def test_each_task_trains_on_it_with_exact_counts(request, kind, tokens):
    job = synthetic(request.getfixturevalue(kind)) | {"batch": {"examples": 7}}
    summary = orchestrator.run(job, {"train.steps": 3, "data.valid": SMALL | {"records": 5}})
    assert summary["metrics"]["train/tokens"] == 3 * 7 * tokens
    assert summary["metrics"]["perf/tokens_per_second"] > 0
    counts = {key: summary["data"]["train"][key] for key in ("examples", "tokens", "unknown_rate")}
    assert counts == {"examples": 200, "tokens": 200 * tokens, "unknown_rate": 0}
    assert json.loads((folder_of(job) / "model" / "config.json").read_text())["vocab_size"] == 56
    assert orchestrator.run(folder_of(job) / "job.yaml") == summary


def test_the_records_do_not_depend_on_the_cuts_and_differ_between_sets(translator, monkeypatch):
    job = load_job(synthetic(translator))

    def pairs(name):
        chunks = Dataset.of(name, job.data.train, job.task.fields).records()
        return [row for chunk in chunks for row in zip(*chunk.texts, strict=True)]

    whole = pairs("data.train")
    monkeypatch.setattr(datasets, "PIECE_BYTES", 1000)
    assert pairs("data.train") == whole
    assert len({*whole, *pairs("data.valid")}) == 400


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tokenizer={train: bpe}", "tokenizer: synthetic data has a vocabulary of its own"),
        ("data.valid=valid.txt", "make all sources synthetic"),
        ("data.train.target_length=16", "data.max_length: this synthetic data needs 17"),
        ("data.train.path=a.txt", "data.train.path: synthetic data has no file"),
        ("data.train.word=3", "Did you mean words"),
        ("task.type=classification", "it has no labels"),
    ],
)
def test_what_cannot_be_exact_is_refused(translator, override, message):
    with pytest.raises(InputError, match=message):
        task_of(synthetic(translator), override)
