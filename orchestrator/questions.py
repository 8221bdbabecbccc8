"""The input of `predict`, whose output has a line for each record: no lines join in silence."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.data_notes import STRAY_QUOTES
from orchestrator.tasks import Task
from orchestrator.terminal import Terminal
from pipelines.dataset import Dataset
from pipelines.errors import InputError
from pipelines.labels import fold
from pipelines.sources.delimited import joins_lines_by_guess
from pipelines.sources.records import LABEL, Records
from pipelines.sources.source import Source
from pipelines.sources.tagged import first_tags, opens_with_tag


def read_questions(
    source: Source, task: Task, columns: Mapping[str, str], terminal: Terminal
) -> Dataset:
    """Return the records to predict. Where a file can be read in two ways, the user is told."""
    dataset = Dataset.of("INPUT", [source], task.job.task.questions, columns)
    for note in dataset.passed_over():
        terminal.say(note)
    for file in dataset.files:
        if joins_lines_by_guess(file):
            raise InputError(f"INPUT: {file.path} {STRAY_QUOTES}")
    is_open = not source.format and dataset.files[0].format == "text" and LABEL in columns
    if not is_open or not any(map(opens_with_tag, dataset.files)):
        return dataset
    # A tag that is a label is never text: it would show the model its answer.
    labels = set(map(fold, getattr(task.recipe(training=False), "labels", ())))
    if labels.isdisjoint(fold(tag) for file in dataset.files for tag in first_tags(file)):
        terminal.say(
            "INPUT: its <<<tags>>> are not this model's labels, so each line is read as text. "
            "For tagged records, write {path: ..., format: tagged}."
        )
        return dataset
    terminal.say(
        "INPUT: it is read as tagged records, each of which runs to the next <<<label>>>. "
        "For a record a line, write {path: ..., format: text}."
    )
    return replace(dataset, files=tuple(replace(file, format="tagged") for file in dataset.files))


def point_out_joined_lines(records: Records, terminal: Terminal) -> bool:
    """Name the first cell of a table that holds several lines. Return whether there is one."""
    file = records.file
    if file.format not in ("csv", "tsv") or file.quotes:
        return False
    for place, *texts in zip(records.places, *records.texts, strict=True):
        if any("\n" in text for text in texts):
            terminal.say(
                f"{file.name}, {records.name_place(place)}: quotes join several lines into one "
                "record. If they are text, write {path: ..., quotes: false}."
            )
            return True
    return False
