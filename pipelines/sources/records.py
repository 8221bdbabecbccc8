"""What every reader takes and gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from pipelines.errors import InputError

CHUNK_BYTES = 1 << 20
CHUNK_RECORDS = 4096
MAX_RECORD_BYTES = 32 << 20
TOO_LONG = f"the record is over {MAX_RECORD_BYTES >> 20} MiB. Break it into documents."

Span = tuple[Any, ...]
"""A part of a file in its format's own terms, as plain data."""

Records: TypeAlias = pa.RecordBatch
"""A string column for each field that the task reads. Null stands for an empty record."""


@dataclass(frozen=True)
class File:
    path: Path
    name: str  # relative to its source
    format: str
    columns: Mapping[str, str]  # the task's field -> the column that holds it

    def error(self, place: str, problem: str) -> InputError:
        return InputError(f"{self.path}, {place}: {problem}")

    def find_column(self, field: str, names: Iterable[str]) -> str:
        """The field's column among `names`, whatever its letter case and outer spaces."""
        wanted, names = self.columns[field], list(names)
        found = [name for name in names if name == wanted] or [
            name for name in names if name.strip().casefold() == wanted.strip().casefold()
        ]
        if len(found) == 1:
            return found[0]
        raise ValueError(
            f'{"more than one" if found else "no"} column is called "{wanted}"; it has '
            f"{', '.join(names) or 'none'}. Name the right one: {{path: ..., {field}: COLUMN}}.",
        )


def to_records(fields: Iterable[str], rows: Iterable[tuple[str | None, ...]]) -> Iterator[Records]:
    """Gathers rows of text into chunks of bounded size."""
    for chunk in group(rows, lambda row: sum(len(cell or "") for cell in row), CHUNK_BYTES):
        columns = [pa.array(column, pa.string()) for column in zip(*chunk, strict=True)]
        yield pa.record_batch(columns, names=list(fields))


def group(items: Iterable[Any], weigh: Callable[[Any], int], size: int) -> Iterator[list[Any]]:
    """Runs of consecutive items, each ending once it weighs `size` or has `CHUNK_RECORDS`."""
    run, weight = [], 0
    for item in items:
        run.append(item)
        weight += weigh(item)
        if weight >= size or len(run) == CHUNK_RECORDS:
            yield run
            run, weight = [], 0
    if run:
        yield run
