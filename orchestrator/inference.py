"""Using a run's exported model, in this process: evaluation and prediction."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from orchestrator.input_digests import code_digests
from orchestrator.inputs import evaluation_feed, make_task, validation_sets
from orchestrator.job_file import describe, given_place, source_keys
from orchestrator.questions import point_out_joined_lines, read_questions
from orchestrator.results import say_malformed, say_signatures
from orchestrator.run_folder import RunFolder
from orchestrator.spec import Job, Model
from orchestrator.study.folder import StudyFolder
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal
from orchestrator.tokenizer import open_tokenizer
from orchestrator.training.evaluation import evaluate
from orchestrator.training.ranks import Ranks
from pipelines.cache import Corpus, build
from pipelines.dataset import Dataset
from pipelines.errors import InputError
from pipelines.sources.source import AnySource, Source
from pipelines.special_tokens import spelling, widest


def evaluate_run(
    run: Path | str, data: str | None, task_file: Path | None = None
) -> dict[str, float]:
    terminal = Terminal()
    task, columns = _open_run(run, task_file, terminal)
    if data:
        source = _source("DATA", source_keys(data, "DATA"), task.job)
        datasets = {"valid": Dataset.of("DATA", [source], task.job.task.fields, columns)}
    elif not (datasets := validation_sets(task.job, columns)):
        raise InputError(f"{run} has no data.valid. Name some: samestep evaluate RUN DATA.")

    ranks, recipe = Ranks.current(), task.recipe(training=False)
    with tempfile.TemporaryDirectory() as scratch:
        sets = {}
        for split, dataset in datasets.items():
            for note in dataset.passed_over():
                terminal.say(note)
            corpus = Corpus.of(task.job.cache, dataset, recipe)
            corpus = build(corpus.cache if corpus.is_built() else Path(scratch), dataset, recipe)
            say_malformed({split: corpus.statistics}, terminal)
            feed = evaluation_feed(task, corpus)
            sets[split] = partial(terminal.track, "Evaluating", feed.local(), len(feed.steps))
        metrics = evaluate(task, task.load(ranks.device), sets, ranks).metrics
    say_signatures(task, terminal)
    return metrics


@torch.no_grad()
def predict(run: Path | str, data: str, task_file: Path | None = None) -> Iterator[dict[str, Any]]:
    terminal = Terminal()
    task, columns = _open_run(run, task_file, terminal)
    keys = source_keys(data, "INPUT")
    with tempfile.TemporaryDirectory() as scratch:
        if keys.get("path") == "-":
            keys["path"] = f"{scratch}/standard input"
            with Path(keys["path"]).open("wb") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
        try:
            dataset = read_questions(_source("INPUT", keys, task.job), task, columns, terminal)
            model = task.load(Ranks.current().device).eval()
            has_joined_lines = False
            for records in dataset.records():
                for record in records.malformed:
                    terminal.say(f"Taken as empty: {record}")
                if not has_joined_lines:
                    has_joined_lines = point_out_joined_lines(records, terminal)
                with spelling(records.file.special_tokens):
                    results = list(task.predict(model, records))
                yield from results
        except InputError as error:
            raise InputError(str(error).replace(f"{scratch}/", "")) from None


def _open_run(
    run: Path | str, task_file: Path | None, terminal: Terminal
) -> tuple[Task, Mapping[str, str]]:
    """The task, with the run's model as its pretrained one; and the training data's columns."""
    folder = RunFolder(given_place(str(run)))
    if not (record := folder.record()):
        if hint := StudyFolder(folder.path).hint():
            raise InputError(f"{run} is not one run. {hint}")
        raise InputError(f"{run} is not a run. Give its folder, such as runs/NAME.")
    if folder.finished_steps and (file := folder.damaged_model_file()):
        raise InputError(
            f"{file} is damaged or missing. To export the model again: samestep run {run}/job.yaml"
        )
    if not folder.has_model:
        raise InputError(f"{run} has no model yet. Finish it: samestep run {run}/job.yaml")
    if folder.summary().get("status") != "finished":
        terminal.say(f"{run} has been extended and is not finished. This is its earlier model.")
    exported = {"model": Model(pretrained=str(folder.model)), "tokenizer": None}
    job = folder.job(task_file).model_copy(update=exported)
    tokenizer = open_tokenizer(str(folder.model), "model")
    task = make_task(job, tokenizer)
    code = code_digests(task)
    if any(record.inputs.get(key, digest) != digest for key, digest in code.items()):
        terminal.say(f"The code of {job.task.type} has changed since {run} was trained.")
    return task, record.columns


def _source(name: str, keys: dict[str, Any], job: Job) -> Source:
    """Return a source with the training data's conventions, or as the job names that path."""
    inherited = {
        "special_tokens": widest(source.special_tokens for source in job.data.train),
        "class_labels": job.data.train[0].class_labels,
    }
    try:
        source: Source = TypeAdapter(AnySource).validate_python(inherited | keys)
    except ValidationError as error:
        raise InputError(describe(name, error)) from None
    is_a_path = keys.keys() == {"path"}
    known = (own for own in job.data.sources if is_a_path and own.path == source.path)
    return next(known, source)
