"""What Parquet and Arrow files share: typed columns, read as text."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.errors import InputError, one_line
from pipelines.places import is_outage
from pipelines.sources.columns import Wanted, takes_numbers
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
_NUMBERS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)


@contextmanager
def reading(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if is_outage(error):
            raise
        raise InputError(
            f"{file.path} is not a whole {file.format} file: {one_line(error)}. "
            "Write it again, or set the source's format."
        ) from None


def typed_columns(file: File, wanted: Wanted, schema: pa.Schema) -> dict[str, str]:
    columns = wanted.among(schema.names)
    for field, name in columns.items():
        kind = schema.field(name).type
        values = kind.value_type if pa.types.is_dictionary(kind) else kind
        is_number = any(is_kind(values) for is_kind in _NUMBERS)
        if values not in _TEXT_TYPES and not (takes_numbers(field) and is_number):
            raise file.error(f'column "{name}"', f"it holds {kind}, not text. Name a text column.")
    return columns


def _as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):  # as pandas stores whole numbers with gaps
        column = pc.if_else(pc.is_nan(column), None, column)
    return column.cast(pa.large_string())


def as_records(file: File, batches: Iterable[pa.RecordBatch], row: int) -> Iterator[Records]:
    """Chunks of batches that hold the fields' columns, from the 0-based `row` on."""
    for batch in batches:
        columns = [_as_text(batch[name]) for name in file.columns.values()]
        sizes = np.sum([pc.binary_length(column).fill_null(0).to_numpy() for column in columns], 0)
        if len(too_long := np.flatnonzero(sizes > MAX_RECORD_BYTES)):
            raise file.error(f"row {row + too_long[0] + 1}", TOO_LONG)
        cells = pa.record_batch(columns, names=list(file.columns))
        for count in map(len, group(sizes.tolist(), int, CHUNK_BYTES)):
            yield Records(cells[:count], file, range(row + 1, row + count + 1), "row {}".format)
            cells, row = cells[count:], row + count
