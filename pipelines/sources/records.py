"""What every reader takes and gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
import pyarrow as pa

from pipelines.errors import InputError
from pipelines.places import Place
from pipelines.storage import WHOLE_HASH_BYTES, content_digest

CHUNK_BYTES = 1 << 20
CHUNK_RECORDS = 4096
MAX_RECORD_BYTES = 32 << 20
TOO_LONG = f"the record is over {MAX_RECORD_BYTES >> 20} MiB. Break it into documents."
LABEL = "label"  # the one field that is not text for the model

Span = tuple[Any, ...]
"""A part of a file in its format's own terms, as plain data."""

Row = tuple[Any, Sequence[str | None]]
"""Where a record is, in its format's own terms, and a cell for each field."""


@dataclass(frozen=True)
class File:
    path: Place
    name: str  # relative to its source
    format: str
    columns: Mapping[str, str]  # the task's field -> the column that holds it

    @property
    def paths(self) -> tuple[Place, ...]:
        """What is read."""
        return (self.path,)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def fingerprint(self) -> list[Any]:
        """All that decides which records the file gives, as plain data."""
        parts: list[Any] = [self.name, self.format, self.columns]
        for path in self.paths:
            is_sampled = (stat := path.stat()).st_size > WHOLE_HASH_BYTES
            parts += [content_digest(path), stat.st_mtime_ns if is_sampled else None]
        return parts

    def error(self, place: str, problem: str) -> InputError:
        return InputError(f"{self.path}, {place}: {problem}")


@dataclass(frozen=True)
class Records:
    cells: pa.RecordBatch  # a string column for each field; null is as empty
    file: File
    places: Sequence[Any]
    name_place: Callable[[Any], str]  # as in "row 212"

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, field: str) -> list[str]:
        return self.cells[field].fill_null("").to_pylist()

    @property
    def texts(self) -> list[list[str]]:
        return [self[field] for field in self.cells.column_names if field != LABEL]

    def filter(self, keep: np.ndarray) -> Self:
        cells = self.cells.filter(pa.array(keep, pa.bool_()))
        return replace(self, cells=cells, places=list(compress(self.places, keep)))

    def error(self, index: int, problem: str) -> InputError:
        return self.file.error(self.name_place(self.places[index]), problem)


def to_records(
    file: File, rows: Iterable[Row], name_place: Callable[[Any], str]
) -> Iterator[Records]:
    """Gathers rows into chunks of bounded size."""
    for chunk in group(rows, lambda row: sum(len(cell or "") for cell in row[1]), CHUNK_BYTES):
        places, cells = zip(*chunk, strict=True)
        columns = [pa.array(column, pa.string()) for column in zip(*cells, strict=True)]
        yield Records(pa.record_batch(columns, names=list(file.columns)), file, places, name_place)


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
