"""What Parquet and Arrow files share: typed columns, read as text."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.errors import InputError, one_line
from pipelines.sources.records import (
    CHUNK_BYTES,
    MAX_RECORD_BYTES,
    TOO_LONG,
    File,
    Records,
    group,
)

_TEXT_TYPES = {
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.null()),
}


@contextmanager
def reading(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{file.path} is not a whole {file.format} file: {one_line(error)}. "
            "Write it again, or set the source's format."
        ) from None


def text_columns(file: File, schema: pa.Schema) -> list[str]:
    """The column of each field that the task reads."""
    try:
        names = [file.find_column(field, schema.names) for field in file.columns]
    except ValueError as error:
        raise InputError(f"{file.path}: {error}") from None
    for name in names:
        kind = schema.field(name).type
        if (kind.value_type if pa.types.is_dictionary(kind) else kind) not in _TEXT_TYPES:
            raise file.error(f'column "{name}"', f"it holds {kind}, not text. Name a text column.")
    return names


def as_records(file: File, batches: Iterable[pa.RecordBatch], row: int) -> Iterator[Records]:
    """Chunks of batches that hold the fields' columns, in order, from the 0-based `row` on."""
    for batch in batches:
        columns = [column.cast(pa.large_string()) for column in batch.columns]
        sizes = np.sum([pc.binary_length(column).fill_null(0).to_numpy() for column in columns], 0)
        if len(too_long := np.flatnonzero(sizes > MAX_RECORD_BYTES)):
            raise file.error(f"row {row + too_long[0] + 1}", TOO_LONG)
        start = 0
        for chunk in group(sizes.tolist(), int, CHUNK_BYTES):
            yield pa.record_batch(columns, names=list(file.columns)).slice(start, len(chunk))
            start += len(chunk)
        row += len(batch)
