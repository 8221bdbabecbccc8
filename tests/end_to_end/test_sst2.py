"""The shipped SST-2 jobs on the real data. docs/measurements.md has their whole runs."""

import pytest

import orchestrator
from tests.support import ROOT, hub, shared


def run(name, output, **overrides):
    data = {"data.train": shared("sst2/16-shot-42/train.tsv"), "data.valid": shared("sst2/dev.tsv")}
    here = {"output": output, "cluster.workers": 0, "train.precision": "fp32"}
    return orchestrator.run(ROOT / "jobs" / name, data | here | overrides)


def test_zero_shot_roberta_is_right_as_often_as_under_stock_transformers(output):
    hub("FacebookAI/roberta-base")
    summary = run("sst2-prompt.yaml", output, **{"train.steps": 0})
    assert summary["data"]["valid"]["examples"] == 872
    assert summary["metrics"]["valid/accuracy"] * 872 == pytest.approx(678, abs=2)


@pytest.mark.slow
def test_minilm_learns_in_a_twentieth_of_an_epoch(output):
    hub("sentence-transformers/all-MiniLM-L6-v2")
    changes = {"data.train": shared("sst2/train.tsv"), "train.epochs": 0.05}
    summary = run("sst2-classification.yaml", output, **changes)
    assert summary["data"]["train"]["examples"] == 67_349
    assert summary["metrics"]["valid/accuracy"] > 0.78
