"""Arrow IPC, cut between record batches: files (Feather too), and streams as `datasets` writes."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import pyarrow as pa

from pipelines.local_copies import on_disk
from pipelines.sources.columns import Wanted
from pipelines.sources.records import File, Records, Span, group
from pipelines.sources.tables import (
    SEAM_REACH,
    as_records,
    column_of,
    reading,
    refuse_joined,
    typed_columns,
)

_MAGIC, _STREAM_START = b"ARROW1", 8
_END = b"\xff\xff\xff\xff\0\0\0\0"


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    return typed_columns(file, wanted, schema(file))


def schema(file: File) -> pa.Schema:
    with reading(file), pa.memory_map(str(on_disk(file.path))) as mapped:
        return _open(mapped).schema


def cut(file: File, size: int) -> Iterator[Span]:
    start = row = 0
    with reading(file):
        refuse_joined(file, _after_the_first_stream(file), _MAGIC * 2)
        for run in group(_batches(file, 0), lambda batch: batch.nbytes, size):
            yield start, len(run), row
            start, row = start + len(run), row + sum(map(len, run))


def read(file: File, span: Span) -> Iterator[Records]:
    start, count, row = span
    with reading(file):
        yield from as_records(file, islice(_batches(file, start), count), row)


def _open(mapped: pa.MemoryMappedFile) -> pa.ipc.RecordBatchFileReader | pa.RecordBatchReader:
    is_file = mapped.read_at(len(_MAGIC), 0) == _MAGIC
    return pa.ipc.open_file(mapped) if is_file else pa.ipc.open_stream(mapped)


def _after_the_first_stream(file: File) -> bytes:
    """An Arrow file is a stream between its magic and its footer."""
    with pa.memory_map(str(on_disk(file.path))) as mapped:
        if mapped.read(_STREAM_START).startswith(_MAGIC):
            with suppress(pa.ArrowInvalid, OSError):  # Not every writer keeps to that.
                deque(pa.ipc.MessageReader.open_stream(mapped), maxlen=0)
            return mapped.read(SEAM_REACH)
    return b""


def _batches(file: File, start: int) -> Iterator[pa.RecordBatch]:
    with pa.memory_map(str(on_disk(file.path))) as mapped:
        if isinstance(reader := _open(mapped), pa.RecordBatchReader):
            batches: Iterator[pa.RecordBatch] = islice(reader, start, None)
        else:
            batches = map(reader.get_batch, range(start, reader.num_record_batches))
        for batch in batches:
            yield pa.record_batch({name: column_of(batch, name) for name in file.columns.values()})
        # Arrow's reader takes any end between two batches for the stream's.
        is_whole = mapped.tell() == mapped.size() and mapped.read_at(8, mapped.size() - 8) == _END
        if isinstance(reader, pa.RecordBatchReader) and not is_whole:
            raise pa.ArrowInvalid("its stream does not end where the file does")
