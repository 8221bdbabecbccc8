"""Plain text: a record a line."""

from collections.abc import Iterator

from pipelines.sources.columns import Wanted
from pipelines.sources.lines import TextFile, cells_of, cut
from pipelines.sources.records import File, Records, Span, to_records

__all__ = ["columns", "cut", "read"]


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    return wanted.unnamed()


def read(file: File, span: Span) -> Iterator[Records]:
    text = TextFile.of(file)
    rows = ((position, cells_of([line], [line])) for position, line in text.lines(*span))
    return to_records(file, rows, text.name)
