"""JSON lines: an object a line. Fields that the task does not read may hold anything."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pipelines.sources.columns import Wanted, find_column, takes_numbers
from pipelines.sources.lines import cut, line_at, read_lines
from pipelines.sources.records import File, Records, Span, to_records

__all__ = ["columns", "cut", "read"]

_FIX = 'Write one object a line, such as {"text": "..."}.'


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    """Those of the first record."""
    found = _map_objects(file, (0, file.path.stat().st_size), wanted.among)
    return next(found, (0, wanted.placeholders))[1]


def read(file: File, span: Span) -> Iterator[Records]:
    def cells(record: dict[str, Any]) -> list[str | None]:
        return [_cell(file, record, field) for field in file.columns]

    return to_records(file, _map_objects(file, span, cells), partial(line_at, file.path))


def _map_objects(
    file: File, span: Span, function: Callable[[dict[str, Any]], Any]
) -> Iterator[tuple[int, Any]]:
    for offset, line in read_lines(file.path, *span):
        if not line.strip():
            continue
        try:
            yield offset, function(_parse(line))
        except ValueError as error:
            raise file.error(line_at(file.path, offset), str(error)) from None


def _parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        raise ValueError(f"not JSON at column {error.colno}: {problem}. {_FIX}") from None
    except RecursionError:
        raise ValueError(f"the JSON is nested too deeply. {_FIX}") from None
    if not isinstance(record, dict):
        raise ValueError(f"this is JSON, but not an object. {_FIX}")
    return record


def _cell(file: File, record: dict[str, Any], field: str) -> str | None:
    if not (column := find_column(file.columns[field], record)):
        raise Wanted(file.columns).lacking(field, record)
    value = record[column]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if takes_numbers(field) and isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        many = isinstance(value, list | dict)
        fix = f"A record has one value there. {_FIX}" if many else "Put it in quotes."
        raise ValueError(f'"{column}" is {json.dumps(value)[:40]}, not text. {fix}')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise ValueError(f'"{column}" holds half a character, {half}. Remove it.') from None
    return value
