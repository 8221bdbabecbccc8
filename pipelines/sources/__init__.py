"""Input formats. Each is a module that has the two functions of `Format`."""

from collections.abc import Iterator
from typing import Literal, Protocol

from pipelines.sources import arrow, jsonl, lmdb, parquet, text
from pipelines.sources.records import File, Records, Span


class Format(Protocol):
    def cut(self, file: File, size: int) -> Iterator[Span]:
        """Spans of about `size` bytes that cover the file, in order."""

    def read(self, file: File, span: Span) -> Iterator[Records]:
        """The span's records, a chunk at a time. They must not depend on where the cuts fell."""


FormatName = Literal["text", "jsonl", "parquet", "arrow", "lmdb"]

FORMATS: dict[str, Format] = {
    "text": text,
    "jsonl": jsonl,
    "parquet": parquet,
    "arrow": arrow,
    "lmdb": lmdb,
}
