"""Plain text: a record a line."""

from collections.abc import Iterator
from functools import partial

from pipelines.sources.columns import Wanted
from pipelines.sources.lines import cut, line_at, read_lines
from pipelines.sources.records import File, Records, Span, to_records

__all__ = ["columns", "cut", "read"]


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    return wanted.unnamed()


def read(file: File, span: Span) -> Iterator[Records]:
    rows = ((offset, [line]) for offset, line in read_lines(file.path, *span))
    return to_records(file, rows, partial(line_at, file.path))
