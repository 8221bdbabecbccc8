"""Parquet, cut between row groups."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from pipelines.local_copies import readable_in_parts
from pipelines.places import open_arrow
from pipelines.sources.columns import Wanted
from pipelines.sources.records import File, Records, Span, group
from pipelines.sources.tables import SEAM_REACH, as_records, reading, refuse_joined, typed_columns

_MAGIC_BYTES, _TRAILER_BYTES = 4, 8
# A footer's end and length, both files' magic, and the start of a page or of another footer.
_SEAM = rb"(?s)\0...\0PAR1PAR1\x15[\0-\6][\x15\x19]"


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    return typed_columns(file, wanted, schema(file))


def schema(file: File) -> pa.Schema:
    with reading(file), _open(file) as stream:
        return pq.read_schema(stream)


def cut(file: File, size: int) -> Iterator[Span]:
    with reading(file), _open(file) as stream:
        metadata = pq.read_metadata(stream)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        # Bytes that the footer does not account for are indexes, or another file ahead of this.
        spare = stream.size() - metadata.serialized_size - _TRAILER_BYTES - _data_end(groups)
        if spare > 0:
            start = max(spare - SEAM_REACH, 0)
            refuse_joined(file, stream.read_at(spare - start + 2 * _MAGIC_BYTES, start), _SEAM)
    row = 0
    for run in group(range(len(groups)), lambda index: groups[index].total_byte_size, size):
        yield run[0], run[-1] + 1, row
        row += sum(groups[index].num_rows for index in run)


def read(file: File, span: Span) -> Iterator[Records]:
    start, stop, row = span
    with reading(file), _open(file) as stream, pq.ParquetFile(stream) as table:
        names = list(file.columns.values())
        yield from as_records(file, table.iter_batches(1024, range(start, stop), names), row)


def _data_end(groups: list[pq.RowGroupMetaData]) -> int:
    if not groups:
        return _MAGIC_BYTES
    last = groups[-1].column(groups[-1].num_columns - 1)
    return (last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size


def _open(file: File) -> pa.NativeFile:
    return open_arrow(readable_in_parts(file.path))
