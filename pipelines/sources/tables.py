"""What Parquet and Arrow files share: typed columns, read as text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.errors import InputError, one_line
from pipelines.places import is_outage
from pipelines.sources.columns import Wanted, takes_numbers
from pipelines.sources.lines import undecodable
from pipelines.sources.records import (
    CHUNK_BYTES,
    MAX_RECORD_BYTES,
    TOO_LONG,
    File,
    Malformed,
    Records,
    group,
    to_records,
)

SEAM_REACH = 4 << 20  # more than a footer or an index takes
_BYTES = {pa.binary(), pa.large_binary()}
_TEXT_TYPES = {pa.string(), pa.large_string(), pa.string_view(), pa.null(), *_BYTES}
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


def refuse_joined(file: File, excerpt: bytes, seam: bytes) -> None:
    """Arrow's readers take files that are joined end to end for one, and drop the others."""
    if re.search(seam, excerpt):
        raise InputError(
            f"{file.path} is several {file.format} files joined end to end, which cannot be read "
            "as one. Put them in a folder, and name that."
        )


def typed_columns(file: File, wanted: Wanted, schema: pa.Schema) -> dict[str, str]:
    kinds = list(_kinds(schema))
    columns = wanted.among([name for name, _ in kinds])
    for field, name in columns.items():
        kind = dict(kinds)[name]
        values = kind.value_type if pa.types.is_dictionary(kind) else kind
        is_number = any(is_kind(values) for is_kind in _NUMBERS)
        if values not in _TEXT_TYPES and not (takes_numbers(field) and is_number):
            raise file.error(f'column "{name}"', f"it holds {kind}, not text. Name a text column.")
    return columns


def column_of(batch: pa.RecordBatch, name: str) -> pa.Array:
    """A field of a struct is STRUCT.FIELD."""
    table = pa.table(batch)
    while name not in table.column_names:
        table = table.flatten()
    return table[name].combine_chunks()


def as_records(file: File, batches: Iterable[pa.RecordBatch], row: int) -> Iterator[Records]:
    """Chunks of batches that hold the fields' columns, from the 0-based `row` on."""
    for batch in batches:
        given = [column_of(batch, name) for name in file.columns.values()]
        columns = [_as_bytes(column) for column in given]
        sizes = np.sum([pc.binary_length(column).fill_null(0).to_numpy() for column in columns], 0)
        if len(too_long := np.flatnonzero(sizes > MAX_RECORD_BYTES)):
            raise file.error(f"row {row + too_long[0] + 1}", TOO_LONG)
        encodings = [file.encoding if column.type in _BYTES else "utf-8" for column in given]
        if (cells := _as_utf8(file, columns, encodings)) is None:
            rows = zip(*(column.to_pylist() for column in columns), strict=True)
            decoded = (_decoded(values, encodings) for values in rows)
            yield from to_records(file, enumerate(decoded, row + 1), "row {}".format)
            row += len(batch)
            continue
        for count in map(len, group(sizes.tolist(), int, CHUNK_BYTES)):
            yield Records(cells[:count], file, range(row + 1, row + count + 1), "row {}".format)
            cells, row = cells[count:], row + count


def _kinds(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[tuple[str, pa.DataType]]:
    for field in fields:
        yield prefix + field.name, field.type
        if pa.types.is_struct(field.type):
            yield from _kinds(field.type, f"{prefix}{field.name}.")


def _as_bytes(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):  # as pandas stores whole numbers with gaps
        column = pc.if_else(pc.is_nan(column), None, column)
    text = column if column.type in _BYTES else column.cast(pa.large_string())
    return text.cast(pa.large_binary())


def _as_utf8(file: File, columns: list[pa.Array], encodings: list[str]) -> pa.RecordBatch | None:
    """None unless all of it is UTF-8."""
    with suppress(pa.ArrowInvalid):
        if set(encodings) == {"utf-8"}:
            texts = [column.cast(pa.large_string()) for column in columns]
            return pa.record_batch(texts, names=list(file.columns))
    return None


def _decoded(values: Sequence[bytes | None], encodings: list[str]) -> list[str] | Malformed:
    try:
        return [(v or b"").decode(encoding) for v, encoding in zip(values, encodings, strict=True)]
    except UnicodeDecodeError as error:
        return Malformed(undecodable(error.object[error.start], error.encoding))
