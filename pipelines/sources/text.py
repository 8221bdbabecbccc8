"""Plain text: a record a line."""

from collections.abc import Iterator

from pipelines.sources.lines import cut, read_lines
from pipelines.sources.records import File, Records, Span, to_records

__all__ = ["cut", "read"]


def read(file: File, span: Span) -> Iterator[Records]:
    return to_records(["text"], ((line,) for _, line in read_lines(file.path, *span)))
