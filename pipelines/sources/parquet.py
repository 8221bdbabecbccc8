"""Parquet, cut between row groups."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from pipelines.local_copies import readable_in_parts
from pipelines.places import open_arrow
from pipelines.sources.columns import Wanted
from pipelines.sources.records import File, Records, Span, group
from pipelines.sources.tables import as_records, reading, typed_columns


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    with reading(file), _open(file) as stream:
        return typed_columns(file, wanted, pq.read_schema(stream))


def cut(file: File, size: int) -> Iterator[Span]:
    with reading(file), _open(file) as stream:
        metadata = pq.read_metadata(stream)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row = 0
    for run in group(range(len(groups)), lambda index: groups[index].total_byte_size, size):
        yield run[0], run[-1] + 1, row
        row += sum(groups[index].num_rows for index in run)


def read(file: File, span: Span) -> Iterator[Records]:
    start, stop, row = span
    with reading(file), _open(file) as stream, pq.ParquetFile(stream) as table:
        names = list(file.columns.values())
        yield from as_records(file, table.iter_batches(1024, range(start, stop), names), row)


def _open(file: File) -> pa.NativeFile:
    return open_arrow(readable_in_parts(file.path))
