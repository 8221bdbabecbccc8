"""Whole files: each is one record, with its line ends."""

from collections.abc import Iterator

from pipelines.sources.lines import TextFile, cells_of
from pipelines.sources.records import File, Records, Span, to_records
from pipelines.sources.text import columns

__all__ = ["columns", "cut", "read"]


def cut(file: File, size: int) -> Iterator[Span]:
    yield ()


def read(file: File, span: Span) -> Iterator[Records]:
    _, lines = next(TextFile.of(file).runs(0, None, lambda _: False), (0, []))
    document = "\n".join(lines).strip("\n").rstrip()
    return to_records(file, [(1, cells_of(lines, [document]))], lambda _: "the document")
