"""What every reader takes and gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
import pyarrow as pa

from pipelines.errors import InputError
from pipelines.places import Place
from pipelines.special_tokens import SpecialTokens
from pipelines.storage import WHOLE_HASH_BYTES, content_digest

CHUNK_BYTES = 1 << 20
CHUNK_RECORDS = 4096
MAX_RECORD_BYTES, MAX_RECORD_LINES = 32 << 20, 10**6
TOO_LONG = (
    f"the record is over {MAX_RECORD_BYTES >> 20} MiB or {MAX_RECORD_LINES:,} lines. "
    "Break it into documents."
)
LABEL = "label"  # the one field that is not text for the model

Span = tuple[Any, ...]
"""A part of a file in its format's own terms, as plain data."""

Row = tuple[Any, "Sequence[str] | Malformed"]
"""Where a record is, in its format's own terms, and a cell for each field."""


@dataclass(frozen=True)
class Malformed:
    """In place of the cells of a record that the reader can go on after."""

    problem: str


@dataclass(frozen=True)
class File:
    path: Place
    name: str  # relative to its source
    format: str
    columns: Mapping[str, str]  # the task's field -> the column that holds it
    _: KW_ONLY
    source: int = 0  # its source's place among those of the data set
    encoding: str = "utf-8"
    header: tuple[str, ...] = ()  # which the job gives for a table that has none
    allowance: int = 0  # of malformed records, for all its source's files
    special_tokens: SpecialTokens = "markers"
    quotes: bool | None = None  # which the job gives for a CSV or TSV file
    class_names: tuple[str, ...] = ()  # that the numbers in its column of labels stand for

    @property
    def paths(self) -> tuple[Place, ...]:
        """What is read."""
        return (self.path,)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def fingerprint(self) -> list[Any]:
        """All that decides which records the file gives, as plain data."""
        parts: list[Any] = [self.name, self.format, self.columns, self.encoding, self.header]
        for path in self.paths:
            is_sampled = (stat := path.stat()).st_size > WHOLE_HASH_BYTES
            parts += [content_digest(path), stat.st_mtime_ns if is_sampled else None]
        if self.quotes is not None:
            parts.append({"quotes": self.quotes})
        if self.class_names:
            parts.append({"class_names": self.class_names})
        return parts

    def error(self, place: str, problem: str) -> InputError:
        return InputError(f"{self.path}, {place}: {problem}")

    def limit_malformed(self, malformed: Sequence[str]) -> None:
        if len(malformed) > self.allowance:
            raise InputError(
                f"{malformed[self.allowance]} That is malformed record {self.allowance + 1:,} of "
                f"its source, whose skip_malformed is {self.allowance:,}."
            )


@dataclass(frozen=True)
class Records:
    cells: pa.RecordBatch  # a string column for each field; null is as empty
    file: File
    places: Sequence[Any]
    name_place: Callable[[Any], str]  # as in "row 212"
    malformed: Sequence[str] = ()  # where and why, for each that stands here as an empty record
    unlabelled: frozenset[Any] = frozenset()  # the places of those that are empty for that reason

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, field: str) -> list[str]:
        return self.cells[field].fill_null("").to_pylist()

    @property
    def texts(self) -> list[list[str]]:
        return [self[field] for field in self.cells.column_names if field != LABEL]

    @property
    def unlabelled_count(self) -> int:
        return len(self.unlabelled.intersection(self.places)) if self.unlabelled else 0

    def filter(self, keep: np.ndarray) -> Self:
        cells = self.cells.filter(pa.array(keep, pa.bool_()))
        return replace(self, cells=cells, places=list(compress(self.places, keep)))

    def error(self, index: int, problem: str) -> InputError:
        return self.file.error(self.name_place(self.places[index]), problem)


def to_records(
    file: File, rows: Iterable[Row], name_place: Callable[[Any], str]
) -> Iterator[Records]:
    """Gathers rows into chunks of bounded size."""
    malformed: list[str] = []

    def sound() -> Iterator[tuple[Any, Sequence[str]]]:
        for place, cells in rows:
            if isinstance(cells, Malformed):
                if not file.allowance:
                    raise file.error(name_place(place), cells.problem)
                malformed.append(f"{file.name}, {name_place(place)}: {cells.problem}")
                file.limit_malformed(malformed)
                cells = [""] * len(file.columns)
            yield place, cells

    for chunk in group(sound(), lambda row: sum(map(len, row[1])), CHUNK_BYTES):
        places, cells = zip(*chunk, strict=True)
        columns = [pa.array(column, pa.string()) for column in zip(*cells, strict=True)]
        table = pa.record_batch(columns, names=list(file.columns))
        yield Records(table, file, places, name_place, malformed)
        malformed = []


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
