"""What the user should know of how a job's data is read, although it is no mistake."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from pipelines.dataset import Dataset
from pipelines.overlap import Overlap
from pipelines.sources.delimited import joins_lines_by_guess
from pipelines.sources.records import File, Records
from pipelines.sources.source import Source
from pipelines.sources.wrapping import is_hard_wrapped, lacks_paragraphs

STRAY_QUOTES = (
    "has quotes that join several lines into one record, and nothing shows that they are meant "
    "to. Say which: {path: ..., quotes: true}, or quotes: false for a record a line."
)
NO_PARAGRAPHS = (
    "has no blank line, so under format: paragraphs all its lines are one record. If each is a "
    "record, list it as a source of its own, with format: text."
)
_COMPARED_BYTES = 16 << 20


def reading_notes(data: Dataset, sources: Sequence[Source]) -> Iterator[str]:
    yield from data.passed_over()
    for source, files in zip(sources, data.files_by_source.values(), strict=True):
        if not source.format and is_hard_wrapped(files):
            yield (
                f"{data.name}: {source.location} looks hard-wrapped, but each of its lines is read "
                "as a record. Write {path: ..., format: paragraphs}; or format: text, if that is "
                "meant."
            )
        if source.format == "paragraphs" and (file := lacks_paragraphs(files)):
            yield f"{data.name}: {file.path} {NO_PARAGRAPHS}"
        for name in _unread_columns(source, files[0]):
            yield f"{data.name}: the source's {name} is not read from {files[0].path}. Remove it."
        if joins_lines_by_guess(files[0]):
            yield f"{data.name}: {files[0].path} {STRAY_QUOTES}"
    for file in data.files:
        if len(set(file.paths)) < len(file.paths):
            yield f"{data.name}: {file.path} is both the source and the target."


def _unread_columns(source: Source, file: File) -> Iterator[str]:
    """Yield each key of the source that names a column which the task does not take."""
    read = {column.strip().casefold() for column in file.columns.values()}
    for key, given in (("text", source.text), ("label", source.label)):
        names = [given] if isinstance(given, str) else given or []
        if any(name.strip().casefold() not in read for name in names):
            yield key


def likely_copies(train: Dataset, valid: Dataset) -> Iterator[Records]:
    """Yield the start of the training data, and of its files that have a validation file's size."""
    sizes = {file.size for file in valid.files}
    twins = tuple(file for file in train.files if file.size in sizes)
    of_twins = replace(train, files=twins).glance() if twins else ()
    return chain(train.glance(_COMPARED_BYTES), of_twins)


def overlap_note(name: str, overlap: Overlap, *, is_sampled: bool) -> str:
    scope = "in a sample, " if is_sampled else ""
    return (
        f"{name}: {scope}{overlap.copies:,} of {overlap.records:,} records, with "
        f"{overlap.share:.1%} of the text, overlap with the training data and so are not held "
        f"out: {overlap.first} is in data.train too."
    )
