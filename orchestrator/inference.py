"""Using a run's exported model, in this process: evaluation and prediction."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from orchestrator.inputs import evaluation_feed, find_dataset
from orchestrator.job_file import describe, parse_yaml
from orchestrator.run_folder import RunFolder
from orchestrator.spec import Job, Model
from orchestrator.tasks import Task, find_task
from orchestrator.terminal import Terminal
from orchestrator.tokenizer import open_tokenizer
from orchestrator.training.evaluation import evaluate
from orchestrator.training.ranks import Ranks
from pipelines.cache import Corpus, build
from pipelines.dataset import Dataset
from pipelines.errors import InputError
from pipelines.sources.discovery import Source


def evaluate_run(run: Path, data: str | None) -> dict[str, float]:
    terminal = Terminal()
    task = _open_run(run, terminal)
    if data:
        dataset = _dataset("DATA", data, task.job)
    elif task.job.data.valid:
        dataset = find_dataset(task.job, "valid")
    else:
        raise InputError(f"{run} has no data.valid. Name some: samestep evaluate RUN DATA.")

    ranks, recipe = Ranks.current(), task.recipe(training=False)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Corpus.of(task.job.cache, dataset, recipe)
        if not corpus.is_built():
            corpus = build(Path(scratch), dataset, recipe)
        feed, model = evaluation_feed(task, corpus), task.build(ranks.device)[0]
        batches = terminal.track("Evaluating", feed.local(), len(feed.steps))
        return evaluate(task, model, batches, ranks)


@torch.no_grad()
def predict(run: Path, data: str) -> Iterator[dict[str, Any]]:
    task = _open_run(run, Terminal())
    with tempfile.TemporaryDirectory() as scratch:
        if data == "-":
            data = f"{scratch}/standard-input"
            with Path(data).open("wb") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
        dataset = _dataset("INPUT", data, task.job)
        model = task.build(Ranks.current().device)[0].eval()
        for records in dataset.records():
            yield from task.predict(model, records)


def _open_run(run: Path, terminal: Terminal) -> Task:
    folder = RunFolder(run.expanduser().absolute())
    if not folder.record():
        raise InputError(f"{run} is not a run. Give its folder, such as runs/NAME.")
    if not folder.model.is_dir():
        raise InputError(f"{run} has no model yet. Finish it: samestep run {run}/job.yaml")
    if folder.summary().get("status") != "finished":
        terminal.say(f"{run} has been extended and is not finished. This is its earlier model.")
    exported = {"model": Model(pretrained=str(folder.model)), "tokenizer": None}
    job = folder.job().model_copy(update=exported)
    return find_task(job.task.type)(job, open_tokenizer(str(folder.model), "model"))


def _dataset(name: str, given: str, job: Job) -> Dataset:
    """`given` is a path or a source's mapping. Its columns default to the training data's."""
    is_mapping = given.startswith("{") and not Path(given).exists()
    source = parse_yaml(given, name) if is_mapping else {"path": given}
    columns = job.data.train[0].model_dump(include=set(job.task.fields))
    try:
        return Dataset.of(name, [Source.model_validate(columns | source)], job.task.fields)
    except ValidationError as error:
        raise InputError(describe(name, error)) from None
