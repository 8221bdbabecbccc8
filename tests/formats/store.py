"""Stores a tiny stopped run, finished study and token cache as today's release writes them.

    python -m tests.formats.store tests/formats/NUMBER

Run it into a new folder when a format's version changes. An earlier folder is never changed.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import orchestrator
from orchestrator.inference import predict
from tests.support import run_until, steps_of, write_csv, write_lines

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a b c d e f g h".split()  # noqa: SIM905
TEXTS = [
    " ".join(WORDS[5 + (row * place) % 8] for place in range(2 + row % 7)) for row in range(40)
]
CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
JOB = {
    "name": "stopped",
    "output": "runs",
    "task": "masked_lm",
    "data": {"train": [{"path": "a.txt", "weight": 3}, {"path": "b.csv", "weight": 1}]},
    "tokenizer": "vocab.txt",
    "model": {"architecture": "modernbert", "config": CONFIG | {"intermediate_size": 8}},
    "batch": {"tokens": 128},
    "train": {"steps": 8, "checkpoint_every": 4, "keep_checkpoints": 1, "precision": "fp32"},
    "cluster": {"workers": 0},
}
TUNE = {"task": "classification", "data": {"train": "b.csv", "valid": "b.csv"}}
STAGES = [{"name": "first"}, TUNE | {"name": "second", "model": {"pretrained": "first"}}]
WITH_PATHS = ("job.yaml", "metrics.jsonl", "run.json", "study.json")


def store(target):
    write_lines(Path("vocab.txt"), WORDS)
    write_lines(Path("a.txt"), TEXTS)
    write_csv(Path("b.csv"), [("text", "label"), *((t, n % 2) for n, t in enumerate(TEXTS[:9]))])
    for job in (JOB, JOB | {"name": "study", "stages": STAGES}):
        write_lines(Path(f"{job['name']}.yaml"), [json.dumps(job)])
    run_until(6, JOB)
    orchestrator.run("study.yaml")
    expected = {
        "steps": [[row["checksum"], row["loss"]] for _, row in steps_of(Path("runs/study/first"))],
        "predictions": list(predict("runs/study/second", "b.csv")),
    }
    write_lines(Path("expected.json"), [json.dumps(expected)])

    shutil.copytree(
        ".", target, ignore=shutil.ignore_patterns("mlflow.db", "mlartifacts", "*.lock")
    )
    for file in (file for name in WITH_PATHS for file in target.rglob(name)):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        store(folder)
