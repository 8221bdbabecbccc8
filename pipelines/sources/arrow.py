"""Arrow IPC, cut between record batches: files (Feather too), and streams as `datasets` writes."""

from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from pipelines.sources.records import File, Records, Span, group
from pipelines.sources.tables import as_records, reading, text_columns


def cut(file: File, size: int) -> Iterator[Span]:
    start = row = 0
    with reading(file):
        for run in group(_batches(file, 0), lambda batch: batch.nbytes, size):
            yield start, len(run), row
            start, row = start + len(run), row + sum(map(len, run))


def read(file: File, span: Span) -> Iterator[Records]:
    start, count, row = span
    with reading(file):
        yield from as_records(file, islice(_batches(file, start), count), row)


def _batches(file: File, start: int) -> Iterator[pa.RecordBatch]:
    with pa.memory_map(str(file.path)) as mapped:
        if mapped.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(mapped)
            batches = map(reader.get_batch, range(start, reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(mapped)
            batches = islice(reader, start, None)  # type: ignore[assignment]
        columns = text_columns(file, reader.schema)
        yield from (batch.select(columns) for batch in batches)
