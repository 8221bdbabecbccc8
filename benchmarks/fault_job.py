"""The job of the fault campaign, and what every run of it must end with."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from jobs.python_help import paragraphs
from orchestrator.run_folder import RunFolder
from orchestrator.tracking import local_uri
from pipelines.places import Place

STEPS = 300
JOB = {
    "name": "campaign",
    "task": "masked_lm",
    "data": {"train": "train.txt", "valid": 0.1, "max_length": 32},
    "tokenizer": {"train": "wordpiece", "size": 400},
    "model": {
        "architecture": "bert",
        "config": {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 64,
        },
    },
    "batch": {"tokens": 512},
    "train": {"steps": STEPS, "checkpoint_every": 25, "evaluate_every": 50},
    "cluster": {"workers": 2},
}


class Verdict(NamedTuple):
    faults: list[str]  # that hit one run
    differences: list[str]  # from the calm run


def write_job(folder: Path) -> Path:
    """Its paths are relative to `folder`. An epoch has under 25 steps."""
    folder.mkdir(parents=True)
    (folder / "train.txt").write_text("\n".join(paragraphs()[:100]), "utf-8")
    (job := folder / "job.yaml").write_text(json.dumps(JOB))
    return job


def outcome(folder: Path, run_path: Place | None = None) -> dict[str, Any]:
    """All that must not depend on the faults. `run_path` is for a run that lies elsewhere."""
    from mlflow import MlflowClient

    run = RunFolder(run_path or folder / "runs" / "campaign")
    client = MlflowClient(local_uri(folder / "runs"))
    tracked = client.search_runs([one.experiment_id for one in client.search_experiments()])
    steps = (row for row in run.journal.new_rows() if "train" in row)
    return {
        "weights": (run.model / "model.safetensors").read_bytes(),
        "steps": [(row["step"], row["train"]["checksum"], row["train"]["loss"]) for row in steps],
        "MLflow's runs": [
            (one.info.status, one.info.run_id == run.summary()["mlflow_run_id"]) for one in tracked
        ],
        "MLflow's history": sorted(
            (key, point.step, None if key.startswith("perf/") else point.value)
            for one in tracked
            for key in one.data.metrics
            if not key.startswith(("system/", "prepare/", "perf/restarts"))
            for point in client.get_metric_history(one.info.run_id, key)
        ),
        "leftovers": [path.name for path in run.path.glob("**/*.partial")],
    }


def differences(found: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    return [name for name in expected if found[name] != expected[name]]
