"""JSON lines: an object a line. Fields that the task does not read may hold anything."""

import json
from collections.abc import Iterator

from pipelines.sources.lines import cut, line_at, read_lines
from pipelines.sources.records import File, Records, Span, to_records

__all__ = ["cut", "read"]

_FIX = 'Write one object a line, such as {"text": "..."}.'


def read(file: File, span: Span) -> Iterator[Records]:
    return to_records(file.columns, _rows(file, span))


def _rows(file: File, span: Span) -> Iterator[tuple[str | None, ...]]:
    for offset, line in read_lines(file.path, *span):
        try:
            yield _parse(file, line) if line.strip() else (None,) * len(file.columns)
        except ValueError as error:
            raise file.error(line_at(file.path, offset), str(error)) from None


def _parse(file: File, line: str) -> tuple[str | None, ...]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno}: {error.msg}. {_FIX}") from None
    except RecursionError:
        raise ValueError(f"the JSON is nested too deeply. {_FIX}") from None
    if not isinstance(record, dict):
        raise ValueError(f"this is JSON, but not an object. {_FIX}")
    return tuple(_text(record, file.find_column(field, record)) for field in file.columns)


def _text(record: dict[str, object], column: str) -> str | None:
    value = record[column]
    if value is None:
        return None
    if not isinstance(value, str):
        raise ValueError(f'"{column}" is {json.dumps(value)[:40]}, not text. Put it in quotes.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise ValueError(f'"{column}" holds half a character, {half}. Remove it.') from None
    return value
